"""A run's stages and steps, read back from its marks."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from vrambench.measure.layout import MARKS, trace_paths
from vrambench.measure.record import RealisedLengths
from vrambench.measure.trace import read_trace
from vrambench.spec import Stage


class Span(NamedTuple):
    """One stretch of one stage, in seconds since the epoch."""

    stage: str
    start_s: float
    end_s: float


@dataclass
class Marks:
    """What the lines so far say. Until its first mark, a job is initializing."""

    stages: list[tuple[float, str]] = field(default_factory=lambda: [(0.0, Stage.INITIALIZING.value)])
    steps: dict[int, dict[str, float]] = field(default_factory=dict)
    damaged: int = 0

    @property
    def last_step(self) -> int | None:
        return max(self.steps, default=None)

    def feed(self, lines: Iterable[bytes]) -> None:
        """Take in some more lines. A damaged one is counted, not raised."""
        for line in lines:
            try:
                mark = json.loads(line)
                if "step" in mark:
                    self.steps[int(mark["step"])] = {k: _finite(v) for k, v in mark["lengths"].items()}
                elif (stage := str(mark["stage"]).encode(errors="replace").decode()) != self.stages[-1][1]:
                    # Writers may overtake each other, and a clock may be set back.
                    self.stages.append((max(_finite(mark["time_s"]), self.stages[-1][0]), stage))
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
                self.damaged += 1

    def spans(self, start_s: float, end_s: float) -> list[Span]:
        """The stages between two times, in order and with no gaps."""
        starts = [min(max(time_s, start_s), end_s) for time_s, _ in self.stages]
        ends = [*starts[1:], end_s]
        return [Span(stage, *times) for (_, stage), *times in zip(self.stages, starts, ends, strict=True)]

    def lengths(self) -> RealisedLengths | None:
        """Means of the steps' means, and the longest of their longest."""
        names = ("mean_prompt", "mean_response", "longest_prompt", "longest_response")
        seen = [[step[name] for step in self.steps.values() if name in step] for name in names]
        if not any(seen):
            return None
        prompt, response = (round(fmean(values), 1) if values else None for values in seen[:2])
        return RealisedLengths(
            prompt, response, *(int(max(values)) if values else None for values in seen[2:])
        )


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise ValueError(value)
    return float(value)


def read_marks(folder: Path) -> Marks:
    """The marks of a run. A missing file counts as damage, since the runner always makes one."""
    marks = Marks()
    try:
        with (Path(folder) / MARKS).open("rb") as lines:
            marks.feed(lines)
    except OSError:
        marks.damaged += 1
    return marks


def read_spans(folder: Path) -> list[Span]:
    """The stages of a run, from its first sample to its last."""
    whole = list(read_trace(folder, points=1)) if trace_paths(Path(folder)) else []
    return read_marks(folder).spans(whole[0].time_s, whole[0].until_s) if whole else []
