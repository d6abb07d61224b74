"""A plan's options, each with what to copy, what to compare, and the request that applies it."""

import re
from typing import Any

from vrambench.advice.options import Option, joined
from vrambench.report import words
from vrambench.report.plan_words import sections
from vrambench.spec import Forecast
from vrambench.spec.forecast import duration, gib
from vrambench.web.calls.answer import Json, timed, verdict_of
from vrambench.web.calls.session import Asked

# A hint at one of these is left out, since the page has a control in its place.
_FLAG = re.compile(r"--(?:objective|price|steps|verbose)\b")


def plan_of(asked: Asked) -> Json:
    """`json` is what `plan --json` writes."""
    request, how = asked.request, dict[str, Any]()
    if request.goal in asked.controls:
        how["maximize"] = asked.controls[request.goal].option.lstrip("-")
    elif request.goal != "changes":
        how["objective"] = request.goal
    if request.goal == "cost" and (steps := request.step_count()):
        how["steps"] = steps
    flags, card = [f"--{name}={value}" for name, value in how.items()], asked.question.reading.job.device.name
    if request.goal == "cost" and (price := request.dollars()):
        how["prices"], flags = {card: price}, [*flags, f"--price={card}={request.price.strip()}"]
    plan = asked.question.plan(
        worst_case=request.worst_case, allow_unmodelled=request.allow_unmodelled, **how
    )
    found = {
        "notes": plan.notes,
        "blocked_by": plan.blocked_by,
        "present": _figures(plan.forecast),
        "sections": [
            {
                "title": section.title,
                "table": section.table,
                "remarks": [remark for remark in section.remarks if not _FLAG.search(remark)],
                "options": [_option(option, asked) for option in section.options],
            }
            for section in sections(plan, every_row=True)
            if section.options or not _FLAG.search(section.title)
        ],
        "command": asked.command("plan", *flags),
        "json": plan.to_dict(),
    }
    return {"plan": found}


def _option(option: Option, asked: Asked) -> Json:
    job, own = option.forecast.job, asked.question.reading.job
    flags = {"gpus": str(asked.arguments.gpus)} if asked.arguments.gpus else {}
    if job.device != own.device:
        flags |= {"gpu": job.device.name, "gpu_memory": ""}
    if job.gpus != own.gpus:
        flags["gpus"] = str(job.gpus)
    overrides = words.pasteable(joined((*asked.arguments.overrides, *option.overrides)))
    return {
        "verdict": verdict_of(option.forecast),
        "sentence": words.option_sentence(option),
        "overrides": words.arguments_of(option),
        "costs": [*option.costs, *filter(None, [words.other_verdict(option.forecast)])],
        "figures": _figures(option.forecast),
        "apply": {"overrides": overrides, "flags": flags},
    }


def _figures(result: Forecast) -> dict[str, str]:
    """A column of the table that compares the options."""
    job, time = result.job, timed(result)
    return {
        "Verdict": words.headline(result)[0],
        "GPUs": f"{job.gpus} x {job.device.name}",
        "Peak, GiB": gib(result.peak_mib),
        "90% interval": " to ".join(map(gib, result.interval_mib)),
        "A step": duration(time.step_s) if time else "\N{EN DASH}",
        "Host RAM, GiB": f"{result.host_mib / 1024:,.0f}",
    } | {stage.value: gib(part.peak_mib) for stage, part in result.stages.items()}
