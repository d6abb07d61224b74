"""The outcome columns of a run table, as runs."""

import re
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from vrambench.dataset import cells as parse
from vrambench.dataset.columns import KNOWN_COLUMNS, classify
from vrambench.dataset.model import Configuration, Dataset, assemble, default_case_id, short_id
from vrambench.dataset.run_table import at, open_run_table
from vrambench.dataset.settings import read_settings
from vrambench.errors import InputError, suggest
from vrambench.files.tables import snake_case
from vrambench.frameworks.verl.behaviour import VERL_TIMERS
from vrambench.spec import Job, Run, Stage, State

_STAGES = {stage.value: stage for stage in Stage} | VERL_TIMERS  # the MI250X runs use verl's names
_STAGE_COLUMN = re.compile(r"peak_(\w+)_mib")
_READ = {
    *KNOWN_COLUMNS,
    *("run_id", "configuration_id", "configuration_level", "panel", "study", "condition", ""),
    *("seed", "training_seed", "state", "observed_state", "failure_kind", "terminal_stage"),
    *("observed_peak_mib", "elapsed_seconds"),
}
# The decision runs validated and saved a checkpoint, which their table does not say.
_LAUNCHER: dict[str, dict[str, Any]] = {
    "decision": {"schedule.validation": True, "schedule.checkpoint": True}
}


def stage_named(name: str) -> Stage | None:
    """The stage that a table's name stands for; `None` for the time between stages."""
    return _STAGES.get(snake_case(name))


def read_run(row: Mapping[str, str], of: Configuration, peaks_mib: Mapping[str, float]) -> Run:
    """A run of a configuration, from its outcome cells and its peaks by the table's stage names."""
    if not row.get("run_id"):
        raise InputError("run_id is blank. Give every run an id.")
    state = _state(row.get("state", row.get("observed_state", "")))
    kind = row.get("failure_kind", "")
    stages = {stage: peak for name, peak in peaks_mib.items() if (stage := stage_named(name))}
    completed = state in (State.WITHIN_MARGIN, State.ABOVE_MARGIN)
    return Run(
        run_id=row["run_id"],
        job=of.job,
        state=state,
        study=of.study,
        configuration_id=of.id,
        seed=parse.whole(row.get("seed", row.get("training_seed", "")), "seed"),
        observed_peak_mib=parse.mebibytes(row.get("observed_peak_mib", ""), "observed_peak_mib"),
        stage_peaks_mib={stage: stages[stage] for stage in Stage if stage in stages},
        failure_kind=None if parse.is_blank(kind) else kind,
        terminal_stage=None if completed else stage_named(row.get("terminal_stage", "")),
        elapsed_seconds=parse.number(row.get("elapsed_seconds", ""), "elapsed_seconds"),
        panel=of.panel,
        condition=of.condition,
        other_peaks_mib={name: peak for name, peak in peaks_mib.items() if stage_named(name) is None},
        details={
            column: cell
            for column, cell in row.items()
            if cell and column not in _READ and not _STAGE_COLUMN.fullmatch(column)
        },
    )


def read_panel(source: str | PathLike[str]) -> Dataset:
    """The measured runs of a run table, grouped into configurations and labelled."""
    table = open_run_table(source).require("run_id")
    if "observed_state" not in table.columns:
        table.require("state")
    stage_columns = [match for column in table.columns if (match := _STAGE_COLUMN.fullmatch(column))]
    runs = []
    described: dict[str, Configuration] = {}
    for place, row in table.records():
        with at(place):
            configuration = _configuration(row, Path(source).stem)
            peaks = {match[1]: parse.mebibytes(row[match[0]], match[0]) for match in stage_columns}
            measured = {name: peak for name, peak in peaks.items() if peak is not None}
            runs.append(read_run(row, configuration, measured))
        described.setdefault(configuration.id, configuration)
    with at(table.name):
        return assemble(runs, described.values())


def _state(cell: str) -> State:
    name = "unresolved" if parse.is_blank(cell) else snake_case(cell)
    if name not in tuple(State):
        raise InputError(f"the state is {cell!r:.40}.{suggest(name, State)} Use one of {', '.join(State)}.")
    return State(name)


def _configuration(row: Mapping[str, str], panel: str) -> Configuration:
    study, condition = row.get("panel") or row.get("study") or panel, row.get("condition", "")
    kinds = classify(tuple(row))
    read = {
        index
        for kind in (kinds.settings, kinds.options, kinds.fields)
        for ats in kind.values()
        for index in ats
    }
    settings = {column: cell for index, (column, cell) in enumerate(row.items()) if index in read}
    reading = read_settings(row, _LAUNCHER.get(study, {}))
    if reading.unmodelled:
        raise InputError(
            f"{reading.unmodelled[0]} A measured run needs its whole job. If this does not affect memory, "
            "put note_ before the column's name."
        )
    level = row.get("configuration_level", "")
    return Configuration(
        id=row.get("configuration_id") or short_id("cfg", study, condition, level, *_identity(reading.job)),
        job=reading.job,
        study=study,
        panel=panel,
        condition=condition,
        level=level,
        case_id=default_case_id(reading.job),
        assumed=reading.assumed,
        settings=settings,
    )


def _identity(job: Job) -> tuple[object, ...]:
    """The job by the names in its table, so that a correction to the catalog changes no id."""
    model = type(job.model)("", "", 0, 0, 0, 0, 0, 0, 0, False, 0)
    device = replace(job.device, name="", usable_mib=0)
    return job.model.name, job.device.name, replace(job, model=model, device=device).id
