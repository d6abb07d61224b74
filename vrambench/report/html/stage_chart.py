"""A forecast's memory by stage, stacked, against the capacity and the margin."""

from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from vrambench.report.html.drawing import AMBER, INK, PAPER, RED, Chart, ink_on, is_narrow, new_axes
from vrambench.report.html.text import MIB_PER_GIB, gib, label
from vrambench.report.terms import TermGroup, groups_in, stacked
from vrambench.report.words import describe_job, headline, verdict_sentence
from vrambench.spec import Forecast, Job

_LETTER_INCHES = 0.066
_BACKDROP = {"facecolor": PAPER, "edgecolor": "none", "pad": 0.8}


def stage_chart(forecast: Forecast, *, alone: bool = False) -> Chart:
    """With `alone`, it has the verdict and the key that a page would put around it."""
    description = f"Stacked GPU memory by stage. {verdict_sentence(forecast)}"
    return Chart("stages", description, partial(_draw_alone if alone else _draw, forecast))


def _draw(forecast: Forecast, width: float) -> Figure:
    narrow, job = is_narrow(width), forecast.job
    figure, axes = new_axes(width, 0.75 + len(forecast.stages) * (0.46 if narrow else 0.4))
    top_gib = max(job.device.capacity_mib, forecast.peak_mib, forecast.interval_mib[1]) / MIB_PER_GIB
    letter_gib = top_gib * _LETTER_INCHES / (0.8 * width)
    for row, (stage, part) in enumerate(forecast.stages.items()):
        _bar(axes, row, stacked(forecast, stage), 0.46 if narrow else 0.64, letter_gib)
        weight = "bold" if stage is forecast.limiting_stage else "normal"
        beside = partial(axes.text, transform=axes.get_yaxis_transform(), weight=weight, va="center")
        beside(1.01, row, gib(part.peak_mib))
        if narrow:
            beside(0.01, row - 0.42, stage.value, bbox=_BACKDROP)
        else:
            beside(-0.012, row, stage.value, ha="right")
    # Under the longest bar, since the interval is that of the job's peak.
    peaks = [stage.peak_mib for stage in forecast.stages.values()]
    ends = [mib / MIB_PER_GIB for mib in forecast.interval_mib]
    under = peaks.index(max(peaks)) + (0.32 if narrow else 0.44)
    axes.plot(ends, [under, under], color=INK, linewidth=1.2, marker="|", markersize=5, zorder=4)
    _limits(axes, job, top_gib)
    axes.set(xlim=(0, top_gib * 1.015), ylim=(len(forecast.stages) - 0.35, -0.75), yticks=[])
    axes.set_xlabel("GiB on the fullest GPU")
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    return figure


def _bar(axes: Axes, row: int, sizes: dict[TermGroup, float], height: float, letter_gib: float) -> None:
    left = 0.0
    for group, mib in sizes.items():
        size = mib / MIB_PER_GIB
        axes.barh(row, size, height, left, color=group.colour, edgecolor=PAPER, linewidth=0.6, zorder=2)
        if words := next((w for w in (group.title, group.letter) if (len(w) + 1) * letter_gib <= size), None):
            axes.text(left + size / 2, row, words, ha="center", va="center", color=ink_on(group.colour))
        left += size


def _limits(axes: Axes, job: Job, top_gib: float) -> None:
    capacity, limit = job.device.capacity_mib / MIB_PER_GIB, max(0, job.limit_mib) / MIB_PER_GIB
    axes.axvspan(limit, capacity, color=AMBER, alpha=0.16, linewidth=0)
    axes.axvline(limit, color=AMBER, linestyle="--", linewidth=1, zorder=2.5)
    axes.axvline(capacity, color=RED, linewidth=1.6, zorder=2.5)
    words = f"capacity {gib(job.device.capacity_mib)} GiB, margin {gib(job.margin_mib)}"
    side = "right" if capacity > 0.6 * top_gib else "center" if capacity > 0.3 * top_gib else "left"
    axes.text(capacity, 1.015, words, transform=axes.get_xaxis_transform(), ha=side, color=RED)


def _draw_alone(forecast: Forecast, width: float) -> Figure:
    figure = _draw(forecast, width)
    figure.set_figheight(figure.get_figheight() + 1.05)
    verdict = f"{headline(forecast)[0]}. {verdict_sentence(forecast)}"
    figure.suptitle(verdict, x=0.005, ha="left", size=10.5, weight="bold")
    figure.text(0.005, 1.01, label(f"Forecast for {describe_job(forecast.job)}", 130), va="bottom")
    keys: list[Patch] = [
        Patch(color=group.colour, label=f"{group.letter}: {group.title}") for group in groups_in(forecast)
    ]
    whisker = figure.axes[0].lines[0]
    whisker.set(label="90% interval of the peak")
    figure.legend(handles=[*keys, whisker], loc="outside lower center", ncols=5, handlelength=1.2)
    return figure
