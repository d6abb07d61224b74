import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.needs import need_programs
from tests.standins import board
from tests.standins.offline import CHECKOUT
from tests.tuning.machine import SCRIPT
from vrambench.fitting.profiles import load_profile, profile_path
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.spec import State

EXAMPLES = Path(__file__).parents[2] / "examples"
GRID = ("--batches", "4,16,32", "--reservations", "0.4,0.5,0.6,0.7,0.8")
TUNE = ("tune", "train.sh", "--gpu", "A100-40GB", *GRID)


def pasted(setting):
    return read_job(JobRequest("train.sh", overrides=tuple(setting["overrides"]), gpu="A100-40GB")).job


def test_it_stops_once_sure_with_overrides_that_give_the_largest_setting(cli, runner):
    report = cli(*TUNE[:4], "--budget", 8, "--json").json
    assert report["stop"] == "sure" and 1 <= len(runner.requests) == report["new_trials"] <= 4
    job = pasted(report["best"])
    largest = next(
        each
        for each in report["candidates"]
        if runner.outcome(
            job.changed({"trainer.micro_batch": each["batch"], "rollout.utilization": each["reservation"]})
        ).state
        is State.WITHIN_MARGIN
    )
    assert (job.trainer.micro_batch, job.rollout.utilization) == (largest["batch"], largest["reservation"])
    assert report["lengths"]["mean_response"] == 400
    assert report["best_at_caps"]["batch"] < report["best"]["batch"]
    for request in runner.requests:
        assert "data.train_files=mine.parquet" in request.command and request.data is None
    assert not profile_path("default").exists()


def test_a_dry_run_names_the_next_trial_and_writes_nothing(cli, runner):
    planned = cli(*TUNE, "--dry-run", "--json").json
    assert (planned["stop"], runner.requests, Path("runs").exists()) == ("dry_run", [], False)
    assert planned["next"]["setting"] in cli(*TUNE, "--dry-run").out
    assert cli(*TUNE, "--budget", 1, "--json").json["trials"][0]["setting"] == planned["next"]["setting"]
    assert set(planned["next"]["overrides"]) <= set(runner.requests[0].command)


def test_it_goes_on_from_earlier_runs_and_never_exceeds_its_budget(cli, runner):
    runner.extra_mib = 7000
    whole = cli(*TUNE, "--budget", 6, "--output", "whole", "--json").json
    assert len(whole["trials"]) > 1
    assert cli(*TUNE, "--budget", 1, "--json").json["stop"] == "budget_spent"
    assert cli(*TUNE, "--budget", 1, "--json").json["new_trials"] == 0
    resumed = cli(*TUNE, "--budget", 6, "--json").json
    assert [each["setting"] for each in resumed["trials"]] == [each["setting"] for each in whole["trials"]]
    assert resumed["new_trials"] == len(whole["trials"]) - 1
    text = cli(*TUNE, "--budget", 6).out
    assert f"The largest setting that fits: {whole['best']['setting']}" in text
    assert '"Largest" is the greatest micro-batch times gpu_memory_utilization' in text


def test_when_every_trial_crashes_there_is_no_answer(cli, runner):
    runner.extra_mib = 35_000
    result = cli(*TUNE, "--check", "--json")
    assert (result.code, result.json["best"]) == (1, None)
    assert {each["state"] for each in result.json["trials"]} == {"memory_failure"}
    assert "No setting is sure to fit" in cli(*TUNE).out


def test_a_broken_trial_stops_the_search_is_made_again_and_then_passed_over(cli, runner):
    runner.breaks = 2
    assert "It broke." in cli(*TUNE).out
    assert cli(*TUNE, "--json").json["stop"] == "trial_without_outcome"
    report = cli(*TUNE, "--json").json
    first, second, *others = (each["setting"] for each in report["trials"])
    assert first == second and others and first not in others
    assert report["best"]["setting"] != first


def test_the_worst_case_is_measured_at_the_caps(cli, runner):
    report = cli(*TUNE, "--worst-case", "--json").json
    assert {request.data for request in runner.requests} == {"synthetic"}
    assert report["lengths"] is None and report["best"] == report["best_at_caps"]
    runner.profile = None
    assert runner.outcome(pasted(report["best"])).state is State.WITHIN_MARGIN


def test_a_first_trial_shows_the_lengths_although_the_caps_rule_everything_out(cli, runner):
    report = cli(*TUNE[:4], "--batches", "32", "--reservations", "0.4,0.5", "--json").json
    assert (report["best"]["setting"], report["best_at_caps"]) == (
        "micro-batch 32, gpu_memory_utilization 0.5",
        None,
    )


