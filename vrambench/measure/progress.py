"""Following a run while it goes on, by reading what is added to its files."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vrambench.measure.layout import LOG, MARKS, trace_paths
from vrambench.measure.stages import Marks
from vrambench.measure.trace import TraceReader


@dataclass(frozen=True, slots=True)
class Progress:
    """Memory is that of the fullest device."""

    stage: str
    steps_done: int
    steps: int | None
    used_mib: int
    peak_mib: int
    capacity_mib: int
    new_log: str  # what the job has written since the last report
    ended: bool  # this is the last report


@dataclass(frozen=True, slots=True)
class Observer:
    """Who is told what happens: in sentences, and a few times a second in figures."""

    note: Callable[[str], object] = lambda _: None
    progress: Callable[[Progress], object] = lambda _: None


SILENT = Observer()


class Follower:
    """Keeps its place in each file."""

    def __init__(self, folder: Path, steps: int | None) -> None:
        self._folder, self._steps = folder, steps
        self._offsets: dict[Path, int] = {}
        self._marks = Marks()
        self._traces: dict[Path, TraceReader] = {}
        self._used_mib: dict[Path, int] = {}
        self._peak_mib = 0

    def look(self, *, ended: bool) -> Progress | None:
        """Where the run is now; None until its first sample."""
        self._marks.feed(self._new_lines(self._folder / MARKS))
        for path in trace_paths(self._folder):
            for sample in self._traces.setdefault(path, TraceReader()).feed(self._new_lines(path)):
                self._used_mib[path] = max(sample.used_mib)
                self._peak_mib = max(self._peak_mib, *sample.used_mib)
        if not self._used_mib:
            return None
        return Progress(
            stage=self._marks.stages[-1][1],
            steps_done=self._marks.last_step or 0,
            steps=self._steps,
            used_mib=max(self._used_mib.values()),
            peak_mib=self._peak_mib,
            capacity_mib=max(gpu.capacity_mib for trace in self._traces.values() for gpu in trace.gpus),
            new_log=b"".join(self._new_lines(self._folder / LOG)).decode(errors="replace"),
            ended=ended,
        )

    def _new_lines(self, path: Path) -> list[bytes]:
        with suppress(OSError), path.open("rb") as stream:
            stream.seek(self._offsets.get(path, 0))
            lines = [line for line in stream.readlines(1 << 24) if line.endswith(b"\n")]
            self._offsets[path] = self._offsets.get(path, 0) + sum(map(len, lines))
            return lines
        return []
