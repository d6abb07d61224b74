"""The page for the benchmark: the leaderboard, predicted against measured, and the replay."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from vrambench.bench.benchmark import Benchmark
from vrambench.bench.leaderboard import Entrant, rank
from vrambench.bench.replay.curves import POOLED
from vrambench.bench.replay.scores import BUDGET
from vrambench.bench.scoring.answers import match
from vrambench.bench.tasks import ALL, PUBLISHED_TRACKS
from vrambench.report.html.drawing import Chart, Pen, new_axes, pens_for
from vrambench.report.html.page import Page
from vrambench.report.html.scatter import point_of, scatters

Row = Mapping[str, Any]  # of a replay's summary
TRACKS = {
    ALL: "The study's 400 queries: its four tracks together.",
    "model_transfer": "From one model to another.",
    "workload_transfer": "From one workload to another.",
    "gpu_count_transfer": "From one number of GPUs to another.",
    "horizon_transfer": "From a short run to a longer one.",
    "family_holdout": "Each family of models is predicted from the others.",
    "size_transfer": "From models of up to 4B parameters to 7B.",
    "hardware_transfer": "From A100 to MI250X.",
    "adaptation_transfer": "From LoRA to full fine-tuning and PPO.",
    "zero_shot": "No measurement is given.",
}
_PANELS = {
    POOLED: "The larger panels together",
    "six_level": "The six-level grids",
    "7b": "The 7B runs",
    "mi250x": "The MI250X runs",
}


class Plot(NamedTuple):
    """A method's row of the leaderboard, and its peaks against the measured ones."""

    row: Row
    chart: Chart


class Board(NamedTuple):
    """`part` marks a track that the board of the 400 queries already covers."""

    track: str
    meaning: str
    rows: Sequence[Row]
    plots: list[Plot]
    part: bool


class Panel(NamedTuple):
    """One panel of the replay. `cells` has each rule's rows by budget."""

    title: str
    rows: list[Row]
    charts: list[Chart]
    budgets: list[int]
    cells: dict[str, dict[int, Row]]


def benchmark_page(benchmark: Benchmark, entrants: Sequence[Entrant], replay: Sequence[Row]) -> Page:
    """`replay` is the summary of the larger panels, or empty."""
    tracks = {track: rows for track, rows in rank(entrants, benchmark)["tracks"].items() if rows}
    boards = []
    for track, rows in tracks.items():
        part = ALL in tracks and track in PUBLISHED_TRACKS
        plots = [] if part else _plots(benchmark.narrowed(track), entrants, rows)
        boards.append(Board(track, TRACKS.get(track, ""), rows, plots, part))
    pens = pens_for(row["rule"] for row in replay)
    panels = sorted(dict.fromkeys(row["panel"] for row in replay), key=lambda name: name != POOLED)
    values = {
        "boards": boards,
        "margin_mib": benchmark.margin_mib,
        "methods": _by_method(boards),
        "pens": pens,
        "panels": [_panel(name, [row for row in replay if row["panel"] == name], pens) for name in panels],
        "found": found,
    }
    return Page("benchmark", "Which estimator tells whether an RL job fits in GPU memory?", values)


def _by_method(boards: Sequence[Board]) -> list[dict[str, Row]]:
    """Each method's row on each track: the user's own first, then in the order of the first board."""
    methods: dict[tuple[str, str], dict[str, Row]] = {}
    for board in boards:
        for row in board.rows:
            if row["origin"] != "published" and not board.part:
                methods.setdefault((row["method"], row["origin"]), {})[board.track] = row
    return [methods[key] for key in sorted(methods, key=lambda key: key[1] == "reference")]


def _plots(benchmark: Benchmark, entrants: Sequence[Entrant], rows: Sequence[Row]) -> list[Plot]:
    named = {(each.submission.name, each.origin): each.submission for each in entrants}
    plotted, methods = [row for row in rows if row["peaks"]], []
    for row in plotted:
        answers = match(named[row["method"], row["origin"]], benchmark)
        methods.append((row["method"], [p for a in answers if (p := point_of(a.target, a.prediction))]))
    return list(map(Plot, plotted, scatters(benchmark.selection, methods)))


def _panel(name: str, rows: list[Row], pens: Mapping[str, Pen]) -> Panel:
    cells: dict[str, dict[int, Row]] = {}
    for row in rows:
        cells.setdefault(row["rule"], {})[row[BUDGET]] = row
    budgets = sorted({row[BUDGET] for row in rows})
    return Panel(_PANELS.get(name, name), rows, budget_charts(name, rows, pens), budgets, cells)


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
