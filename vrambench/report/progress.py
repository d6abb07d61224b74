"""A measurement while it runs, on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.live import Live
from rich.text import Text

from vrambench.measure.progress import Observer, Progress
from vrambench.report.console import console, printable
from vrambench.spec.forecast import gib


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

    def say(text: str) -> None:
        out.print(printable(text), soft_wrap=True)

    def note(text: str) -> None:
        nonlocal shown
        shown = None
        say(text)

    def show(progress: Progress) -> None:
        nonlocal shown
        if show_log and progress.new_log:
            say("\n".join(Text.from_ansi(progress.new_log).plain.splitlines()))
        if progress.ended:
            live.stop()
        elif out.is_terminal:
            live.start()
            live.update(Text(progress_line(progress)), refresh=True)
        elif shown != (progress.stage, progress.steps_done):
            shown = (progress.stage, progress.steps_done)
            say(progress_line(progress))

    try:
        yield Observer(note, show)
    finally:
        live.stop()
