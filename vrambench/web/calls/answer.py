"""A forecast and a diagnosis as the page shows them. Every word and figure is ready to print."""

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from vrambench.advice.options import Cost, Option
from vrambench.api.question import Question
from vrambench.errors import InputError
from vrambench.frameworks.edits import edits_for
from vrambench.frameworks.fields import explicit
from vrambench.report import words
from vrambench.report.terms import groups_in, named_terms, stacked
from vrambench.report.times import starvation, time_sentences
from vrambench.spec import Forecast, Stage, State
from vrambench.spec.forecast import Evidence, StepTime, duration, figure, gib
from vrambench.web.calls.glossary import explained
from vrambench.web.calls.request import PageRequest
from vrambench.web.calls.session import Asked

if TYPE_CHECKING:
    from vrambench.logs.run import RunLog

Json = dict[str, Any]

_TONES = {"green": "good", "yellow": "warn", "red": "bad"}
_VARIABLES = re.compile(r"--env (?!NAME=)(\w+)=|when the script starts: ((?:\w+, )*\w+)|\$\{?([A-Z]\w*)")
_MOST_VARIABLES = 12
_STEPS = 100  # for a cost, where the run's own are unknown
OBJECTIVES = {"changes": "The fewest changes", "time": "The fastest step", "cost": "The cheapest run"}
_LARGEST = {
    "lengths.max_response": "The longest responses",
    "lengths.max_prompt": "The longest prompts",
    "trainer.micro_batch": "The largest micro-batch",
    "trainer.token_budget": "The largest token budget",
}
_EVIDENCE = {
    Evidence.MEASURED: "Runs with this model, card and software were measured.",
    Evidence.INTERPOLATED: "The job lies within the range of the runs that were measured or logged.",
    Evidence.EXTRAPOLATED: "The job goes beyond every run at hand, and its interval is wider for that.",
}


def verdict_of(result: Forecast) -> dict[str, str]:
    """The verdict's words, and the tone that gives them a sign and a colour."""
    verdict, colour = words.headline(result)
    return {"words": verdict, "tone": _TONES[colour]}


def variables_in(sentences: Iterable[str]) -> list[str]:
    """The script's variables that these sentences say how to set."""
    found = (groups for each in sentences if "--env" in each for groups in _VARIABLES.findall(each))
    names = (name for groups in found for name in "".join(groups).split(", "))
    return list(dict.fromkeys(names))[:_MOST_VARIABLES]


def diagnosis_of(run: "RunLog") -> Json:
    """How the log's run ended."""
    verdict, colour, details = words.diagnosis_headline(run.diagnosis)
    details = details.removeprefix(", ").strip()
    details = details and f"{details[0].upper()}{details[1:]}."
    tone = "none" if run.diagnosis.outcome == "undetermined" else _TONES[colour]  # it may still be running
    return run.diagnosis.to_dict() | {"words": verdict, "tone": tone, "details": details}


def answer_of(asked: Asked) -> Json:
    """`json` is what `predict --json` writes."""
    result, question = asked.forecast(), asked.question
    job, growth = result.job, None
    if question.observed:
        from vrambench.advice.growth import growth_of

        growth = growth_of(job, question.observed, question.constants)
    stated, qualifications = explicit(job), [*words.qualifications(result), (starvation(result), "yellow")]
    overrides = asked.arguments.overrides
    edits = tuple(edits_for(question.reading, overrides))
    controls = [
        each._asdict() | {"value": stated.at(each.path)}
        for each in asked.controls.values()
        if stated.at(each.path) is not None
    ]
    forecast = {
        "job": words.describe_job(job),
        "evidence": _EVIDENCE[result.evidence],
        "time": [*time_sentences(result), *(result.time.assumptions if result.time else ())],
        "goals": OBJECTIVES | {path: title for path, title in _LARGEST.items() if path in asked.controls},
        "verdict": verdict_of(result),
        "reason": words.verdict_sentence(result),
        "qualifications": [{"words": s, "tone": _TONES.get(c, "")} for s, c in qualifications if s],
        "facts": _facts(result, asked.request),
        "chart": _chart(result),
        "measured": _beside_log(result, question),
        "growth": words.growth_sentences(growth, job),
        "pipeline": words.pipeline_sentences(result),
        "in_log": words.log_sentences(result),
        "assumptions": [each for each in result.assumptions if each not in result.refusals],
        "variables": variables_in((*result.unmodelled, *result.assumptions)),
        "card_assumed": asked.card_assumed,
        "controls": controls,
        "overrides": words.arguments_of(Option(overrides, {}, result, (), False, edits=edits)),
        "command": asked.command("predict"),
        "json": result.to_dict() | {"growth": growth and growth.to_dict()},
    }
    return {"forecast": forecast}


