"""What a framework does with memory, as plain data that the timeline and the backends read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Protocol

from vrambench.memory.heads import LossHead
from vrambench.registry import Registry
from vrambench.spec import Job, Versions


class ExtrapolationError(NamedTuple):
    """The standard deviation that a forecast gains for one way in which a job leaves the measured runs."""

    mib: float
    share: float  # of the memory that is not the engine's fixed budget


UNMEASURED = ExtrapolationError(500, 0.04)  # of a library that no run has used


@dataclass(frozen=True, slots=True)
class Processes:
    """How a framework works that gives each model a process of its own."""

    sync_copies: int = 2  # of the bucket, or of a weight that is larger, while it is sent
    syncs_at_start: bool = False
    sleeps_whole: bool = False  # with its weights, so that it wakes even for a pass without gradients
    swaps_reference: bool = False  # into the actor's weights, from a backup on the host
    updates_together: bool = False  # the actor and the critic, unless they sleep
    margin_mib: int = 0  # that the memory saver keeps free


@dataclass(frozen=True, slots=True)
class Behaviour:
    """The defaults are those of a plain training loop in one process for each GPU."""

    head: LossHead

    engine_in_own_process: bool = False
    # Round figures for Python, PyTorch and their libraries.
    host_mib_per_gpu: int = 5000
    host_mib_per_node: int = 1000

    always_pads: bool = False  # whatever `remove_padding` says
    pads_to_caps: bool = False  # and not to the longest sequence
    sorts_by_length: bool = False  # a rank's longest sequences share a micro-batch
    keeps_token_budget: bool = True  # else the number of micro-batches is fixed first, and one may overfill
    balances_work: bool = False  # between those micro-batches, and not tokens

    loads_untied_once: bool = False  # one rank of a shard group reads the weights, and broadcasts them
    upcasts_trained: bool = False  # a sharded model's trained parameters become fp32 under mixed precision
    fused_optimizer: bool = False
    reference_on_host: Literal["always", "by_option", "with_actor"] = "by_option"
    # When the outermost unit, the embedding and the head, is told to reshard after a forward pass.
    reshards_root: Literal["never", "with_several_gpus", "with_shard_group"] = "never"
    torch_reshards_root: bool = True  # as FSDP2 does by itself from torch 2.8
    defers_gradient_sync: bool = False  # whole gradients stay on every rank until the last micro-batch
    expandable_segments: bool = False  # switched on for training
    keeps_images_on_gpu: bool = False  # those of the whole batch, and not of one micro-batch
    upcasts_beside_base: bool = False  # what is not quantised in a quantised base becomes fp32

    offloads_at_start: bool = True  # before the engine starts
    offloads_for_rollout: bool = True
    serves_adapters: bool = False  # the engine holds them apart from the base, unless they are merged
    deep_sleep: bool = True  # the engine drops its weights, unless they are the base of an adapter
    passes_max_num_seqs: bool = True  # else the option has no effect, and the engine takes its own default
    extends_cache: bool = False  # the engine may size its cache from what is free, if it can
    bundles_engine: bool = False  # old releases of the engine come as the framework's own patched copies
    serves_4bit_base: bool = False  # the engine quantises its copy as the trainer does
    syncs_fp8_checkpoint: bool = False  # the engine keeps it in fp8, and quantises what it is sent

    empties_cache_before_waking: bool = True
    wakes_weights_first: bool = True  # and the KV cache only after the sync
    exports_state_dict: bool = False  # else tensor by tensor
    stages_shards_for_sync: bool = False  # offloaded shards return whole, even where they could be streamed
    sync_bucket: bool = False
    releases_cache_for_sync: bool = False  # an engine on other GPUs frees its KV cache to receive weights
    lists_bucket: bool = False  # of the tensors themselves, so the last one is held while the next fills
    layered_summon_falls_back: bool = False  # it finds no adapter, and clones the layers' shards instead

    loads_tied_once: bool = False  # as `loads_untied_once`
    half_frozen_weights: bool = False  # an adapter's base and a reference are in 16 bits, whatever is trained
    stages_adapters_by_layer: bool = False  # for their sync, offloaded shards return one layer at a time
    logs_without_pool: bool = False  # it subtracts what the engine's sleep freed from PyTorch's counters
    offloads_around_rollout: bool = False  # it has `Rollout.offloads_model` and `offloads_optimizer`
    syncs_in_groups: bool = False  # as `Rollout.sync_groups` says
    syncs_full_by_tensor: bool = False  # so the groups hold only under LoRA
    entropy_with_old_logprobs: bool = True

    overlaps_rollout: bool = False  # an engine on other GPUs generates the next batch while this one trains
    counts_updates: bool = False  # a step, in its schedule and its log, is one of the optimizer's
    shares_engine_weights: bool = False  # the trainer's base is the engine's, so sleeping moves none
    reuses_logprobs: bool = False  # with one update for a batch, it takes the old ones from that update

    engine_variant: str = ""  # the one in `ENGINES` that stands for the job's engine as the framework runs it
    bare_on_one_gpu: bool = False  # it then has one process, and starts no communicator

    processes: Processes | None = None  # None: the trainer's models share one process
    ring_attention: bool = False  # sequences are split without splitting the attention heads
    own_parallel_head: bool = False  # `head` holds under Megatron too, which cuts it by the vocabulary
    serves_checkpoint: bool = False  # the engine keeps its quantisation, whichever that is
    frees_fp8_copies: bool = False  # Transformer Engine's, as the weights are offloaded

    # By engine, the fields that are otherwise with it.
    with_engine: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, compare=False)


class Behaving(Protocol):
    """The part of a framework that a forecast needs. `frameworks.base.Framework` is the whole."""

    @property
    def title(self) -> str: ...

    @property
    def extrapolation_error(self) -> ExtrapolationError | None: ...

    def behaviour(self, versions: Versions) -> Behaviour: ...

    def __hash__(self) -> int: ...


FRAMEWORKS: Registry[Behaving] = Registry("framework", "vrambench.frameworks")
_latest: tuple[Job, Behaviour] | None = None


def behaviour_of(job: Job) -> Behaviour:
    """What a job's framework does, at the job's versions."""
    global _latest  # one timeline asks some twenty times
    latest = _latest
    if latest is None or latest[0] is not job:
        framework, rollout = FRAMEWORKS[job.framework], job.rollout
        latest = _latest = job, _behaviour(framework, job.versions, rollout.engine, rollout.own_process)
    return latest[1]


@lru_cache(maxsize=256)
def _behaviour(framework: Behaving, versions: Versions, engine: str, own_process: bool) -> Behaviour:
    usual = framework.behaviour(versions)
    if own_process:
        usual = replace(usual, engine_in_own_process=True, sync_bucket=True)
    return replace(usual, **usual.with_engine.get(engine, {}))
