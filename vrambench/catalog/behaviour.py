"""How each library version handles memory, as read from its source."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Literal

from vrambench.spec import Job, Stage

Release = tuple[int, ...]

VERL_TIMERS = {
    "gen": Stage.ROLLOUT,
    "old_log_prob": Stage.OLD_LOGPROB,
    "ref": Stage.REFERENCE_LOGPROB,
    "values": Stage.CRITIC_VALUES,
    "update_critic": Stage.CRITIC_UPDATE,
    "update_actor": Stage.ACTOR_UPDATE,
    "save_checkpoint": Stage.CHECKPOINT,
    "update_weights": Stage.WEIGHT_SYNC,
    "testing": Stage.VALIDATION,
}

_NEWEST: Release = (999,)

# The build that RLVRAMBench measured calls itself 0.10.0.dev0, but was taken between 0.9.0 and 0.9.1 and
# allocates as 0.9.0 does. That is also the cautious reading for any other build of that name.
_SNAPSHOTS = {"0.10.0.dev0": "0.9.0"}


def release_of(version: str | None) -> Release:
    """The leading numbers of a version; the newest behaviour if it is not known."""
    found = re.match(r"v?(\d+(?:\.\d+)*)", version or "")
    return tuple(int(part) for part in found[1].split(".")) if found else _NEWEST


@dataclass(frozen=True, slots=True)
class VerlBehaviour:
    """From `workers/engine/fsdp/transformer_impl.py`, `utils/fsdp_utils.py` and the workers before them."""

    engine_in_own_process: bool
    # The temperature divides the logits: in place through a view, into a copy, or so only unless it is 1.
    scales_logits: Literal["in_place", "always", "unless_one"]
    defers_gradient_sync: bool  # whole gradients stay on every rank until the last micro-batch
    pads_to_caps: bool  # without padding removal; later versions pad to the longest sequence
    # A rank's longest sequences share a micro-batch. `ray_trainer.py` sorts them. The V1 trainer does not,
    # but takes them in the order in which they finished (`v1/replay_buffer.py`), which is nearly that.
    sorts_by_length: bool
    keeps_token_budget: bool  # earlier versions fix the number of micro-batches first, and may overfill one
    reference_on_host: bool  # whatever its options say
    reshards_root: bool  # after a forward pass, even if `fsdp_size` is unset
    frees_fsdp2_root: bool
    offloads_at_start: bool  # before vLLM starts
    offloads_for_rollout: bool
    wakes_weights_first: bool  # and the KV cache only after the sync
    empties_cache_before_waking: bool
    expandable_segments: bool  # switched on for training
    sync_bucket: bool
    layered_summon_falls_back: bool  # under FSDP1 it finds no adapter, and clones the layers' shards instead
    stages_fsdp2_for_sync: bool  # offloaded FSDP2 shards return whole for the sync, even without LoRA
    deep_sleep: bool  # vLLM drops its weights, unless they are the base of an adapter


@cache
def verl_behaviour(version: str | None) -> VerlBehaviour:
    """What a version of verl does."""
    release = release_of(_SNAPSHOTS.get(version or "", version))
    return VerlBehaviour(
        engine_in_own_process=release >= (0, 7, 1),
        scales_logits="in_place" if release < (0, 9) else "always" if release < (0, 9, 1) else "unless_one",
        defers_gradient_sync=(0, 9) <= release < (0, 9, 1),
        pads_to_caps=release < (0, 8),
        sorts_by_length=release >= (0, 6, 1),
        keeps_token_budget=release >= (0, 9, 1),
        reference_on_host=release >= (0, 2),
        reshards_root=(0, 2) <= release < (0, 8),
        frees_fsdp2_root=release >= (0, 6),
        offloads_at_start=release >= (0, 4),
        offloads_for_rollout=release >= (0, 3),
        wakes_weights_first=release >= (0, 4),
        empties_cache_before_waking=release[:2] != (0, 8),
        expandable_segments=release >= (0, 6),
        sync_bucket=release >= (0, 7, 1),
        layered_summon_falls_back=release >= (0, 9),
        stages_fsdp2_for_sync=release < (0, 9, 1),
        deep_sleep=release >= (0, 6),
    )


@dataclass(frozen=True, slots=True)
class VllmBehaviour:
    """From `v1/worker/gpu_worker.py`, `v1/worker/utils.py` and `config/vllm.py`."""

    # What `gpu_memory_utilization` bounds: the engine's own memory; everything on the GPU (the V1 engine up
    # to 0.9.0); or the KV cache alone, as a share of what is free (verl's own copies of vLLM up to 0.6.3).
    budget: Literal["engine", "device", "free"]
    wakes_in_parts: bool  # `wake_up` takes tags
    admission_check: bool  # the whole budget must be free at start-up
    extensible_cache: bool  # the KV cache is sized from what is free after graph capture
    graphs_in_budget: bool
    builds_tied_head: bool  # an output head is allocated, then tied to the embedding


# Their model runner reports no graph memory in 0.21 to 0.24; from 0.25 every dense model uses that runner.
_V2_RUNNER = frozenset({"deepseek_v2", "granitemoe", "llama", "mistral", "qwen2_moe", "qwen3"})
_REUSES_EMBEDDING = frozenset({"cohere", "gemma", "gemma2", "glm4", "olmo2", "qwen2", "qwen3", "starcoder2"})


def vllm_behaviour_of(job: Job) -> VllmBehaviour:
    """What a job's vLLM does. TRL, and a fixed cache size, switch the extensible cache off."""
    under_verl, v1 = job.framework == "verl", job.rollout.v1_engine
    if v1 is None:
        # The V1 engine became the default in 0.8, at first only under CUDA.
        v1 = release_of(job.versions.vllm) >= (0, 8) and job.device.vendor != "amd"
    may_extend = under_verl and job.rollout.kv_cache_bytes is None
    return vllm_behaviour(job.versions.vllm, job.model.model_type, may_extend, v1, under_verl)


@cache
def vllm_behaviour(
    version: str | None, model_type: str, may_extend: bool, v1: bool = True, under_verl: bool = True
) -> VllmBehaviour:
    """What a version of vLLM does."""
    release = release_of(version)
    extensible = may_extend and release >= (0, 34)
    patched = under_verl and release < (0, 7)
    return VllmBehaviour(
        budget="free" if patched else "device" if v1 and release < (0, 9, 1) else "engine",
        wakes_in_parts=not (0, 7) <= release < (0, 8, 3),
        admission_check=release >= (0, 9, 1) and not extensible,
        extensible_cache=extensible,
        graphs_in_budget=extensible or ((0, 21) <= release < (0, 25) and model_type not in _V2_RUNNER),
        builds_tied_head=release >= (0, 26) or model_type not in _REUSES_EMBEDDING,
    )


def trl_tiles_logits(version: str | None) -> bool:
    """Whether TRL computes log-probabilities tile by tile (`kernels/chunked_logprob.py`)."""
    return release_of(version) >= (1, 15)
