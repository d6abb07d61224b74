"""A forecast in the terminal: the verdict first, then where the memory goes."""

from collections.abc import Iterable

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from vrambench.report.console import console, printable
from vrambench.report.terms import GROUPS, group_of, spoken
from vrambench.spec import Forecast, Job, Stage, State
from vrambench.spec.forecast import FittingLengths

VERDICTS = {
    State.WITHIN_MARGIN: ("Fits", "green"),
    State.ABOVE_MARGIN: ("Too tight", "yellow"),
    State.MEMORY_FAILURE: ("Does not fit", "red"),
}
_OTHER_LENGTHS = {
    "caps": "At the worst lengths that the caps allow",
    "typical": "At the real lengths",
    "half_of_caps": "If lengths average half of the caps",
}
_SMALLEST_TERM_MIB = 0.5


def describe_job(job: Job) -> str:
    """A job in one line."""
    trainer = job.trainer
    work = "generation only"
    if trainer:
        adaptation = f"LoRA rank {trainer.lora_rank}" if trainer.lora_rank else "full fine-tuning"
        work = f"{trainer.algorithm.upper()}, {adaptation}"
    versions = {"verl": job.versions.verl, "TRL": job.versions.trl, "vLLM": job.versions.vllm}
    stack = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    return printable(f"{job.model.name} on {job.gpus} x {job.device.name}: {work} ({stack})")


def verdict_sentence(forecast: Forecast) -> str:
    """What follows the verdict's word."""
    job, peak, stage = forecast.job, forecast.peak_mib, forecast.limiting_stage.value
    capacity, when = job.device.capacity_mib, forecast.fits_while and "At the worst lengths"
    if forecast.state is State.MEMORY_FAILURE:
        need = f" It needs {peak:,.0f} MiB of the {capacity:,} on each GPU." if peak > capacity else ""
        return f"{when + ' it' if when else 'It'} fails in {stage}.{need}"
    sentence = (
        f"{when + ' the' if when else 'The'} peak is {peak:,.0f} MiB of {capacity:,} per GPU, in {stage}"
    )
    if forecast.state is State.ABOVE_MARGIN:
        return f"{sentence}: {capacity - peak:,.0f} MiB are left, less than the margin of {job.margin_mib:,}."
    return f"{sentence}, with {capacity - peak:,.0f} MiB to spare."


def headline(forecast: Forecast) -> tuple[str, str]:
    """The verdict's words and colour. A job is never said just to fit unless it does so safely."""
    if forecast.refusals:
        return "Will not run as written", "red"
    if forecast.fits_while and forecast.host_fits:
        return f"It {_fits_while(forecast, forecast.fits_while)}", "yellow"
    if forecast.state is not State.WITHIN_MARGIN:
        return VERDICTS[forecast.state]
    if not forecast.host_fits:
        return "Does not fit the host's memory", "red"
    if forecast.unmodelled:
        words = "Fits, as far as it is modelled" if forecast.safe else "Not safe: part of it is not modelled"
        return words, "yellow"
    return VERDICTS[forecast.state] if forecast.safe else ("Probably fits, but not safely", "yellow")


def _fits_while(forecast: Forecast, means: FittingLengths) -> str:
    side = "over" if means.or_longer else "under"
    words = f"fits while responses average {side} {means.mean_response_tokens:,} tokens"
    if not means.or_longer and means.mean_prompt_tokens < forecast.job.lengths.max_prompt:
        words += f" and prompts under {means.mean_prompt_tokens:,}"
    return f"{words}, as far as it is modelled" if forecast.unmodelled else words


def percent(probability: float) -> str:
    """A probability, without false precision at either end."""
    return "below 1%" if probability < 0.01 else "above 99%" if probability > 0.99 else f"{probability:.0%}"


def print_verdict(forecast: Forecast, out: Console) -> None:
    """The job, the verdict, and what qualifies it."""
    job = forecast.job
    words, colour = headline(forecast)
    out.print(describe_job(job), style="dim", soft_wrap=True)
    state = f" ({forecast.state.value})" if words == VERDICTS[forecast.state][0] else ""
    out.print(
        Text.assemble((words, f"bold {colour}"), f"{state}. ", verdict_sentence(forecast)), soft_wrap=True
    )
    for check in forecast.checks:
        if not check.passed:
            out.print(check.message, style="red", soft_wrap=True)
    for refusal in forecast.refusals:
        out.print(printable(refusal), style="red", soft_wrap=True)
    if forecast.state is State.WITHIN_MARGIN:
        for reason in forecast.unsafe_because:
            if reason not in forecast.refusals and not reason.endswith(forecast.unmodelled):
                out.print(reason, style=colour, soft_wrap=True)
    if forecast.refusals and forecast.fits_while:
        out.print(f"Once it starts, it {_fits_while(forecast, forecast.fits_while)}.", soft_wrap=True)
    if other := other_verdict_text(forecast):
        out.print(other, soft_wrap=True)
    if forecast.constants != "shipped":
        out.print(printable(f"Calibration: the local profile {forecast.constants}."), soft_wrap=True)


