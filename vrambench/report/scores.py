"""A score in the terminal, approved failures first."""

from collections.abc import Iterator
from typing import Any

from rich.table import Table
from rich.text import Text

from vrambench.bench.tasks import is_field_track
from vrambench.report import field
from vrambench.report.console import alarming, amount, console, figure_table, in_gib, percent, printable

SAW_TARGETS = "This method's constants were fitted to these targets, so its score is not a test of it."
_NAMES = {
    "approval_rate_on_memory_failure_targets": "Failures approved",
    "three_state_accuracy": "Accuracy",
    "within_margin_recall": "Usable found",
    "within_margin_approval_precision": "Approvals right",
    "mean_absolute_error_mib": "Peak error, GiB",
    "interval_coverage": "Interval coverage",
    "brier_score": "Brier score",
}
_HEADERS = ("", "Method", "Approved\nfailures", "Approved\nabove", "Accuracy", "Usable\nfound", "Error\nGiB")
_MARKS = {
    "*": "saw the targets: its constants were fitted to them, so its score is not a test of it",
    "t": "trivial: it gives one answer throughout",
    "p": "figures published by the RLVRAMBench study, not recomputed; ds2, ds3: the ZeRO formulas",
    "f": "fallback on some queries: it lacked sources, and copied the matched one or rejected",
}


def print_scores(report: dict[str, Any]) -> None:
    """The labels by track, then whatever else the predictions gave."""
    out, overall = console(), report["overall"]
    if is_field_track(report["selected_track"]):
        for part in field.score_parts(report):
            out.print(part)
            out.print()
        if report["saw_targets"]:
            out.print(SAW_TARGETS, style="yellow")
        return
    failures = overall["approved_memory_failure"]
    out.print(alarming(failures, f"Approved failures: {failures} of {overall['target_memory_failure']}"))
    interval = report["confidence_intervals"]["overall"]["three_state_accuracy"]
    out.print(
        f"Correct: {overall['correct_three_state']} of {overall['queries']}, "
        f"{percent(overall['three_state_accuracy'])}"
        + (f" (95% interval {percent(interval[0])} to {percent(interval[1])})" if interval else "")
    )
    tables = [_labels(report), _confusion(overall)]
    peaks = report["peaks"]["overall"]
    if any(peaks[count] for count in ("peaks", "intervals", "probabilities", "failing_stages")):
        tables.append(_peaks(report["peaks"]))
    if peaks["per_stage"]:
        tables.append(_stages(peaks["per_stage"]))
    if "comparison" in report:
        tables.append(_comparison(report["comparison"]))
    for table in tables:
        out.print()
        out.print(table)
    if notes := _notes(report):
        out.print("\n" + "\n".join(notes), style="yellow")


def _scopes(part: dict[str, Any]) -> list[tuple[str, Any]]:
    tracks = list(part["per_track"].items())
    return [*tracks, ("overall", part["overall"])] if len(tracks) > 1 else tracks


def _labels(report: dict[str, Any]) -> Table:
    headers = (
        "Track",
        "Approved\nfailures",
        "Approved\nabove margin",
        "Usable\nfound",
        "Correct",
        "Accuracy",
    )
    rows = (
        (
            name,
            alarming(block["approved_memory_failure"]),
            str(block["approved_above_margin"]),
            f"{block['approved_within_margin']}/{block['target_within_margin']}",
            f"{block['correct_three_state']}/{block['queries']}",
            percent(block["three_state_accuracy"]),
        )
        for name, block in _scopes(report)
    )
    return figure_table("", headers, rows)


def _confusion(block: dict[str, Any]) -> Table:
    matrix = block["confusion_matrix_predicted_rows_observed_columns"]
    rows = ((predicted, *map(str, observed.values())) for predicted, observed in matrix.items())
    return figure_table("", ("Predicted", *(f"Observed\n{state}" for state in matrix)), rows)


def _errors(block: dict[str, Any]) -> tuple[str, ...]:
    return (
        str(block["peaks"]),
        in_gib(block["mean_absolute_error_mib"]),
        in_gib(block["bias_mib"], "+,.2f"),
        in_gib(block["worst_underestimate_mib"]),
    )


_ERROR_HEADERS = ("Peaks", "Mean\nerror", "Bias", "Worst\nunder")


def _peaks(peaks: dict[str, Any]) -> Table:
    rows = (
        (
            name,
            *_errors(block),
            percent(block["interval_coverage"]),
            amount(block["brier_score"], ".3f"),
            percent(block["failing_stage_accuracy"]),
        )
        for name, block in _scopes(peaks)
    )
    return figure_table(
        "Peaks, in GiB", ("Track", *_ERROR_HEADERS, "In\ninterval", "Brier", "Failing\nstage"), rows
    )


