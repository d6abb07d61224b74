"""The field tracks' scores and leaderboard rows, in the terminal."""

from typing import Any

from rich.table import Table
from rich.text import Text

from vrambench.report.console import alarming, amount, figure_table, percent, printable

Block = dict[str, Any]

SCORES = {
    "field_peak": "peaks within 5%, averaged over sources",
    "field_outcome": "outcomes right, with runs and failures weighing the same",
    "engine_cache": "KV caches within 0.5 GiB, averaged over sources",
    "step_time": "steps within 30%, averaged over sources",
}
NOTE = (
    "A query without an answer is a miss: wrong in the score, and 100% off in the median over sources. "
    "Mean error and intervals are of the answered ones."
)


def headers(block: Block) -> tuple[str, ...]:
    """The headers of `cells`."""
    if "failed" in block:
        return "Answered", "Failures\nfound", "Approved\nfailures", "Ran, called\na failure"
    return "Answered", "Median\nerror", "Faster\nnamed" if "pairs" in block else "Mean\nGiB", "In\ninterval"


def cells(block: Block) -> tuple[str | Text, ...]:
    """The main figures of a block of queries."""
    answered = f"{block['answered']}/{block['queries']}"
    if "failed" in block:
        approved = alarming(block["approved_memory_failure"] + block["approved_host_oom"])
        found = f"{block['failures_found']}/{block['failed']}"
        return answered, found, approved, f"{block['ran_called_failure']}/{block['ran']}"
    own = (
        percent(block["faster_named"])
        if "pairs" in block
        else amount(block["mean_absolute_error_gib"], ",.2f")
    )
    return answered, percent(block["median_error_over_sources"]), own, percent(block["interval_coverage"])


def score_parts(report: dict[str, Any]) -> list[Text | Table]:
    """For each track: its score, a table of the sources with any answer, and how the stock runs fared."""
    parts: list[Text | Table] = []
    for track, block in report["per_track"].items():
        parts.append(
            Text(f"{track}: {percent(block['score'])} {SCORES[track]}{_range(block['score_interval'])}")
        )
        answered = {name: part for name, part in block["per_source"].items() if part["answered"]}
        blocks = answered | {f"all {block['sources']} sources": block, "stock, card known": block["stock"]}
        blocks["of those, wholly modelled"] = block["stock_modelled"]
        rows = ((Text(printable(name)), *cells(part)) for name, part in blocks.items())
        parts.append(figure_table("", ("Source", *headers(block)), rows))
        if track == "field_peak" and (stock := block["stock"])["answered"]:
            parts.append(
                Text(
                    f"Of the stock runs, the {stock['answered']} that were answered have a median error of "
                    f"{percent(stock['median_error_over_sources_answered'])} over sources; "
                    f"{stock['ran_called_failure']} are called a failure."
                )
            )
        if found := report.get("comparison", {}).get("per_track", {}).get(track):
            other = f"{printable(report['comparison']['other'])} ({percent(found['other_value'])})"
            parts.append(Text(f"Against {other}: {found['difference']:+.1%}{_range(found['interval'])}"))
    return [*parts, Text(NOTE)]


def _range(ends: list[float] | None) -> str:
    return f" (95% interval {percent(ends[0])} to {percent(ends[1])})" if ends else ""
