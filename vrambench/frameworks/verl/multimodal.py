"""verl's options for a vision tower and for a quantised rollout, read and written."""

import json
from typing import Any

from vrambench.config.values import count, flag, optional, whole, word
from vrambench.frameworks.base import Written
from vrambench.frameworks.verl.config import VerlConfig
from vrambench.frameworks.verl.defaults import ACTOR, ENGINE_WORKERS, MEGATRON, VLLM
from vrambench.spec import Job

_LIMITS, _PROCESSOR, _TEXT_ONLY = "limit_mm_per_prompt", "mm_processor_kwargs", "language_model_only"
_FREEZE, _MBRIDGE = ACTOR + "freeze_vision_tower", ACTOR + MEGATRON + "vanilla_mbridge"
# The engine's arguments that `with_inputs` reads.
ENGINE_ARGUMENTS = (_LIMITS, _TEXT_ONLY, "quantization")


def with_inputs(job: Job, config: VerlConfig) -> Job:
    """The job with the rollout's quantisation, its limits on images, and whether the tower is frozen."""
    options, changes = config.options, dict[str, Any]()
    key = config.engine_key("quantization")
    if (method := options.take("rollout.quantization", key, optional(word))) == "fp8":
        changes["rollout.quantization"] = method
    elif method:
        options.leave_out(key, "of the rollout's quantisations, only fp8 is modelled.")
    if job.model.tower and job.rollout.engine == "vllm":
        changes |= _limits(config)
    if job.model.tower and job.trainer and job.trainer.megatron:
        changes["trainer.megatron.mbridge"] = options.take("trainer.megatron.mbridge", _MBRIDGE, flag)
    if job.model.tower and job.trainer and options.get(_FREEZE, optional(flag)):
        # Only `fsdp_workers.py` reads it.
        if (0, 6) <= config.release < ENGINE_WORKERS and job.trainer.strategy.startswith("fsdp"):
            changes["trainer.frozen_tower"] = True
        else:
            options.assume(_FREEZE, f"{options.owner} does not act on it here, so the tower is trained.")
    return job.changed(changes) if changes else job


def _limits(config: VerlConfig) -> dict[str, Any]:
    """`limit_images`, unless it is 0, takes the place of the engine's whole argument."""
    options, engine = config.options, config.rollout + VLLM
    image, video = (_entry(config, _LIMITS, name, whole) for name in ("image", "video"))
    if own := options.get(config.rollout + "limit_images", optional(whole)):
        image, video = own, None
    if options.get(engine + _TEXT_ONLY, optional(flag)):
        image = video = 0
    pixels = _entry(config, _PROCESSOR, "max_pixels", count)
    pixels = pixels or _entry(config, _PROCESSOR, "size.longest_edge", count)
    return {"rollout.image_limit": image, "rollout.video_limit": video, "rollout.max_pixels": pixels}


def _entry(config: VerlConfig, argument: str, name: str, convert: Any) -> int | None:
    """One entry of an argument that is a mapping, given key by key, whole, or as JSON."""
    options, key = config.options, config.rollout + VLLM + argument
    for own in (f"{key}.{name}", f"{key}.{name}.count"):
        if options.has(own):
            return options.get(own, lambda value: _counted(value, convert))

    def find(value: Any) -> int | None:
        try:
            value = json.loads(value) if isinstance(value, str) else value
            for part in name.split("."):
                value = (value or {}).get(part)
        except (ValueError, AttributeError):
            raise ValueError("a mapping, such as {image: 1}") from None
        return _counted(value, convert)

    return options.get(key, find)


def _counted(value: Any, convert: Any) -> int | None:
    number: int | None = optional(convert)(value.get("count") if isinstance(value, dict) else value)
    if number is not None and number < 0:
        raise ValueError("0 or more")
    return number


def inputs_written(job: Job, config: VerlConfig) -> Written:
    """For each of those fields, the options that set it."""
    rollout, engine = job.rollout, config.rollout + VLLM
    written: Written = {}
    if rollout.quantization:
        written["rollout.quantization"] = {config.engine_key("quantization"): rollout.quantization}
    if job.model.tower:
        replaced = config.options.has(own := config.rollout + "limit_images")
        limits = {f"{engine}{_LIMITS}.{name}": job.at(f"rollout.{name}_limit") for name in ("image", "video")}
        limits = {key: limit for key, limit in limits.items() if limit is not None}
        limits |= {own: None} if replaced else {}
        written |= {"rollout.image_limit": limits, "rollout.video_limit": limits}
        if rollout.max_pixels:
            written["rollout.max_pixels"] = {f"{engine}{_PROCESSOR}.max_pixels": rollout.max_pixels}
        if job.trainer and job.trainer.megatron:
            written["trainer.megatron.mbridge"] = {_MBRIDGE: job.trainer.megatron.mbridge}
    if job.trainer and job.trainer.frozen_tower:
        written["trainer.frozen_tower"] = {_FREEZE: True}
    return written
