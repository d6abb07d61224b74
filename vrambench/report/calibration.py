"""A profile, and what was folded into it, in the terminal."""

import shlex
from collections import defaultdict
from typing import Any

from rich.table import Table

from vrambench.errors import first_few
from vrambench.fitting.profiles import DEFAULT
from vrambench.report.console import console, figure_table, in_gib, printable, say
from vrambench.report.words import counted
from vrambench.spec.forecast import figure as figure_text

_MOST_ROWS = 12
_FIGURES = {
    "max_memory_allocated_gib": "allocated peak, GiB",
    "kv_cache_gib": "KV cache, GiB",
    "kv_cache_tokens": "KV cache, tokens",
}
_COLUMNS = ("before", "after_on_fitted_runs", "after_leaving_each_out")


def print_calibration(report: dict[str, Any], *, every_run: bool) -> None:
    """What changed, the errors before and after, and what was left out."""
    out, name, runs = console(), report["profile"], report["runs"]
    changes = [
        f"{report[key]:,} {phrase}"
        for key, phrase in (
            ("added", "added"),
            ("already_there", "already there"),
            ("forgotten", "taken out"),
        )
        if report[key]
    ]
    head = f"The profile {name} has {counted(len(runs), 'run')}" + (
        f": {', '.join(changes)}." if changes else "."
    )
    say(head, "bold")
    say(f"{report['path']}\n")
    logs = {each["run_id"]: each for each in report["logs"]}
    if measured := [run for run in runs if run["run_id"] not in logs]:
        out.print(_errors(report["gpus"]))
        out.print(
            '"Before" is with the shipped constants. Only the last column is a test: no fit saw the run.'
        )
        if every_run or len(measured) <= _MOST_ROWS:
            out.print()
            out.print(_runs(measured))
    if logs:
        _print_logs(list(logs.values()), runs)
    by_reason = defaultdict(list)
    for each in report["left_out"]:
        by_reason[each["reason"]].append(each["run_id"])
    out.print()
    for reason, ids in by_reason.items():
        say(f"Left out {counted(len(ids), 'run')}: {reason.rstrip('.')}. {first_few(ids, 3)}")
    for warning in report["warnings"]:
        say(warning, "yellow")
    if name == DEFAULT:
        out.print("predict, plan and tune now use this profile; --profile shipped leaves it out.")
    else:
        out.print(printable(f"Use it in predict, plan and tune with --profile {shlex.quote(name)}"))


def _errors(gpus: list[dict[str, Any]]) -> Table:
    rows = []
    for gpu in gpus:
        parts = [gpu[column] or {} for column in _COLUMNS]
        name = printable(f"{gpu['gpu']}, {gpu['software']}" if gpu["software"] else gpu["gpu"])
        if gpu["before"]["mean_error_mib"] is not None or not gpu["crashed_settings"]:
            rows.append((f"{name}: mean error, GiB", *(in_gib(part.get("mean_error_mib")) for part in parts)))
        if crashed := gpu["crashed_settings"]:
            missed = (f"{part['crashes_missed']} of {crashed}" if part else "-" for part in parts)
            rows.append((f"{name}: crashes missed", *missed))
    return figure_table("", ("", "Before", "After, on the\nfitted runs", "After, leaving\neach out"), rows)


def _runs(runs: list[dict[str, Any]]) -> Table:
    rows = (
        (
            printable(run["run_id"]),
            "crashed" if run["peak_mib"] is None else in_gib(run["peak_mib"]),
            in_gib(run["shipped_forecast_mib"]),
            in_gib(run["forecast_mib"]),
        )
        for run in runs
    )
    return figure_table("", ("Run", "Peak, GiB", "Before", "After"), rows)


def _print_logs(logs: list[dict[str, Any]], runs: list[dict[str, Any]]) -> None:
    by_id, rows = {run["run_id"]: run for run in runs}, []
    for log in logs:
        run, file = by_id[log["run_id"]], f" ({log['file']})" if log.get("file") else ""
        ended = "; ran out of memory" if log["crashed"] else ""
        say(
            f"{log['run_id']}{file}: {run['model']} on {run['gpu']}, {log['software']}{ended}; "
            f"teaches {log['teaches']}."
        )
        for sentence in log.get("assumed", ()):
            say(sentence, "yellow")
        for figure, title in _FIGURES.items():
            values = [log[part].get(figure) for part in ("measured", "before", "after")]
            if values[0] is not None:
                digits = 0 if figure.endswith("tokens") else 1
                cells = ("-" if value is None else f"{value:,.{digits}f}" for value in values)
                rows.append((f"{log['run_id']}: {title}", *cells))
        times = log["times"] or {"measured": {}}
        for timer in times["measured"]:
            cells = (figure_text(times[part][timer]) for part in ("measured", "before", "after"))
            rows.append((f"{log['run_id']}: {timer}, seconds", *cells))
    if rows:
        console().print(figure_table("", ("", "Logged", "Before", "After"), rows))
        say("A log does not show contexts or communicators, so it can raise a peak but never lower one.")


def print_profiles(profiles: list[dict[str, Any]]) -> None:
    """One line for each named profile."""
    if not profiles:
        say("There are no profiles. Make one with: vrambench calibrate RUNS")
    for each in profiles:
        about = (
            each["error"] or f"{counted(each['runs'], 'run')} on {', '.join(each['gpus'])} ({each['path']})"
        )
        say(f"{each['profile']}: {about}")
