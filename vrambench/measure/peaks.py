"""One pass over a run's traces: the peaks of each device in each stage, and whether they can be trusted."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from pathlib import Path

from vrambench.measure.gpus.base import Gpu
from vrambench.measure.layout import trace_paths
from vrambench.measure.record import StageRecord
from vrambench.measure.stages import Marks
from vrambench.measure.trace import TraceReader

_IDLE_SLACK_MIB = 64  # an idle card shows a few MiB beyond what its driver reserves


@dataclass
class Peaks:
    """Devices are numbered over all nodes."""

    traces: list[TraceReader] = field(default_factory=list)
    by_stage: dict[str, dict[int, int]] = field(default_factory=dict)
    host_mib: int | None = None
    samples: int = 0
    longest_gap_s: float = 0.0
    start_s: float = math.inf
    end_s: float = 0.0

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(gpu for trace in self.traces for gpu in trace.gpus)

    def idle_mib(self) -> int:
        """The fullest device before the job started."""
        return max((mib for trace in self.traces for mib in trace.first_mib), default=0)

    def already_used_mib(self) -> int:
        """The most that other processes held on a device before the job started."""
        held = [0]
        for trace in self.traces:
            held += [events[0]["used_mib"] for events in _others_by_device(trace)]
            # A container hides the processes of its neighbours, but not their memory.
            idle = zip(trace.gpus, trace.first_mib, strict=False)
            beyond = (mib - gpu.reserved_mib for gpu, mib in idle if gpu.reserved_mib is not None)
            held += [mib for mib in beyond if mib > _IDLE_SLACK_MIB]
        return max(held)

    def others_changed(self, tolerance_mib: int) -> bool:
        """Whether other processes' memory changed, or one of unknown size came or went."""
        for events in (events for trace in self.traces for events in _others_by_device(trace)):
            sizes = [event["used_mib"] for event in events]
            if max(sizes) - min(sizes) > tolerance_mib or (len(events) > 1 and not any(sizes)):
                return True
        return False

    def stages(self, marks: Marks) -> dict[str, StageRecord]:
        """Every stage that was marked, in the order in which they first ran."""
        seconds: dict[str, float] = {}
        for span in marks.spans(self.start_s, self.end_s) if self.samples else ():
            seconds[span.stage] = seconds.get(span.stage, 0.0) + span.end_s - span.start_s
        records = {}
        for name, duration in seconds.items():
            peaks = self.by_stage.get(name, {})
            each = tuple(peaks.get(device) for device in range(len(self.gpus)))
            records[name] = StageRecord(round(duration, 3), max(peaks.values(), default=None), each)
        return records


def _others_by_device(trace: TraceReader) -> list[list[dict[str, int]]]:
    devices = {event["device"] for event in trace.others}
    return [[event for event in trace.others if event["device"] == device] for device in devices]


def read_peaks(folder: Path, marks: Marks) -> Peaks:
    """Stream every trace of a run."""
    peaks = Peaks()
    for path in trace_paths(folder):
        _add_trace(peaks, path, marks)
    return peaks


def _add_trace(peaks: Peaks, path: Path, marks: Marks) -> None:
    first_device, reader = len(peaks.gpus), TraceReader()
    peaks.traces.append(reader)
    starts = [time_s for time_s, _ in marks.stages]
    highest: dict[str, tuple[int, ...]] = {}
    last_s = math.inf
    for time_s, until_s, samples, host_mib, used_mib in reader.read(path):
        # A row counts for each stage that it overlaps: its first and last samples read the same.
        for _, stage in marks.stages[bisect_right(starts, time_s) - 1 : bisect_right(starts, until_s)]:
            highest[stage] = tuple(map(max, highest.get(stage, used_mib), used_mib))
        peaks.longest_gap_s = max(
            peaks.longest_gap_s, time_s - last_s, (until_s - time_s) / max(1, samples - 1)
        )
        peaks.start_s, peaks.end_s, last_s = min(peaks.start_s, time_s), max(peaks.end_s, until_s), until_s
        peaks.host_mib = max(peaks.host_mib or 0, host_mib)
        peaks.samples += samples
    for stage, used_mib in highest.items():
        peaks.by_stage.setdefault(stage, {}).update(enumerate(used_mib, first_device))