def other_verdict_text(forecast: Forecast) -> Text | None:
    """The verdict for the lengths that the forecast does not use, if it differs."""
    if not (other := forecast.other_verdict) or forecast.fits_while:
        return None
    words, colour = VERDICTS[other.state]
    figures = f" ({other.peak_mib:,.0f} MiB in {other.limiting_stage.value})."
    return Text.assemble(f"{_OTHER_LENGTHS[other.lengths]}: ", (words.lower(), colour), figures)


def print_forecast(forecast: Forecast, growth: Iterable[str] = ()) -> None:
    """The whole forecast. `growth` says what happens as responses get longer."""
    out, job = console(), forecast.job
    print_verdict(forecast, out)
    print_list("As responses grow", growth, out)
    out.print()
    _print_stages(forecast, out)
    out.print()
    low, high = forecast.interval_mib
    chance = percent(forecast.failure_probability)
    out.print(f"90% interval: {low:,.0f} to {high:,.0f} MiB. Failure probability: {chance}.", soft_wrap=True)
    reasons = f" ({'; '.join(forecast.evidence_notes)})" if forecast.evidence_notes else ""
    out.print(printable(f"Evidence: {forecast.evidence.value}{reasons}."), soft_wrap=True)
    room = f" of {job.host_memory_mib / 1024:,.0f}" if job.host_memory_mib else ""
    host = f"Host RAM: about {forecast.host_mib / 1024:,.0f} GiB{room} per node."
    out.print(host, style="" if forecast.host_fits else "red", soft_wrap=True)
    print_small_print(forecast, out)


def print_small_print(forecast: Forecast, out: Console) -> None:
    """What is left out, and what is assumed."""
    print_list("Not modelled", forecast.unmodelled, out, "yellow")
    print_list(
        "Assumptions", [each for each in forecast.assumptions if each not in forecast.refusals], out, "dim"
    )


def print_list(title: str, sentences: Iterable[str], out: Console, style: str = "") -> None:
    """A titled list, or nothing if it is empty."""
    if listed := list(sentences):
        out.print(f"\n{title}", style="bold")
        for sentence in listed:
            out.print(f"  - {printable(sentence)}", style=style, soft_wrap=True)


def _print_stages(forecast: Forecast, out: Console) -> None:
    capacity = forecast.job.device.capacity_mib
    width = max(10, min(60, out.width - 34))
    mib_per_cell = max(forecast.peak_mib, capacity) / width
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(justify="right", no_wrap=True)
    table.add_column(no_wrap=True)
    for stage, part in forecast.stages.items():
        style = "bold" if stage is forecast.limiting_stage else ""
        bar = _bar(part.terms, mib_per_cell, round(capacity / mib_per_cell))
        table.add_row(Text(stage.value, style), Text(f"{part.peak_mib:,.0f} MiB", style), bar)
    out.print(table)
    used = {group_of(name) for part in forecast.stages.values() for name in part.terms}
    keys = [
        Text.assemble((group.letter, group.colour), f" {group.title}") for group in GROUPS if group in used
    ]
    out.print(Text("  ").join([*keys, Text("| capacity")]))
    out.print()
    _print_terms(forecast, forecast.limiting_stage, out)


def _bar(terms: dict[str, float], mib_per_cell: float, capacity_cells: int) -> Text:
    """Letters as well as colours, so that the bar survives a log file."""
    bar, total = Text(), 0.0
    for group in GROUPS:
        total += sum(mib for name, mib in terms.items() if group_of(name) is group)
        bar.append(group.letter * (round(total / mib_per_cell) - len(bar)), group.colour)
    bar.append("." * (capacity_cells - len(bar)), "dim")
    return Text.assemble(bar[:capacity_cells], "|", bar[capacity_cells:])


def _print_terms(forecast: Forecast, stage: Stage, out: Console) -> None:
    out.print(f"In {stage.value}, MiB:", style="bold")
    table = Table.grid(padding=(0, 1))
    table.add_column(justify="right")
    table.add_column()
    for name, mib in sorted(forecast.stages[stage].terms.items(), key=lambda item: -item[1]):
        if mib >= _SMALLEST_TERM_MIB:
            table.add_row(f"{mib:,.0f}", Text(spoken(name), group_of(name).colour))
    out.print(Padding(table, (0, 0, 0, 2), expand=False))