def _stages(stages: dict[str, Any]) -> Table:
    rows = ((name, *_errors(block), percent(block["mean_relative_error"])) for name, block in stages.items())
    return figure_table("Stage peaks, in GiB", ("Stage", *_ERROR_HEADERS, "Relative\nerror"), rows)


def _comparison(comparison: dict[str, Any]) -> Table:
    rows = []
    for name, found in comparison["overall"]["differences"].items():
        share = ".3f" if name == "brier_score" else ".1%"
        figure, layout = (in_gib, ",.2f") if name.endswith("_mib") else (amount, share)
        ends = found["interval"]
        rows.append(
            (
                _NAMES[name],
                figure(found["value"], layout),
                figure(found["other_value"], layout),
                figure(found["difference"], f"+{layout}"),
                " to ".join(figure(end, f"+{layout}") for end in ends) if ends else "-",
                "yes" if ends and (ends[0] > 0 or ends[1] < 0) else "no",
            )
        )
    headers = ("", "This", "Other", "Difference", "95% interval", "Clear")
    return figure_table(f"Against {printable(comparison['other'])}", headers, rows)


def _notes(report: dict[str, Any]) -> list[str]:
    notes = []
    if report["margin_mib"] is not None:
        notes.append(f"The targets are relabelled for a margin of {in_gib(report['margin_mib'])} GiB.")
    if count := report["fallbacks"]["overall"]:
        notes.append(f"On {count} queries the method could not be applied and gave its fallback.")
    if (report["peaks"]["overall"]["mean_relative_error"] or 0) > 0.9:
        notes.append("The peaks are far off. They are read as MiB; are they in another unit?")
    if report["saw_targets"]:
        notes.append(SAW_TARGETS)
    if report.get("comparison", {}).get("other_saw_targets"):
        notes.append("The other method's constants were fitted to these targets.")
    return notes


def print_leaderboard(board: dict[str, Any]) -> None:
    """A table for each track, and the meaning of the marks in them."""
    out = console()
    for track, rows in board["tracks"].items():
        if rows:
            out.print(figure_table(*leaderboard_table(track, rows), 1))
            out.print()
    for note in leaderboard_notes(board):
        out.print(note)


def leaderboard_table(
    track: str, rows: list[dict[str, Any]]
) -> tuple[str, list[str], list[tuple[str | Text, ...]]]:
    """One track's title, headers and cells."""
    title, headers = f"{track}: {rows[0]['queries']} queries", list(_HEADERS)
    if track in field.SCORES:
        title += f"; the score is {field.SCORES[track]}"
        headers[2:] = "Score", *field.headers(rows[0])
    return title, headers, list(map(_cells, rows))


def leaderboard_notes(board: dict[str, Any]) -> Iterator[str]:
    """How the tracks are ranked, and what the marks mean."""
    if board["tracks"].keys() - field.SCORES:
        yield "Ranked by fewest approved failures, then by accuracy. Error is the peak's mean absolute error."
    if board["tracks"].keys() & field.SCORES:
        yield f"The field tracks are ranked by score. {field.NOTE}"
    yield "Entries that saw the targets, and trivial ones, are set apart without a rank."
    if board["margin_mib"] is not None:
        yield f"The targets are relabelled for a margin of {in_gib(board['margin_mib'])} GiB."
    used = {mark for rows in board["tracks"].values() for row in rows for mark in _marks(row)}
    yield from (f"({mark}) {meaning}" for mark, meaning in _MARKS.items() if mark in used)


def _marks(row: dict[str, Any]) -> str:
    earned = {
        "*": row["saw_targets"],
        "t": row.get("set_apart") == "trivial",
        "p": row["origin"] == "published",
        "f": row["fallbacks"] and "misses" not in row,
    }
    return "".join(mark for mark, applies in earned.items() if applies)


def _cells(row: dict[str, Any]) -> tuple[str | Text, ...]:
    marks = f" ({_marks(row)})" if _marks(row) else ""
    style = {"published": "dim", "reference": ""}.get(row["origin"], "bold")
    head = str(row["rank"] or "-"), Text(printable(row["method"]) + marks, style=style)
    if "misses" in row:
        return *head, percent(row["score"]), *field.cells(row)
    return (
        *head,
        alarming(row["approved_memory_failure"]),
        str(row["approved_above_margin"]),
        percent(row["three_state_accuracy"]),
        percent(row["within_margin_recall"]),
        in_gib(row["mean_absolute_error_mib"]),
    )
