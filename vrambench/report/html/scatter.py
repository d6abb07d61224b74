"""Predicted peaks against measured ones."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vrambench.bench.predictor import Prediction
from vrambench.dataset.model import Configuration
from vrambench.report.html.drawing import BLUE, MUTED, RED, Chart
from vrambench.report.html.text import MIB_PER_GIB
from vrambench.spec import State

_GRID = 400  # points closer than this share of the axis are drawn once


class Point(NamedTuple):
    """A failure stands at its GPU's capacity: it needed more, by an unknown amount."""

    measured_mib: float
    predicted_mib: float
    failed: bool = False
    approved: bool = False


def point_of(target: Configuration, prediction: Prediction) -> Point | None:
    """None without a predicted peak, or without a label to hold it against."""
    failed = target.state is State.MEMORY_FAILURE
    measured = target.job.device.capacity_mib if failed else target.peak_mib if target.completed else None
    if measured is None or prediction.peak_mib is None:
        return None
    return Point(measured, prediction.peak_mib, failed, prediction.state is State.WITHIN_MARGIN)


def scatters(name: str, methods: Sequence[tuple[str, list[Point]]]) -> list[Chart]:
    """A chart for each method, all on one scale. A wild prediction is drawn at the edge."""
    top_mib = 1.25 * max([1.0, *(point.measured_mib for _, points in methods for point in points)])
    return [
        Chart(
            f"{name}-{place}",
            f"The peaks that {method} predicted, against the measured ones.",
            partial(_draw, points, top_mib),
        )
        for place, (method, points) in enumerate(methods)
    ]


def _draw(points: list[Point], top_mib: float, width: float) -> Figure:
    # A page has dozens of these, and fixed margins are drawn in half the time of computed ones.
    figure = Figure(figsize=(0.85 * width, 0.8 * width))
    axes, top = figure.add_axes((0.16, 0.16, 0.81, 0.81)), top_mib / MIB_PER_GIB
    axes.plot([0, top], [0, top], color=MUTED, linewidth=0.8)

    def mark(chosen: Iterable[Point], marker: str, colour: str, size: float, alpha: float) -> None:
        shares = ((point.measured_mib / top_mib, point.predicted_mib / top_mib) for point in chosen)
        cells = {(round(_GRID * x), round(_GRID * min(1.0, max(0.0, y)))) for x, y in shares}
        if cells:
            xs, ys = ([cell[axis] * top / _GRID for cell in sorted(cells)] for axis in (0, 1))
            axes.plot(
                xs, ys, marker, color=colour, ms=size, mew=1.4 * (marker == "x"), alpha=alpha, clip_on=False
            )

    mark((point for point in points if not point.failed), "o", BLUE, 4.5, 0.55)
    mark((point for point in points if point.failed and not point.approved), ">", MUTED, 5.5, 0.55)
    mark((point for point in points if point.failed and point.approved), "x", RED, 6, 1)
    axes.set(xlim=(0, top), ylim=(0, top), xlabel="measured, GiB", ylabel="predicted, GiB")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid()
    return figure
