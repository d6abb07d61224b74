"""Forecasts and plans in the terminal: the verdict first, then where the memory goes or what to change."""

import json
import sys
from collections import Counter
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from vrambench.report import words
from vrambench.report.assumptions import Assumptions
from vrambench.report.console import console, print_list, printable, say
from vrambench.report.terms import groups_in, named_terms, stacked
from vrambench.report.times import starvation, time_sentences
from vrambench.spec import PREDICTABLE, Forecast, Stage, State
from vrambench.spec.forecast import duration, gib

_MOST_TERMS, _ENOUGH_OF_THE_PEAK = 5, 0.85
_WIDEST_ID = 72
_MOST_LISTED = 20


def print_verdict(forecast: Forecast, out: Console) -> None:
    """The job, the verdict, and what qualifies it."""
    verdict, colour = words.headline(forecast)
    say(words.describe_job(forecast.job), "dim")
    state = f" ({forecast.state.value})" if verdict == words.VERDICTS[forecast.state][0] else ""
    line = Text.assemble((verdict, f"bold {colour}"), f"{state}. ", words.verdict_sentence(forecast))
    out.print(line, soft_wrap=True)
    for sentence, style in words.qualifications(forecast):
        say(sentence, style)


def print_forecast(forecast: Forecast, growth: Iterable[str] = (), brief: Assumptions | None = None) -> None:
    """`growth` says what happens as responses get longer. Without `brief`, nothing is left out."""
    out = console()
    print_verdict(forecast, out)
    print_list("As responses grow", growth, out)
    out.print()
    _print_stages(forecast, out)
    print_list("Pipeline stages (the fullest decides)", words.pipeline_sentences(forecast), out)
    for stage in [forecast.limiting_stage] if brief else forecast.stages:
        _print_terms(forecast, stage, out, brief=bool(brief))
    if not brief:
        print_list("Checks passed", (check.message for check in forecast.checks if check.passed), out)
    say(f"\n{words.certainty(forecast)}")
    notes = list(forecast.evidence_notes)
    if brief and len(notes) > 2:
        notes[1:] = [f"and {len(notes) - 1} more"]
    say(f"Evidence: {forecast.evidence.value}" + (f" ({'; '.join(notes)})." if notes else "."))
    for sentence in words.near_sentences(forecast)[: 1 if brief else None]:
        say(f"  Near: {sentence}", "dim")
    for sentence in words.log_sentences(forecast):
        say(sentence)
    say(words.host_sentence(forecast), "" if forecast.host_fits else "red")
    for sentence in time_sentences(forecast):
        say(sentence)
    if warning := starvation(forecast):
        say(warning, "yellow")
    if forecast.time and not brief:
        print_list("The time assumes", forecast.time.assumptions, out, "dim")
    if rows := words.measured_rows(forecast):
        say(f"\n{'':27}{'forecast':>10}{'in the log':>12}", "bold")
        for title, expected, measured, off in rows:
            say(f"  {title:25}{expected:>10}{measured:>12}{off:>7}")
    print_small_print(forecast, out, brief)


def print_small_print(forecast: Forecast, out: Console, brief: Assumptions | None = None) -> None:
    """What is left out, and what is assumed."""
    print_list("Not modelled", forecast.unmodelled, out, "yellow")
    if brief is None:
        assumed = [each for each in forecast.assumptions if each not in forecast.refusals]
        print_list("Assumptions", assumed, out, "dim")
        return
    print_list("Assumptions that could change the verdict", brief.deciding, out)
    out.print()
    for sentence in brief.versions:
        say(sentence, "dim")
    more = words.counted(brief.hidden, "more assumption") if brief.hidden else "the rest"
    say(f"--verbose shows {more}.", "dim")


