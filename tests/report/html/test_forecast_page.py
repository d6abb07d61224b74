import io
import json
import re
from operator import attrgetter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.jobs import jobs, level
from tests.report.html.reading import parse
from vrambench.advice.options import PlanContext
from vrambench.errors import InputError
from vrambench.frameworks.overrides import overrides_for
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.memory.constants import shipped
from vrambench.memory.forecast import forecast
from vrambench.report.html.drawing import WIDE_INCHES
from vrambench.report.html.fit_map import fit_map
from vrambench.report.html.forecast import read_forecast
from vrambench.report.html.stage_chart import stage_chart
from vrambench.spec import Reading

MICRO_BATCH = "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu"
UTILIZATION = "actor_rollout_ref.rollout.gpu_memory_utilization"
PICTURE = Path(__file__).parents[3] / "docs" / "forecast.svg"


def verdict(page):
    return page.all("section", "verdict")[0]


def test_the_page_says_what_predict_says(cli, report):
    said, page = cli("predict", "--config", "c2", "--json").json, report("--config", "c2")
    assert verdict(page).text.startswith("✓Fits")
    assert f"{said['peak_mib'] / 1024:.1f} GiB of 40.0" in verdict(page).text
    for layout in ("wide", "narrow"):
        labels = {text.text for text in page.all("svg", layout)[0].all("text")}
        assert labels >= {
            *said["stages"],
            *(f"{each['peak_mib'] / 1024:.1f}" for each in said["stages"].values()),
        }
    assert [item.text for item in page.section("Assumptions").all("li")] == said["assumptions"]


def test_the_bars_are_stacked_up_to_each_stages_peak():
    result = forecast(level("c5"))
    (axes,) = stage_chart(result).draw(WIDE_INCHES).axes
    ends = {}
    for bar in (bar for bars in axes.containers for bar in bars):
        row = round(bar.get_y() + bar.get_height() / 2)
        assert bar.get_x() == pytest.approx(ends.get(row, 0))
        ends[row] = bar.get_x() + bar.get_width()
    assert list(ends.values()) == pytest.approx([each.peak_mib / 1024 for each in result.stages.values()])
    assert {line.get_xdata()[0] for line in axes.lines} >= {38, 40}
    assert axes.get_xlim()[1] > max(ends.values())


def test_a_cell_of_the_map_is_what_predict_gives_for_those_overrides(cli, report, no_charts):
    section = report("--config", "c2").section("What fits")
    rows = section.rows()
    assert MICRO_BATCH in section.text and UTILIZATION in section.text
    for share, size, sign in (("0.50", "4", "✓"), ("0.90", "16", "✕")):
        overrides = (f"{UTILIZATION}={share}", f"{MICRO_BATCH}={size}")
        said = cli("predict", "--config", "c2", *overrides, "--json").json
        assert (
            rows[share][rows["gpu_memory_utilization"].index(size)] == f"{sign} {said['peak_mib'] / 1024:.1f}"
        )
    assert set(rows["0.05"]) == {"✕ KV"}


def test_a_trl_jobs_map_follows_what_trl_derives_from_the_micro_batch():
    text = "model_name_or_path: Qwen/Qwen3-0.6B\nuse_vllm: true\nvllm_mode: colocate\n"
    reading = read_job(JobRequest(text=text, gpu="H100", gpus=1))
    found = fit_map(PlanContext(reading, shipped(), False))
    assert len(found.batch.values) > 1
    for size, cell in zip(found.batch.values, found.rows[0], strict=True):
        overrides = overrides_for(reading, {"trainer.micro_batch": size, "rollout.utilization": 0.9})
        again = read_job(JobRequest(text=text, overrides=tuple(overrides), gpu="H100", gpus=1))
        assert cell.forecast.job == again.job


@settings(max_examples=15)
@given(jobs())
def test_the_map_holds_the_job_once_and_ticks_only_what_is_safe(job):
    found = fit_map(PlanContext(Reading(job), shipped(), False))
    cells = [cell for row in found.rows for cell in row] if found else []
    shown = attrgetter("job", "state", "safe", "peak_mib", "interval_mib", "stages")
    assert [shown(cell.forecast) for cell in cells if cell.own] == [shown(forecast(job))] * bool(found)
    assert all((cell.tone == "good") == cell.forecast.safe for cell in cells)
    assert not found or len(found.batch.values) <= 7


def test_a_failure_gets_its_reason_and_changes_that_work(cli, report, no_charts):
    page = report("--config", "c5")
    assert verdict(page).text.startswith("✕Does not fit")
    overrides = page.section("To make it fit").all("pre")[0].text.replace("\\", "").split()
    assert cli("predict", "--config", "c5", *overrides, "--check").code == 0


