"""The sections of `megatron rlhf --use_ray`, as the options of a launch without Ray.

From `ray/megatron/driver_utils.py`, `pipeline.py` and `base_trainer.py`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from vrambench.config.settings import COMMAND_LINE, Setting
from vrambench.frameworks.trl.residents import SERVER

TRAIN_GPUS, ROLLOUT_GPUS = "train.gpus", "rollout.gpus"
BUCKET_MIB = 2048  # SWIFT_RAY_WEIGHT_BUCKET_MB
DEFAULTS = {"sleep_level": 1, "offload_model": True, "vllm_max_num_seqs": 256, "colocate_groups": None}
DEFAULTS |= {TRAIN_GPUS: None, ROLLOUT_GPUS: None}


def without_sections(given: Mapping[str, Setting]) -> Iterator[Setting]:
    """A role's section wins over the shared options, and an override over both."""
    groups = given.get("colocate_groups")
    together = groups is not None and all(role in str(groups.value) for role in ("train", "rollout"))
    for each in sorted(
        given.values(), key=lambda each: (each.place == COMMAND_LINE, _is_sectioned(each.key))
    ):
        key = each.key.partition(".")[2] if _is_sectioned(each.key) else each.key
        if key.startswith("vllm_") and not key.startswith((SERVER, "vllm_mode")) and not together:
            key = SERVER + key.removeprefix("vllm_")
        yield replace(each, key=key)
    yield Setting("vllm_mode", "colocate" if together else "server", given[TRAIN_GPUS].place)


def _is_sectioned(key: str) -> bool:
    return key.startswith(("train.", "rollout.")) and key not in (TRAIN_GPUS, ROLLOUT_GPUS)


def in_section(key: str) -> str:
    """Where an option wins over any other value of it."""
    if key in (TRAIN_GPUS, ROLLOUT_GPUS, "nnodes", "sleep_level", "colocate_groups", "offload_model"):
        return key
    name = key.removeprefix(SERVER)
    return f"rollout.{name}" if name.startswith("vllm_") else f"train.{name}"