def _print_stages(forecast: Forecast, out: Console) -> None:
    """Letters as well as colours, so that the bars survive a log file."""
    capacity, names = forecast.job.device.capacity_mib, max(map(len, forecast.stages))
    figures = max(len(gib(part.peak_mib)) for part in forecast.stages.values())
    mib_per_cell = max(forecast.peak_mib, capacity) / max(10, min(60, out.width - names - figures - 8))
    full = round(capacity / mib_per_cell)
    for stage, part in forecast.stages.items():
        bar, total = Text(), 0.0
        for group, mib in stacked(forecast, stage).items():
            total += mib
            bar.append(group.letter * (round(total / mib_per_cell) - len(bar)), group.colour)
        bar.append("." * (full - len(bar)), "dim")
        label = f"{stage.value:{names}} {gib(part.peak_mib):>{figures}} GiB "
        style = "bold" if stage is forecast.limiting_stage else ""
        out.print(Text.assemble((label, style), bar[:full], "|", bar[full:]), soft_wrap=True)
    line = Text()
    keys = [Text.assemble((group.letter, group.colour), f" {group.title}") for group in groups_in(forecast)]
    for key in [*keys, Text("| capacity")]:
        if line and len(line) + 2 + len(key) > out.width:
            out.print(line, soft_wrap=True)
            line = Text()
        line = Text.assemble(line, "  ", key) if line else key
    out.print(line, soft_wrap=True)


def _print_terms(forecast: Forecast, stage: Stage, out: Console, *, brief: bool) -> None:
    terms, peak = named_terms(forecast, stage), forecast.stages[stage].peak_mib
    rows, total = [], 0.0
    for place, term in enumerate(terms):
        enough = place == _MOST_TERMS or total >= _ENOUGH_OF_THE_PEAK * peak
        if brief and enough and place < len(terms) - 1:
            rows.append((peak - total, f"in {len(terms) - place} smaller terms", "dim"))
            break
        rows.append((term.mib, term.name, term.group.colour))
        total += term.mib
    say(f"\nIn {stage.value}, GiB:", "bold")
    for mib, name, style in rows:
        figure = f"{mib / 1024:7,.{1 if brief else 3}f} "
        out.print(Text.assemble(figure, (printable(name), style)), soft_wrap=True)


def write_rows(forecasts: Iterable[tuple[str, Forecast]], id_width: int, *, as_json: bool) -> bool:
    """Write a line for each forecast as it comes, under its run's id, and say whether all fit safely."""
    width = min(max(id_width, len("run_id")), _WIDEST_ID)
    write, all_safe = sys.stdout.write, True
    states: Counter[State] = Counter()
    names, unmodelled, assumed = set(), dict[str, None](), False
    if not as_json:
        figures = f"{'peak GiB':>8}  {'90% interval':>14}  {'step':>9}"
        write(f"{'run_id':{width}}  {'state':14}  {figures}  limiting stage\n")
    for run_id, result in forecasts:
        all_safe &= result.safe
        states[result.state] += 1
        names.add(result.constants)
        assumed |= bool(result.time and result.time.lengths == "assumed")
        unmodelled |= dict.fromkeys(result.unmodelled[: _MOST_LISTED - len(unmodelled)])
        line = json.dumps({"run_id": run_id} | result.to_dict()) if as_json else _line(run_id, result, width)
        write(line + "\n")
    if not as_json:
        counts = ", ".join(f"{states[state]:,} {state.value}" for state in PREDICTABLE)
        local = "".join(f" Calibration: the local profile {name}." for name in names - {"shipped"})
        local += " *At assumed lengths." * assumed
        write(printable(f"\n{counts}.{local}\n" + "".join(f"Not modelled: {part}\n" for part in unmodelled)))
    return all_safe


def _line(run_id: str, result: Forecast, width: int) -> str:
    interval = " to ".join(map(gib, result.interval_mib))
    refused = "".join(f" ({check.name})" for check in result.checks if not check.passed)
    refused += " (will not run as written)" if result.refusals else ""
    refused += " (in part not modelled)" if result.unmodelled else ""
    name = " ".join(printable(run_id).split())
    figures = f"{result.state.value:14}  {gib(result.peak_mib):>8}  {interval:>14}"
    time = None if result.state is State.MEMORY_FAILURE else result.time
    figures += f"  {duration(time.step_s) + '*' * (time.lengths == 'assumed') if time else '-':>9}"
    return f"{name:{width}}  {figures}  {result.limiting_stage.value}{refused}"
