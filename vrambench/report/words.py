"""A forecast and a plan in words, for the terminal, the page and the notebook. Standard library only."""

import shlex
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from vrambench.catalog.versions import TITLES
from vrambench.files.text import printable
from vrambench.frameworks.base import framework_named
from vrambench.memory.behaviour import FRAMEWORKS
from vrambench.memory.engines import ENGINES
from vrambench.memory.trainers import TRAINERS
from vrambench.spec import Forecast, Job, State
from vrambench.spec.forecast import FittingLengths, duration, figure, gib

if TYPE_CHECKING:
    from vrambench.advice.growth import Crossing, Growth
    from vrambench.advice.options import Option
    from vrambench.logs import Diagnosis

VERDICTS = {
    State.WITHIN_MARGIN: ("Fits", "green"),
    State.ABOVE_MARGIN: ("Too tight", "yellow"),
    State.MEMORY_FAILURE: ("Does not fit", "red"),
}
RUN_VERDICTS = {
    State.WITHIN_MARGIN: ("Completed within the margin", "bold green"),
    State.ABOVE_MARGIN: ("Completed, but above the margin", "bold yellow"),
    State.MEMORY_FAILURE: ("Ran out of GPU memory", "bold red"),
    State.UNRESOLVED: ("Unresolved", "bold yellow"),
}
_OUTCOMES = {
    "ran": ("The run completed", "green"),
    "memory_failure": ("Out of GPU memory", "red"),
    "host_oom": ("Out of host memory", "red"),
    "other_failure": ("Failed, but not for lack of memory", "yellow"),
    "undetermined": ("Undetermined: the log states no cause", "yellow"),
}
_OTHER_LENGTHS = {
    "caps": "At the worst lengths that the caps allow",
    "typical": "At the real lengths",
    "half_of_caps": "If lengths average half of the caps",
}
_LOGGED = {
    "max_memory_allocated_gib": "max_memory_allocated, GiB",
    "max_memory_reserved_gib": "max_memory_reserved, GiB",
    "kv_cache_gib": "KV cache, GiB",
    "kv_cache_tokens": "KV cache, tokens",
}


def counted(number: int, noun: str, ending: str = "s") -> str:
    """Such as `1 run` and `2 runs`."""
    return f"{number:,} {noun}{'' if number == 1 else ending}"


def chance(probability: float) -> str:
    """A probability, without false precision at either end."""
    return "below 1%" if probability < 0.01 else "above 99%" if probability > 0.99 else f"{probability:.0%}"


def pasteable(overrides: Iterable[str], indent: str = "") -> str:
    """Overrides as a shell takes them, one on each line."""
    return " \\\n".join(indent + shlex.quote(override) for override in overrides)


def describe_job(job: Job) -> str:
    """A job in one line."""
    work = "generation only"
    if trainer := job.trainer:
        adaptation = f"LoRA rank {trainer.lora_rank}" if trainer.lora_rank else "full fine-tuning"
        work = f"{trainer.algorithm.upper()}, {adaptation}{TRAINERS[trainer.strategy].describe(trainer)}"
    titles = TITLES | {
        job.framework: FRAMEWORKS[job.framework].title,
        job.rollout.engine: ENGINES[job.rollout.engine].title,
    }
    stack = ", ".join(f"{titles.get(name, name)} {version}" for name, version in job.versions.items())
    work += f" ({stack})" if stack else ""
    return printable(f"{job.model.name} on {job.gpus} x {job.device.name}: {work}")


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


def diagnosis_headline(diagnosis: "Diagnosis") -> tuple[str, str, str]:
    """How a run ended, the colour of that, and what follows it: where, when, and of which kind."""
    details = f", in {diagnosis.stage.value}" if diagnosis.stage else ""
    if diagnosis.last_step is not None:
        details += f", after step {diagnosis.last_step:,}"
    if diagnosis.outcome.value != "ran":
        details += f" ({diagnosis.kind})"
    return *_OUTCOMES[diagnosis.outcome.value], details


def _fits_while(forecast: Forecast, means: FittingLengths) -> str:
    side = "over" if means.or_longer else "under"
    verb = "fits" if means.safely else "barely fits"
    words = f"{verb} while responses average {side} {means.mean_response_tokens:,} tokens"
    if not means.or_longer and means.mean_prompt_tokens < forecast.job.lengths.max_prompt:
        words += f" and prompts under {means.mean_prompt_tokens:,}"
    return f"{words}, as far as it is modelled" if forecast.unmodelled else words


