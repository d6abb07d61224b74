import inspect
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from tests.frameworks.readers.inputs import EXAMPLES, FIXED, MODEL, QWEN, ROLLOUT, job_of, read, said, script
from tests.jobs import level
from vrambench.catalog.study import LEVELS
from vrambench.cli.job_options import job_request, with_job_options
from vrambench.errors import InputError
from vrambench.frameworks.launching.user_command import launch_of
from vrambench.frameworks.request import JobRequest, read_job, resolve_versions
from vrambench.spec import Versions

BASE = script(*FIXED)


@pytest.mark.parametrize("name", LEVELS)
def test_a_level_is_the_study_s_job(name):
    assert read_job(JobRequest(config=name)).job == level(name)
    request = JobRequest(config=name, gpus=4, workload="math", model="Qwen/Qwen3-4B")
    assert read_job(request).job == level(name, "Qwen/Qwen3-4B", 4, workload="math")


def test_a_level_takes_overrides_and_what_its_launcher_derived_follows():
    overrides = ("data.max_response_length=1000", "data.train_batch_size=128")
    job = read_job(JobRequest(config="c2", overrides=overrides)).job
    assert (job.rollout.max_model_len, job.trainer.mini_batch_size) == (2024, 128)


@pytest.mark.parametrize(
    ("in_file", "overrides", "flag", "gpus", "nodes"),
    [
        ((), (), 8, 8, 1),
        ((), (), 32, 32, 4),
        ((), (), 12, 12, 2),
        (("trainer.nnodes=2",), (), None, 8, 2),
        (("trainer.nnodes=2",), (), 16, 16, 4),
        (("trainer.nnodes=2",), (), 2, 2, 1),
        ((), ("trainer.nnodes=2",), 4, 4, 2),
        ((), ("trainer.nnodes=1", "trainer.n_gpus_per_node=2"), 4, 2, 1),
    ],
)
def test_gpus_is_the_total_over_all_nodes(in_file, overrides, flag, gpus, nodes):
    job = job_of(script(*FIXED, *in_file), *overrides, gpus=flag)
    assert (job.gpus, job.nodes) == (gpus, nodes)


def test_a_workload_sets_only_the_caps_that_nothing_else_does():
    lengths = job_of(None, "data.max_prompt_length=300", model=QWEN, workload="gsm8k").lengths
    assert (lengths.max_prompt, lengths.max_response, lengths.workload) == (300, 2048, "gsm8k")
    assert job_of(BASE, workload="gsm8k").lengths.max_response == 768


def test_a_model_alone_is_a_job_on_the_defaults():
    reading = read(model=QWEN, gpus=1)
    assert (reading.job.trainer.algorithm, reading.job.rollout.tensor_parallel) == ("ppo", 1)
    assert "needs actor_rollout_ref.rollout.tensor_model_parallel_size=1" in said(reading)
    assert job_of(model=QWEN, framework="TRL").framework == "trl"
    assert job_of(None, "num_generations=4", model=QWEN).framework == "trl"


def test_a_model_path_is_resolved_aloud_and_the_flag_wins():
    assert QWEN in read(BASE, f"{MODEL}path=/models/Qwen2.5-3B-Instruct").assumed["model"]
    assert job_of(BASE, f"{MODEL}path=/nowhere", model="Qwen/Qwen3-4B").model.name == "Qwen/Qwen3-4B"


def test_memory_sizes():
    job = job_of(BASE, host_memory="512", already_used="300", margin="1GB", gpu=None, gpu_memory="32GB")
    assert (job.host_memory_mib, job.already_used_mib, job.margin_mib) == (512 * 1024, 300, 1024)
    assert job.device.capacity_mib == 32768


