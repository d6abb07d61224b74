"""The figures of the time model that no source gives, with their round priors."""

from functools import lru_cache
from typing import NamedTuple

from vrambench.memory.constants import Constants, TimeFit

ANY_GPU = "any"  # the key of the fit to all cards


class TimeConstants(NamedTuple):
    """The defaults are the priors. A share is of the card's peak rate; a traffic counts tensors moved."""

    # The card
    matmul_share: float = 0.85
    amd_matmul_share: float = 0.55  # the best measured on an MI300X is 51% of its peak; on an H100, 80%
    flops_per_byte: float = 600  # a matmul also waits for memory, so an H20 comes nearer its peak
    bandwidth_share: float = 0.7
    link_share: float = 0.6
    host_share: float = 0.25  # a model's states, to the host and back
    stream_share: float = 0.25  # weights that stay on the host, and are fetched for each use
    # Passes
    layer_traffic: float = 6  # reads and writes of a layer's activations, between its matmuls
    fused_traffic: float = 4  # the same with Megatron's fused kernels
    routing_traffic: float = 10  # of each routed copy of a token
    layer_launch_s: float = 2e-3  # the host's work for one layer of one micro-batch
    adapter_launch_s: float = 1e-3  # more for each adapted module
    expert_launch_s: float = 1e-4  # and for each expert of a grouped matmul
    expert_loop_s: float = 5e-4  # or for each that is handled apart
    backward_launches: float = 2  # over a forward pass's
    dispatch_s: float = 0.2  # to start a stage and collect its results
    padded_token_s: float = 1e-7  # for each position of a batch that is passed around padded to the caps
    first_step_s: float = 5  # compilation, in a job of one step
    first_update_s: float = 2  # and building the optimizer's state
    # Rollout
    graph_layer_s: float = 6e-5  # the gaps between a layer's kernels, in a CUDA graph
    eager_layer_s: float = 5e-4  # the host's work for one layer without a graph
    eager_adapter_s: float = 1e-3  # more for its adapters
    eager_experts_s: float = 5e-4  # for its experts
    eager_collective_s: float = 2e-4  # and for its collectives
    sequence_s: float = 2e-5  # scheduling one sequence, and handling its new token
    sleep_s: float = 1  # to sleep, and again to wake
    # Weight sync
    sync_tensor_s: float = 3e-3  # to gather, name and load one tensor
    sync_gb_s: float = 10  # through the engine's loader
    host_copy_gb_s: float = 1  # of a sync that copies the whole model to the host


PRIOR_SPREAD = 0.7  # of a constant's logarithm
SHARES = tuple(name for name in TimeConstants._fields if name.endswith("_share"))
_UNFITTED = TimeFit()


def fit_for(constants: Constants, gpu: str) -> TimeFit:
    """The fit to one card's runs, else to all, else the priors."""
    fits = constants.time or {}
    return fits.get(gpu) or fits.get(ANY_GPU, _UNFITTED)


@lru_cache(maxsize=64)
def values_of(fit: TimeFit) -> TimeConstants:
    """A fit's constants. One that it does not list has its prior."""
    return TimeConstants(**{name: fit.values[name] for name in TimeConstants._fields if name in fit.values})
