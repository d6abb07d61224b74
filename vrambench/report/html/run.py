"""The page for a measured run."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vrambench.errors import InputError, first_few
from vrambench.files.schema import check
from vrambench.fitting.profiles import chosen_name, constants_for, load_profile
from vrambench.measure.layout import RECORD
from vrambench.measure.record import Record
from vrambench.measure.store import StoredRun, find_runs
from vrambench.memory.forecast import forecast
from vrambench.report.html.page import Page
from vrambench.report.html.text import TONES, gib, label, settings_of
from vrambench.report.html.trace_chart import Overlay, stage_keys, trace_chart
from vrambench.report.html.traces import MOST_SPANS, read_views
from vrambench.report.words import RUN_VERDICTS, describe_job
from vrambench.spec import State

REHEARSAL = (
    "CPU rehearsal: this is no GPU measurement. The figures are host memory, and say nothing about a GPU."
)


class StageRow(NamedTuple):
    """`cut_short` marks the stage in which the run ended: its peak is not what it needed."""

    name: str
    seconds: float
    measured_mib: int | None
    forecast_mib: float | None
    cut_short: bool


def folder_page(place: Path, profile: str | None = None) -> Page:
    """The page for a run's folder or `run.json`; for a folder of attempts at one run, for the latest."""
    runs = find_runs([place])
    if not runs:
        raise InputError(f"{place} is neither a run nor a study: it holds no {RECORD} and no protocol.json.")
    if len({stored.record.request_id for stored in runs}) > 1:
        folders = first_few(stored.folder for stored in runs)
        raise InputError(f"{place} holds {len(runs)} runs, and a page shows one. Name it: {folders}.")
    latest = runs[-1]
    notices = [f"This is the latest of {len(runs)} attempts: {latest.folder}."] * (len(runs) > 1)
    notices += ["The run is still going: this is what it has recorded so far."] * latest.running
    return run_page(latest.record, latest, profile, notices)


def record_page(document: Any, name: str, profile: str | None = None) -> Page:
    """The page for a record that is not in its folder, such as the output of `measure --json`."""
    check(document, "run", name)
    return run_page(Record.from_dict(document, name), None, profile, [])


def run_page(record: Record, stored: StoredRun | None, profile: str | None, notices: list[str]) -> Page:
    """The forecast is made now, for the job as it ran."""
    views = read_views(stored.folder) if stored else []
    run = None if record.rehearsal else record.to_run()
    expected = forecast(run.job, constants_for(profile)) if run else None
    capacity_mib = (
        None if record.rehearsal else min((gpu.capacity_mib for gpu in record.devices), default=None)
    )
    names = dict.fromkeys([*record.stages, *(span.stage for view in views[:1] for span in view.spans)])
    overlay = Overlay(stage_keys(list(names)), capacity_mib, record.margin_mib, expected)
    charts = [trace_chart(f"trace{place}", view, overlay) for place, view in enumerate(views)]
    completed = record.state in (State.WITHIN_MARGIN, State.ABOVE_MARGIN)
    words, tone = RUN_VERDICTS[record.state][0], TONES[record.state]
    if record.rehearsal:
        words, tone = f"The rehearsal {'completed' if completed else 'did not complete'}", "none"
    fitted_to = load_profile(chosen).runs if expected and (chosen := chosen_name(profile)) is not None else ()
    peaks = {stage.value: part.peak_mib for stage, part in expected.stages.items()} if expected else {}
    values = {
        "record": record,
        "completed": completed,
        "words": words,
        "tone": tone,
        "notices": [*[REHEARSAL] * record.rehearsal, *notices],
        "sentences": list(_sentences(record, capacity_mib, completed)),
        "forecast": expected,
        "fitted": any(each.run_id == record.run_id for each in fitted_to),
        "overlay": overlay,
        "views": list(zip(views, charts, strict=True)),
        "most_spans": MOST_SPANS,
        "stages": [
            StageRow(name, part.seconds, part.peak_mib, peaks.get(name), name == record.terminal_stage)
            for name, part in record.stages.items()
        ],
        "device_peaks": _device_peaks(record),
        "command": shlex.join(record.command),
        "settings": _environment(record) | (settings_of(record.job) if record.job else {}),
    }
    subject = describe_job(record.job) if record.job else label(shlex.join(record.command), 90)
    return Page("run", f"CPU rehearsal of {subject}" if record.rehearsal else subject, values)


def _sentences(record: Record, capacity_mib: int | None, completed: bool) -> Iterator[str]:
    if record.failure_kind:
        yield f"It ended in {record.terminal_stage} ({record.failure_kind}). {record.reason or ''}"
    if record.observed_peak_mib is not None and capacity_mib:
        stage = next(
            (name for name, part in record.stages.items() if part.peak_mib == record.observed_peak_mib), ""
        )
        peak = f"The peak was {gib(record.observed_peak_mib)} GiB of {gib(capacity_mib)}"
        where = f", in {stage}." if stage and len(record.stages) > 1 else "."
        yield peak + where + ("" if completed else " That is as far as it got, not what it needed.")


def _device_peaks(record: Record) -> list[int | None]:
    by_stage = [dict(enumerate(stage.device_peaks_mib)) for stage in record.stages.values()]
    return [
        max((mib for peaks in by_stage if (mib := peaks.get(place)) is not None), default=None)
        for place in range(len(record.devices))
    ]


def _environment(record: Record) -> dict[str, list[tuple[str, str]]]:
    machine = record.environment
    run = {
        "id": record.run_id,
        "attempt": record.attempt,
        "seed": record.seed,
        "started": record.started_at,
        "ended": record.ended_at,
        "exit code": record.exit_code,
        "data": record.data,
        "weights": "random" if record.random_weights else None,
    }
    host = {"hostname": machine.hostname, "platform": machine.platform, "python": machine.python}
    parts: dict[str, dict[str, Any]] = {
        "run": run,
        "machine": host | machine.drivers | machine.libraries,
        "variables": machine.variables,
    }
    return {
        name: [(key, str(value)) for key, value in part.items() if value is not None]
        for name, part in parts.items()
    }