def test_versions_are_named_else_installed_else_current(monkeypatch):
    def resolved(installed, framework="verl", **named):
        monkeypatch.setattr("vrambench.frameworks.request.installed_version", installed.get)
        return resolve_versions(framework, Versions(**named))[0]

    assert resolved({}) == Versions(verl="0.9.1", vllm="0.24.0")
    assert resolved({}, "trl") == Versions(trl="1.20.0", vllm="0.35.0")
    assert resolved({"verl": "0.6.1"}) == Versions(verl="0.6.1", vllm="0.11.0")
    assert resolved({"verl": "0.6.1", "vllm": "0.9.0"}, verl="v0.4.1") == Versions(verl="0.4.1", vllm="0.9.0")
    assert resolved({}, verl="0.1").vllm == "0.6.3"


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({}, "no job is given"),
        ({"text": BASE, "config": "c2"}, "either"),
        ({"config": "c9"}, "unknown level"),
        ({"text": BASE, "framework": "trl"}, "settings are verl's"),
        ({"text": BASE, "gpus": 0}, "--gpus"),
        ({"text": BASE, "verl_version": "latest"}, "not a version"),
        ({"text": BASE, "margin": "lots"}, "--margin"),
        ({"text": BASE, "overrides": ("NNODES=2",)}, "--env NNODES=2"),
        ({"text": BASE, "overrides": ("micro",)}, "KEY=VALUE"),
        ({"text": BASE, "overrides": ("batch=2",)}, "not an option of verl"),
        ({"model": QWEN, "overrides": ("lora_rank=2",)}, f"Did you mean {MODEL}lora_rank"),
        ({"source": EXAMPLES / "grpo.yaml", "overrides": (f"{ROLLOUT}n=2",)}, "this job is TRL's"),
        ({"overrides": (f"{ROLLOUT}n=2",)}, "Give --model"),
    ],
)
def test_bad_requests(request_, message):
    with pytest.raises(InputError, match=message):
        read_job(JobRequest(gpu="H100", **request_))


def test_the_launch_is_the_user_s_own_with_flags_and_overrides_at_its_end():
    text = "export A=1 B=$(date)\n" + script("-cn ppo_trainer", *FIXED, "data.train_files=$D/a.parquet")
    launch = launch_of(read(text, f"{ROLLOUT}n=2", gpus=8, model="Qwen/Qwen3-4B", env={"D": "/d"}))
    assert launch.command[:4] == ("-m", "verl.trainer.main_ppo", "-cn", "ppo_trainer")
    assert launch.arguments[2:] == (
        *FIXED,
        "data.train_files=/d/a.parquet",
        f"{ROLLOUT}n=2",
        "++trainer.n_gpus_per_node=8",
        f"++{MODEL}path=Qwen/Qwen3-4B",
    )
    assert launch.environment["A"] == "1"
    assert [sentence[:9] for sentence in launch.unknown] == ["B depends"]


@pytest.mark.parametrize("example", ["train.sh", "grpo.yaml"])
def test_a_launch_reads_as_the_same_job(example):
    reading = read(source=EXAMPLES / example, model=QWEN)
    words = " ".join(f"'{word}'" for word in launch_of(reading).command)
    assert job_of(f"python {words}").id == reading.job.id


def test_a_command_gets_the_options_and_a_request(tmp_path):
    app, seen = typer.Typer(), []

    @app.command()
    @with_job_options
    def command(request: JobRequest, check: bool = False):
        seen.append((request, check))

    odd = tmp_path / "lr=1.sh"
    odd.write_text("")
    arguments = ["a.b=1", str(odd), "--gpus", "4", "+c=2", "--env", "A=b=c", "--check", "--generation-only"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    expected = JobRequest(
        str(odd), overrides=("a.b=1", "+c=2"), gpus=4, env={"A": "b=c"}, generation_only=True
    )
    assert seen == [(expected, True)]
    assert inspect.signature(job_request).parameters.keys() - inspect.signature(
        JobRequest
    ).parameters.keys() == {"arguments"}
    for bad, message in (({"arguments": ["a.sh", "b.sh"]}, "neither"), ({"env": ["A"]}, "NAME=VALUE")):
        with pytest.raises(InputError, match=message):
            job_request(**bad)


def test_a_script_is_read_without_hydra_or_yaml():
    code = (
        "import sys; from vrambench.frameworks.request import *;"
        f"read_job(JobRequest({str(EXAMPLES / 'train.sh')!r}, gpu='H100'));"
        "print({'hydra', 'yaml', 'numpy', 'vrambench.frameworks.trl'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
