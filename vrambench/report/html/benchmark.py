"""The page for the benchmark: the leaderboard, predicted against measured, and the replay."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vrambench.bench.benchmark import Benchmark
from vrambench.bench.leaderboard import Entrant, rank
from vrambench.bench.replay.curves import POOLED
from vrambench.bench.replay.scores import BUDGET
from vrambench.bench.scoring.answers import match
from vrambench.bench.tasks import ALL, PUBLISHED_TRACKS
from vrambench.report.html.budget_chart import Row, budget_charts, found
from vrambench.report.html.drawing import Chart, Pen, pens_for
from vrambench.report.html.page import Page
from vrambench.report.html.scatter import point_of, scatters

_TRACKS = {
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
        boards.append(Board(track, _TRACKS.get(track, ""), rows, plots, part))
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
    plotted, methods = [], []
    for row in rows:
        if row["peaks"]:
            answers = match(named[row["method"], row["origin"]], benchmark)
            plotted.append(row)
            methods.append(
                (row["method"], [p for each in answers if (p := point_of(each.target, each.prediction))])
            )
    return list(map(Plot, plotted, scatters(benchmark.selection, methods)))


def _panel(name: str, rows: list[Row], pens: Mapping[str, Pen]) -> Panel:
    cells: dict[str, dict[int, Row]] = {}
    for row in rows:
        cells.setdefault(row["rule"], {})[row[BUDGET]] = row
    budgets = sorted({row[BUDGET] for row in rows})
    return Panel(_PANELS.get(name, name), rows, budget_charts(name, rows, pens), budgets, cells)
