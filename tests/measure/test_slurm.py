"""The Slurm executor, against a real one-node Slurm."""

import json
import shlex
import sys

import pytest

from tests.needs import need_modules, need_programs
from tests.standins.offline import isolated, ray_variables
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.measure.request import Request
from vrambench.measure.slurm import Slurm
from vrambench.measure.store import find_runs
from vrambench.memory.host import host_mib


def test_each_request_asks_for_what_it_needs(tmp_path):
    job = read_job(JobRequest(config="c2", gpus=16)).job
    asked = Slurm().sbatch_options(Request(tmp_path, job, timeout_s=601))
    assert (asked["nodes"], asked["gres"], asked["cpus-per-task"], asked["time"]) == (
        "2",
        "gpu:8",
        "64",
        "21",
    )
    asked = Slurm({"--gpus_per_node": "a100:8", "time": "5"}).sbatch_options(Request(tmp_path, job))
    assert (asked["gpus-per-node"], asked["time"], "gres" in asked) == ("a100:8", "5", False)
    asked = Slurm().sbatch_options(Request(tmp_path, job, device="cpu"))
    assert (asked["nodes"], "gres" in asked) == ("1", False)


def test_host_memory_is_asked_for_unless_the_user_has(tmp_path, monkeypatch):
    job = read_job(JobRequest(config="c2")).job
    request = Request(tmp_path, job)
    asked_mib = int(Slurm().sbatch_options(request)["mem"].removesuffix("G")) * 1024
    assert 1.1 * host_mib(job) < asked_mib < 1.5 * host_mib(job)
    assert Slurm().sbatch_options(Request(tmp_path, job.changed({"host_memory_mib": 4096})))["mem"] == "4G"
    for name in ("mem-per-cpu", "mem_per_gpu"):
        assert "mem" not in Slurm({name: "9G"}).sbatch_options(request)
    monkeypatch.setenv("SBATCH_MEM_PER_GPU", "9G")
    assert "mem" not in Slurm().sbatch_options(request)


def test_cpus_are_asked_for_in_one_way(tmp_path):
    request = Request(tmp_path, read_job(JobRequest(config="c2", gpus=1)).job)
    assert Slurm().sbatch_options(request)["cpus-per-task"] == "12"
    assert "cpus-per-task" not in Slurm({"cpus-per-gpu": "16"}).sbatch_options(request)


def test_without_slurm_it_says_so(cli, tmp_path, monkeypatch):
    need_modules("submitit")
    monkeypatch.setenv("PATH", str(tmp_path))
    result = cli("measure", "--executor", "slurm", "--output", tmp_path, "--", sys.executable)
    assert result.code == 2
    assert "sbatch is not on the PATH" in result.err


@pytest.mark.slow
def test_seeds_go_through_slurm_and_resume(bench):
    need_modules("submitit")
    need_programs("sbatch", "slurmctld", "slurmd", "munged")
    # The node has no real GPU to give, so none is asked for, and the job finds the stand-in's.
    flags = (
        "--executor",
        "slurm",
        "--slurm",
        "gres=none",
        "--slurm",
        "cpus-per-task=1",
        "--json",
        "--seed",
        1,
        2,
    )
    script = 'hold(1000 * int(os.environ["VRAMBENCH_SEED"]))'
    calls = {
        "first": bench.command(script, *flags),
        "again": bench.command(script, *flags),
        "refused": bench.command(script, *flags, 3, "--slurm", "partition=nowhere"),
    }
    shell = "; ".join(f"{shlex.join(call)} > {name} 2> {name}.err" for name, call in calls.items())
    command = isolated(sys.executable, "-m", "slurm_node", bench.folder / "slurm", "sh", "-c", shell)
    done = bench.finish(bench.spawn(command, **ray_variables()), timeout=300)

    assert bench.heard("first"), done.stderr + bench.heard("first.err")
    runs = json.loads(bench.heard("first"))["runs"]
    assert [(run["state"], run["observed_peak_mib"]) for run in runs] == [
        ("within_margin", 1500),
        ("within_margin", 2500),
    ]
    assert {run["environment"]["variables"]["SLURM_JOB_ID"] for run in runs} == {"1", "2"}
    assert [run["fresh"] for run in json.loads(bench.heard("again"))["runs"]] == [False, False]
    assert done.returncode == 2
    assert "Slurm refused the job" in bench.heard("refused.err")
    assert len(find_runs([bench.output])) == 2
    assert not list(bench.output.rglob("*.pkl"))
