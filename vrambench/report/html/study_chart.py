"""Each configuration of a study: its runs' peaks beside the sealed predictions."""

from collections.abc import Mapping
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vrambench.bench.predictor import Prediction
from vrambench.dataset.model import Configuration
from vrambench.report.html.drawing import AMBER, BLUE, PAPER, RED, Chart, Pen, is_narrow, new_axes
from vrambench.report.html.text import MIB_PER_GIB, label
from vrambench.spec import State

Predicted = Mapping[Pen, Mapping[str, Prediction]]  # by configuration id

_LABEL_LENGTH = 44
_BEYOND_CAPACITY = 1.3  # a prediction that is higher still is drawn at the edge
_BACKDROP = {"facecolor": PAPER, "edgecolor": "none", "pad": 0.5}


def study_chart(configurations: Mapping[str, Configuration], predicted: Predicted) -> Chart:
    """`configurations` are by the name that they are shown under."""
    description = "The measured and the predicted peaks of each configuration."
    return Chart("study", description, partial(_draw, configurations, predicted))


def _draw(configurations: Mapping[str, Configuration], predicted: Predicted, width: float) -> Figure:
    narrow = is_narrow(width)
    row_inches = 0.26 + 0.07 * min(len(predicted), 6) + 0.18 * narrow
    figure, axes = new_axes(width, 0.6 + row_inches * len(configurations))
    capacity_mib = max(each.job.device.capacity_mib for each in configurations.values())
    peaks = [each.peak_mib or 0 for own in predicted.values() for each in own.values()]
    top_mib = 1.03 * min(max([capacity_mib, *peaks]), _BEYOND_CAPACITY * capacity_mib)
    for row, (name, configuration) in enumerate(configurations.items()):
        first, last = row + (0.5 if narrow else 0.25), row + 0.82
        step = (last - first) / max(1, len(predicted))
        _runs(axes, configuration, row, first if predicted else (first + last) / 2)
        for place, (pen, own) in enumerate(predicted.items(), 1):
            _prediction(axes, own[configuration.id], pen, first + place * step, top_mib)
        write = partial(axes.text, s=label(name, _LABEL_LENGTH), transform=axes.get_yaxis_transform(), size=8)
        if narrow:
            write(0.01, row + 0.22, va="center", bbox=_BACKDROP, in_layout=False)
        else:
            write(-0.012, row + 0.5, va="center", ha="right")
    axes.set(xlim=(0, top_mib / MIB_PER_GIB), ylim=(len(configurations), 0), xlabel="peak, GiB")
    axes.set_yticks(range(len(configurations)), labels=[""] * len(configurations))
    axes.tick_params(axis="y", length=0)
    axes.grid()
    return figure


def _runs(axes: Axes, configuration: Configuration, row: int, height: float) -> None:
    job = configuration.job
    capacity, limit = job.device.capacity_mib / MIB_PER_GIB, max(0, job.limit_mib) / MIB_PER_GIB
    axes.fill_betweenx([row, row + 1], limit, capacity, color=AMBER, alpha=0.16, linewidth=0)
    axes.plot([capacity] * 2, [row, row + 1], color=RED, linewidth=1.2, solid_capstyle="butt")
    measured = (run.observed_peak_mib for run in configuration.runs if run.completed)
    peaks = [mib / MIB_PER_GIB for mib in measured if mib is not None]
    axes.plot(peaks, [height] * len(peaks), "o", color=BLUE, ms=6, mew=0, alpha=0.6)
    if any(run.state is State.MEMORY_FAILURE for run in configuration.runs):
        axes.plot(capacity, height, "x", color=RED, ms=7, mew=1.8)


def _prediction(axes: Axes, prediction: Prediction, pen: Pen, height: float, top_mib: float) -> None:
    ends = [min(top_mib, mib) / MIB_PER_GIB for mib in prediction.interval_mib or ()]
    axes.plot(ends, [height] * len(ends), color=pen.colour, linewidth=1.2)
    if prediction.peak_mib is not None:
        peak = min(top_mib, prediction.peak_mib) / MIB_PER_GIB
        axes.plot(peak, height, pen.marker, color=pen.colour, ms=5, clip_on=False)
