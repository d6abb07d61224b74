"""The logs here are made up, in the form in which verl prints them."""

import pytest

from tests.jobs import QWEN_7B
from tests.tuning.test_calibrate_command import TABLE

OVERRIDES = f"""algorithm.adv_estimator=grpo actor_rollout_ref.model.path={QWEN_7B}
data.train_files=/home/ada/train.parquet data.train_batch_size=256 data.max_prompt_length=512
data.max_response_length=2048 actor_rollout_ref.actor.ppo_mini_batch_size=128 actor_rollout_ref.rollout.n=4
actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8 actor_rollout_ref.model.use_remove_padding=True
actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8 actor_rollout_ref.rollout.name=vllm
actor_rollout_ref.rollout.gpu_memory_utilization=0.3 trainer.n_gpus_per_node=8 trainer.nnodes=1""".split()
COMMAND = f"python3 -m verl.trainer.main_ppo {' '.join(OVERRIDES)}\n"
CRASH = """Traceback (most recent call last):
  File "/home/ada/verl/workers/actor/dp_actor.py", line 400, in update_policy
    loss.backward()
torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 9.00 GiB. GPU 0 has a total capacity of \
79.19 GiB of which 1.00 GiB is free.
"""
STACK = ("--gpu", "H100", "--verl-version", "0.9.1", "--vllm-version", "0.24.0")
PEAK = "max_memory_allocated_gib"


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.sh").write_text(COMMAND)
    return tmp_path / "train.sh"


@pytest.fixture
def log(tmp_path, cli):
    def write(name, peak_gib, tail):
        figure = f" - perf/max_memory_allocated_gb:{peak_gib:.3f}" if peak_gib else ""
        steps = (
            f"step:{step} - response_length/mean:{600 + step} - response_length/max:2048 - "
            f"prompt_length/mean:100 - prompt_length/max:300{figure}\n"
            for step in (1, 2, 3)
        )
        (tmp_path / name).write_text("".join([f"+ {COMMAND}", *steps, tail]))
        return tmp_path / name

    def scaled(name, factor, tail=""):
        expected = cli("predict", write(name, None, ""), *STACK, "--profile", "shipped", "--json").json
        return write(name, factor * expected["logged"][PEAK], tail)

    return scaled


def test_a_log_corrects_its_own_forecast_its_scripts_and_a_larger_jobs(cli, log, script, tmp_path):
    path, profile = log("private.log", 1.1), ("--profile", tmp_path / "lab.json")
    (found,) = cli("calibrate", path, *STACK, *profile, "--json").json["logs"]
    assert (found["file"], found["teaches"]) == (str(path), "the stack")
    assert f"gb:{found['measured'][PEAK]:.3f}" in path.read_text()
    assert found["after"][PEAK] == found["measured"][PEAK] > 1.09 * found["before"][PEAK]
    for source in (path, script):
        result = cli("predict", source, *STACK, *profile, "--json").json
        assert result["logged"][PEAK] == pytest.approx(found["measured"][PEAK], rel=0.02)
    larger = script, "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=12", *STACK, "--json"
    (low, high), (new_low, new_high) = (
        cli("predict", *larger, *more).json["interval_mib"] for more in ((), profile)
    )
    assert new_high - new_low < high - low
    assert not any(word in profile[1].read_text() for word in ("/home", str(tmp_path), "private"))


def test_a_crashed_log_makes_its_script_unsafe(cli, log, script):
    path = log("crash.log", 0.9, CRASH)
    job = script, "--lengths", path, *STACK, "--check"
    assert cli("predict", *job).code == 0
    assert "ran out of memory in actor_update" in cli("calibrate", path, *STACK).out
    assert cli("predict", *job).code == 1


def test_logs_that_teach_nothing_are_reported_beside_measured_runs(cli, log):
    paths = log("good.log", 1), log("fork.log", 2), log("silent.log", 0), TABLE
    report = cli("calibrate", *paths, *STACK, "--json").json
    assert sorted(each["teaches"] for each in report["logs"]) == ["nothing", "the stack"] and report["gpus"]
    assert any("disagrees wildly" in warning for warning in report["warnings"])
    assert {each["run_id"]: each["reason"] for each in report["left_out"]}[str(paths[2])].startswith(
        "it prints"
    )
    assert "allocated peak" in cli("calibrate", "--show").out


def test_what_is_missing_or_misplaced_is_named(cli, log, script):
    for arguments, words in (
        ([log("train.log", 1)], "--gpu"),
        ([TABLE, "--gpu", "H100"], "no log is given"),
        ([script], "is no training log"),
    ):
        result = cli("calibrate", *arguments)
        assert result.code == 2 and words in result.err