def verdict_sentence(forecast: Forecast) -> str:
    """What follows the verdict's word."""
    if forecast.pools and forecast.pools[0].state is not forecast.state:
        names = " and ".join(pool.name for pool in forecast.pools if pool.state is forecast.state)
        return f"That is on the {names} GPUs; the stages below are the trainer's."
    job, peak, stage = forecast.job, forecast.peak_mib, forecast.limiting_stage.value
    capacity, when = job.device.capacity_mib, forecast.fits_while and "At the worst lengths"
    used, whole = gib(peak, capacity), gib(capacity, peak)
    if forecast.state is State.MEMORY_FAILURE:
        need = f" It needs {used} GiB of the {whole} on each GPU." if peak > capacity else ""
        return f"{when + ' it' if when else 'It'} fails in {stage}.{need}"
    sentence = f"{when + ' the' if when else 'The'} peak is {used} GiB of {whole} per GPU, in {stage}"
    if forecast.state is State.ABOVE_MARGIN:
        left, margin = gib(capacity - peak, job.margin_mib), gib(job.margin_mib, capacity - peak)
        return f"{sentence}: {left} GiB are left, less than the margin of {margin}."
    return f"{sentence}, with {gib(capacity - peak)} GiB to spare."


def qualifications(forecast: Forecast) -> Iterator[tuple[str, str]]:
    """What must be read with the verdict, each with its colour."""
    yield from ((check.message, "red") for check in forecast.checks if not check.passed)
    yield from ((refusal, "red") for refusal in forecast.refusals)
    if forecast.state is State.WITHIN_MARGIN:
        for reason in forecast.unsafe_because:
            if reason not in (*forecast.refusals, *forecast.disagreements) and not reason.endswith(
                forecast.unmodelled
            ):
                yield reason, headline(forecast)[1]
    for pool in forecast.pools:
        verdict, colour = VERDICTS[pool.state]
        if pool.state is State.WITHIN_MARGIN and not pool.safe:
            verdict, colour = "Probably fits, but not safely", "yellow"
        peak = f"{gib(pool.peak_mib)} GiB in {pool.limiting_stage.value}"
        why = (
            pool.unsafe_because
            if pool.name != "trainer" and forecast.state is not State.WITHIN_MARGIN
            else ()
        )
        yield (
            " ".join(
                [f"Pool {pool.name}, {pool.model} on {counted(pool.gpus, 'GPU')}: {verdict}; {peak}.", *why]
            ),
            colour,
        )
    if forecast.disagreements:
        hint = "Check the GPU and the versions; a fork or another process on the card can also explain it."
        yield f"The forecast disagrees with the log. {' '.join(forecast.disagreements)} {hint}", "yellow"
    if forecast.refusals and forecast.fits_while:
        yield f"Once it starts, it {_fits_while(forecast, forecast.fits_while)}.", ""
    if other := other_verdict(forecast):
        yield other, ""
    if forecast.constants != "shipped":
        yield f"Calibration: the local profile {forecast.constants}.", ""


def other_verdict(forecast: Forecast) -> str:
    """The verdict for the lengths that the forecast does not use, if it differs."""
    if not (other := forecast.other_verdict) or forecast.fits_while:
        return ""
    figures = f"{gib(other.peak_mib)} GiB in {other.limiting_stage.value}"
    return f"{_OTHER_LENGTHS[other.lengths]}: {VERDICTS[other.state][0].lower()} ({figures})."


def certainty(forecast: Forecast) -> str:
    """The interval and the risk."""
    low, high = map(gib, forecast.interval_mib)
    return f"90% interval: {low} to {high} GiB. Failure probability: {chance(forecast.failure_probability)}."


def host_sentence(forecast: Forecast) -> str:
    """The RAM that a node needs."""
    room = forecast.job.host_memory_mib
    of = f" of {room / 1024:,.0f}" if room else ""
    return f"Host RAM: about {forecast.host_mib / 1024:,.0f} GiB{of} per node."


def log_sentences(forecast: Forecast) -> list[str]:
    """What a user can check against the job's own log, and against `nvidia-smi`."""
    logged, figures, sentences = forecast.logged, [], []
    if logged.max_memory_allocated_gib is not None:
        allocated, reserved = logged.max_memory_allocated_gib, logged.max_memory_reserved_gib
        figures.append(f"max_memory_allocated {allocated:,.1f} GiB, max_memory_reserved {reserved:,.1f}")
    if logged.kv_cache_tokens:
        figures.append(f"a KV cache of {logged.kv_cache_gib:,.1f} GiB ({logged.kv_cache_tokens:,} tokens)")
    if figures and not measured_rows(forecast):
        when = "At the worst lengths its" if forecast.lengths == "caps" and forecast.job.trainer else "Its"
        sentences.append(f"{when} log should show {'; '.join(figures)}.")
    if (
        forecast.state is not State.MEMORY_FAILURE
        and (forecast.long_run_peak_mib or 0) > forecast.interval_mib[1]
    ):
        sentences.append(
            f"nvidia-smi may climb to {gib(forecast.long_run_peak_mib or 0)} GiB as PyTorch's cache grows; "
            "that is given back before anything fails."
        )
    return sentences


