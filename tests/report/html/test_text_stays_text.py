"""`parse` refuses any element, handler, link or comment that the templates do not have."""

from dataclasses import replace
from xml.etree import ElementTree

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.jobs import level
from tests.report.html.reading import parse
from tests.report.html.runs import make_run, stages_of
from vrambench.advice.options import PlanContext
from vrambench.measure.record import StageRecord
from vrambench.measure.stages import Span
from vrambench.measure.store import load_run
from vrambench.memory.constants import shipped
from vrambench.memory.forecast import forecast
from vrambench.report.html.drawing import WIDE_INCHES, inline, picture
from vrambench.report.html.forecast import forecast_page
from vrambench.report.html.page import render
from vrambench.report.html.run import run_page
from vrambench.report.html.scatter import Point, scatters
from vrambench.report.html.stage_chart import stage_chart
from vrambench.report.html.text import breakable, label, plain
from vrambench.report.html.trace_chart import Overlay, stage_keys, trace_chart
from vrambench.report.html.traces import read_views
from vrambench.spec import Reading

PIECES = [
    *("<script>alert(1)</script>", "</title>", "</text></svg>", '"><img src=x onerror=a()>', "<!--", "]]>"),
    *("&amp;", "'", "{{ 7*7 }}", "{% raw %}", "$x^2$", "$\\frac$", "\\$", "_", "/", "url(#a)", "#1b2430"),
    *("\x00", "\x1b[31m", "\u202e", "\ud800", "\uffff", "\n", "日本語", "🙂"),
]
hostile = st.lists(st.sampled_from(PIECES) | st.text(min_size=1, max_size=3), min_size=1, max_size=5).map(
    "".join
)
ALL = "".join(PIECES)


def shape(page):
    return [(node.tag, *node.attributes) for node in page.all()]


def forecast_html(text):
    job = level(changes={"device.name": "A" + text.encode(errors="replace").decode()})
    result = replace(
        forecast(job), assumptions=(text,), unmodelled=(text,), evidence_notes=(text,), constants=text
    )
    page = forecast_page(
        result, PlanContext(Reading(level(), spelling={"rollout.utilization": text}), shipped(), False)
    )
    return parse(render(replace(page, title=text)))


def test_on_a_forecasts_page(no_charts):
    usual = shape(forecast_html("plain"))

    @settings(max_examples=6)
    @given(hostile)
    @example(ALL)
    def check(text):
        page = forecast_html(text)
        assert shape(page) == usual
        assert page.all("h1")[0].raw == page.section("Assumptions").all("li")[0].raw == plain(text)

    check()


def test_on_a_runs_page(no_charts, tmp_path):
    record = load_run(make_run(tmp_path / "run", stages_of(0), job=False)).record

    def page_with(text):
        words = dict.fromkeys(
            ("evidence", "reason", "failure_kind", "terminal_stage", "data", "run_id"), text
        )
        machine = replace(record.environment, hostname=text, variables={text: text})
        devices = tuple(replace(gpu, name=text) for gpu in record.devices)
        own = replace(
            record, **words, command=(text,), warnings=(text,), environment=machine, devices=devices
        )
        return parse(render(run_page(replace(own, stages={text: StageRecord(1.0)}), None, None, [text])))

    usual = shape(page_with("plain"))

    @given(hostile)
    @example(ALL)
    def check(text):
        page = page_with(text)
        assert shape(page) == usual
        assert page.all("pre")[0].raw == plain(text)

    check()


def test_in_a_charts_labels(tmp_path):
    (view,) = read_views(make_run(tmp_path / "run", [("rollout", 2, 9000)]))

    @settings(max_examples=6)
    @given(hostile.filter(label))
    @example("$\\frac$ $x^2$ \\$")
    @example("</text>\ud800\x00#1b2430&")
    def check(text):
        named = replace(view, spans=(Span(text, view.start_s, view.end_s),))
        svg = inline(trace_chart("trace", named, Overlay(stage_keys([text]))), WIDE_INCHES)
        assert label(text) in [node.raw for node in parse(f"<style></style>{svg}").all("text")]

    check()


def test_in_a_charts_description_and_in_the_picture():
    (chart,) = scatters("some", [(ALL, [Point(1, 2)])])
    assert ALL in parse(f"<style></style>{inline(chart)}").all("svg")[0].attributes["aria-label"]
    name = "$\\frac$ <b>&\x00\ud800"
    svg = picture(stage_chart(forecast(level(changes={"model.name": name})), alone=True), "svg")
    assert any("$\\frac$ <b>&?\ufffd on 2 x" in text for text in ElementTree.fromstring(svg).itertext())


@given(hostile)
def test_a_name_that_may_wrap_is_the_same_name(text):
    (cell,) = parse(f"<style></style><td>{plain(breakable(text))}</td>").all("td")
    assert cell.raw == plain(text)
