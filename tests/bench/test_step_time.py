import json
from dataclasses import replace

import pytest

import vrambench
from tests.bench.test_field import record
from vrambench.bench.field.scores import field_score, match_field
from vrambench.bench.field.tasks import FieldBenchmark, field_inputs, open_field, source_of
from vrambench.bench.field.times import roofline_s
from vrambench.bench.predictions import Submission, read_predictions, write_predictions
from vrambench.bench.predictor import Prediction
from vrambench.bench.running import run_rule
from vrambench.dataset.field import load_field
from vrambench.files.schema import check
from vrambench.spec import Profile, State


def test_steps_are_scored_by_source_and_by_which_is_faster():
    steps = {"a1": 100, "a2": 110, "a3": 200, "a4": 400, "b1": 50}
    records = [record(name, timing={"step_s": seconds}) for name, seconds in steps.items()]
    records.append(record("c1", timing={"step_s": 9}, flags=("agent",)))
    benchmark = FieldBenchmark(tuple(records), "step_time")
    answers = {"a1": (125, (90, 150)), "a2": (220, (200, 250)), "a3": (180, None), "b1": (50, None)}
    given = [
        Prediction(query.query_id, State.UNRESOLVED, step_s=seconds, interval_s=interval)
        for task in benchmark.tasks
        for query in task.queries
        for seconds, interval in [answers.get(benchmark.targets[query.query_id].id, (None, None))]
    ]
    report = field_score(match_field(Submission("mine", tuple(given)), benchmark), benchmark)
    check(report, "field_scores", "the score")
    block = report["per_track"]["step_time"]
    assert (block["queries"], block["misses"], block["hits"]) == (5, 1, 3)
    assert block["score"] == pytest.approx((2 / 4 + 1) / 2)
    # a1 and a2 are too near to count. Of the other five pairs, only a1 before a3 is right.
    assert (block["pairs"], block["faster_named"]) == (5, pytest.approx(0.2))
    assert (block["bias_s"], block["interval_coverage"]) == (pytest.approx(115 / 4), 0.5)


def test_a_target_shows_its_lengths_and_no_time():
    targets = [target for task in field_inputs(open_field(track="step_time")) for target in task["targets"]]
    assert {name for target in targets for name in target["record"].get("timing", ())} == {"response_mean"}


@pytest.mark.parametrize("rule", ["source_label", "lightgbm"])
def test_a_rule_does_not_see_its_own_source(rule):
    own = "rayjang/code-rl-verl"
    records = tuple(each for each in load_field() if source_of(each) == own)
    slower = tuple(replace(each, timing=each.timing | {"step_s": 1e6}) for each in records)
    before, after = (run_rule(rule, FieldBenchmark(each, "step_time")) for each in (records, slower))
    assert before == after and all(each.step_s for each in before)


def test_the_roofline_by_hand():
    text = "data.train_batch_size=64 actor_rollout_ref.rollout.tensor_model_parallel_size=1"
    text += " algorithm.adv_estimator=grpo"
    job = vrambench.predict(None, text.split(), model="Qwen/Qwen2.5-7B-Instruct", gpu="H100", gpus=8).job
    job = job.changed({"lengths.profile": Profile(100, 512), "lengths.forced_response": 512})
    # No reference: prefill, old log-probabilities and four for the update, of 14.14 GFLOP a token.
    compute_s = 6 * 14.14e9 * 64 * 612 / 8 / (0.4 * 989e12)
    reading_s = (15.23e9 * 512 + 57_344 * 64 * 512 * 356 / 8) / (0.8 * 3350e9)
    assert roofline_s(job) == pytest.approx(compute_s + reading_s, rel=0.005)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_seconds_survive_the_file(tmp_path, suffix):
    given = Prediction("field-1", State.UNRESOLVED, step_s=12.5, interval_s=(8, 20))
    write_predictions(tmp_path / f"p{suffix}", [given])
    assert read_predictions(tmp_path / f"p{suffix}").predictions == (given,)


def test_the_commands(cli, tmp_path):
    file = tmp_path / "roofline.jsonl"
    cli("baseline", "--rule", "roofline", "--track", "step_time", "--output", file)
    score = cli("evaluate", file, "--track", "step_time", "--json").json["per_track"]["step_time"]["score"]
    rows = cli("leaderboard", file, "--json").json["tracks"]["step_time"]
    assert [row["score"] for row in rows if row["origin"] == "file"] == [score]
    file.write_text(json.dumps({"query_id": "field-1", "step_s": -1}))
    with pytest.raises(vrambench.InputError, match=r"line 1: .*negative"):
        vrambench.evaluate(file, track="step_time")
