"""A run's traces, reduced to what a chart can show without losing a peak."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from vrambench.measure.layout import trace_paths
from vrambench.measure.stages import Span, read_marks
from vrambench.measure.trace import Sample, downsample, read_trace

MOST_SPANS = 60  # more stages than this cannot be told apart side by side
_POINTS = 1200
_MOST_DEVICES = 8
_SPANS_EACH_SIDE = 6
_LONG_S = 600.0
_CLOSE_UP_S = 60.0


@dataclass(frozen=True, slots=True)
class Peak:
    """The first of the highest samples. `device` is its place within the node."""

    mib: int
    time_s: float
    node: int
    device: int


@dataclass(frozen=True, slots=True)
class Series:
    """One device. Each point stands for the samples from its start to its end."""

    starts_s: tuple[float, ...]
    ends_s: tuple[float, ...]
    high_mib: tuple[int, ...]
    low_mib: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class View:
    """A stretch of a run. The first series is that of the device with the peak."""

    origin_s: float  # where its clock is zero: the run's start, or the peak
    start_s: float
    end_s: float
    series: tuple[Series, ...]
    spans: tuple[Span, ...]
    peak: Peak


def read_views(folder: Path) -> list[View]:
    """The whole run, and for a long one the stretch around its peak. Nothing if it has no sample."""
    peaks: list[Peak] = []
    devices = [
        each
        for node in range(len(trace_paths(folder)))
        for each in _series(_noting_peak(read_trace(folder, node), node, peaks))
    ]
    if not devices:
        return []
    peak = max(peaks, key=lambda each: each.mib)
    start_s, end_s = min(each.starts_s[0] for each in devices), max(max(each.ends_s) for each in devices)
    spans = [span for span in read_marks(folder).spans(start_s, end_s) if span.end_s > span.start_s]
    whole = View(start_s, start_s, end_s, _fullest(devices), tuple(spans), peak)
    if len(spans) <= MOST_SPANS and end_s - start_s <= _LONG_S:
        return [whole]
    return [whole, *_close_up(folder, whole)]


def _noting_peak(samples: Iterable[Sample], node: int, peaks: list[Peak]) -> Iterator[Sample]:
    highest = None
    for sample in samples:
        if highest is None or max(sample.used_mib) > highest.mib:
            mib = max(sample.used_mib)
            highest = Peak(mib, sample.time_s, node, sample.used_mib.index(mib))
        yield sample
    peaks += [highest] if highest else []


def _series(samples: Iterable[Sample]) -> list[Series]:
    # Downsampling keeps the highest figures, so negated copies bring the lowest through it as well.
    doubled = (Sample(*each[:4], (*each.used_mib, *[-mib for mib in each.used_mib])) for each in samples)
    points = downsample(doubled, _POINTS)
    starts, ends = tuple(point.time_s for point in points), tuple(point.until_s for point in points)
    columns = list(zip(*(point.used_mib for point in points), strict=True))
    count = len(columns) // 2
    return [
        Series(starts, ends, high, tuple(-mib for mib in low))
        for high, low in zip(columns[:count], columns[count:], strict=True)
    ]


def _fullest(devices: Iterable[Series]) -> tuple[Series, ...]:
    return tuple(sorted(devices, key=lambda each: -max(each.high_mib))[:_MOST_DEVICES])


def _close_up(folder: Path, whole: View) -> list[View]:
    peak, spans = whole.peak, whole.spans
    start_s = max(whole.start_s, peak.time_s - _CLOSE_UP_S)
    end_s = min(whole.end_s, peak.time_s + _CLOSE_UP_S)
    if len(spans) > 2 * _SPANS_EACH_SIDE + 1:
        at = max((index for index, span in enumerate(spans) if span.start_s <= peak.time_s), default=0)
        near = spans[max(0, at - _SPANS_EACH_SIDE) : at + _SPANS_EACH_SIDE + 1]
        start_s, end_s = near[0].start_s, near[-1].end_s
    until_then = takewhile(lambda sample: sample.time_s <= end_s, read_trace(folder, peak.node))
    devices = _series(sample for sample in until_then if sample.until_s >= start_s)
    inside = tuple(
        Span(span.stage, max(span.start_s, start_s), min(span.end_s, end_s))
        for span in spans
        if span.end_s > start_s and span.start_s < end_s
    )
    return [View(peak.time_s, start_s, end_s, _fullest(devices), inside, peak)] if devices else []
