"""From the command line to the exact command, by dry runs."""

import json
import shlex

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from tests.measure.evidence import study_job
from vrambench.frameworks.launching import software
from vrambench.measure.preflight import preview
from vrambench.measure.request import Request

SCRIPT = """
export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True WANDB_API_KEY=0badc0ffee12
python3 -m recipe.dapo.main_dapo algorithm.adv_estimator=grpo data.train_files=$DATA/train.parquet \\
    actor_rollout_ref.model.path=Qwen/Qwen2.5-3B-Instruct actor_rollout_ref.actor.optim.lr=1e-6 \\
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4 actor_rollout_ref.rollout.name=vllm \\
    trainer.default_local_dir=/checkpoints trainer.experiment_name=$(date) trainer.n_gpus_per_node=2
"""


@pytest.fixture
def dry(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("DATA", raising=False)
    (tmp_path / "train.sh").write_text(SCRIPT)

    def run(*arguments):
        result = cli("measure", *arguments, "--dry-run", "--json")
        assert result.code == 0, result.err
        assert [path.name for path in tmp_path.iterdir()] == ["train.sh"]
        return result.json

    return run


def options(command):
    """As Hydra reads them."""
    return {item.key_or_group: item.value() for item in OverridesParser.create().parse_overrides(command[3:])}


def test_a_level_needs_neither_gpu_nor_verl(dry, monkeypatch):
    monkeypatch.setattr(software, "find_spec", lambda name: None)
    planned = dry("--config", "c2", "--seed", 151)
    given = options(planned["command"])
    assert planned["command"][1:3] == ["-m", "verl.trainer.main_ppo"]
    assert given["actor_rollout_ref.model.path"] == "Qwen/Qwen2.5-3B-Instruct"
    assert given["actor_rollout_ref.rollout.gpu_memory_utilization"] == 0.6
    assert (given["data.seed"], given["trainer.total_training_steps"]) == (151, 2)
    assert "/gsm8k-" in given["data.train_files"]
    assert planned["forecast"]["job"] == planned["job"]
    no_gpu, no_verl, *_ = planned["missing"]
    assert "no GPU" in no_gpu
    assert "verl" in no_verl
    assert "pip install '.[verl]'" in no_verl


def test_the_printed_command_is_the_command(cli, dry):
    arguments = ("--seed", 1, "--output", "it's a, b=c")
    planned, text = dry(*arguments), cli("measure", *arguments, "--dry-run").out
    printed = shlex.split(text.partition(":\n")[2].partition("\n\n")[0].replace("\\\n", ""))
    assert printed == [*map("=".join, planned["variables"].items()), *planned["command"]]
    assert "GiB" in text


def test_a_users_script_keeps_its_own_but_not_its_checkpoints(dry):
    planned = dry("train.sh", "data.max_response_length=99", "--env", "DATA=/mine", "--steps", 3)
    given = options(planned["command"])
    assert planned["command"][2] == "recipe.dapo.main_dapo"
    assert (given["data.train_files"], given["actor_rollout_ref.actor.optim.lr"]) == (
        "/mine/train.parquet",
        1e-6,
    )
    assert (given["data.max_response_length"], given["trainer.total_training_steps"]) == (99, 3)
    assert (given["trainer.resume_mode"], given["trainer.logger"]) == ("disable", "console")
    assert "/checkpoints" not in given.values()
    assert planned["variables"]["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    assert "0badc0ffee12" not in json.dumps(planned)
    assert not [line for line in planned["missing"] if "depends on" in line]


def test_a_value_that_only_the_shell_knows_stops_the_run_unless_it_is_replaced(dry):
    assert any("data.train_files depends on" in line for line in dry("train.sh")["missing"])
    assert not any("depends on" in line for line in dry("train.sh", "--data", "synthetic")["missing"])


@pytest.mark.parametrize("flags", [("--random-weights",), ("--workload", "synthetic")])
def test_synthetic_prompts_force_the_worst_case(dry, flags):
    planned = dry("data.max_response_length=300", *flags)
    given = options(planned["command"])
    assert (given["actor_rollout_ref.rollout.ignore_eos"], given["data.max_response_length"]) == (True, 300)
    assert ("random-models" in given["actor_rollout_ref.model.path"]) == (flags == ("--random-weights",))
    assert planned["job"]["lengths"]["profile"]["mean_prompt"] == 1024


def test_a_grid_has_a_folder_for_each_run(dry):
    runs = dry("--config", "c0", "c5", "--workload", "gsm8k,math", "--gpus", 2, 4, "--seed=1", 2)["runs"]
    assert len({run["folder"] for run in runs}) == 16
    assert runs[1]["folder"] == "runs/c0-qwen2.5-3b-instruct-gsm8k-2gpu/seed-2/attempt-1"


@pytest.mark.parametrize(("overrides", "vllm"), [((), True), (("use_vllm=false",), False)])
def test_a_level_runs_on_trl_with_or_without_vllm(dry, overrides, vllm):
    command = dry("--framework", "trl", "--config", "c1", "--gpus", 2, *overrides)["command"]
    settings = json.loads(command[-1])
    assert (settings["use_vllm"], settings["per_device_train_batch_size"]) == (vllm, 4)
    assert settings.get("vllm_gpu_memory_utilization") == (0.45 if vllm else None)
    assert command[1:4] == ["-m", "torch.distributed.run", "--nproc-per-node=2"]


def test_the_visible_gpus_are_the_default(bench):
    job = bench.record(None, "--dry-run", CUDA_VISIBLE_DEVICES="1")["job"]
    assert (job["gpus"], job["device"]["capacity_mib"]) == (1, 40960)
    assert "needs 8 GPUs here, and sees 2" in bench.record(None, "--dry-run", "--gpus", 8)["missing"][0]


def test_a_bare_job_is_launched_from_its_own_settings(tmp_path):
    planned = preview(Request(tmp_path, study_job(**{"trainer.micro_batch": 3})))
    assert options(planned.launch.command)["actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu"] == 3


def test_verl_without_entry_points_loads_the_plugin_by_name_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("vrambench.measure.launch.installed_version", lambda _: None)
    older, oldest = (
        preview(Request(tmp_path, study_job(**{"versions.verl": it}))) for it in ("0.7.1", "0.5.0")
    )
    assert older.launch.variables["VERL_USE_EXTERNAL_MODULES"] == "vrambench.frameworks.verl.plugin"
    assert any("loads no plugins" in line for line in oldest.missing)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--config", "c9"), "unknown level"),
        (("--data", "gsm8"), "Did you mean gsm8k"),
        (("--data", "gsm8k", "--random-weights"), "needs a real model's tokenizer"),
        (("--generation-only",), "trains and generates on the same GPUs"),
        (("--steps", 0), "--steps is 0"),
        (("absent.sh",), "no such file"),
    ],
)
def test_bad_jobs_are_refused(cli, dry, arguments, words):
    result = cli("measure", *arguments, "--dry-run")
    assert result.code == 2
    assert words in result.err
