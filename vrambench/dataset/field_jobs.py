"""The job that a field record describes. Nothing here depends on the network or on what is installed."""

import json
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vrambench.catalog import registry
from vrambench.catalog.devices import device_with_total, resolve_device, shows_total
from vrambench.catalog.model_config import shape_from_config
from vrambench.catalog.versions import release_of
from vrambench.config.values import dtype
from vrambench.dataset import field_sglang, field_unsloth
from vrambench.dataset.field import FieldRecord
from vrambench.errors import InputError, VrambenchError
from vrambench.frameworks.base import framework_named, frameworks
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.memory.behaviour import FRAMEWORKS
from vrambench.memory.engines import ENGINES
from vrambench.memory.trainers import TRAINERS
from vrambench.spec import Device, Job, Lengths, ModelShape, Profile, Reading, Rollout, Versions

_OTHER_MODELS = ("critic.model.path", "actor_rollout_ref.ref.model.path")
# vLLM's arguments that change its cache and that a job has no field for, each with its neutral value.
_NEUTRAL = {
    "cpu_offload_gb": 0,
    "enable_lora": False,
}


def job_of(record: FieldRecord) -> Job | None:
    """The job, with the record's versions and real lengths; None if it cannot be forecast yet."""
    reading = reading_of(record)
    return reading.job if reading else None


def reading_of(record: FieldRecord) -> Reading | None:
    """The job together with what was assumed, and what it leaves out."""
    return _attempt(record)[0]


def why_no_job(record: FieldRecord) -> str | None:
    """Why a record cannot be forecast yet; None if it can."""
    return _attempt(record)[1]


def model_of(record: FieldRecord) -> ModelShape | None:
    """The bundled model of the record's name, else one of its printed dimensions, else None."""
    if known := bundled_name(record.model or ""):
        return registry.bundled_shape(known)
    if copy := registry.quantized_copy(record.model or ""):
        return copy[1]
    try:
        return shape_from_config(record.model_config, record.model or "model", record.id)
    except InputError:
        return None


def device_of(record: FieldRecord) -> Device | None:
    """The named card, with the total that torch printed where there is one; None if it is not known."""
    total_mib = round(1024 * record.gpu_total_gib) if record.gpu_total_gib else None
    try:
        device = resolve_device(record.gpu)[0] if record.gpu else None
    except InputError:
        device = None
    if total_mib is None:
        return device
    if device is None or not shows_total(device, total_mib):
        device = device_with_total(total_mib)
    return replace(device, usable_mib=min(total_mib, device.capacity_mib))


@lru_cache(maxsize=4096)
def _attempt(record: FieldRecord) -> tuple[Reading | None, str | None]:
    try:
        return _reading(record), None
    except VrambenchError as error:
        return None, str(error)


def _reading(record: FieldRecord) -> Reading:
    if "other_vendor" in record.flags:
        raise InputError("the card is neither NVIDIA's nor AMD's.")
    if record.task not in ("rl", "generation"):
        raise InputError(f"the task {record.task} is not modelled.")
    record = _under_registered_name(record)
    alone = record.framework == record.engine
    for kind, name, known in (
        ("framework", None if alone else record.framework, FRAMEWORKS),
        ("trainer", record.trainer, TRAINERS),
        ("engine", record.engine, ENGINES),
    ):
        if name and name not in known.names():
            raise InputError(f"the {kind} {name} is not modelled.")
    model, device = model_of(record), device_of(record)
    if model and record.framework == "sglang":
        return Reading(field_sglang.start_up(record, model, device))
    if device is None or record.gpus is None:
        raise InputError("the card, or the number of them, is not known.")
    if model is None:
        raise InputError("the model is not bundled, and its dimensions were not printed.")
    if alone:
        return Reading(_start_up(record, model, device, record.gpus))
    reading = _training(record, model)
    # Unsloth's reader has turned the model into the copy that it loads.
    job = replace(
        reading.job, model=reading.job.model if record.framework == "unsloth" else model, device=device
    )
    changes: dict[str, Any] = {"schedule.steps": record.steps} if record.steps else {}
    if profile := _profile(record.lengths):
        changes["lengths.profile"] = profile
    return Reading(job.changed(changes), reading.assumed, reading.unmodelled)


def _under_registered_name(record: FieldRecord) -> FieldRecord:
    """A record may name its framework as pip does, and its options as flags."""
    name = next(
        (each.name for each in frameworks() if each.distribution == record.framework != each.name), None
    )
    if name is None:
        return record
    versions = {name if key == record.framework else key: value for key, value in record.versions.items()}
    settings = {key.removeprefix("--").replace("env.", "ENV."): each for key, each in record.settings.items()}
    return replace(record, framework=name, versions=versions, settings=settings)


def bundled_name(name: str) -> str | None:
    return name if name in registry.entries() else registry.same_model(name) or registry.parent_model(name)


