"""The decision replay in the terminal."""

from itertools import groupby
from operator import itemgetter
from typing import Any

from rich.text import Text

from vrambench.report.console import alarming, console, figure_table, percent, printable

_HEADERS = (
    *("Rule", "Budget", "Approved\nfailures", "Approved\nabove", "Usable\nfound", "Mean\nrecall"),
    *("Screens\npaid", "Donor\nruns"),
)
_PANEL_HEADERS = (*_HEADERS[:5], "Recall", "Screens\npaid", "GPU\ntime")


def print_replay(report: dict[str, Any]) -> None:
    """One line for each rule and budget."""
    rows = (
        (
            printable(row["rule"]),
            str(row["budget_target_attempts_per_case"]),
            alarming(row["approved_memory_failure"]),
            str(row["approved_above_margin"]),
            f"{row['approved_within_margin']}/{row['within_margin_targets']}",
            percent(row["macro_case_within_margin_recall"]),
            str(row["spent_target_attempts"]),
            str(row["donor_attempts"]),
        )
        for row in report["summary"]
    )
    out = console()
    out.print(figure_table("Decision replay", _HEADERS, rows))
    out.print("\nThe budget is the number of trial runs that a rule may pay for in each case.")
    _print_unresolved(report)


def print_panels(report: dict[str, Any]) -> None:
    """A table for each panel. A budget is left out where the rule does just as at the one before."""
    out = console()
    for panel, group in groupby(report["summary"], itemgetter("panel")):
        rows = [next(same) for _, same in groupby(group, _without_budget)]
        title = f"{printable(panel)}: {rows[0]['cases']} cases"
        out.print(figure_table(title, _PANEL_HEADERS, map(_panel_row, rows)))
        out.print()
    out.print(
        "The budget is the trial runs allowed in each case; a higher one that changes nothing is not listed. "
        "GPU time is a share of screening every candidate, and leaves out the donors' runs."
    )
    if any(row["rule"] == "tune" for row in report["summary"]):
        out.print("tune begins from constants fitted to every run but those of the case's model.")
    _print_unresolved(report)


def _without_budget(row: dict[str, Any]) -> dict[str, Any]:
    return row | {"budget_target_attempts_per_case": None}


def _panel_row(row: dict[str, Any]) -> tuple[str | Text, ...]:
    return (
        printable(row["rule"]),
        str(row["budget_target_attempts_per_case"]),
        alarming(row["approved_known_memory_failure"]),
        str(row["approved_above_margin"]),
        f"{row['approved_within_margin']}/{row['within_margin_targets']}",
        percent(row["within_margin_recall"]),
        str(row["spent_target_attempts"]),
        percent(row["gpu_time_share"]),
    )


def _print_unresolved(report: dict[str, Any]) -> None:
    if any(row["approved_unresolved"] for row in report["summary"]):
        console().print("Some approved candidates have no label; see approved_unresolved in --json.")
