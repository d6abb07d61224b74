"""The page for a forecast."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from vrambench.advice.options import Asker
from vrambench.advice.plan import plan
from vrambench.report.forecast import describe_job, headline, other_verdict_text, percent, verdict_sentence
from vrambench.report.html.fit_map import fit_map, tone_of
from vrambench.report.html.page import Page
from vrambench.report.html.settings import settings_of
from vrambench.report.html.stage_chart import groups_in, stage_chart
from vrambench.report.terms import Group, group_of, spoken
from vrambench.spec import Forecast

_SMALLEST_TERM_MIB = 0.5


class Term(NamedTuple):
    group: Group
    name: str
    mib: float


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
        "words": headline(result)[0],
        "tone": "doubt" if tone == "good" and result.unmodelled else tone,
        "sentences": [verdict_sentence(result), *_qualifications(result)],
        "notices": notices,
        "growth": growth,
        "risk": percent(result.failure_probability),
        "chart": stage_chart(result),
        "groups": groups_in(result),
        "terms": {stage: _terms(part.terms) for stage, part in result.stages.items()},
        "map": fit_map(asker),
        "plan": advice,
        "pasteable": lambda option: " \\\n".join(map(shlex.quote, option.overrides)),
        "other_verdict": other_verdict_text,
        "settings": settings_of(result.job),
    }
    return Page("forecast", describe_job(result.job), values, stage_chart(result, alone=True))


def _qualifications(result: Forecast) -> list[str]:
    sentences = [*result.refusals, *(check.message for check in result.checks if not check.passed)]
    other = other_verdict_text(result)
    return [*sentences, other.plain] if other else sentences


def _terms(terms: dict[str, float]) -> list[Term]:
    largest_first = sorted(terms.items(), key=lambda item: -item[1])
    return [
        Term(group_of(name), spoken(name), mib) for name, mib in largest_first if mib >= _SMALLEST_TERM_MIB
    ]
