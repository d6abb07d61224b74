"""The checks before a launch, each on a machine that is in order but for one thing."""

import json
import sys
from dataclasses import replace
from importlib import metadata
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.measure.evidence import study_job
from vrambench.errors import MissingRequirementError
from vrambench.frameworks.launching import software
from vrambench.frameworks.request import JobRequest
from vrambench.frameworks.verl import checks as verl_checks
from vrambench.frameworks.verl.checks import RAY_CPUS, verl_option
from vrambench.measure import checks, machine, preflight, runner
from vrambench.measure.gpus.base import Gpu
from vrambench.measure.jobs import RunGrid, requests_of
from vrambench.measure.machine import Machine
from vrambench.measure.request import Request

GIB = 2**30
A = "actor_rollout_ref."
VERSIONS = {
    "verl": "0.9.1",
    "vllm": "0.24.0",
    "torch": "2.11.0+cu130",
    "transformers": "5.9.0",
    "trl": "1.20.0",
}
REQUIRES = {
    "verl": [
        "transformers<5.11,>=5.5.3",
        'vllm==0.24.0; extra == "vllm"',
        'transformers==5.8; extra == "vllm"',
    ],
    "vllm": ["torch==2.11.0"],
}


@pytest.fixture
def node(cli, tmp_path, monkeypatch):
    """Two A100s with all that c2 needs. Tests change its attributes."""
    from huggingface_hub.constants import HF_HUB_CACHE

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setenv("CPATH", str(tmp_path))
    (tmp_path / "Python.h").touch()
    for name in (
        "models--Qwen--Qwen2.5-3B-Instruct/snapshots/a/m.safetensors",
        "datasets--openai--gsm8k/snapshots/a/main/train-0.parquet",
    ):
        (file := tmp_path / HF_HUB_CACHE / name).parent.mkdir(parents=True)
        file.touch()
    it = SimpleNamespace(versions=dict(VERSIONS), absent={"kernels"}, flash_attn=None, build={"cuda": "13.0"})
    it.drivers, it.cpus, it.memory, it.free, it.disk = {"cuda": "13.0"}, 32, 512 * GIB, 500 * GIB, 100 * GIB
    gpus = tuple(Gpu(f"GPU-{index}", "A100", index, 40960, "nvml") for index in range(2))

    def version(name):
        if name not in it.versions:
            raise metadata.PackageNotFoundError(name)
        return it.versions[name]

    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.setattr(metadata, "requires", REQUIRES.get)
    monkeypatch.setattr(preflight, "find_machine", lambda _: Machine(gpus, it.drivers))
    for module in (software, verl_checks):
        monkeypatch.setattr(module, "find_spec", lambda name: None if name in it.absent else name)
    monkeypatch.setattr(verl_checks, "flash_attn_fault", lambda: it.flash_attn)
    monkeypatch.setattr(software, "torch_build", lambda: it.build)
    monkeypatch.setattr(checks, "usable_cpus", lambda: it.cpus)
    monkeypatch.setattr(checks, "usable_memory_mib", lambda: it.memory >> 20)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=512 * GIB, available=it.free))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=it.disk))

    def dry(*arguments):
        result = cli("measure", *arguments, "--dry-run", "--json")
        assert result.code == 0, result.err
        it.planned = result.json
        assert it.planned["ready"] == (not it.planned["missing"])
        return {
            (one["check"], one["stops"]): f"{one['problem']} {one['fix']}" for one in it.planned["problems"]
        }

    it.dry = dry
    return it


def test_a_machine_in_order_is_ready(node, cli):
    assert node.dry("--config", "c2", "--seed", 151) == {}
    assert verl_option(node.planned["command"], RAY_CPUS) == 32
    assert "No check found anything" in cli("measure", "--dry-run").out


