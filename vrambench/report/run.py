"""Measurements in the terminal: before, during and after a run."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.live import Live
from rich.table import Table
from rich.text import Text

from vrambench.frameworks.launching.launcher import Launch
from vrambench.measure import preflight
from vrambench.measure.layout import LOG, RECORD
from vrambench.measure.progress import Observer, Progress
from vrambench.measure.record import Record
from vrambench.measure.request import Request
from vrambench.measure.slurm import Slurm
from vrambench.measure.store import StoredRun
from vrambench.report.console import console, figure_table, in_gib, print_list, printable, say
from vrambench.report.forecast import print_forecast
from vrambench.report.words import RUN_VERDICTS
from vrambench.spec.forecast import gib

_REHEARSAL = "CPU rehearsal: the figures are host memory, and say nothing about a GPU."


def print_run(stored: StoredRun) -> None:
    """The verdict, the peak of each stage, and where the evidence is."""
    record, out = stored.record, console()
    verdict, style = RUN_VERDICTS[record.state]
    cause = f" ({record.failure_kind}, in {record.terminal_stage})" if record.failure_kind else ""
    if record.observed_peak_mib is not None:
        capacity_mib = min(gpu.capacity_mib for gpu in record.devices)
        until = " before it ended" if record.failure_kind else ""
        cause += f": peak {in_gib(record.observed_peak_mib)} of {in_gib(capacity_mib)} GiB{until}"
    out.print(Text.assemble((verdict, style), printable(cause)), soft_wrap=True)
    evidence = record.evidence and f"  {record.evidence}"
    for line in filter(None, (_REHEARSAL if record.rehearsal else None, record.reason, evidence)):
        say(line)
    if record.stages:
        out.print(_stage_table(record))
    say(_facts(record))
    for warning in (*record.warnings, *record.caveats):
        say(f"Warning: {warning}")
    say(f"Record: {stored.folder / RECORD}")
    if record.evidence:
        say(f"For the cause: vrambench diagnose {shlex.quote(str(stored.folder / LOG))}")


def _stage_table(record: Record) -> Table:
    table = figure_table("", ("Stage", "Peak GiB", "On device", "Seconds"), ())
    for name, stage in record.stages.items():
        peak, device = "not sampled", ""
        if stage.peak_mib is not None:
            gpu = record.devices[stage.device_peaks_mib.index(stage.peak_mib)]
            node = f"node {gpu.node}, " if record.nodes > 1 else ""
            peak, device = in_gib(stage.peak_mib), "host" if record.rehearsal else f"{node}GPU {gpu.index}"
        table.add_row(Text(printable(name)), peak, device, f"{stage.seconds:,.2f}")
    return table


def _facts(record: Record) -> str:
    facts = [f"{record.samples:,} samples, one every {record.interval_ms:g} ms."]
    if record.steps:
        facts.append(f"{record.last_step or 0} of {record.steps} steps done.")
    if record.host_peak_mib is not None and not record.rehearsal:
        facts.append(f"Host memory peaked at {in_gib(record.host_peak_mib)} GiB.")
    if (lengths := record.lengths) and lengths.mean_prompt and lengths.mean_response:
        facts.append(
            f"Mean tokens: prompt {lengths.mean_prompt:,.0f}, response {lengths.mean_response:,.0f}."
        )
    return " ".join(facts)


def print_runs(runs: Sequence[StoredRun]) -> None:
    """One line for each run."""
    table = figure_table("", ("Run", "State", "Peak GiB", "Failure"), ())
    for stored in runs:
        record = stored.record
        peak = in_gib(record.observed_peak_mib)
        state = Text(record.state.value, RUN_VERDICTS[record.state][1])
        table.add_row(Text(printable(str(stored.folder))), state, peak, Text(record.failure_kind or ""))
    console().print(table)
    if any(stored.record.rehearsal for stored in runs):
        console().print(_REHEARSAL)


def dry_runs(requests: Sequence[Request], slurm: Slurm | None, *, quiet: bool) -> list[dict[str, Any]]:
    """Print what each request would run, unless `quiet`, and give the same as JSON values."""
    previews = [preflight.preview(each, slurm.sbatch_options(each) if slurm else None) for each in requests]
    for planned in () if quiet else previews:
        print_preview(planned)
    return [planned.to_dict() for planned in previews]


def print_preview(preview: preflight.Preview) -> None:
    """What would run, what is forecast for it, and what it still needs."""
    out = console()
    say(f"Would measure into {preview.folder}:", "bold")
    if preview.sbatch:
        options = (f"--{name}={value}" if value else f"--{name}" for name, value in preview.sbatch.items())
        say(f"# under sbatch {shlex.join(options)}")
    say(_shell_lines(preview.launch) + "\n")
    if preview.forecast:
        print_forecast(preview.forecast)
    print_list("Before it can run", preview.missing, out, "yellow")
    print_list("Warnings", (str(problem) for problem in preview.problems if not problem.stops), out)
    if not preview.missing:
        later = " The node checks its own GPUs, driver and memory." if preview.sbatch else ""
        out.print(f"\nNo check found anything that would stop the launch.{later}", soft_wrap=True)


def _shell_lines(launch: Launch) -> str:
    """A command as a shell would take it, with an option on each line."""
    settings = [
        f"{name}={shlex.quote(value)}" for name, value in launch.variables.items() if value is not None
    ]
    words = [shlex.quote(word) for word in launch.command]
    options = next((at for at, word in enumerate(launch.command) if "=" in word), len(words))
    lines = [" ".join(settings), " ".join(words[:options]), *words[options:]]
    return " \\\n  ".join(filter(None, lines))


def progress_line(progress: Progress) -> str:
    """Stage, step, and current and peak memory."""
    parts = [printable(progress.stage)]
    if progress.steps:
        parts.append(f"step {min(progress.steps_done + 1, progress.steps)}/{progress.steps}")
    now, peak, capacity = map(gib, (progress.used_mib, progress.peak_mib, progress.capacity_mib))
    return "  ".join([*parts, f"now {now} GiB", f"peak {peak} of {capacity} GiB"])


@contextmanager
def live_progress(*, show_log: bool = False) -> Iterator[Observer]:
    """One line that changes in a terminal; in a file or a pipe, a line for each stage."""
    out = console(stderr=True)
    live = Live(console=out, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False)
    shown: tuple[str, int] | None = None

    def note(text: str) -> None:
        nonlocal shown
        shown = None
        out.print(printable(text), soft_wrap=True)

    def show(progress: Progress) -> None:
        nonlocal shown
        if show_log and progress.new_log:
            out.print("\n".join(Text.from_ansi(progress.new_log).plain.splitlines()), soft_wrap=True)
        if progress.ended:
            live.stop()
        elif out.is_terminal:
            live.start()
            live.update(Text(progress_line(progress)), refresh=True)
        elif shown != (progress.stage, progress.steps_done):
            shown = (progress.stage, progress.steps_done)
            out.print(progress_line(progress), soft_wrap=True)

    try:
        yield Observer(note, show)
    finally:
        live.stop()
