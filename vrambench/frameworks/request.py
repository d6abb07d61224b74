"""From a user's file, flags and overrides to a job."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import Any

from vrambench.catalog import study
from vrambench.catalog.devices import local_gpu_count, parse_memory_mib, resolve_device
from vrambench.catalog.models import resolve_model
from vrambench.catalog.versions import TITLES, installed_version, release_of
from vrambench.catalog.workloads import resolve_workload
from vrambench.config.documents import MAX_BYTES
from vrambench.config.options import Config, Options
from vrambench.config.settings import COMMAND_LINE, Setting, Source, setting_from
from vrambench.errors import InputError, VrambenchError
from vrambench.files.pieces import raw_pieces, taken
from vrambench.files.text import decode, display_name
from vrambench.frameworks import shown
from vrambench.frameworks.base import DEFAULT, Framework, detect, framework_named, hinted
from vrambench.frameworks.fields import model_at
from vrambench.frameworks.inputs import Inputs, JobRequest, SourcedReading
from vrambench.frameworks.refusals import refusals_of
from vrambench.frameworks.sources import builds_trainer, is_log, read_source, wandb_files
from vrambench.frameworks.unsupported import note_variables
from vrambench.memory.engines import ENGINES
from vrambench.memory.forecast import unmodelled_of
from vrambench.spec import Job, ModelShape, Versions

__all__ = ["JobRequest", "opened", "parse_overrides", "read_job", "resolve_versions"]

_MAX_GPUS = 1 << 20
_VERSION = re.compile(r"v?(\d{1,4}(?:\.\d{1,4})+[\w.+-]{0,40})", re.ASCII)


def opened(request: JobRequest) -> JobRequest:
    """The request with its file read, as a pipe allows only once: a log into `run`, else into `text`."""
    if request.run or (request.source is None and request.text is None):
        return request
    file, path = _file(request), None
    if request.text is None:
        path = Path(request.source or "")
        if str(path) != "-" and (path.is_dir() or wandb_files(path)):
            pieces, head, logged = iter(list[bytes]()), b"", True
        else:
            pieces = raw_pieces(path)
            head = taken(pieces, MAX_BYTES)
            # Nothing else is that large, but a pipe that is no log might never end.
            logged = (len(head) > MAX_BYTES and path.is_file()) or is_log(head)
    else:
        pieces, head = iter(()), request.text.encode(errors="replace")
        logged = is_log(head)
    if logged and not (path and path.suffix == ".py"):
        from vrambench.frameworks.runs import run_of

        run = run_of(chain([head], pieces), file, path)
        if not builds_trainer(head):
            return replace(request, text=None, run=run)
        # A notebook's code is the job, and its outputs are that job's log if it got as far as training.
        shows_run = (
            run.steps or run.diagnosis.outcome in ("memory_failure", "host_oom") or run.logged.kv_cache_gib
        )
        request = replace(request, run=run.beside_code(head) if shows_run else None)
    if len(head) > MAX_BYTES:
        raise InputError(
            f"{file.name} is larger than {MAX_BYTES / 1e6:.0f} MB, too large for this kind of file."
        )
    return request if path is None else replace(request, text=decode(head, file.name))


def read_job(request: JobRequest) -> SourcedReading:
    """The job that a request describes, with what was assumed and what is left out."""
    request = request if request.config else opened(request)
    reading = _read(request)
    run = request.run
    if not (reading.refusals and run and run.step_count and run.framework and request.text is None):
        return reading
    if run.diagnosis.outcome == "other_failure":  # which may be that very refusal
        return reading
    try:
        own = _read(JobRequest(run=run, model=request.model, gpu=request.gpu, gpu_memory=request.gpu_memory))
    except VrambenchError:
        return reading
    # The other checks are made before the first step ends.
    passed = frozenset(
        each for each in own.refusals if run.diagnosis.outcome == "ran" or "checkpoint" not in each
    )
    if not passed:
        return reading
    note = "The run got past a check of its framework's, so it is a fork, whose use of memory may differ."
    source = replace(run.source.extended(notes=[note]), outlived=passed)
    return _read(replace(request, run=replace(run, source=source)))


def _read(request: JobRequest) -> SourcedReading:
    inputs, assumed = _inputs(request)
    job, config = framework_named(inputs.source.framework or DEFAULT).read(inputs)
    job, limit_notes = _with_machine(_as_stored(job, inputs), request, inputs)
    reading = completed(job, config, inputs)
    assumed |= reading.assumed | limit_notes | _cut_short(job, config.options)
    notes = {f"source.{index}": note for index, note in enumerate(inputs.source.notes)}
    return replace(reading, assumed=assumed | notes, measured=inputs.run.logged if inputs.run else None)


def completed(job: Job, config: Config, inputs: Inputs) -> SourcedReading:
    """The reading of a job that a framework has read: with what its fields leave out, and its refusals."""
    source, options = inputs.source, config.options
    framework_named(job.framework).note_unsupported(job, config, source.ran)
    note_variables(job, options)
    unmodelled, savings = [*source.unmodelled, *options.unmodelled], list(options.savings)
    if source.stored:  # What it could not express is still so, until an override sets that option anew.
        anew = tuple(f"{setting.key}=" for setting in inputs.overrides)
        unmodelled += (part for part in source.stored.unmodelled if not part.startswith(anew))
        savings += (part for part in source.stored.uncounted_savings if not part.startswith(anew))
    job = replace(job, unmodelled=_once(unmodelled), uncounted_savings=_once(savings))
    kept = {f"option.{part.partition('=')[0]}": part for part in savings if part not in options.savings}
    assumed = options.assumed | kept | refusals_of(job, config, source)
    return SourcedReading(job, assumed, _once(unmodelled_of(job)), options.spelling, inputs)


def _once(sentences: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(sentences))


def resolve_versions(
    framework: str,
    named: Versions,
    fallback: Versions | None = None,
    seen: Mapping[str, shown.ShownVersion] | None = None,
    engine: str | None = None,
) -> tuple[Versions, dict[str, str]]:
    """The versions of a framework and its engine, and by dotted path a sentence on where each came from.

    Each is the one named, else the one `seen` in a log or repository, else the one installed, else the
    current one. A `fallback`, the stack that a study ran on, takes the place of what is installed.
    """
    seen = seen or {}
    found: dict[str, str] = {}
    notes = {}
    own = framework_named(framework)
    on_pypi = {framework: own.distribution or framework}

    def same_stack(library: str) -> bool:
        """This machine's engine says nothing about a job that ran with another release of the framework."""
        return (framework not in seen and library != own.built_on) or found[framework] == installed_version(
            on_pypi[framework]
        )

    def pick(library: str, title: str, version: str, why: str) -> str:
        flag = f"--{library if library in TITLES else 'framework'}-version"
        if (given := named.of(library)) is not None:
            if (match := _VERSION.fullmatch(given.strip())) is None:
                raise InputError(f"{flag} is {given!r:.60}, which is not a version; write it like {version}.")
            version, why = match[1], "as named"
        elif library in seen:
            version, why = seen[library]
        elif fallback is not None and (studied := fallback.of(library)):
            version, why = studied, "on which the study ran"
        elif (installed := installed_version(on_pypi.get(library, library))) and same_stack(library):
            version, why = installed, "as installed here"
        notes[f"versions.{library}"] = f"{title} {version}, {why}" + (
            "." if given else f"; name another with {flag}."
        )
        found[library] = version
        return version

    base = own.built_on
    older = own.release_for(named.of(base) or "")
    why = f"which goes with {TITLES.get(base)} {named.of(base)}" if older else "the current release"
    version = pick(framework, own.title, older or own.current, why)
    if own.base_versions:
        newest = next(each for since, each in own.base_versions.items() if release_of(version) >= since)
        pick(base, TITLES[base], newest, f"the newest that {own.title} {version} takes")
    if engine := engine or next(iter(own.engine_versions), None):
        pick(
            engine,
            ENGINES[engine].title,
            own.asks_for(version)[engine],
            f"which {own.title} {version} asks for",
        )
    return _versions(found), notes


