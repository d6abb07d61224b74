import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.jobs import level
from tests.report.html.runs import OOM, START_S, STEP, make_run, stages_of
from vrambench.memory.forecast import forecast
from vrambench.report.html.drawing import BLUE, WIDE_INCHES
from vrambench.report.html.trace_chart import Overlay, stage_keys, trace_chart
from vrambench.report.html.traces import read_views
from vrambench.spec import Stage


def drawn(view, expected=None):
    """The plot, and the line of the fullest device."""
    overlay = Overlay(stage_keys([span.stage for span in view.spans]), 40_960, 2048, expected)
    (axes,) = trace_chart("trace", view, overlay).draw(WIDE_INCHES).axes
    return axes, next(line for line in axes.lines if line.get_color() == BLUE)


def test_a_run_beside_its_forecast(report):
    page = report(make_run(Path("lr=1e-6/run"), stages_of(2)))
    expected = forecast(level()).stages[Stage.ROLLOUT].peak_mib
    assert "Completed within the margin The peak was 35.1 GiB of 40.0, in weight_sync." in page.text
    assert page.section("Stages").rows()["R rollout"][:3] == ["28.0 s", "32.71", f"{expected / 1024:.2f}"]
    assert [row[0] for row in page.section("Devices").rows().values()][1:] == ["34.18", "35.06"]
    assert {"rollout", "peak 35.1"} <= {text.text for text in page.all("svg", "wide")[0].all("text")}


def test_each_stages_forecast_lies_over_that_stage(tmp_path):
    (view,) = read_views(make_run(tmp_path / "run", stages_of(1)))
    expected = forecast(level())
    segments = drawn(view, expected)[0].collections[-1].get_segments()
    assert len(segments) == 6
    height = expected.stages[Stage.ROLLOUT].peak_mib / 1024
    assert segments[1].ravel() == pytest.approx([25, height, 39, height])


def test_a_crashs_peak_is_only_a_bound(report, no_charts):
    page = report(make_run(Path("run"), [*stages_of(0), *STEP[:3], ("actor_update", 3, 40_800)], log=OOM))
    assert "Ran out of GPU memory" in page.text and "not what it needed" in page.text and OOM in page.text
    row = page.section("Stages").rows()["U actor_update ended here"]
    assert (row[1], row[3]) == ("≥ 39.84", "\N{EN DASH}")


def test_a_rehearsal_is_no_gpu_measurement(report):
    page = report(make_run(Path("run"), stages_of(1), rehearsal=True))
    assert "no GPU measurement" in page.all("p", "notice")[0].text
    assert page.all("title")[0].text.startswith("CPU rehearsal")
    assert all("CPU rehearsal" in svg.text for svg in page.all("svg", "wide") + page.all("svg", "narrow"))
    shown = page.all("main")[0].text.partition("The command")[0].lower()
    assert not any(word in shown for word in ("forecast", "capacity", "margin", "measured"))


def test_a_day_keeps_its_one_sample_spike_and_gets_a_close_up(tmp_path):
    step = [(name, 10 * seconds, mib) for name, seconds, mib in STEP]
    folder = make_run(tmp_path / "run", step * 262, spike=(50_000, 39_900), every_s=5)
    whole, near = read_views(folder)
    assert whole.end_s - whole.start_s > 86_400 and len(whole.series[0].high_mib) <= 1200
    assert (near.peak.time_s, len(near.spans)) == (START_S + 50_000, 13)
    for view in (whole, near):
        assert np.nanmax(drawn(view)[1].get_ydata()) * 1024 == 39_900
    assert min(whole.series[0].low_mib) == 500


@settings(max_examples=10)
@given(st.integers(0, 1999), st.integers(1, 2))
def test_the_peak_is_kept_wherever_it_falls(tmp_path_factory, second, nodes):
    folder = tmp_path_factory.mktemp("spike") / "run"
    make_run(folder, [("rollout", 2000, 9000)], spike=(second, 40_001), every_s=1, nodes=nodes)
    views = read_views(folder)
    assert [max(view.series[0].high_mib) for view in views] == [40_001] * 2
    assert all(view.start_s <= START_S + second <= view.end_s for view in views)


def test_a_gap_in_the_trace_is_drawn_as_a_gap(tmp_path):
    trace = make_run(tmp_path / "run", stages_of(1)) / "trace.csv"
    lines = trace.read_text().splitlines(keepends=True)
    trace.write_text("".join(lines[:50] + lines[150:]))
    assert np.isnan(drawn(read_views(trace.parent)[0])[1].get_ydata()).sum() == 1


def test_a_torn_run_of_one_sample(report):
    folder = make_run(Path("run"), stages_of(1), job=False)
    trace, record = folder / "trace.csv", folder / "run.json"
    trace.write_text("".join(trace.read_text().splitlines(keepends=True)[:3]) + "18000")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"ended_at": None}))
    (folder / "exit.json").unlink()
    page = report(record)
    assert "Unresolved" in page.text and page.all("h1")[0].text == "python train.py"
    assert page.all("svg", "wide")


@pytest.mark.parametrize("name", ["run.json", "copy.json"])
def test_a_record_without_its_trace(report, name):
    shutil.copy(make_run(Path("run"), stages_of(1)) / "run.json", name)
    make_run(Path("other"), stages_of(0), request_id="request-2")
    page = report(name)
    assert "no trace" in page.text and "35.06" in page.section("Stages").text


def test_attempts_give_the_latest_and_other_runs_are_named(report, refused, no_charts):
    make_run(Path("out/attempt-1"), stages_of(0), log=OOM)
    make_run(Path("out/attempt-2"), stages_of(1), started_at="2027-02-01T00:00:00+00:00")
    assert "latest of 2 attempts: out/attempt-2" in report("out").text
    make_run(Path("out/other"), stages_of(0), request_id="request-2")
    assert "out/other" in refused("out")


def test_a_forecast_that_was_calibrated_on_the_run_says_so(cli, report, no_charts):
    folder = make_run(Path("run"), stages_of(2))
    assert cli("calibrate", folder).code == 0
    assert "calibrated on this run" in report(folder).text
    assert "calibrated on this run" not in report(folder, "--profile", "shipped").text