@pytest.mark.parametrize(
    ("fault", "arguments", "check", "stops", "words"),
    [
        ({"absent": {"transfer_queue"}}, (), "packages", True, "pip install '.[verl]'"),
        ({"versions": VERSIONS | {"torch": "2.13.0"}}, (), "versions", True, "asks for torch==2.11.0"),
        ({"versions": VERSIONS | {"transformers": "5.23.0"}}, (), "versions", False, "5.23.0 is installed"),
        ({"versions": VERSIONS | {"vllm": "0.22.0"}}, (), "versions", False, "vllm==0.24.0"),
        ({"build": {}}, (), "driver", True, "built without CUDA"),
        ({"drivers": {"cuda": "12.8"}}, (), "driver", True, "up to CUDA 12.8"),
        ({"drivers": {"compute_capability": "7.5"}}, (), "driver", True, "these GPUs have 7.5"),
        ({}, ("--env", "CC=no-such-cc"), "compiler", True, "Install gcc"),
        ({"flash_attn": "is not installed"}, (), "flash_attn", True, "pip install flash-attn"),
        ({"cpus": 8}, (), "cpus", False, "Ray is told that it has 15"),
        ({}, (f"{RAY_CPUS}=14",), "cpus", True, f"{RAY_CPUS}=15"),
        ({"memory": 32 * GIB}, (), "host_memory", True, "container or allocation allows 32 GiB"),
        ({"free": 32 * GIB}, (), "host_memory", False, "32 GiB are free"),
        ({"disk": 4 * GIB}, ("--random-weights",), "disk", True, "set VRAMBENCH_HOME"),
        ({"disk": 4 * GIB}, ("trainer.save_freq=1",), "disk", True, "another --output"),
        ({}, ("--output", "Python.h/runs"), "disk", True, "cannot be written"),
        ({}, ("--model", "Qwen/Qwen2.5-1.5B-Instruct"), "model", True, "hf download Qwen/Qwen2.5-1.5B"),
        ({}, ("--workload", "math"), "data", True, "--data synthetic"),
        ({}, ("--data", "Python.h"), "data", True, "Parquet"),
        ({}, (A + "actor.ppo_mini_batch_size=64",), "settings", True, "mini"),
    ],
)
def test_each_fault_is_found_alone_and_has_its_fix(node, fault, arguments, check, stops, words):
    vars(node).update(fault)
    found = node.dry(*arguments)
    assert list(found) == [(check, stops)]
    assert words in found[check, stops]


def test_a_launch_gives_all_of_the_dry_runs_problems_and_writes_nothing(node, cli, tmp_path, monkeypatch):
    vars(node).update(flash_attn="is not installed", memory=GIB, absent={"vllm"}, cpus=2)
    assert len(node.dry()) == 4
    result = cli("measure")
    assert (result.code, (tmp_path / "runs").exists()) == (2, False)
    assert all(line in result.err for line in node.planned["missing"])
    assert "Warning: verl reserves 15 CPUs" in result.err
    assert "VRAMBENCH_SKIP_CHECKS=packages,flash_attn,host_memory " in result.err
    monkeypatch.setenv("VRAMBENCH_SKIP_CHECKS", "packages,flash_attn,host_memory")
    assert list(node.dry()) == [("cpus", False)]
    monkeypatch.setenv("VRAMBENCH_SKIP_CHECKS", "flash-atn")
    assert "Did you mean flash_attn" in cli("measure", "--dry-run").err


def test_the_way_without_flash_attn_clears_the_problem_and_the_forecast_follows(node):
    node.flash_attn = "is not installed"
    overrides = node.dry()["flash_attn", True].partition("by adding: ")[2].split()
    before = node.planned["forecast"]["stages"]["actor_update"]["peak_mib"]
    assert node.dry(*overrides) == {}
    assert node.planned["job"]["trainer"]["flash_attention"] is False
    assert node.planned["forecast"]["stages"]["actor_update"]["peak_mib"] > before


