"""A forecast and a diagnosis as the page shows them. Every word and figure is ready to print."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from vrambench.frameworks.fields import explicit
from vrambench.report import words
from vrambench.report.assumptions import sift
from vrambench.report.terms import groups_in, named_terms, stacked
from vrambench.spec import Forecast, Stage
from vrambench.spec.forecast import Evidence, duration, gib
from vrambench.web.calls.glossary import explained
from vrambench.web.calls.session import Asked

if TYPE_CHECKING:
    from vrambench.logs.run import RunLog

Json = dict[str, Any]

_TONES = {"green": "good", "yellow": "warn", "red": "bad"}
_VARIABLES = re.compile(r"--env (?!NAME=)(\w+)=|when the script starts: ((?:\w+, )*\w+)|\$\{?([A-Z]\w*)")
_MOST_VARIABLES = 12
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
    return run.diagnosis.to_dict() | {"words": verdict, "tone": _TONES[colour], "details": details}


def answer_of(asked: Asked) -> Json:
    """`json` is what `predict --json` writes."""
    result, question = asked.forecast(), asked.question
    job, brief = result.job, sift(result, question.reading, question.constants)
    growth = None
    if question.observed:
        from vrambench.advice.growth import growth_of

        growth = growth_of(job, question.observed, question.constants)
    stated = explicit(job)
    controls = [
        each._asdict() | {"value": stated.at(each.path)}
        for each in asked.controls.values()
        if stated.at(each.path) is not None
    ]
    forecast = {
        "job": words.describe_job(job),
        "evidence": _EVIDENCE[result.evidence],
        "time": [],
        "goals": {"changes": "The fewest changes"},
        "verdict": verdict_of(result),
        "reason": words.verdict_sentence(result),
        "qualifications": [{"words": s, "tone": _TONES.get(c, "")} for s, c in words.qualifications(result)],
        "facts": _facts(result),
        "chart": _chart(result),
        "measured": words.measured_rows(result),
        "growth": words.growth_sentences(growth, job),
        "pipeline": words.pipeline_sentences(result),
        "in_log": words.log_sentences(result),
        "deciding": [*asked.notes, *brief.deciding],
        "versions": brief.versions,
        "assumptions": [each for each in result.assumptions if each not in result.refusals],
        "variables": variables_in((*result.unmodelled, *result.assumptions)),
        "card_assumed": asked.card_assumed,
        "controls": controls,
        "overrides": words.pasteable(asked.arguments.overrides),
        "command": asked.command("predict"),
        "json": result.to_dict() | {"growth": growth and growth.to_dict()},
    }
    return {"forecast": forecast}


def _facts(result: Forecast) -> list[Json]:
    capacity, room = result.job.device.capacity_mib, result.job.host_memory_mib
    low, high = map(gib, result.interval_mib)
    rows = [
        ("Peak per GPU", gib(result.peak_mib, capacity), "GiB", f"90% interval: {low} to {high}"),
        ("Failure probability", words.chance(result.failure_probability), "", result.evidence.value),
        (
            "Host RAM",
            f"{result.host_mib / 1024:,.0f}",
            "GiB",
            f"of {room / 1024:,.0f} per node" if room else "per node",
        ),
    ]
    return [dict(zip(("title", "figure", "unit", "note"), row, strict=True)) for row in rows]


def _chart(result: Forecast) -> Json:
    """Lengths are shares of the chart's width. The capacity stays put until a stage is far beyond it."""
    job, capacity = result.job, result.job.device.capacity_mib
    largest = max(part.peak_mib for part in result.stages.values())
    width = max(1.12 * capacity, 1.02 * largest, 1.02 * result.interval_mib[1])
    seconds = result.time.stages if result.time else {}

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
