"""Memory over time, with the stages and the forecast laid over it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray

from vrambench.report.html.drawing import AMBER, BLUE, INK, MUTED, PAPER, RED, Chart, ink_on, new_axes
from vrambench.report.html.text import MIB_PER_GIB, gib, label, time_unit
from vrambench.report.html.traces import MOST_SPANS, Series, View
from vrambench.spec import Forecast, Stage

_STAGE_KEYS = {
    Stage.INITIALIZING.value: ("#8a8a8a", "I"),
    Stage.ROLLOUT.value: ("#009e73", "R"),
    Stage.OLD_LOGPROB.value: ("#56b4e9", "O"),
    Stage.REFERENCE_LOGPROB.value: ("#0072b2", "F"),
    Stage.CRITIC_VALUES.value: ("#cc79a7", "V"),
    Stage.CRITIC_UPDATE.value: ("#8f6fd0", "C"),
    Stage.ACTOR_UPDATE.value: ("#d55e00", "U"),
    Stage.WEIGHT_SYNC.value: ("#b8a500", "S"),
    Stage.VALIDATION.value: ("#e69f00", "T"),
    Stage.CHECKPOINT.value: ("#6b4f3a", "K"),
}
_OTHER_COLOUR = "#c9ced4"
_CHARACTER_INCHES = 0.085
_RIBBON = (1.015, 0.075)  # its foot and its height, in heights of the plot
_GAP_S = 5.0  # a longer silence of the sampler is drawn as a break

Floats = NDArray[np.float64]
Clock = Callable[[ArrayLike], Floats]  # from seconds since the epoch to the chart's time


@dataclass(frozen=True, slots=True)
class Overlay:
    """What a trace is drawn against. A rehearsal has no capacity and no forecast."""

    keys: dict[str, tuple[str, str]]  # each stage's colour and letter
    capacity_mib: int | None = None
    margin_mib: int = 0
    forecast: Forecast | None = None


def stage_keys(names: list[str]) -> dict[str, tuple[str, str]]:
    """A colour and a letter for each stage; one that the user named gets a number."""
    others = {name: str(place) for place, name in enumerate((n for n in names if n not in _STAGE_KEYS), 1)}
    return {name: _STAGE_KEYS.get(name) or (_OTHER_COLOUR, others[name]) for name in names}


def trace_chart(name: str, view: View, overlay: Overlay) -> Chart:
    """A view of a run."""
    description = f"Memory over time. The peak is {gib(view.peak.mib)} GiB."
    return Chart(name, description, partial(_draw, view, overlay))


def _draw(view: View, overlay: Overlay, width: float) -> Figure:
    figure, axes = new_axes(width, 2.4 + width / 8)
    unit, unit_s = time_unit(view.end_s - view.start_s)

    def clock(times_s: ArrayLike) -> Floats:
        return (np.asarray(times_s, dtype=np.float64) - view.origin_s) / unit_s

    _memory(axes, view, clock)
    if len(view.spans) <= MOST_SPANS:
        _stages(axes, view, overlay, clock, width)
    tops = [view.peak.mib, 1, overlay.capacity_mib or 0]
    if overlay.forecast:
        _forecast(axes, view, overlay.forecast, clock)
        tops.append(round(overlay.forecast.peak_mib))
    if overlay.capacity_mib:
        capacity, limit = overlay.capacity_mib, overlay.capacity_mib - overlay.margin_mib
        axes.axhline(capacity / MIB_PER_GIB, color=RED, linewidth=1.4)
        axes.axhline(limit / MIB_PER_GIB, color=AMBER, linewidth=1, linestyle="--")
    origin = "start" if view.origin_s == view.start_s else "peak"
    ends = clock([view.start_s, max(view.end_s, view.start_s + 0.01)])
    axes.set(xlim=ends, ylim=(0, 1.12 * max(tops) / MIB_PER_GIB), xlabel=f"{unit} from the {origin}")
    axes.set_ylabel("GiB on the GPU" if overlay.capacity_mib else "GiB of host memory (CPU rehearsal)")
    _peak(axes, view, float(clock([view.peak.time_s])[0]))
    axes.grid(axis="y")
    return figure


def _steps(series: Series, values: tuple[int, ...]) -> tuple[Floats, Floats]:
    """Each point is level from its start to its end, and the line breaks where nothing was sampled."""
    starts, ends, levels = np.array(series.starts_s), np.array(series.ends_s), np.array(values) / MIB_PER_GIB
    times, heights = np.column_stack([starts, ends]).ravel(), np.repeat(levels, 2)
    silences = starts[1:] - ends[:-1]
    usual = float(np.median(silences)) if len(silences) else 0.0
    gaps = 2 * (np.flatnonzero(silences > max(_GAP_S, 10 * usual)) + 1)
    times, heights = np.insert(times, gaps, times[gaps]), np.insert(heights, gaps, np.nan)
    level = np.r_[False, (heights[1:-1] == heights[:-2]) & (heights[1:-1] == heights[2:]), False]
    return times[~level], heights[~level]


def _memory(axes: Axes, view: View, clock: Clock) -> None:
    fullest, *others = view.series
    for series in others:
        times, heights = _steps(series, series.high_mib)
        axes.plot(clock(times), heights, color=MUTED, linewidth=0.5, alpha=0.6)
    for values, alpha in ((fullest.low_mib, 0.1), (fullest.high_mib, 0.12)):
        times, heights = _steps(fullest, values)
        axes.fill_between(clock(times), heights, color=BLUE, alpha=alpha, linewidth=0)
    axes.plot(clock(times), heights, color=BLUE, linewidth=1.1, zorder=3)


def _stages(axes: Axes, view: View, overlay: Overlay, clock: Clock, width: float) -> None:
    foot, height = _RIBBON
    for span in view.spans:
        colour, letter = overlay.keys.get(span.stage, (_OTHER_COLOUR, ""))
        start, end = clock([span.start_s, span.end_s])
        axes.axvspan(
            start, end, foot, foot + height, facecolor=colour, edgecolor=PAPER, lw=0.4, clip_on=False
        )
        axes.axvline(start, color=MUTED, linewidth=0.3, alpha=0.5, zorder=1)
        room = 0.85 * width * (span.end_s - span.start_s) / (view.end_s - view.start_s) / _CHARACTER_INCHES
        words = next((words for words in (label(span.stage), letter) if len(words) + 0.3 <= room), "")
        middle, on_ribbon = ((start + end) / 2, foot + height / 2), axes.get_xaxis_transform()
        axes.text(*middle, words, transform=on_ribbon, ha="center", va="center", color=ink_on(colour), size=8)


def _forecast(axes: Axes, view: View, forecast: Forecast, clock: Clock) -> None:
    """Each stage's forecast peak over that stage; the job's, where the stages cannot be told apart."""
    peaks = {stage.value: part.peak_mib for stage, part in forecast.stages.items()}
    levels = [(peaks[span.stage], span.start_s, span.end_s) for span in view.spans if span.stage in peaks]
    if not 1 < len(view.spans) <= MOST_SPANS or not levels:
        levels = [(forecast.peak_mib, view.start_s, view.end_s)]
    mib, starts, ends = map(np.array, zip(*levels, strict=True))
    axes.hlines(mib / MIB_PER_GIB, clock(starts), clock(ends), color=INK, lw=1.8, ls=(0, (1, 0.8)), zorder=4)


def _peak(axes: Axes, view: View, time: float) -> None:
    low, high = axes.get_xlim()
    late = time > (low + high) / 2
    point = (time, view.peak.mib / MIB_PER_GIB)
    axes.plot(*point, "o", color=BLUE, markeredgecolor=PAPER, markersize=6, zorder=6, clip_on=False)
    axes.annotate(
        f"peak {gib(view.peak.mib)}",
        point,
        xytext=(-6 if late else 6, 6),
        textcoords="offset points",
        ha="right" if late else "left",
        color=BLUE,
        weight="bold",
        bbox={"facecolor": PAPER, "edgecolor": "none", "pad": 0.6, "alpha": 0.85},
        zorder=5,
    )
