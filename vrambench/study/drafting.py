"""A new design, from flags, users' scripts or another design."""

from dataclasses import replace
from pathlib import Path

from vrambench.catalog import study
from vrambench.catalog.devices import local_gpu_count, resolve_device
from vrambench.errors import InputError
from vrambench.files.atomic import write_json
from vrambench.frameworks.request import resolve_versions
from vrambench.study.axes import Axes, script_jobs
from vrambench.study.design import DesignGrid, Measuring, Protocol, Replacing, Stopping, read_protocol
from vrambench.study.exports import without_private_variables
from vrambench.study.layout import AFTER_SEALING, PROTOCOL, Place, locate, refuse_in_package
from vrambench.study.matrix import Matrix, expand, slug
from vrambench.study.predicting import check_predictors

_SEEDS = (151, 152, 153)
_LEVELS = ("c2", "c3", "c4")  # on the study's GPUs, these cross the limit
_PREDICTORS = ("shipped", "donor_copy", "component_regression")
_STOPPING = Stopping(timeout_s=3600, max_unresolved_in_a_row=3)


def fresh_design(folder: Path, axes: Axes, measuring: Measuring) -> tuple[Protocol, list[str]]:
    """A design with the usual seeds, predictors and rules, and sentences on what was assumed."""
    name = slug(folder.resolve().name)[:40] or "study"
    design = Protocol(name, _SEEDS, predictors=_PREDICTORS, measuring=measuring, stopping=_STOPPING)
    notes = []
    if axes.gpu is None and not local_gpu_count():
        axes = replace(axes, gpu=study.DEFAULT_GPU)
        notes.append(f"There is no GPU here, so the design is for the {axes.gpu}; name another with --gpu.")
    if axes.scripts:
        design = replace(design, jobs=tuple(script_jobs(axes, measuring, notes)))
    else:
        design = replace(design, grid=_grid(axes, notes))
    return design, list(dict.fromkeys(notes))


def copied_design(source: Place, axes: Axes, notes: list[str] | None = None) -> Protocol:
    """Another study's design alone. The copy of an imported one is the user's own, with our rules."""
    if axes != Axes():
        raise InputError(
            "--from copies a design's jobs as they are. Give either that, or scripts and a grid."
        )
    design = read_protocol(locate(source) / PROTOCOL)
    notes = [] if notes is None else notes
    design = replace(design, jobs=tuple(without_private_variables(job, notes) for job in design.jobs))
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


def _grid(axes: Axes, notes: list[str]) -> DesignGrid:
    if axes.overrides or axes.variables:
        raise InputError("overrides and --env change a script, and none is named. Name one before them.")
    device, device_notes = resolve_device(axes.gpu)
    versions, version_notes = resolve_versions("verl", axes.versions)
    notes += [*device_notes, *version_notes.values()]
    here = 0 if axes.gpu else local_gpu_count()
    return DesignGrid(
        axes.models or (study.DEFAULT_MODEL,),
        axes.workloads or (study.DEFAULT_WORKLOAD,),
        axes.levels or _LEVELS,
        axes.gpus or (min(here or study.DEFAULT_GPUS, study.DEFAULT_GPUS),),
        axes.gpu or device.name,
        versions,
    )
