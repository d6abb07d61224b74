"""From a user's file, flags and overrides to a job."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from vrambench.catalog import study
from vrambench.catalog.devices import local_gpu_count, parse_memory_mib, resolve_device
from vrambench.catalog.models import resolve_model
from vrambench.catalog.versions import TITLES, resolve_versions
from vrambench.catalog.workloads import resolve_workload
from vrambench.config.documents import MAX_BYTES
from vrambench.config.options import Options
from vrambench.config.settings import COMMAND_LINE, Framework, Setting, Source, setting_from
from vrambench.errors import InputError
from vrambench.files.text import display_name, read_text
from vrambench.frameworks.dialects import dialect_of
from vrambench.frameworks.environment import name_variables
from vrambench.frameworks.fields import model_at
from vrambench.frameworks.inputs import Inputs, JobRequest, SourcedReading
from vrambench.frameworks.refusals.table import refusals_of
from vrambench.frameworks.sources import framework_of, read_source
from vrambench.spec import Job, ModelShape, Reading, Versions

__all__ = ["JobRequest", "parse_overrides", "read_job"]

_MAX_GPUS = 1 << 20


def read_job(request: JobRequest) -> Reading:
    """The job that a request describes, with what was assumed and what is left out."""
    inputs, assumed = _inputs(request)
    framework = inputs.source.framework or "verl"
    dialect = dialect_of(framework)
    job, config = dialect.read(inputs)
    machine, limit_notes = _with_machine(_as_stored(job, inputs), request, inputs)
    dialect.name_leftovers(replace(job, host_memory_mib=machine.host_memory_mib), config, inputs.source.ran)
    name_variables(machine, config.options)
    assumed |= config.options.assumed | limit_notes | _cut_short(job, config.options)
    assumed |= {f"source.{index}": note for index, note in enumerate(inputs.source.notes)}
    assumed |= refusals_of(job, config.options, inputs.source)
    critic = job.trainer and job.trainer.critic and job.trainer.critic.model
    left_out = (*inputs.source.unmodelled, *config.options.unmodelled, *job.model.unmodelled)
    unmodelled = tuple(dict.fromkeys((*left_out, *(critic.unmodelled if critic else ()))))
    return SourcedReading(machine, assumed, unmodelled, config.options.spelling, inputs)


def _cut_short(job: Job, options: Options) -> dict[str, str]:
    """vLLM ends a response where the context is full, whatever the response's own cap."""
    lengths, stated = job.lengths, job.rollout.max_model_len
    context = stated or job.model.max_positions
    if job.rollout.engine != "vllm" or context >= lengths.max_prompt + lengths.max_response:
        return {}
    key = options.spelling.get("rollout.max_model_len", "max_model_len")
    limit = f"{key}={stated}" if stated else f"The model's limit of {context:,} positions"
    return {
        "lengths.cut_short": f"{limit} cuts responses short: the longest prompt leaves room for "
        f"{max(0, context - lengths.max_prompt):,} of their {lengths.max_response:,} tokens."
    }


def parse_overrides(overrides: Iterable[str]) -> tuple[Setting, ...]:
    """The settings in `KEY=VALUE` arguments."""
    settings = []
    for text in overrides:
        setting = setting_from(text.strip(), COMMAND_LINE)
        if setting is None:
            raise InputError(f"{text!r:.80} is not an override; write KEY=VALUE, with no space around the =.")
        if re.fullmatch(r"[A-Z][A-Z0-9_]*", setting.key):
            raise InputError(f"{setting.key} looks like a script's variable; set it with --env {text:.80}.")
        settings.append(setting)
    return tuple(settings)


def _inputs(request: JobRequest) -> tuple[Inputs, dict[str, str]]:
    if request.gpus is not None and not 1 <= request.gpus <= _MAX_GPUS:
        raise InputError(f"--gpus is {request.gpus}; it must be between 1 and {_MAX_GPUS:,}.")
    overrides = parse_overrides(request.overrides)
    assumed: dict[str, str] = {}
    if request.config:
        request, assumed["config"] = _on_the_study(request)
    source = _source(request, overrides)
    framework = _framework(request, source, overrides)
    source = replace(source, framework=framework)
    stored = source.stored
    before = stored.versions if stored else Versions()
    named = Versions(
        request.verl_version or before.verl,
        request.trl_version or before.trl,
        request.vllm_version or before.vllm,
    )
    versions, notes = resolve_versions(framework, named, study.A100_STACK if request.config else None)
    config = dialect_of(framework).config_of(source, overrides, getattr(versions, framework))
    model, model_notes = _model(request, config, stored)
    is_local = request.gpu is None and request.gpu_memory is None
    memory_mib = _mib("--gpu-memory", request.gpu_memory)
    device, device_notes = (
        (stored.device, ()) if stored and is_local else resolve_device(request.gpu, memory_mib)
    )
    workload = resolve_workload(request.workload) if request.workload else None
    if request.config and workload:
        from vrambench.frameworks.verl.study import study_source

        level = study.study_job(request.config, model, device, study.DEFAULT_GPUS, workload)
        source = study_source(level)
    assumed |= {
        key: " ".join(part) for key, part in (("model", model_notes), ("device", device_notes)) if part
    }
    local = local_gpu_count() if is_local and not stored else 0
    flags = (request.gpus, local, workload, bool(request.config), request.generation_only, request.model)
    return Inputs(source, model, device, versions, overrides, *flags), assumed | notes


