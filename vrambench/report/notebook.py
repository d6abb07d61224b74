"""A forecast or a plan as a piece of HTML for a notebook. Standard library only.

Styles are inline, since a style sheet would reach the rest of the notebook or be stripped from it. Text and
background are the notebook's own, and colour is only ever a mark, so any light or dark theme suits.
"""

from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

from vrambench.files.text import printable
from vrambench.report import words
from vrambench.report.terms import groups_in, named_terms, stacked
from vrambench.report.times import starvation, time_sentences
from vrambench.spec import Forecast
from vrambench.spec.forecast import duration, gib

if TYPE_CHECKING:
    from vrambench.advice.plan import Plan

_MARKS = {"green": "#2e9e5b", "yellow": "#d99a00", "red": "#e0483e"}
_TIME = "#1f86cf"
_SHADE = "background:rgba(128,128,128,.14)"
_CODE = f"{_SHADE};color:inherit;margin:0;padding:.5em;white-space:pre-wrap;overflow-wrap:anywhere"
_FAINT = "opacity:.75;font-size:.9em"


def forecast_html(forecast: Forecast) -> str:
    """The verdict and the stages; terms and assumptions unfold."""
    stage, keys = forecast.limiting_stage, [(each.colour, each.title) for each in groups_in(forecast)]
    legend = "".join(
        _tag(
            "span",
            _tag("span", "&#9632; ", f"color:{colour}") + title,
            "display:inline-block;margin-right:1em",
        )
        for colour, title in [*keys, (_MARKS["red"], "capacity")]
    )
    facts = (
        f"{words.certainty(forecast)} Evidence: {forecast.evidence.value}. {words.host_sentence(forecast)}"
    )
    terms = (f"{gib(term.mib)} GiB: {term.name}" for term in named_terms(forecast, stage))
    body = _bars(forecast) + _tag("div", legend, "font-size:.9em") + _line(facts)
    body += _time(forecast)
    body += _folded("Pipeline stages", words.pipeline_sentences(forecast))
    return _framed(forecast, body + _folded(f"The terms of {stage.value}", terms))


def plan_html(plan: "Plan") -> str:
    """The verdict, then the options, each ready to paste."""
    from vrambench.report.plan_words import own_step, sections  # which a forecast need not wait for

    parts = [_line(note) for note in filter(None, (own_step(plan), *plan.notes))]
    parts.append(_folded("Nothing is recommended as safe", plan.blocked_by, "open"))
    for title, table, remarks, options in sections(plan, every_row=True):
        body = _table(table) + "".join(_line(remark, _FAINT) for remark in remarks)
        for option in options:
            body += _line(f"{words.option_sentence(option)} {words.other_verdict(option.forecast)}")
            if option.overrides:
                body += _tag("pre", _text(words.arguments_of(option)), _CODE)
            body += "".join(_line(cost, f"{_FAINT};margin:0 .5em") for cost in option.costs)
        if any(option.cost and not option.cost.best_value for option in options):
            parts.append(f"<details><summary>{_text(title)}</summary>{body}</details>")
        else:
            parts.append(_line(title, "font-weight:600;margin-top:1em" if body else "") + body)
    return _framed(plan.forecast, "".join(parts))


def _framed(forecast: Forecast, body: str) -> str:
    verdict, colour = words.headline(forecast)
    sentences = [words.verdict_sentence(forecast), *(each for each, _ in words.qualifications(forecast))]
    head = _line(verdict, "font-weight:700;font-size:1.15em") + "".join(map(_line, sentences))
    parts = (
        _line(words.describe_job(forecast.job), _FAINT),
        _tag("div", head, f"{_SHADE};border-left:5px solid {_MARKS[colour]};padding:.2em .8em"),
        _folded("Not modelled", forecast.unmodelled, "open"),
        body,
        _folded("What to expect in its log", words.log_sentences(forecast)),
        _folded("The nearest public runs", words.near_sentences(forecast)),
        _folded("Where the job lies beyond the measured runs", forecast.evidence_notes),
        _folded("Assumptions", (each for each in forecast.assumptions if each not in forecast.refusals)),
    )
    return _tag(
        "div", "".join(parts), "max-width:56em;line-height:1.4;text-align:left;overflow-wrap:anywhere"
    )


def _bars(forecast: Forecast) -> str:
    capacity, cells = forecast.job.device.capacity_mib, []
    top = max(capacity, *(part.peak_mib for part in forecast.stages.values()))
    limit = f"position:absolute;top:-2px;bottom:-2px;left:{capacity / top:.2%};border-left:2px solid "
    for stage, part in forecast.stages.items():
        weight = "margin:0;font-weight:700" if stage is forecast.limiting_stage else "margin:0"
        bar = "".join(
            f'<span title="{group.title}: {gib(mib)} GiB" '
            f'style="width:{mib / top:.2%};background:{group.colour}"></span>'
            for group, mib in stacked(forecast, stage).items()
        )
        cells += [
            _line(stage.value, weight),
            _line(f"{gib(part.peak_mib)} GiB", f"{weight};text-align:right"),
            _tag(
                "div",
                bar + _tag("span", "", limit + _MARKS["red"]),
                f"{_SHADE};display:flex;position:relative",
            ),
        ]
    return _grid(cells, "max-content max-content 1fr")


def _time(forecast: Forecast) -> str:
    time, sentences = forecast.time, time_sentences(forecast)
    if not (time and sentences):
        return "".join(map(_line, sentences))
    cells, start = [], 0.0
    for stage, seconds in time.stages.items():
        place = f"margin-left:{start / time.step_s:.2%};width:{seconds / time.step_s:.2%};min-width:1px"
        bar = _tag("div", _tag("span", "", f"{place};background:{_TIME}"), f"{_SHADE};display:flex")
        cells += [_line(stage.value, "margin:0"), _line(duration(seconds), "margin:0;text-align:right"), bar]
        start += seconds
    warning = "".join(map(_line, filter(None, [starvation(forecast)])))
    chart = _grid(cells, "max-content max-content 1fr")
    return _line(sentences[0]) + chart + warning + _folded("What the time assumes", time.assumptions)


def _table(rows: Sequence[Sequence[str]]) -> str:
    cells = (
        _line(cell, "margin:0" + ";font-weight:600" * (row is rows[0]) + ";text-align:right" * (column > 0))
        for row in rows
        for column, cell in enumerate(row)
    )
    return _grid(cells, f"repeat({len(rows[0])},auto)") if rows else ""


def _grid(cells: Iterable[str], columns: str) -> str:
    return _tag(
        "div", "".join(cells), f"display:grid;grid-template-columns:{columns};gap:4px 1em;margin:.8em 0"
    )


def _folded(title: str, sentences: Iterable[str], state: str = "") -> str:
    items = "".join(f"<li>{_text(sentence)}</li>" for sentence in sentences)
    return items and f"<details {state}><summary>{_text(title)}</summary><ul>{items}</ul></details>"


def _line(text: str, style: str = "") -> str:
    return _tag("div", _text(text), f"margin:.4em 0;{style}")


def _text(text: str) -> str:
    # In a tag of its own, a dollar sign starts no formula in Jupyter.
    return escape(printable(text).encode(errors="replace").decode()).replace("$", "<span>$</span>")


def _tag(name: str, markup: str, style: str) -> str:
    return f'<{name} style="{style}">{markup}</{name}>'
