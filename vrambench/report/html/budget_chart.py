"""Usable settings found against what the trial runs cost."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from vrambench.bench.replay.scores import BUDGET
from vrambench.report.html.drawing import Chart, Pen, new_axes

Row = Mapping[str, Any]  # of a replay's summary


def found(row: Row) -> float:
    """The share of the usable settings that a rule approved."""
    usable: int = row["within_margin_targets"]
    return row["approved_within_margin"] / usable if usable else 0.0


def budget_charts(name: str, rows: Sequence[Row], pens: Mapping[str, Pen]) -> list[Chart]:
    """One against attempts, and one against GPU time where that was charged."""
    costs = {BUDGET: "trial runs allowed per case"}
    if all(row.get("gpu_time_share") is not None for row in rows):
        costs["gpu_time_share"] = "GPU time, of screening every candidate"
    return [
        Chart(
            f"{name}-{key}", f"Usable settings found against {title}.", partial(_draw, rows, pens, key, title)
        )
        for key, title in costs.items()
    ]


def _draw(rows: Sequence[Row], pens: Mapping[str, Pen], cost: str, title: str, width: float) -> Figure:
    figure, axes = new_axes(width * 1.1, 2.9)
    for rule, pen in pens.items():
        own = [row for row in rows if row["rule"] == rule]
        safe = [place for place, row in enumerate(own) if not row["approved_memory_failure"]]
        failing = [place for place in range(len(own)) if place not in safe]
        plot = partial(axes.plot, [row[cost] for row in own], list(map(found, own)), color=pen.colour)
        plot(marker=pen.marker, markevery=safe, ms=8 if pen.marker == "*" else 4.5, linewidth=1.3)
        plot(marker="x", markevery=failing, ms=8, mew=2, linestyle="none", zorder=3)
    axes.set(ylim=(-0.05, 1.06), xlabel=title, ylabel="usable settings found")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if cost == BUDGET:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid()
    return figure