@pytest.mark.parametrize(
    ("verl", "overrides"),
    [("0.9.1", ("algorithm.adv_estimator=gae",)), ("0.9.0", ("trainer.use_v1=False",)), ("0.8.0", ())],
)
def test_no_way_without_flash_attn_is_offered_where_verl_has_none(node, verl, overrides):
    node.flash_attn, node.versions["verl"] = "is not installed", verl
    sdpa = (f"++{A}model.override_config.attn_implementation=sdpa", f"{A}model.use_remove_padding=False")
    assert "without" not in node.dry(*overrides, *sdpa)["flash_attn", True]


def test_a_flash_attn_built_for_another_torch_is_found_by_importing_it(tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "undefined symbol" in verl_checks.flash_attn_fault.__wrapped__()


@pytest.mark.parametrize(
    ("overrides", "cpus"),
    [
        ((), 15),
        (("trainer.use_v1=False",), 7),
        (("transfer_queue.backend.SimpleStorage.num_data_storage_units=2",), 9),
    ],
)
def test_ray_is_told_of_the_cpus_that_verl_reserves(node, overrides, cpus):
    node.cpus = 2
    node.dry(*overrides)
    assert verl_option(node.planned["command"], RAY_CPUS) == cpus


def test_a_scripts_own_files_must_be_there(node, tmp_path):
    (tmp_path / "a.parquet").touch()
    (tmp_path / "train.sh").write_text(
        "python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo data.train_files=[a.parquet,b.parquet] "
        f"data.val_files=a.parquet {A}model.path=/nowhere/Qwen2.5-3B-Instruct trainer.n_gpus_per_node=2"
    )
    found = node.dry("train.sh")
    assert "data.train_files names b.parquet," in found["data", True]
    assert "/nowhere/Qwen2.5-3B-Instruct holds no weights" in found["model", True]
    assert {("data", False), ("model", False)} <= node.dry("train.sh", "--executor", "slurm").keys()


def test_under_slurm_the_request_is_checked_and_not_the_login_node(node):
    vars(node).update(memory=GIB, cpus=1, drivers={"cuda": "11.0"})
    slurm = ("--executor", "slurm", "--env", "CC=no-such-cc")
    assert node.dry(*slurm).keys() <= {("slurm", True)}
    for small in (("mem=16G",), ("mem-per-gpu=8g",), ("mem-per-cpu=2048", "--slurm", "cpus-per-gpu=4")):
        assert "asked for 16 GiB" in node.dry(*slurm, "--slurm", *small)["host_memory", True]
    assert ("host_memory", True) not in node.dry(*slurm, "--slurm", "mem=0")


def test_a_command_kept_without_its_reading_is_still_refused(node, tmp_path):
    (request,) = requests_of(RunGrid(JobRequest(overrides=(A + "actor.ppo_mini_batch_size=64",))))
    assert Request.from_json(request.to_json()).refusals == request.refusals
    with pytest.raises(MissingRequirementError, match="mini"):
        runner.measure(replace(request, refusals=None))
    assert not preflight.preflight(Request(tmp_path, study_job())).problems


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        (
            "0::/job/step",
            {"job/memory.max": 2 * GIB, "job/step/memory.max": "max", "job/cpu.max": "50000 100000"},
        ),
        ("0::/host/only", {"memory.max": 2 * GIB, "cpu.max": "100000 100000"}),
        (
            "5:memory:/job\n3:cpu,cpuacct:/job\n0::/",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/job/memory.limit_in_bytes": 2 * GIB,
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
                "cpu/job/cpu.cfs_quota_us": 100000,
                "cpu/job/cpu.cfs_period_us": 100000,
            },
        ),
    ],
)
def test_limits_of_control_groups_count(tmp_path, groups, files):
    assert machine.usable_memory_mib(tmp_path) > 2048
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        (file := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")
    assert (machine.usable_memory_mib(tmp_path), machine.usable_cpus(tmp_path)) == (2048, 1)


@given(st.lists(st.text("ab=+~[]'$ 1.")), st.integers(), st.sampled_from(["", "+", "++"]))
def test_the_last_override_of_an_option_counts(words, value, prefix):
    json.dumps(verl_option(words, "a"), default=str)
    assert verl_option([*words, f"{prefix}a={value}", "a.b=0"], "a") == value
