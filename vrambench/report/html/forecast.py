"""The page for a forecast."""

from collections.abc import Sequence

from vrambench.advice.options import Asker
from vrambench.advice.plan import plan
from vrambench.memory.engines import ENGINES
from vrambench.report.html.fit_map import fit_map, tone_of
from vrambench.report.html.page import Page
from vrambench.report.html.stage_chart import stage_chart
from vrambench.report.html.text import settings_of
from vrambench.report.terms import groups_in, named_terms
from vrambench.report.words import (
    chance,
    describe_job,
    headline,
    other_verdict,
    pasteable,
    qualifications,
    verdict_sentence,
)
from vrambench.spec import Forecast


def forecast_page(
    result: Forecast, asker: Asker, *, growth: Sequence[str] = (), notices: Sequence[str] = ()
) -> Page:
    """`asker` is how the forecast was made; the map and the changes are made in the same way."""
    advice = plan(
        asker.reading, asker.constants, worst_case=asker.worst_case, allow_unmodelled=asker.allow_unmodelled
    )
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
        "risk": chance(result.failure_probability),
        "chart": stage_chart(result),
        "groups": groups_in(result),
        "terms": {stage: named_terms(result, stage) for stage in result.stages},
        "map": fit_map(asker),
        "plan": advice,
        "pasteable": pasteable,
        "other_verdict": other_verdict,
        "settings": settings_of(result.job),
    }
    return Page("forecast", describe_job(result.job), values, stage_chart(result, alone=True))
