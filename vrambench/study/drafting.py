"""A new design, from flags, users' scripts or another design."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from vrambench.catalog import study
from vrambench.catalog.devices import local_gpu_count, resolve_device
from vrambench.catalog.versions import resolve_versions
from vrambench.errors import InputError
from vrambench.files.atomic import write_json
from vrambench.frameworks.inputs import JobRequest
from vrambench.frameworks.launch import launch_of
from vrambench.frameworks.request import read_job
from vrambench.measure.secrets import hide, secret_values
from vrambench.spec import Reading, Versions
from vrambench.study.design import Grid, NamedJob, Protocol, Replacing, Stopping, read_protocol
from vrambench.study.layout import AFTER_SEALING, PROTOCOL, Place, locate, refuse_in_package
from vrambench.study.matrix import Matrix, expand, short_names, slug
from vrambench.study.predicting import check_predictors

_SEEDS = (151, 152, 153)
_LEVELS = ("c2", "c3", "c4")  # on the study's GPUs, these cross the limit
_PREDICTORS = ("shipped", "donor_copy", "component_regression")
_STOPPING = Stopping(timeout_s=3600, max_unresolved_in_a_row=3)
# Which GPUs and programs a run gets is for the machine that runs it to say.
_OF_THE_MACHINE = re.compile(r"\w+_VISIBLE_DEVICES|PATH|HOME")


@dataclass(frozen=True, slots=True)
class Axes:
    """What the user wants to vary. An empty axis is left at its default, or as the script has it."""

    scripts: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    models: tuple[str, ...] = ()
    workloads: tuple[str, ...] = ()
    levels: tuple[str, ...] = ()
    gpus: tuple[int, ...] = ()
    gpu: str | None = None
    versions: Versions = field(default_factory=Versions)


def fresh_design(folder: Path, axes: Axes) -> tuple[Protocol, list[str]]:
    """A design with the usual seeds, predictors and rules, and sentences on what was assumed."""
    name = slug(folder.resolve().name)[:40] or "study"
    design = Protocol(name, _SEEDS, predictors=_PREDICTORS, stopping=_STOPPING)
    notes = []
    if axes.gpu is None and not local_gpu_count():
        axes = replace(axes, gpu=study.DEFAULT_GPU)
        notes.append(f"There is no GPU here, so the design is for the {axes.gpu}; name another with --gpu.")
    if axes.scripts:
        design = replace(design, jobs=tuple(_script_jobs(axes, notes)))
    else:
        design = replace(design, grid=_grid(axes, notes))
    return design, list(dict.fromkeys(notes))


def copied_design(source: Place, axes: Axes) -> Protocol:
    """Another study's design alone. The copy of an imported one is the user's own, with our rules."""
    if axes != Axes():
        raise InputError(
            "--from copies a design's jobs as they are. Give either that, or scripts and a grid."
        )
    design = read_protocol(locate(source) / PROTOCOL)
    if design.imported is None:
        return design
    return replace(
        design,
        description=f"A repeat of the RLVRAMBench study {design.imported.study}. {design.description}",
        imported=None,
        predictors=_PREDICTORS,
        stopping=_STOPPING,
        replacing=Replacing(),
        arm_order={},
    )


def write_design(folder: Path, protocol: Protocol) -> Matrix:
    """Check a design and store it. Nothing is overwritten."""
    refuse_in_package(folder)
    for name in (PROTOCOL, *AFTER_SEALING):
        if (folder / name).exists():
            raise InputError(f"{folder / name} exists, and is not overwritten. Give another folder.")
    document, matrix = protocol.to_dict(), expand(protocol)
    check_predictors(protocol.predictors)
    write_json(folder / PROTOCOL, document)
    return matrix


def _grid(axes: Axes, notes: list[str]) -> Grid:
    if axes.overrides or axes.variables:
        raise InputError("overrides and --env change a script, and none is named. Name one before them.")
    device, device_notes = resolve_device(axes.gpu)
    versions, version_notes = resolve_versions("verl", axes.versions)
    notes += [*device_notes, *version_notes.values()]
    here = 0 if axes.gpu else local_gpu_count()
    return Grid(
        axes.models or (study.DEFAULT_MODEL,),
        axes.workloads or (study.DEFAULT_WORKLOAD,),
        axes.levels or _LEVELS,
        axes.gpus or (min(here or study.DEFAULT_GPUS, study.DEFAULT_GPUS),),
        axes.gpu or device.name,
        versions,
    )


def _script_jobs(axes: Axes, notes: list[str]) -> Iterator[NamedJob]:
    if axes.levels:
        raise InputError("--config names the RLVRAMBench launcher's settings; give either that or scripts.")
    scripts, models = _script_names(axes.scripts), short_names(list(axes.models))
    versions = axes.versions
    base = JobRequest(
        overrides=axes.overrides,
        env=axes.variables,
        gpu=axes.gpu,
        verl_version=versions.verl,
        trl_version=versions.trl,
        vllm_version=versions.vllm,
    )
    for script, model, workload, gpus in product(
        scripts, axes.models or (None,), axes.workloads or (None,), axes.gpus or (None,)
    ):
        reading = read_job(replace(base, source=script, model=model, workload=workload, gpus=gpus))
        notes += (f"{script}: not modelled: {option}" for option in reading.unmodelled)
        notes += (f"{script}: {why}" for key, why in reading.assumed.items() if key.startswith("refused."))
        parts = (scripts[script], model and models[model], workload and reading.job.lengths.workload)
        named = NamedJob("-".join(filter(None, parts)), reading.job, f"{gpus}gpu" if axes.gpus[1:] else None)
        yield _with_launch(named, reading, script, notes)


def _script_names(scripts: Sequence[str]) -> dict[str, str]:
    names = {script: slug(Path(script).stem)[:40] or "job" for script in scripts}
    if len(set(names.values())) == len(names):
        return names
    return {script: f"{name}-{number}" for number, (script, name) in enumerate(names.items(), 1)}


def _with_launch(named: NamedJob, reading: Reading, script: str, notes: list[str]) -> NamedJob:
    """A design is published, so it keeps no secret. TRL jobs are run by our own script."""
    launch = launch_of(reading)
    secrets = secret_values(launch.environment, launch.command)
    variables = {
        name: value
        for name, value in launch.environment.items()
        if hide(value, secrets) == value and not _OF_THE_MACHINE.fullmatch(name)
    }
    if left := sorted(launch.environment.keys() - variables.keys()):
        notes.append(f"{script}: {', '.join(left)} stay out of the design. Export them where you run it.")
    if reading.job.framework != "verl":
        return replace(named, variables=variables or None)
    for word in launch.command:
        if hide(word, secrets) != word:
            raise InputError(f"{script}: {hide(word, secrets)} holds a secret. Export it as a variable.")
    notes += (f"{script}: {sentence} Set it with --env or an override." for sentence in launch.unknown)
    return replace(named, command=launch.command, variables=variables or None)
