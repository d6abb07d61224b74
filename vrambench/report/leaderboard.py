"""The leaderboard in the terminal."""

from typing import Any

from rich.text import Text

from vrambench.report.console import console, printable
from vrambench.report.scores import alarming, amount, figure_table, percent

_HEADERS = ("", "Method", "Approved\nfailures", "Approved\nabove", "Accuracy", "Usable\nfound", "Error\nMiB")
_MARKS = {
    "*": "saw the targets: its constants were fitted to them, so its score is not a test of it",
    "p": "figures published by the RLVRAMBench study, not recomputed; ds2, ds3: DeepSpeed's ZeRO formulas",
    "f": "fallback on some queries: it lacked sources, and copied the matched one or rejected",
}


def print_leaderboard(board: dict[str, Any]) -> None:
    """A table for each track, and the meaning of the marks in them."""
    out = console()
    for track, rows in board["tracks"].items():
        if rows:
            out.print(figure_table(f"{track}: {rows[0]['queries']} queries", _HEADERS, map(_cells, rows), 1))
            out.print()
    out.print(
        "Ranked by fewest approved failures, then by accuracy. Error is the peak's mean absolute error."
    )
    if board["margin_mib"] is not None:
        out.print(f"The targets are relabelled for a margin of {board['margin_mib']:,} MiB.")
    used = {mark for rows in board["tracks"].values() for row in rows for mark in _marks(row)}
    for mark, meaning in _MARKS.items():
        if mark in used:
            out.print(f"({mark}) {meaning}")


def _marks(row: dict[str, Any]) -> str:
    earned = {"*": row["saw_targets"], "p": row["origin"] == "published", "f": row["fallbacks"]}
    return "".join(mark for mark, applies in earned.items() if applies)


def _cells(row: dict[str, Any]) -> tuple[str | Text, ...]:
    marks = f" ({_marks(row)})" if _marks(row) else ""
    style = {"published": "dim", "reference": ""}.get(row["origin"], "bold")
    return (
        str(row["rank"]),
        Text(printable(row["method"]) + marks, style=style),
        alarming(row["approved_memory_failure"]),
        str(row["approved_above_margin"]),
        percent(row["three_state_accuracy"]),
        percent(row["within_margin_recall"]),
        amount(row["mean_absolute_error_mib"]),
    )