def assumptions_of(asked: Asked) -> Json:
    """Those that matter. Finding them takes many forecasts, so the answer does not wait for it."""
    from vrambench.report.assumptions import sift

    brief = sift(asked.forecast(), asked.question.reading, asked.question.constants)
    return {"deciding": [*asked.notes, *brief.deciding], "versions": brief.versions}


def timed(result: Forecast) -> StepTime | None:
    """The time of a job that would get through a step."""
    return (
        None if result.state is State.MEMORY_FAILURE or verdict_of(result)["tone"] == "bad" else result.time
    )


def _beside_log(result: Forecast, question: Question) -> list[tuple[str, str, str, str]]:
    """The log says nothing of a job that has been changed."""
    if not (question.run and question.as_logged):
        return []
    rows = words.measured_rows(result)
    if (time := timed(result)) and (seconds := question.run.timing.get("step_s")):
        rows.append(("A step", duration(time.step_s), duration(seconds), f"{time.step_s / seconds - 1:+.0%}"))
    return rows


def _facts(result: Forecast, request: PageRequest) -> list[Json]:
    capacity, room = result.job.device.capacity_mib, result.job.host_memory_mib
    low, high = map(gib, result.interval_mib)
    node = f"of {room / 1024:,.0f} per node" if room else "per node"
    rows = [
        ("Peak per GPU", gib(result.peak_mib, capacity), "GiB", f"90%: {low} to {high}"),
        ("Failure probability", words.chance(result.failure_probability), "", result.evidence.value),
        ("Host RAM", f"{result.host_mib / 1024:,.0f}", "GiB", node),
        *_time_and_cost(result, request),
    ]
    return [dict(zip(("title", "figure", "unit", "note"), row, strict=True)) for row in rows]


def _time_and_cost(result: Forecast, request: PageRequest) -> Iterator[tuple[str, str, str, str]]:
    if (time := timed(result)) is None:
        why = "once it fits and runs" if result.time else "this card's speed is unknown"
        yield from ((title, "\N{EN DASH}", "", why) for title in ("A step", "Cost"))
        return
    step, _, unit = duration(time.step_s).partition(" ")
    low, high = (duration(seconds, time.step_s).partition(" ")[0] for seconds in time.interval_s)
    assumed = ", at assumed lengths" * (time.lengths == "assumed")
    yield "A step", step, unit, f"90%: {low} to {high}{assumed}"
    try:
        price, steps = request.dollars(), request.step_count() or result.job.schedule.steps or _STEPS
    except InputError as error:  # which is no reason to hold back the rest
        yield "Cost", "\N{EN DASH}", "", str(error)
        return
    least, usual, most = (
        figure(steps * Cost(seconds, time.gpus, steps, price).per_step)
        for seconds in (time.interval_s[0], time.step_s, time.interval_s[1])
    )
    amount = (f"${usual}", "") if price else (usual, "GPU-hours")
    yield f"Cost of {words.counted(steps, 'step')}", *amount, f"90%: {least} to {most}"


def _chart(result: Forecast) -> Json:
    """Lengths are shares of the chart's width. The capacity stays put until a stage is far beyond it."""
    job, capacity = result.job, result.job.device.capacity_mib
    largest = max(part.peak_mib for part in result.stages.values())
    width = max(1.12 * capacity, 1.02 * largest, 1.02 * result.interval_mib[1])
    seconds = time.stages if (time := timed(result)) else {}

    def stage(name: Stage) -> Json:
        peak = result.stages[name].peak_mib
        return {
            "name": name.value,
            "peak": gib(peak, capacity),
            "time": duration(seconds[name]) if name in seconds else "",
            "over": peak > capacity,
            "parts": {group.letter: mib / width for group, mib in stacked(result, name).items()},
            "terms": [
                {"letter": t.group.letter, "name": t.name, "size": gib(t.mib), "about": explained(t)}
                for t in named_terms(result, name)
            ],
        }

    return {
        "capacity": gib(capacity),
        "capacity_at": capacity / width,
        "margin": gib(job.margin_mib),
        "margin_at": job.limit_mib / width,
        "interval_at": [mib / width for mib in result.interval_mib],
        "limiting": result.limiting_stage.value,
        "largest": min(result.stages, key=lambda name: abs(result.stages[name].peak_mib - result.peak_mib)),
        "groups": [{"letter": g.letter, "title": g.title, "colour": g.colour} for g in groups_in(result)],
        "stages": list(map(stage, result.stages)),
    }