def _versions(by_library: dict[str, str]) -> Versions:
    own = {each.name: by_library.get(each.name) for each in fields(Versions) if each.name != "others"}
    return Versions(
        **own, others=tuple(sorted(pair for pair in by_library.items() if pair[0] not in own)) or None
    )


def _cut_short(job: Job, options: Options) -> dict[str, str]:
    """A serving engine ends a response where the context is full, whatever the response's own cap."""
    lengths, stated = job.lengths, job.rollout.max_model_len
    context = stated or job.model.max_positions
    if ENGINES[job.rollout.engine].shares_weights or context >= lengths.max_prompt + lengths.max_response:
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
    run = request.run
    source = _source(request, overrides)
    overrides = (*_flags_as_overrides(source), *overrides)
    assumed |= {"outputs": run.superseded} if run and run.superseded else {}
    framework, stored = source.framework or DEFAULT, source.stored
    named = dict(stored.versions.items() if stored else ()) | dict(request.versions.items())
    named |= {framework: request.framework_version} if request.framework_version else {}
    seen = shown.versions_of(framework_named(framework), source, run, request.source)
    if request.runs_here:
        seen = {name: each for name, each in seen.items() if not installed_version(name)}
    if framework not in seen and (fork := framework_named(framework).fork_of(source.extended(overrides))):
        seen[framework] = shown.ShownVersion(fork[1], f"from which {fork[0]} was made")
    fallback = study.A100_STACK if request.config else None
    versions, notes = resolve_versions(framework, _versions(named), fallback, seen)
    config = framework_named(framework).configure(source.extended(overrides), versions.of(framework))
    if engine := framework_named(framework).engine_in(config):
        versions, notes = resolve_versions(framework, _versions(named), fallback, seen, engine)
    model, model_notes = _model(request, framework_named(framework), config, stored)
    is_local = request.gpu is None and request.gpu_memory is None
    memory_mib = _mib("--gpu-memory", request.gpu_memory)
    if is_local and stored:
        device, device_notes = stored.device, tuple[str, ...]()
    elif is_local and run:
        device, device_notes = shown.device_of(run)
    else:
        device, device_notes = resolve_device(request.gpu, memory_mib)
    workload = resolve_workload(request.workload) if request.workload else None
    if request.config and workload:
        from vrambench.frameworks.verl.writer import study_source

        level = study.study_job(request.config, model, device, study.DEFAULT_GPUS, workload)
        source = study_source(level)
    assumed |= {
        key: " ".join(part) for key, part in (("model", model_notes), ("device", device_notes)) if part
    }
    local = local_gpu_count() if is_local and not stored and not run else 0
    flags = (request.gpus, local, workload, bool(request.config), request.generation_only, request.model)
    return Inputs(source, model, device, versions, overrides, *flags, run), assumed | notes