def measured_rows(forecast: Forecast) -> list[tuple[str, str, str, str]]:
    """For each figure in the log: its name, the forecast, the log's, and how far the forecast is off."""
    rows = []
    for name, title in _LOGGED.items():
        expected, measured = getattr(forecast.logged, name), getattr(forecast.measured, name, None)
        if measured:
            form = ",.1f" if name.endswith("_gib") else ",.0f"
            shown, off = (
                ("", "") if expected is None else (f"{expected:{form}}", f"{expected / measured - 1:+.0%}")
            )
            rows.append((title, shown, f"{measured:{form}}", off))
    return rows


def near_sentences(forecast: Forecast) -> list[str]:
    """The public runs most like the job."""
    endings = {"ran": "ran", "memory_failure": "ran out of GPU memory", "host_oom": "ran out of host memory"}
    return [
        f"{run.model}{' with LoRA' * run.lora} on {run.gpus} x {run.gpu} "
        f"{endings.get(run.outcome, '')}: {run.url}"
        for run in forecast.evidence_runs
    ]


def option_sentence(option: "Option") -> str:
    """What a plan's option leads to."""
    result = option.forecast
    return (
        f"{step_of(option)} Peak {gib(result.peak_mib)} GiB in {result.limiting_stage.value}, up to "
        f"{gib(result.interval_mib[1])} ({result.evidence.value}); "
        f"host RAM about {result.host_mib / 1024:,.0f} GiB."
    ).lstrip()


def step_of(option: "Option") -> str:
    """An option's step against the job's own; nothing where the card's speed is unknown."""
    ratio = option.time_ratio
    step = duration(option.step_s, option.step_s / ratio if ratio and 0.25 < ratio < 4 else None)
    return f"Step about {step}{_against(ratio)}." if option.step_s else ""


def _against(ratio: float | None) -> str:
    if ratio is None:
        return ""
    if 0.95 < ratio < 1.05:
        return ", much as it is now"
    if 0.6 < ratio < 1.6:
        return f", {5 * round(20 * abs(ratio - 1))}% {'shorter' if ratio < 1 else 'longer'}"
    return f", {figure(1 / ratio)} times as fast" if ratio < 1 else f", {figure(ratio)} times as long"


def arguments_of(option: "Option", indent: str = "") -> str:
    """An option's overrides as its framework's command takes them; for code, the lines to change.

    An argument in brackets is a remark, such as what to remove.
    """
    if option.edits:
        return "\n".join(indent + edit for edit in option.edits)
    arguments = map(framework_named(option.forecast.job.framework).as_argument, option.overrides)
    return " \\\n".join(indent + (each if each.startswith("(") else shlex.quote(each)) for each in arguments)


def growth_sentences(growth: "Growth | None", job: Job) -> list[str]:
    """At which length, and at which step, the job stops fitting."""
    if growth is None:
        return []
    margin, capacity = growth.margin, growth.capacity
    if capacity.mean_response_tokens == 1:
        return ["It fails at any response length."]
    cap = f"up to the cap of {job.lengths.max_response:,} tokens"
    if margin.mean_response_tokens is None and margin.step is None:
        return [f"It stays within the margin at any response length {cap}."]
    first = "It is above the margin at any response length."
    if margin.mean_response_tokens != 1:
        first = _sentence("It leaves the margin", margin, growth.last_step)
    if capacity.mean_response_tokens is None and capacity.step is None:
        return [first, f"It does not run out of memory at any length {cap}."]
    return [first, _sentence("It runs out of memory", capacity, growth.last_step)]


def _sentence(event: str, crossing: "Crossing", last_step: int) -> str:
    tokens = crossing.mean_response_tokens
    length = f" once a step's responses average about {tokens:,} tokens" if tokens else ""
    if crossing.step is not None:
        return f"{event}{length}; in this log, first at step {crossing.step:,}."
    trend = f"; its trend gets there near step {crossing.projected_step:,}" if crossing.projected_step else ""
    return f"{event}{length}. The log's {last_step:,} steps stay below that{trend}."


def pipeline_sentences(forecast: Forecast) -> list[str]:
    """One for each stage of a pipeline."""
    return [
        f"{number}: {part.layers:g} layers, {gib(part.peak_mib)} GiB in {part.limiting_stage.value}"
        for number, part in enumerate(forecast.pipeline_stages)
    ]
