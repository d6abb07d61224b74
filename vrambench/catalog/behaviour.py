"""How each library version handles memory, as read from its source."""

import re
from dataclasses import dataclass
from functools import cache

from vrambench.spec import Stage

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
    always_scales_logits: bool  # divides by the temperature even when it is 1
    defers_gradient_sync: bool  # whole gradients stay on every rank until the last micro-batch
    pads_to_caps: bool  # without padding removal; later versions pad to the longest sequence
    sorts_by_length: bool  # a rank's longest sequences share a micro-batch
    sync_bucket: bool
    layered_summon_falls_back: bool  # under FSDP1 it finds no adapter, and clones the layers' shards instead
    stages_fsdp2_for_sync: bool  # offloaded FSDP2 shards return whole for the sync
    deep_sleep: bool  # vLLM drops its weights, unless they are the base of an adapter


@cache
def verl_behaviour(version: str | None) -> VerlBehaviour:
    """What a version of verl does."""
    release = release_of(_SNAPSHOTS.get(version or "", version))
    return VerlBehaviour(
        engine_in_own_process=release >= (0, 7, 1),
        always_scales_logits=release < (0, 9, 1),
        defers_gradient_sync=(0, 9) <= release < (0, 9, 1),
        pads_to_caps=release < (0, 8),
        sorts_by_length=release >= (0, 6),
        sync_bucket=release >= (0, 7, 1),
        layered_summon_falls_back=release >= (0, 9),
        stages_fsdp2_for_sync=release < (0, 9, 1),
        deep_sleep=release >= (0, 6),
    )


@dataclass(frozen=True, slots=True)
class VllmBehaviour:
    """From `v1/worker/gpu_worker.py`, `v1/worker/utils.py` and `config/vllm.py`."""

    admission_check: bool  # the whole budget must be free at start-up
    extensible_cache: bool  # the KV cache is sized from what is free after graph capture
    graphs_in_budget: bool
    builds_tied_head: bool  # an output head is allocated, then tied to the embedding


# Their model runner reports no graph memory in 0.21 to 0.24; from 0.25 every dense model uses that runner.
_V2_RUNNER = frozenset({"deepseek_v2", "granitemoe", "llama", "mistral", "qwen2_moe", "qwen3"})
_REUSES_EMBEDDING = frozenset({"cohere", "gemma", "gemma2", "glm4", "olmo2", "qwen2", "qwen3", "starcoder2"})


@cache
def vllm_behaviour(version: str | None, model_type: str, may_extend: bool) -> VllmBehaviour:
    """What a version of vLLM does. TRL, and a fixed cache size, switch the extensible cache off."""
    release = release_of(version)
    extensible = may_extend and release >= (0, 34)
    return VllmBehaviour(
        admission_check=release >= (0, 9, 1) and not extensible,
        extensible_cache=extensible,
        graphs_in_budget=extensible or ((0, 21) <= release < (0, 25) and model_type not in _V2_RUNNER),
        builds_tied_head=release >= (0, 26) or model_type not in _REUSES_EMBEDDING,
    )


def trl_tiles_logits(version: str | None) -> bool:
    """Whether TRL computes log-probabilities tile by tile (`kernels/chunked_logprob.py`)."""
    return release_of(version) >= (1, 15)