def _flags_as_overrides(source: Source) -> list[Setting]:
    """`plan` prints a framework's own flags. Any other is likelier a slip, and must not be ignored."""
    if not (words := source.spare_flags):
        return []
    from vrambench.config.flags import flag_settings

    framework = framework_named(source.framework or DEFAULT)
    settings = [replace(each, place=COMMAND_LINE) for each in flag_settings(words, "")]
    strays = [word.text for word in words[:1] if not re.match("--[A-Za-z]", word.text)]
    for setting in settings:
        options = framework.configure(Source(settings=(*source.settings, setting)), framework.current).options
        if not any(
            each.place == COMMAND_LINE and key in options.defaults for key, each in options.given.items()
        ):
            strays += (word.text for word in words if setting.key in word.text.replace("-", "_"))
    if strays:
        raise InputError(
            f"{strays[0]!r:.60} is no option of this command, nor a known flag of {framework.title}, "
            f"and {source.name} is no Python script that could take it. Give overrides as KEY=VALUE."
        )
    return settings


def _on_the_study(request: JobRequest) -> tuple[JobRequest, str]:
    """The request with the study's GPU and workload wherever it names none."""
    if request.source is not None or request.text is not None:
        raise InputError("--config names one of the study's jobs; give either that or a file.")
    gpu = request.gpu or (None if request.gpu_memory else study.DEFAULT_GPU)
    workload = request.workload or study.DEFAULT_WORKLOAD
    note = f"The settings are those of RLVRAMBench's level {request.config}, on the {workload} workload."
    return replace(request, gpu=gpu, workload=workload), note


def _file(request: JobRequest) -> Source:
    """What is known of the source before it is read."""
    named = request.framework.strip().lower() if request.framework else None
    if named:
        try:
            framework_named(named)
        except InputError as error:
            raise InputError(f"--framework: {error}") from None
    name = "the text" if request.source is None else display_name(request.source)
    file = Source(named, environment=request.env, name=name, folder=Path(request.source or "-").parent)
    if request.script_flags:
        from vrambench.shell import Word

        file = replace(file, arguments=tuple(Word(str(text), 0) for text in request.script_flags))
    return replace(file, gpu=request.gpu or "", gpus=request.gpus)


def _source(request: JobRequest, overrides: tuple[Setting, ...]) -> Source:
    """The file's settings and their framework. Without a file, the overrides or a version may tell it."""
    source = _file(request)
    named = source.framework
    if request.script_flags and request.text is None and not (request.run and request.run.framework):
        raise InputError(
            f"{request.script_flags[0]!r:.60} is a script's flag, but no Python script is given."
        )
    if request.text is not None:
        source = read_source(request.text, source, overrides)
    elif request.run and request.run.framework:
        source = replace(request.run.source, spare_flags=source.arguments)
    elif request.run and not overrides:
        raise InputError(shown.no_settings(request.run))
    elif not request.describes_job:
        raise InputError("no job is given. Name a launch script or configuration, --config c2, or --model.")
    elif request.config:
        source = replace(source, framework=DEFAULT)
    elif not named:
        told = detect(Source(settings=overrides)) if overrides else None
        versioned = [name for name, _ in request.versions.items() if hinted(name) == [name]]
        source = replace(source, framework=told or next(iter(versioned), DEFAULT))
    if named and source.framework != named:
        title = framework_named(source.framework or DEFAULT).title
        raise InputError(f"--framework is {named}, but the settings are {title}'s.")
    return source


def _model(
    request: JobRequest, framework: Framework[Any], config: Config, stored: Job | None
) -> tuple[ModelShape, tuple[str, ...]]:
    if request.model:
        return resolve_model(request.model)
    if stored and not config.options.overridden(config.model_key):
        return stored.model, ()
    if request.run and (printed := shown.model_of(request.run)):
        named = config.options.given.get(config.model_key)
        if named is None or request.run.model in (None, str(named.value).strip("'\"")):
            return printed
    if described := framework.model_in(config):
        return described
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
