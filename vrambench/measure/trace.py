"""A node's memory over time: a CSV file that is only ever appended to.

A row stands for the samples from `time_s` to `until_s`, which all read the same, so a long trace is small
and loses nothing. Lines that begin with `#` hold JSON events: `start` first, `end` last, and between them
`others` (processes on a device that are not the job's) and `lost`.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from vrambench.errors import InputError
from vrambench.measure.gpus.base import Gpu
from vrambench.measure.layout import trace_path
from vrambench.spec import codec

FORMAT_VERSION = 1
_ROW_S = 0.25  # the longest that a row is held back, and so the most that a killed sampler loses


class Sample(NamedTuple):
    """Times are seconds since the epoch. `used_mib` has one figure for each of the node's devices."""

    time_s: float
    until_s: float
    samples: int
    host_mib: int
    used_mib: tuple[int, ...]


class TraceWriter:
    """Holds one row and nothing else, however long the trace."""

    def __init__(self, stream: TextIO, gpus: Sequence[Gpu], interval_ms: float) -> None:
        self._stream = stream
        self._used: list[int] = []
        self._time_s = self._until_s = self._flushed_s = 0.0
        self._count = self._host_mib = self._rows = 0
        self.event(
            "start", format_version=FORMAT_VERSION, interval_ms=interval_ms, devices=codec.encode(gpus)
        )
        columns = ",".join(f"device{place}_mib" for place in range(len(gpus)))
        stream.write(f"time_s,until_s,samples,host_mib,{columns}\n")

    def add(self, time_s: float, used_mib: list[int], host_mib: int) -> None:
        """One sample of every device."""
        if used_mib == self._used and 0 <= time_s - self._time_s < _ROW_S:
            self._until_s = time_s
            self._count += 1
            self._host_mib = max(self._host_mib, host_mib)
            return
        self._write_row()
        self._used, self._time_s, self._until_s = used_mib, time_s, time_s
        self._count, self._host_mib = 1, host_mib
        if abs(time_s - self._flushed_s) >= _ROW_S / 2:
            self._flushed_s = time_s
            self._stream.flush()

    def event(self, name: str, **details: Any) -> None:
        """Something other than a sample."""
        self._stream.write(f"# {json.dumps({'event': name, **details})}\n")
        self._stream.flush()

    def close(self) -> None:
        """Mark the trace as whole."""
        self._write_row()
        self.event("end", rows=self._rows)

    def _write_row(self) -> None:
        if self._count:
            used = ",".join(map(str, self._used))
            self._stream.write(
                f"{self._time_s:.4f},{self._until_s:.4f},{self._count},{self._host_mib},{used}\n"
            )
            self._rows += 1


@dataclass
class TraceReader:
    """Turns lines into samples, and keeps what the other lines say. It never raises on a damaged line."""

    gpus: tuple[Gpu, ...] = ()
    first_mib: tuple[int, ...] = ()
    others: list[dict[str, int]] = field(default_factory=list)
    lost: str | None = None
    rows: int = 0
    damaged: int = 0
    _stated_rows: int | None = None

    @property
    def whole(self) -> bool:
        """Whether the sampler ended the trace, and every row that it wrote is there."""
        return not self.damaged and self.rows > 0 and self._stated_rows == self.rows

    def read(self, path: Path) -> Iterator[Sample]:
        """The samples of a file, one at a time."""
        with path.open("rb") as lines:
            yield from self.feed(lines)

    def feed(self, lines: Iterable[bytes]) -> Iterator[Sample]:
        """The samples among some more lines."""
        for line in lines:
            try:
                if line.startswith(b"#"):
                    self._note(json.loads(line[1:]))
                elif not line.startswith(b"time_s,"):
                    yield self._row(line)
            except (ValueError, LookupError, TypeError):
                self.damaged += 1

    def _row(self, line: bytes) -> Sample:
        time_s, until_s, samples, host_mib, *used = line.split(b",")
        sample = Sample(float(time_s), float(until_s), int(samples), int(host_mib), tuple(map(int, used)))
        ordered = 0 <= sample.time_s <= sample.until_s < math.inf
        if not (ordered and used and len(used) == len(self.gpus) and line.endswith(b"\n")):
            raise ValueError(line)
        self.first_mib = self.first_mib or sample.used_mib
        self.rows += 1
        return sample

    def _note(self, event: dict[str, Any]) -> None:
        if event["event"] == "start" and not self.gpus and event["format_version"] <= FORMAT_VERSION:
            self.gpus = tuple(codec.decode(Gpu, gpu, "device") for gpu in event["devices"])
        elif event["event"] == "others":
            self.others.append({key: int(event[key]) for key in ("device", "used_mib", "processes")})
        elif event["event"] == "lost":
            self.lost = str(event["message"])
        elif event["event"] == "end":
            self._stated_rows = event["rows"]


def read_trace(folder: Path, node: int = 0, points: int | None = None) -> Iterator[Sample]:
    """The samples of one node of a run, streamed; a torn trace gives what it has.

    With `points`, neighbours in time are merged into at most that many, each with the highest figures
    among them, so that no peak is lost.
    """
    path = trace_path(Path(folder), node)
    if not path.is_file():
        raise InputError(f"{path}: no such file; this run has no trace.")
    samples = TraceReader().read(path)
    return samples if points is None else iter(downsample(samples, points))


def downsample(samples: Iterable[Sample], points: int) -> list[Sample]:
    """At most `points` samples, in one pass: whenever there are too many, the buckets double in width."""
    if points < 1:
        raise InputError(f"a trace cannot be drawn with {points} points.")
    buckets: dict[int, Sample] = {}
    start_s, width_s = None, 1e-4
    for sample in samples:
        start_s = sample.time_s if start_s is None else start_s
        _merge_into(buckets, int(max(0.0, sample.time_s - start_s) / width_s), sample)
        while len(buckets) > points:
            narrow, buckets, width_s = buckets, {}, width_s * 2
            for key, bucket in narrow.items():
                _merge_into(buckets, key // 2, bucket)
    return [buckets[key] for key in sorted(buckets)]


def _merge_into(buckets: dict[int, Sample], key: int, new: Sample) -> None:
    if old := buckets.get(key):
        new = Sample(
            min(old.time_s, new.time_s),
            max(old.until_s, new.until_s),
            old.samples + new.samples,
            max(old.host_mib, new.host_mib),
            tuple(map(max, old.used_mib, new.used_mib)),
        )
    buckets[key] = new
