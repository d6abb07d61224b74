"""A plan's options, each with what to copy, what to compare, and the request that applies it."""

from vrambench.advice.options import Option, joined
from vrambench.report import words
from vrambench.spec import Forecast
from vrambench.spec.forecast import gib
from vrambench.web.calls.answer import Json, verdict_of
from vrambench.web.calls.session import Asked


def plan_of(asked: Asked) -> Json:
    """`json` is what `plan --json` writes."""
    request = asked.request
    plan = asked.question.plan(worst_case=request.worst_case, allow_unmodelled=request.allow_unmodelled)
    sections = [*words.plan_sections(plan), *([words.fewest_section(plan.min_gpus)] if plan.min_gpus else [])]
    found = {
        "notes": plan.notes,
        "blocked_by": plan.blocked_by,
        "present": _figures(plan.forecast),
        "sections": [
            {"title": title, "table": [], "options": [_option(option, asked) for option in options]}
            for title, options in sections
        ],
        "command": asked.command("plan"),
        "json": plan.to_dict(),
    }
    return {"plan": found}


def _option(option: Option, asked: Asked) -> Json:
    job, own = option.forecast.job, asked.question.reading.job
    flags = {"gpus": str(asked.arguments.gpus)} if asked.arguments.gpus else {}
    if job.device != own.device:
        flags |= {"gpu": job.device.name, "gpu_memory": ""}
    overrides = words.pasteable(joined((*asked.arguments.overrides, *option.overrides)))
    return {
        "verdict": verdict_of(option.forecast),
        "sentence": words.option_sentence(option),
        "overrides": words.pasteable(option.overrides),
        "costs": [*option.costs, *filter(None, [words.other_verdict(option.forecast)])],
        "figures": _figures(option.forecast),
        "apply": {"overrides": overrides, "flags": flags},
    }


def _figures(result: Forecast) -> dict[str, str]:
    """A column of the table that compares the options."""
    job = result.job
    return {
        "Verdict": words.headline(result)[0],
        "GPUs": f"{job.gpus} x {job.device.name}",
        "Peak, GiB": gib(result.peak_mib),
        "90% interval": " to ".join(map(gib, result.interval_mib)),
        "Host RAM, GiB": f"{result.host_mib / 1024:,.0f}",
    } | {stage.value: gib(part.peak_mib) for stage, part in result.stages.items()}