def _on_the_study(request: JobRequest) -> tuple[JobRequest, str]:
    """The request with the study's GPU and workload wherever it names none."""
    if request.source is not None or request.text is not None:
        raise InputError("--config names one of the study's jobs; give either that or a file.")
    gpu = request.gpu or (None if request.gpu_memory else study.DEFAULT_GPU)
    workload = request.workload or study.DEFAULT_WORKLOAD
    note = f"The settings are those of RLVRAMBench's level {request.config}, on the {workload} workload."
    return replace(request, gpu=gpu, workload=workload), note


def _source(request: JobRequest, overrides: tuple[Setting, ...]) -> Source:
    if request.text is not None:
        name = "the text" if request.source is None else display_name(request.source)
        return read_source(request.text, name, request.env, Path(request.source or "-").parent, overrides)
    if request.source is not None:
        text = read_text(request.source, MAX_BYTES)
        return read_source(
            text, display_name(request.source), request.env, Path(request.source).parent, overrides
        )
    if not request.describes_job:
        raise InputError("no job is given. Name a launch script or configuration, --config c2, or --model.")
    return Source("verl" if request.config else None, environment=request.env)


def _framework(request: JobRequest, source: Source, overrides: tuple[Setting, ...]) -> Framework:
    named = request.framework and request.framework.strip().lower()
    if named and named not in ("verl", "trl"):
        raise InputError(f"--framework is {request.framework!r:.40}; it must be verl or trl.")
    if named and source.framework not in (None, named):
        raise InputError(f"--framework is {named}, but the settings are {TITLES[source.framework or '']}'s.")
    by_version = "trl" if request.trl_version and not request.verl_version else None
    return "trl" if (source.framework or named or framework_of(overrides) or by_version) == "trl" else "verl"


def _model(request: JobRequest, config: Any, stored: Job | None) -> tuple[ModelShape, tuple[str, ...]]:
    if request.model:
        return resolve_model(request.model)
    if stored and not config.options.overridden(config.model_key):
        return stored.model, ()
    if config.options.has(config.model_key):
        return model_at(config.options, config.model_key)
    if request.config:
        model, _ = resolve_model(study.DEFAULT_MODEL)
        return model, (f"The model is the study's {model.name}; name another with --model.",)
    raise InputError(f"no model is named. Give --model, or set {config.model_key}.")


def _mib(flag: str, size: str | int | None, gib_below: float = 1024) -> int | None:
    if not isinstance(size, str):
        return size
    try:
        return parse_memory_mib(size, gib_below=gib_below)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None


def _as_stored(job: Job, inputs: Inputs) -> Job:
    """What a stored job says and no option of its framework does."""
    if (stored := inputs.source.stored) is None:
        return job
    kept = {name: getattr(stored, name) for name in ("host_memory_mib", "already_used_mib", "margin_mib")}
    if inputs.workload is None:
        kept |= {"lengths.workload": stored.lengths.workload, "lengths.profile": stored.lengths.profile}
    return job.changed(kept)


def _with_machine(job: Job, request: JobRequest, inputs: Inputs) -> tuple[Job, dict[str, str]]:
    """A bare number is GiB for a host's memory, unless it is too large for that, and MiB for the others."""
    sizes = {
        "host_memory_mib": _mib("--host-memory", request.host_memory, 16384),
        "already_used_mib": _mib("--already-used", request.already_used, 0),
        "margin_mib": _mib("--margin", request.margin, 0),
    }
    notes = {}
    if request.host_memory is None and (limit := inputs.source.host_limit):
        gpus = (request.gpus is None and limit.gpus) or job.gpus // job.nodes
        sizes["host_memory_mib"] = mib = limit.mib * (gpus if limit.per_gpu else 1)
        notes["host_memory_mib"] = (
            f"A node gives the job {mib / 1024:,.0f} GiB, by {limit.origin}; --host-memory wins over that."
        )
    return job.changed({name: size for name, size in sizes.items() if size is not None}), notes
