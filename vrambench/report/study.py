"""A study in the terminal: its plan, its seal, its results and its audit."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from rich.table import Table
from rich.text import Text

from vrambench.report.console import alarming, console, figure_table, in_gib, printable, say
from vrambench.report.words import counted
from vrambench.study.opening import Study

Json = dict[str, Any]

REHEARSAL = (
    "CPU rehearsal: a tiny model ran in the place of each job. Its outcomes and scores show that the study "
    "works, and say nothing about a GPU or a predictor."
)
_KINDS = {"sealed": "sealed", "unsealed": "not sealed", "imported": "imported, and not sealed by vrambench"}


def _say(lines: Iterable[str], style: str = "") -> None:
    for line in lines:
        say(line, style)


def _show(table: Table) -> None:
    out = console()
    out.print()
    out.print(table)
    out.print()


def _heading(document: Json) -> None:
    _say([f"Study {document['name']}: {_KINDS[document['kind']]}"], "bold")
    _say([REHEARSAL] if document["rehearsal"] else [], "yellow")


def _hashes(document: Json) -> Iterator[str]:
    for title, key in (("Seal:  ", "seal_sha256"), ("Ledger:", "ledger_sha256")):
        if document.get(key):
            yield f"{title} {document[key]}"


def _plan(status: Json) -> Iterator[str]:
    counts, estimate, progress = status["counts"], status["estimate"], status["progress"]
    pairs = f", in {counted(counts['planned_pairs'], 'pair')}" if counts["planned_pairs"] else ""
    yield (
        f"Planned: {counted(counts['planned_processes'], 'process', 'es')} of "
        f"{counted(counts['planned_configurations'], 'configuration')}{pairs}."
    )
    if progress["pending"] < counts["planned_processes"]:
        parts = (f"{count} {name.replace('_', ' ')}" for name, count in progress.items() if count)
        yield f"Progress: {', '.join(parts)}. {status['gpu_hours']:,.2f} GPU-hours spent."
    if estimate:
        yield (
            "Still to run: about {gpu_hours:,.1f} GPU-hours ({low_gpu_hours:,.1f} to {high_gpu_hours:,.1f}), "
            "or {hours_in_turn:,.1f} hours one after another."
        ).format(**estimate)
        yield estimate["basis"]


def amendment_line(row: Json) -> str:
    """When, why and what."""
    launches = counted(row["launches_before"], "launch", "es")
    when = "before any run" if row["before_any_run"] else f"after {launches}"
    return f"Amended {when}: {row['reason']}" + "".join(f"\n  {change}" for change in row["changes"])


def print_status(status: Json, *, by_slot: bool = False) -> None:
    """The slots, by configuration unless `by_slot`, then the totals."""
    _heading(status)
    rows, counts = [], defaultdict[str, Counter[str]](Counter)
    for row in status["slots"]:
        word = row["state"] if row["progress"] == "done" else row["progress"].replace("_", " ")
        counts[row["configuration_id"]][word] += 1
        state = Text(printable("\n".join(filter(None, (word, row["failure_kind"])))))
        rows.append((row["slot_id"], state, in_gib(row["observed_peak_mib"]), str(row["attempts"])))
    if by_slot:
        _show(figure_table("", ("Slot", "State", "Peak GiB", "Tries"), rows))
    else:
        sums = ((key, "\n".join(f"{n} {word}" for word, n in counts[key].items())) for key in sorted(counts))
        _show(figure_table("", ("Configuration", "Slots"), sums))
    _say(_plan(status))
    _say([f"Predictors: {', '.join(status['predictors'])}"] if status["predictors"] else [])
    _say([*map(amendment_line, status["amendments"]), *_hashes(status)])
    _say(status["notes"], "yellow")


def print_seal(study: Study, status: Json) -> None:
    """What was predicted, and the hash to publish."""
    _heading(status)
    rows = []
    for key in study.matrix.target:
        for place, (name, own) in enumerate(study.predictions.items()):
            state = own[key].state.value + "*" * own[key].saw_targets
            rows.append(("" if place else key, name, state, in_gib(own[key].peak_mib)))
    _show(figure_table("", ("Configuration", "Predictor", "Predicted", "Peak GiB"), rows))
    if any(each.saw_targets for own in study.predictions.values() for each in own.values()):
        _say(["* The predictor was given runs of this very setting, so this is a repeat and no test of it."])
    _say([*_plan(status), *_hashes(status)])
    _say(status["notes"], "yellow")


def print_results(results: Json) -> None:
    """The scores, approved failures first; then each label, and the account of every slot."""
    _heading(results)
    if results["scores"]:
        _show(_score_table(results["scores"]))
    rows = []
    for row in results["configurations"]:
        eligible = sum(count for state, count in row["run_states"].items() if state != "unresolved")
        rows.append((row["configuration_id"], row["state"], str(eligible), in_gib(row["peak_mib"])))
    console().print(figure_table("", ("Configuration", "Label", "Eligible\nruns", "Peak\nGiB"), rows))
    totals = {**results["counts"], "recorded_attempts": results["recorded_attempts"]}
    counts = [(name, f"{count:,}") for name, count in totals.items()]
    _show(figure_table("", ("Count", ""), [*counts, ("gpu_hours", f"{results['gpu_hours']:,.2f}")]))
    _say(map(amendment_line, results["amendments"]))
    _say(result_notes(results), "yellow")


def _score_table(scores: Json) -> Table:
    headers = ("Predictor", "Approved\nfailures", "Approved\nabove", "Correct", "Approved,\nunresolved")
    rows = (
        (
            name,
            alarming(score["approved_memory_failure"]),
            str(score["approved_above_margin"]),
            f"{score['correct_three_state']}/{score['queries']}",
            f"{score['approved_unresolved']}/{score['unresolved_targets']}",
            in_gib(score["peaks"]["mean_absolute_error_mib"]),
        )
        for name, score in scores.items()
    )
    return figure_table("", (*headers, "Peak error\nGiB"), rows)


def result_notes(results: Json) -> Iterator[str]:
    """What a reader of the scores must also know."""
    if results["credit"]:
        yield results["credit"]
    for name, score in results["scores"].items():
        if count := score["approved_unresolved"]:
            failed = score["approved_unresolved_known_memory_failure"]
            known = f" A run of {failed} of them ran out of GPU memory." if failed else ""
            approved = counted(count, "unresolved configuration")
            yield f"{name} approved {approved}, which is not scored.{known}"
        if count := score["saw_targets"]:
            yield f"{name} was given runs of {counted(count, 'configuration')} here: no test of it."
        if count := score["fallbacks"]:
            yield f"{name} could not be applied to {counted(count, 'configuration')}: it gave its fallback."
    slots = results["slots"]
    if count := sum(not row["attempts"] for row in slots):
        planned = counted(len(slots), "slot")
        yield f"No attempt is on record for {count} of {planned}; they count as unresolved."
    for deviation, count in Counter(each for row in slots for each in row["deviations"]).items():
        yield f"{counted(count, 'run')} differed from the job that was predicted: {deviation}."
    for row in slots:
        if row["recorded_state"] not in (None, row["state"]):
            yield f"{row['slot_id']} was recorded as {row['recorded_state']}; it is now {row['state']}."


def print_audit(audit: Json) -> None:
    """Every change, or else what was checked."""
    if findings := audit["findings"]:
        _say([f"Not verified: {counted(len(findings), 'finding')}."], "bold red")
        _say(f"- {finding['message']}" for finding in findings)
    elif audit["kind"] == "imported":
        _say(["Imported, and not sealed by vrambench. The design agrees with its runs."], "bold")
    else:
        recorded = f"{counted(audit['attempts'], 'attempt')} and {counted(audit['amendments'], 'amendment')}"
        _say([f"Verified: the seal, {recorded} are as they were recorded."], "bold green")
    _say([*_hashes(audit), *audit["notes"]])
