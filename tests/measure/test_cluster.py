"""A job on two nodes: a real Ray cluster whose nodes are on this machine, each with GPUs of its own."""

import sys

import pytest

from tests.needs import need_modules
from tests.standins.board import Board
from tests.standins.offline import isolated, ray_variables
from vrambench.measure.isolation import scratch_folder
from vrambench.measure.store import find_runs
from vrambench.measure.trace import read_trace

need_modules("verl", "ray")

# In the place of verl's trainer, which has its own test: it takes memory on each node, and marks a step.
TRAINER = """
import sys, time
from pathlib import Path
from board import Board
from vrambench.frameworks.marks import stage, step_done
assert any("runtime_env.env_vars.VRAMBENCH_MARKS=" in word for word in sys.argv)
with stage("rollout"):
    Board(Path("board")).use(1000)
    Board(Path("other-board")).use(39000, device=1)
    time.sleep(0.5)
step_done(1, {})
"""
NODES = """
import os, sys
from ray.cluster_utils import Cluster
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.measure.request import Request
from vrambench.measure.runner import measure

cluster = Cluster()
for board in ("other-board", "board"):
    os.environ["NVML_STANDIN_STATE"] = os.path.abspath(board)
    cluster.add_node(num_cpus=1, num_gpus=2, include_dashboard=False)
os.environ["RAY_ADDRESS"] = cluster.address
job = read_job(JobRequest(config="c2", gpus=4, verl_version="0.9.1")).job.changed({"nodes": 2})
# Its trainer is a stand-in, which needs nothing that verl's does.
os.environ["VRAMBENCH_SKIP_CHECKS"] = "all"
measure(Request("out", job, (sys.executable, "trainer.py"), steps=1))
"""
HEAD = """
import os, psutil
from pathlib import Path
from vrambench.frameworks.verl.ray_cluster import RayCluster
from vrambench.measure.slurm import head_node, worker_node

def others():
    return {p.name() for p in psutil.process_iter() if p.pid != os.getpid() and p.status() != "zombie"}

with head_node(RayCluster(), Path(), "127.0.0.1", 2, 2):
    assert {"raylet", "gcs_server"} <= others()
    assert Path("address").read_text() == os.environ["RAY_ADDRESS"]
worker_node(RayCluster(), Path(), 2, 2)  # a node that comes too late has nothing to join
print("left:", others())
"""


def in_namespace(bench, script):
    command = isolated(sys.executable, "-c", script)
    with scratch_folder() as scratch:
        done = bench.finish(bench.spawn(command, **ray_variables(), RAY_TMPDIR=str(scratch)), timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_head_of_a_slurm_allocation_starts_ray_and_ends_it(bench):
    assert "left: set()" in in_namespace(bench, HEAD)


@pytest.mark.slow
def test_each_node_is_sampled(bench):
    other = Board.create(bench.folder / "other-board")
    (bench.folder / "trainer.py").write_text(TRAINER)
    in_namespace(bench, NODES)

    (stored,) = find_runs([bench.output])
    record = stored.record
    assert (record.state, record.observed_peak_mib) == ("above_margin", 39500), record.reason
    peaks = dict(
        zip((gpu.uuid for gpu in record.devices), record.stages["rollout"].device_peaks_mib, strict=True)
    )
    assert peaks == {
        bench.board.uuid(0): 1500,
        bench.board.uuid(1): 500,
        other.uuid(0): 500,
        other.uuid(1): 39500,
    }
    assert [gpu.node for gpu in record.devices] == [0, 0, 1, 1]
    assert all(next(read_trace(stored.folder, node)).used_mib == (500, 500) for node in (0, 1))
