"""What routing tokens to experts adds: an engine's share and buffers, replayed routes, and uneven load."""

import math

from vrambench.catalog.versions import release_of
from vrambench.memory.terms import ELEMENT_BYTES, EXACT, MIB, Terms
from vrambench.memory.tokens import longest_sequence
from vrambench.spec import Job

# The standard deviation of one expert's load, over the mean. A judgement: no run here measures it, and RL's
# narrow data are routed less evenly than the text that the router was balanced on.
_LOAD_SPREAD = 1.0


def engine_share(job: Job) -> float:
    """The share of a decoder's parameters on the fullest GPU of an engine."""
    shape, experts = job.model, job.model.expert_parameters
    return engine_part(job, shape.all_layer_parameters - experts, experts, 1) / shape.decoder_parameters


def engine_part(job: Job, dense: float, experts: float, element: float) -> float:
    """What the fullest GPU holds, of layers of these two sizes and of the other elements at `element` each.

    Experts are split over the tensor and data ranks together, whole or in slices
    (vLLM's `FusedMoEParallelConfig`). Each data rank has a copy of the rest.
    """
    shape, rollout = job.model, job.rollout
    stages, copies = rollout.pipeline_parallel, rollout.data_parallel
    experts /= copies
    if rollout.expert_parallel and shape.experts:
        gpus = copies * rollout.tensor_parallel
        experts *= math.ceil(shape.experts / gpus) * gpus / shape.experts
    outer = shape.non_layer_parameters if stages == 1 else shape.embedding_parameters
    held = (dense + experts) * math.ceil(shape.layers / stages) / shape.layers + outer * element
    return held / rollout.tensor_parallel


def vllm_buffers_mib(job: Job) -> float:
    """What vLLM's experts allocate as it profiles, outside the pool that it unmaps to sleep.

    Every data rank's tokens are gathered, and the kernel's two buffers have a row for each of their routes,
    so uneven routing changes nothing (`modular_kernel.py`). From 0.14 every engine keeps them.
    """
    shape, rollout, release = job.model, job.rollout, release_of(job.versions.vllm)
    recorded = 4 * rollout.max_batched_tokens * _routes_per_token(job)  # `routed_experts_capturer.py`
    if not shape.experts or (release < (0, 14) and rollout.data_parallel == 1):
        return recorded / MIB
    tokens = rollout.max_batched_tokens * rollout.data_parallel
    if release < (0, 18):  # VLLM_FUSED_MOE_CHUNK_SIZE
        tokens = min(tokens, 16384 if release >= (0, 15) else 65536)
    slices = 1 if rollout.expert_parallel else rollout.tensor_parallel * rollout.data_parallel
    inner, hidden = shape.expert_intermediate_size / slices, shape.expert_latent_size or shape.hidden_size
    row = max(inner, hidden) + max((1 + shape.gated_mlp) * inner, hidden)
    return (recorded + tokens * shape.experts_per_token * row * ELEMENT_BYTES[rollout.dtype]) / MIB


def replayed(job: Job, tokens: float) -> Terms:
    """A micro-batch's routes, in 16 bits and as each router's int64 (verl's `router_replay_utils.py`)."""
    routes = _routes_per_token(job)
    return [("replayed_routes", (2 + 8) * tokens * routes / MIB, EXACT)] if routes else []


def replayed_host_mib(job: Job) -> float:
    """A step's routes, padded to the caps, in 16 bits (verl's `agent_loop.py`). One node holds them."""
    sequences = job.trainer.batch_size * job.rollout.samples if job.trainer else 0
    return 2 * sequences * longest_sequence(job.lengths) * _routes_per_token(job) / MIB


def _routes_per_token(job: Job) -> int:
    return job.rollout.routing_replay * job.model.layers * job.model.experts_per_token


def excess_load(experts: int, per_token: int, ways: int) -> float:
    """How far above an even share of the routed tokens the busiest of `ways` GPUs may lie.

    A GPU averages over its own experts, and the largest of n normal draws is within sqrt(2 ln n) deviations.
    It can get no more than every token for each expert that it has.
    """
    if ways <= 1 or not experts:
        return 0.0
    own = max(1, experts // ways)
    likely = _LOAD_SPREAD * math.sqrt(2 * math.log(ways) * (1 - 1 / ways) / own)
    return max(0.0, min(likely, ways * min(own, per_token) / per_token - 1))
