"""The page for a forecast, made now or saved by `predict --json` or `plan --json`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

from vrambench.advice.growth import Growth
from vrambench.advice.options import Cost, PlanContext
from vrambench.advice.plan import Plan, plan
from vrambench.catalog.devices import speed_of
from vrambench.catalog.workloads import profile_of
from vrambench.errors import InputError
from vrambench.fitting.profiles import SHIPPED, constants_for
from vrambench.memory.constants import Constants
from vrambench.memory.engines import ENGINES
from vrambench.memory.forecast import forecast
from vrambench.memory.validate import validate
from vrambench.report.html.fit_map import fit_map, tone_of
from vrambench.report.html.page import Page
from vrambench.report.html.stage_chart import stage_chart
from vrambench.report.html.text import settings_of
from vrambench.report.html.time_charts import cost_chart, time_chart
from vrambench.report.plan_words import sections
from vrambench.report.terms import groups_in, named_terms
from vrambench.report.times import starvation, step_sentence
from vrambench.report.words import (
    arguments_of,
    chance,
    describe_job,
    growth_sentences,
    headline,
    log_sentences,
    near_sentences,
    option_sentence,
    other_verdict,
    qualifications,
    step_of,
    verdict_sentence,
)
from vrambench.spec import Forecast, Reading, State, codec
from vrambench.spec.forecast import Check, gib

_SAME_MIB = 1.0
_LARGEST = 1e15


def forecast_page(
    result: Forecast,
    context: PlanContext,
    *,
    growth: Sequence[str] = (),
    notices: Sequence[str] = (),
    prices: Mapping[str, float] | None = None,
    steps: int | None = None,
) -> Page:
    """`context` is how the forecast was made; the map, the changes and the costs are made in the same way."""
    planned = partial(
        plan,
        context.reading,
        context.constants,
        worst_case=context.worst_case,
        allow_unmodelled=context.allow_unmodelled,
    )
    time = result.time if result.state is not State.MEMORY_FAILURE else None
    has_costs = prices or steps is not None or speed_of(result.job.device)
    tone = tone_of(result)
    values = {
        "forecast": result,
        "job": result.job,
        "engine": ENGINES[result.job.rollout.engine].title,
        "words": headline(result)[0],
        "tone": "doubt" if tone == "good" and result.unmodelled else tone,
        "sentences": [verdict_sentence(result), *(sentence for sentence, _ in qualifications(result))],
        "notices": notices,
        "growth": growth,
        "in_log": log_sentences(result),
        "near": near_sentences(result),
        "risk": chance(result.failure_probability),
        "chart": stage_chart(result),
        "groups": groups_in(result),
        "terms": {stage: named_terms(result, stage) for stage in result.stages},
        "map": fit_map(context),
        "plan": planned(),
        "time": time,
        "time_chart": time and time_chart(time),
        "starvation": starvation(result),
        # Only a page calls it, so that the picture alone need not wait for the search.
        "costs": lambda: has_costs and _costs(planned(objective="cost", prices=prices, steps=steps)),
        "step_sentence": step_sentence,
        "step_of": step_of,
        "option_sentence": option_sentence,
        "arguments_of": arguments_of,
        "other_verdict": other_verdict,
        "settings": settings_of(result.job),
    }
    return Page("forecast", describe_job(result.job), values, stage_chart(result, alone=True))


def _costs(by_cost: Plan) -> dict[str, Any] | None:
    """The job as it is written joins the chart if it runs, and its card has a price in the chart's unit."""
    if not by_cost.options:
        return None
    own, time = by_cost.forecast, by_cost.forecast.time
    costs = (each.cost for each in by_cost.options if each.forecast.job.device == own.job.device)
    like = next(costs, None) if by_cost.fits else None
    written = Cost(time.step_s, time.gpus, like.steps, like.price) if time and like else None
    return {
        "chart": cost_chart(by_cost.options, written),
        "sections": list(sections(by_cost, every_row=True)),
    }


def saved_page(
    document: Any, name: str, prices: Mapping[str, float] | None = None, steps: int | None = None
) -> Page:
    """The figures as they were saved. The map and the changes, which were not saved, are forecast now."""
    if isinstance(document, dict) and isinstance(document.get("forecast"), dict):
        document = document["forecast"]
    saved = read_forecast(document, name)
    worst_case = saved.lengths == "caps" and profile_of(saved.job.lengths) is not None
    reading = Reading(saved.job, unmodelled=saved.unmodelled)
    context = PlanContext(reading, _constants(saved.constants), worst_case, allow_unmodelled=saved.safe)
    now = forecast(saved.job, context.constants, worst_case=worst_case)
    notices = []
    if now.state is not saved.state or not math.isclose(now.peak_mib, saved.peak_mib, abs_tol=_SAME_MIB):
        notices.append(
            f"This is the forecast as it was saved. With the constants here ({now.constants}), this job is "
            f"{now.state.value} at {gib(now.peak_mib, saved.peak_mib)} GiB; "
            "the map and the changes below use those."
        )
    growth = document.get("growth") and codec.decode(Growth, document["growth"], f"{name}: growth")
    return forecast_page(
        saved,
        context,
        growth=growth_sentences(growth, saved.job) if growth else (),
        notices=notices,
        prices=prices,
        steps=steps,
    )


def read_forecast(document: Any, name: str) -> Forecast:
    """The forecast that `Forecast.to_dict` wrote. `name` is for messages."""
    if not isinstance(document, dict):
        raise InputError(f"{name} is not one forecast. Save one with `vrambench predict --json`.")
    if (version := codec.decode(int, document.get("format_version", 1), f"{name}: format_version")) != 1:
        raise InputError(f"{name} has format version {version}, and this vrambench reads 1. Upgrade it.")
    stored = _fields_of(Forecast, document)
    if isinstance(checks := stored.get("checks"), list):
        stored["checks"] = [
            _fields_of(Check, check) if isinstance(check, dict) else check for check in checks
        ]
    interval = codec.decode(tuple[float, ...], stored.get("interval_mib"), f"{name}: interval_mib")
    saved = codec.decode(Forecast, stored, f"{name}: forecast")
    try:
        validate(saved.job)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    sizes = [mib for stage in saved.stages.values() for mib in (stage.peak_mib, *stage.terms.values())]
    plausible = all(abs(mib) < _LARGEST for mib in (saved.peak_mib, *interval, *sizes))
    if time := saved.time:
        seconds = (time.step_s, *time.interval_s, *time.stages.values(), time.tokens_per_gpu_s)
        plausible &= len(time.interval_s) == 2 and all(0 <= each < _LARGEST for each in seconds)
        plausible &= time.step_s > 0 and sum(time.stages.values()) > 0
    if len(interval) != 2 or not saved.stages or not plausible:
        raise InputError(
            f"{name} has a damaged interval, time or stages. Save it again with `predict --json`."
        )
    return saved


def _fields_of(kind: Any, document: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that are derived from these."""
    return {field.name: document[field.name] for field in fields(kind) if field.name in document}


def _constants(name: str) -> Constants:
    """A profile of that name may not exist on this machine."""
    try:
        return constants_for(name)
    except InputError:
        return constants_for(SHIPPED)