def _profile(lengths: dict[str, float]) -> Profile | None:
    """The peak belongs to the step with the longest responses."""
    response = lengths.get("response_mean_max") or lengths.get("response_mean")
    if not response or not lengths.get("prompt_mean"):
        return None
    prompt_max, response_max = (
        round(lengths.get(name, 0)) or None for name in ("prompt_max", "response_max")
    )
    return Profile(lengths["prompt_mean"], response, prompt_max, longest_response=response_max)


def _training(record: FieldRecord, model: ModelShape) -> Reading:
    """The settings go through the framework's own reader, as the text in which they were published."""
    versions = (
        {record.framework: framework_named(record.framework).current}
        | record.versions
        | record.assumed_versions
    )
    versions = framework_named(record.framework).asks_for(versions[record.framework]) | versions
    settings, name = dict(record.settings), model.name
    if record.framework == "unsloth":
        settings, name = field_unsloth.arguments(record), field_unsloth.plain_model(name)
    for key in settings.keys() & _OTHER_MODELS:
        if known := bundled_name(str(other := settings.pop(key))):
            settings[key] = known
        elif other != record.model:
            raise InputError(f"the model of {key} is not bundled.")
    request = JobRequest(
        source=record.id,
        text=_settings_text(record.framework, settings),
        framework=record.framework,
        gpu=record.gpu if record.framework == "unsloth" else None,  # its dtype depends on the card
        gpu_memory=None if record.framework == "unsloth" else "80GB",  # the record's card takes its place
        gpus=record.gpus,
        verl_version=versions.get("verl"),
        trl_version=versions.get("trl"),
        vllm_version=versions["vllm"],
        framework_version=versions[record.framework],
        sglang_version=versions["sglang"] if record.engine == "sglang" else None,
    )
    if name in registry.entries():
        return read_job(replace(request, model=name))
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(record.model_config), encoding="utf-8")
        return read_job(replace(request, model=folder))


def _settings_text(framework: str, settings: dict[str, Any]) -> str:
    """verl's printed configuration, a notebook's calls, or JSON."""
    sections: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in sorted(settings.items()):
        section, _, name = key.partition(".")
        sections[section][name] = value
    if framework == "verl":
        return repr(dict(sections))
    if "GRPOConfig" not in sections or framework != "trl":
        return json.dumps(settings)
    return "".join(
        f"{call.replace('from_pretrained', 'AutoModelForCausalLM.from_pretrained')}"
        f"({', '.join(f'{name}={value!r}' for name, value in arguments.items())})\n"
        for call, arguments in sections.items()
    )


def _start_up(record: FieldRecord, model: ModelShape, device: Device, gpus: int) -> Job:
    """`vllm serve`, as a job that only generates. Its defaults are those of `engine/arg_utils.py`."""
    given, version = record.settings, (record.versions | record.assumed_versions).get("vllm")
    if record.engine != "vllm" or version is None:
        raise InputError("only the start-ups of a known version of vLLM are read.")
    for name, neutral in _NEUTRAL.items():
        if given.get(name, neutral) != neutral:
            raise InputError(f"vLLM's {name} is not modelled.")
    if (method := given.get("quantization")) not in (None, "fp8") and not model.quantization:
        raise InputError(f"the layout of vLLM's quantization {method} is not known.")
    v1 = {"1": True, "0": False}.get(given.get("env.VLLM_USE_V1", ""), release_of(version) >= (0, 8))
    large = v1 and device.usable_mib >= 70 * 1024 and "A100" not in device.name
    try:
        context = int(given.get("max_model_len") or model.max_positions)
        unchunked = max(context, 2048) if given.get("enable_chunked_prefill") is False else None
        rollout = Rollout(
            utilization=float(given.get("gpu_memory_utilization", 0.9)),
            tensor_parallel=int(given.get("tensor_parallel_size", 1)),
            pipeline_parallel=int(given.get("pipeline_parallel_size", 1)),
            data_parallel=int(given.get("data_parallel_size", 1)),
            expert_parallel=bool(given.get("enable_expert_parallel")),
            prefix_caching=given.get("enable_prefix_caching") is not False or not model.recurrent_layers,
            max_model_len=context,
            max_num_seqs=int(given.get("max_num_seqs", 1024 if large else 256)),
            max_batched_tokens=int(
                given.get("max_num_batched_tokens", unchunked or (8192 if large else 2048))
            ),
            enforce_eager=bool(given.get("enforce_eager")),
            sleep=bool(given.get("enable_sleep_mode")),
            load_format="safetensors",
            dtype="bf16" if given.get("dtype", "auto") == "auto" else dtype(given["dtype"]),
            kv_cache_dtype="fp8" if str(given.get("kv_cache_dtype")).startswith("fp8") else "auto",
            quantization="fp8" if method == "fp8" else None,
            v1_engine=v1 if release_of(version) < (0, 9, 1) else None,
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"a setting of vLLM's cannot be read: {error}") from None
    lengths = Lengths(context // 2, context - context // 2)
    # The current verl starts vLLM as a server in a process of its own, as these were.
    return Job(
        "verl", model, device, gpus, lengths, Versions(framework_named("verl").current, vllm=version), rollout
    )
