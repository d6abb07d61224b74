"""The logs here are made up: a forecast, scaled."""

import csv
import json
from dataclasses import replace

import pytest

import vrambench
from tests.logs.test_logs_runs import CARD, QWEN, log
from vrambench.dataset.field import load_field
from vrambench.dataset.times import STEP, STUDY, timed_record, timed_runs
from vrambench.fitting.times import fit_times, forecast_seconds
from vrambench.memory.constants import Constants, TimeFit, shipped
from vrambench.spec import Stage
from vrambench.timing.constants import ANY_GPU, TimeConstants

_TIMERS = {"gen": "rollout", "old_log_prob": "old_logprob", "update_actor": "actor_update"}


def test_the_bundled_times_are_the_studys(shared):
    runs = {run.id: run for run in timed_runs() if run.source.startswith(STUDY)}
    tables = (shared / "rlvrambench-more" / f"timing_{gpu}.csv" for gpu in ("a100", "mi250x"))
    rows = [row for table in tables for row in csv.DictReader(table.read_text().splitlines())]
    assert len(rows) == len(runs)
    for row in rows:
        run = runs[row["run_id"]]
        for timer, name in (_TIMERS | {"update_weights": "weight_sync", STEP: STEP}).items():
            assert run.seconds[name] == float(row[f"{timer}_s"])
        assert str(run.job.trainer.param_offload) == row.get("parameter_offload") or "amd" in run.id


def test_the_shipped_constants_give_the_studys_sync_and_offloading():
    """On runs that they were fitted to: `benchmarks/step_time.py` is the test on others."""
    runs = {run.id: forecast_seconds(run, shipped()) for run in timed_runs() if "s471" in run.id}
    plain, offloaded = (runs[f"timing-q7-gsm8k-s471-off{off}-r45-release1"] for off in (0, 1))
    assert (plain[STEP], plain["weight_sync"]) == pytest.approx((62, 37), rel=0.1)
    assert offloaded["actor_update"] - plain["actor_update"] == pytest.approx(6, rel=0.2)


def test_tokens_follow_from_the_mfu_and_not_from_the_time():
    record = next(each for each in load_field() if each.id.endswith("dapo7b-row16"))
    slower = record.timing | {"update_actor_s": 2 * record.timing["update_actor_s"]}
    slower["mfu_actor"] /= 2
    profile = timed_record(record).job.lengths.profile
    assert timed_record(replace(record, timing=slower)).job.lengths.profile == profile
    length = profile.mean_prompt + profile.mean_response
    flops = 8192 * length * (6 * 7.616e9 + 12 * length * 3584 * 28)
    assert flops / 168 / 8 / 989e12 == pytest.approx(0.444, rel=0.01)


def test_a_fit_finds_the_constants_that_made_the_times():
    truth = Constants(time={ANY_GPU: TimeFit({"eager_adapter_s": 2e-3, "host_copy_gb_s": 2})})
    runs = [run for run in timed_runs() if "MI250X" in run.source][::20]
    made = [replace(run, source=str(n), seconds=forecast_seconds(run, truth)) for n, run in enumerate(runs)]
    fit = fit_times(made).time[ANY_GPU]
    assert (fit.runs, set(fit.values)) == (len(runs), set(TimeConstants._fields))
    assert (fit.values["eager_adapter_s"], fit.values["host_copy_gb_s"]) == pytest.approx((2e-3, 2), rel=0.1)


@pytest.fixture
def slow_log(tmp_path):
    """A log whose stages take so many times their forecasts, and those seconds."""

    def write(memory=True, **factors):
        text = log(CARD, path=QWEN).replace("Model config after override", "")
        for number in (1, 2, 4):
            text = text.replace(f"response_length/mean:{100.0 * number}", "response_length/mean:300.0")
        stages = dict(vrambench.predict(text=text, profile="shipped").time.stages)
        stages[Stage.ROLLOUT] += stages[Stage.WEIGHT_SYNC]
        seconds = {timer: stages[name] * factors.get(timer, 1) for timer, name in _TIMERS.items()}
        seconds[STEP] = sum(seconds.values())
        timers = " - ".join(f"timing_s/{timer}:{value}" for timer, value in seconds.items())
        text = text.replace("timing_s/step", f"{timers} - unused")
        (path := tmp_path / "train.log").write_text(text if memory else text.replace("max_memory", "other"))
        return path, seconds

    return write


@pytest.mark.parametrize("memory", [True, False])
def test_calibrate_learns_a_logs_times(cli, slow_log, memory):
    path, seconds = slow_log(memory, gen=2, update_actor=1.5)
    before, elsewhere = vrambench.predict(path).time, vrambench.predict(path, gpu="H200").time
    (row,) = cli("calibrate", path, "--json").json["logs"]
    assert row["times"]["measured"]["rollout"] == pytest.approx(seconds["gen"], rel=1e-4)
    after = vrambench.predict(path).time
    assert before.step_s < 0.7 * seconds[STEP]
    assert after.step_s == pytest.approx(seconds[STEP], rel=0.05)
    assert after.interval_s[1] / after.step_s < before.interval_s[1] / before.step_s
    assert vrambench.predict(path, gpu="H200").time == elsewhere
    assert "rollout, seconds" in cli("calibrate", "--show").out


def test_a_wild_time_is_not_learnt(cli, slow_log):
    path, _ = slow_log(gen=40)
    before = vrambench.predict(path).time.step_s
    report = cli("calibrate", path, "--json").json
    assert list(report["logs"][0]["times"]["measured"]) == ["old_logprob", "actor_update"]
    assert any("for its rollout" in warning for warning in report["warnings"])
    assert vrambench.predict(path).time.step_s == pytest.approx(before, rel=0.02)


def test_a_log_that_a_profile_took_without_times_gains_them(cli, slow_log, tmp_path):
    path, seconds = slow_log(gen=2)
    cli("calibrate", path, "--profile", profile := tmp_path / "old.json")
    document = json.loads(profile.read_text())
    del document["time"], document["runs"][0]["details"]
    profile.write_text(json.dumps(document | {"base": "older"}))
    assert cli("calibrate", path, "--profile", profile, "--json").json["already_there"] == 1
    assert vrambench.predict(path, profile=str(profile)).time.step_s == pytest.approx(seconds[STEP], rel=0.05)
