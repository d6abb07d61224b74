import json

import pandas as pd
import pytest

LONG = (
    "--config",
    "c2",
    "data.max_response_length=8192",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=16",
)


def history(tmp_path, means):
    path = tmp_path / "trainer_state.json"
    log = [{"step": step, "completions/mean_length": mean} for step, mean in enumerate(means, 1)]
    path.write_text(json.dumps({"log_history": log}))
    return path


def test_it_names_the_length_and_the_step_at_which_the_job_stops_fitting(cli, tmp_path):
    means = list(range(100, 3000, 25))
    result = cli("predict", *LONG, "--lengths", history(tmp_path, means), "--json").json
    margin, capacity = result["growth"]["margin"], result["growth"]["capacity"]
    assert result["state"] == "memory_failure"
    assert margin["step"] <= capacity["step"]
    assert means[capacity["step"] - 2] < capacity["mean_response_tokens"] <= means[capacity["step"] - 1]
    before = cli("predict", *LONG, "--lengths", history(tmp_path, means[: margin["step"] - 1]), "--json").json
    assert before["state"] == "within_margin"
    assert before["growth"]["capacity"]["step"] is None
    assert before["growth"]["capacity"]["projected_step"] == pytest.approx(capacity["step"], abs=1)


def test_one_long_step_decides(cli, shared):
    arguments = (
        "predict",
        *LONG,
        "--gpus",
        1,
        "--model",
        "Qwen/Qwen2.5-1.5B-Instruct",
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=32",
        "--lengths",
        shared / "inputs/trainer_state.json",
    )
    result = cli(*arguments, "--json").json
    assert result["job"]["lengths"]["profile"]["mean_response"] == pytest.approx(1057, abs=1)
    assert f"first at step {result['growth']['capacity']['step']}" in cli(*arguments).out


def test_a_log_beyond_the_cap_is_pointed_out(cli, tmp_path):
    result = cli("predict", "--config", "c2", "--lengths", history(tmp_path, [300, 5000]), "--json").json
    assert any("cuts them off at 2,048" in sentence for sentence in result["assumptions"])


def test_training_data_gives_the_prompts(cli, tmp_path):
    pd.DataFrame({"input_ids": [[1] * 600, [1] * 800]}).to_parquet(tmp_path / "train.parquet")
    result = cli("predict", "--config", "c2", "--lengths", tmp_path / "train.parquet", "--json").json
    profile = result["job"]["lengths"]["profile"]
    assert (profile["mean_prompt"], profile["longest_prompt"], result["growth"]) == (700, 800, None)