def test_no_green_tick_when_the_host_is_too_small(report, no_charts):
    page = report("--config", "c2", "--host-memory", "8GB")
    assert verdict(page).text.startswith("✕Does not fit the host")
    assert not page.all("td", "good")


def test_a_script_with_its_lengths(report, no_charts, shared):
    inputs = shared / "inputs"
    page = report(
        inputs / "lora_grpo_run_config.json", "--gpu", "H100", "--lengths", inputs / "trainer_state.json"
    )
    assert page.section("As responses grow").all("li")


@pytest.mark.parametrize(("command", "encoding"), [("predict", "utf-16"), ("plan", "utf-8-sig")])
def test_saved_json_gives_the_same_verdict_and_map(cli, report, no_charts, command, encoding):
    job = ("--config", "c3", "--worst-case")
    Path("saved.txt").write_text(cli(command, *job, "--json").out, encoding=encoding, newline="\r\n")
    saved, fresh = report("saved.txt"), report(*job)
    assert verdict(saved).text == verdict(fresh).text
    assert saved.section("What fits").rows() == fresh.section("What fits").rows()
    assert not saved.all("p", "notice")


def test_a_saved_forecast_is_shown_as_saved_and_says_if_it_is_outdated(report, no_charts, monkeypatch):
    document = forecast(level()).to_dict() | {"peak_mib": 12_345, "constants": "gone"}
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(json.dumps(document).encode())))
    page = report("-")
    assert "12.1 GiB" in verdict(page).text
    assert "as it was saved" in page.all("p", "notice")[0].text


@settings(max_examples=20)
@given(jobs())
def test_a_forecast_reads_back(job):
    result = forecast(job)
    assert read_forecast(json.loads(json.dumps(result.to_dict())), "saved") == result


@given(st.data())
def test_a_damaged_forecast_is_read_or_refused(data):
    document = forecast(level()).to_dict()
    junk = st.sampled_from([None, -1, 1e300, "x", [], [1], {}, {"rollout": {}}, [{}], True])
    document[data.draw(st.sampled_from(sorted(document)))] = data.draw(junk)
    try:
        assert len(read_forecast(document, "saved.json").interval_mib) == 2
    except InputError as error:
        assert "saved.json" in str(error)


def test_the_same_input_gives_the_same_bytes_whatever_the_users_matplotlibrc(cli, report, monkeypatch):
    import matplotlib

    report("--config", "c0", "--generation-only")
    monkeypatch.setitem(matplotlib.rcParams, "text.usetex", True)
    result = cli("report", "--config", "c0", "--generation-only", "--json")
    assert result.json == {"format_version": 1, "kind": "forecast", "output": "report.html"}
    assert Path("report.html").read_bytes() == Path("page.html").read_bytes()
    assert parse(Path("report.html").read_text(encoding="utf-8")).all("svg", "wide")


def test_the_readmes_picture_is_current(cli, tmp_path):
    assert cli("report", "--config", "c2", "--output", tmp_path / "new.svg").code == 0
    new, old = (re.findall(r">([^<]+)</text>", path.read_text()) for path in (tmp_path / "new.svg", PICTURE))
    assert "KV cache" in new
    assert new == old, "Run: vrambench report --config c2 --output docs/forecast.svg"


def test_a_png(cli, tmp_path):
    assert cli("report", "--config", "c5", "--output", tmp_path / "new.PNG").code == 0
    assert (tmp_path / "new.PNG").read_bytes().startswith(b"\x89PNG")


def test_time_by_stage_and_cost_against_time(cli, report):
    job = ("--config", "c2", "--gpu", "H100")
    money = ("--price", "H100=2.5", "--steps", "300")
    said, page = (
        cli("plan", *job, *money, "--objective", "cost", "--compare", "H100", "--json").json,
        report(*job, *money),
    )
    labels = {text.text for text in page.section("Time by stage").all("svg", "wide")[0].all("text")}
    assert labels >= set(said["time"]["stages"])
    section = page.section("Cost against time")
    assert {"dollars", "hours for 300 steps"} <= {
        text.text for text in section.all("svg", "wide")[0].all("text")
    }
    rows = section.rows()
    for option in said["options"]:
        dollars = rows[f"{option['gpus']} x H100-80GB"][rows["GPUs"].index("Dollars")]
        assert float(dollars.replace(",", "")) == pytest.approx(option["cost"]["dollars"], rel=0.05)
        assert all(override in section.text for override in option["overrides"])


def test_a_job_that_fails_has_no_time_by_stage(report, no_charts):
    assert "Time by stage" not in report("--config", "c5").text