def test_saved_trials_spare_the_next_search(cli, runner):
    first = cli(*TUNE, "--workload", "gsm8k", "--confirm", "--save", "--profile", "lab", "--json").json
    assert first["best"]["basis"] == "measured"
    assert len(load_profile("lab").runs) == len(first["trials"])
    again = cli(*TUNE, "--workload", "gsm8k", "--profile", "lab", "--output", "elsewhere", "--json").json
    assert (again["new_trials"], again["best"]["setting"]) == (0, first["best"]["setting"])


def test_a_rehearsal_teaches_nothing(cli, runner):
    before = cli(*TUNE, "--dry-run", "--json").json
    assert "says nothing about a GPU" in cli(*TUNE, "--device", "cpu").out
    assert [request.device for request in runner.requests] == ["cpu"]
    assert cli(*TUNE, "--dry-run", "--json").json == before


@pytest.mark.parametrize(
    ("name", "option"),
    [("train.sh", "ppo_max_token_len_per_gpu="), ("grpo.yaml", "per_device_train_batch_size=")],
)
def test_token_budgets_and_trl_are_searched_in_their_own_options(cli, tmp_path, name, option):
    flags = ("--gpu", "H100", "--reservations", "0.4,0.6", "--output", tmp_path, "--dry-run", "--json")
    assert option in " ".join(cli("tune", EXAMPLES / name, *flags).json["next"]["overrides"])


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--batches", "5"), "cannot run with 5"),
        (("--batches", "two"), "give numbers"),
        (("--reservations", "60"), "give numbers"),
        (("--generation-only",), "trains"),
        (("--worst-case", "--data", "math"), "leave out --data"),
        (("--profile", "absent"), "no profile"),
        (("--profile", "shipped", "--save"), "another name"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(cli, runner, flags, said):
    result = cli(*TUNE, *flags)
    assert (result.code, said in result.err, runner.requests) == (2, True, []), result.err


TRAINER = """
import sys, time
from board import Board
from vrambench.frameworks.marks import stage, step_done

given = dict(word.lstrip("+").split("=", 1) for word in sys.argv[1:])
need_mib = int(float(given["actor_rollout_ref.rollout.gpu_memory_utilization"]) * 40460) + 12500
gpu = Board()
for step in (1, 2):
    stage("weight_sync")
    if need_mib > 40460:
        sys.exit("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.")
    gpu.use(need_mib); time.sleep(0.25); gpu.use(0)
    step_done(step, {"mean_prompt": 100, "mean_response": 200})
"""


def test_through_the_real_runner_on_a_stand_in_gpu_and_trainer(tmp_path):
    need_programs("cc")
    for name in ("verl", "verl/trainer", "vllm", "ray", "torch"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
    (tmp_path / "verl/trainer/main_ppo.py").write_text(TRAINER)
    (tmp_path / "board.py").write_text(Path(board.__file__).read_text())
    (tmp_path / "train.sh").write_text(SCRIPT)
    gpus = board.Board.create(tmp_path / "state")
    variables = {name: value for name, value in os.environ.items() if "VISIBLE_DEVICES" not in name} | {
        "LD_LIBRARY_PATH": str(board.build_library(tmp_path)),
        "NVML_STANDIN_STATE": str(gpus.path),
        "PYTHONPATH": f"{tmp_path}{os.pathsep}{CHECKOUT}",
        # The stand-in trainer loads nothing and takes no memory.
        "VRAMBENCH_SKIP_CHECKS": "packages,versions,compiler,flash_attn,host_memory,disk,model,data",
    }
    command = [
        sys.executable,
        "-m",
        "vrambench",
        "tune",
        "train.sh",
        "--batches",
        "4",
        "--budget",
        "4",
        "--json",
    ]
    done = subprocess.run(
        [*command, "--reservations", "0.5,0.6,0.7"],
        cwd=tmp_path,
        env=variables,
        capture_output=True,
        text=True,
    )
    for device in range(2):
        Path(f"/tmp/vrambench-{gpus.uuid(device)}.lock").unlink(missing_ok=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["stop"], report["best"]["reservation"], report["best"]["basis"]) == (
        "sure",
        0.6,
        "measured",
    )
    assert report["best"]["runs"][0]["observed_peak_mib"] == 37_276
    assert report["trials"][0]["state"] == "memory_failure"
