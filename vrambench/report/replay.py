"""The decision replay in the terminal."""

from typing import Any

from vrambench.report.console import console, printable
from vrambench.report.scores import alarming, figure_table, percent

_HEADERS = (
    *("Rule", "Budget", "Approved\nfailures", "Approved\nabove", "Usable\nfound", "Mean\nrecall"),
    *("Screens\npaid", "Donor\nruns"),
)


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
    if any(row["approved_unresolved"] for row in report["summary"]):
        out.print("Some approved candidates have no label; see approved_unresolved in --json.")
