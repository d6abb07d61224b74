"""verl on several nodes: the commands that start Ray, and a sampler on each GPU node of a running cluster.

Run as `python -m vrambench.frameworks.verl.ray_cluster NODES SAMPLER...`, it looks like one sampler.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

from vrambench.errors import VrambenchError
from vrambench.frameworks.launching.launcher import ClusterNode, Launch
from vrambench.frameworks.launching.variables import READY, STOP_SIGNALS

_JOIN_S = 90.0
_CHECK_S = 1.0
# Without it, Ray hides every GPU from an actor that claims none.
_SEES_GPUS = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}


class RayCluster:
    def start(self, node: ClusterNode) -> Launch:
        role = [f"--address={node.address}"]
        if node.scratch:
            role = ["--head", f"--port={node.address.rpartition(':')[2]}", f"--temp-dir={node.scratch}"]
            role += ["--include-dashboard=false", "--disable-usage-stats"]
        resources = (f"--num-gpus={node.gpus}", f"--num-cpus={node.cpus}")
        # Ray refuses to start a cluster without a token that all its nodes and clients hold.
        variables: dict[str, str | None] = {"RAY_AUTH_TOKEN_PATH": str(node.token)}
        if "CUDA_VISIBLE_DEVICES" in os.environ:  # Slurm sets both, and verl's workers refuse the pair
            variables["ROCR_VISIBLE_DEVICES"] = None
        return Launch((sys.executable, "-m", "ray.scripts.scripts", "start", *resources, *role), variables)

    def client_variables(self, node: ClusterNode) -> dict[str, str]:
        return {"RAY_ADDRESS": node.address, "RAY_AUTH_TOKEN_PATH": str(node.token)}

    def on_each_node(self, nodes: int, command: Sequence[str]) -> list[str]:
        return [sys.executable, "-P", "-m", __name__, str(nodes), *command]


class NodeSampler:
    """A Ray actor. Each method gives a sentence on what is wrong, or None."""

    def start(self, command: list[str], options: dict[str, Any]) -> str | None:
        command = [sys.executable, *command[1:]]  # this node's Python may be elsewhere
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        assert self._process.stdin and self._process.stdout
        # The job's workers here are children of the raylet, as this actor is.
        self._process.stdin.write(json.dumps(options | {"root_pid": os.getppid()}).encode() + b"\n")
        said = self._process.stdout.readline().decode(errors="replace").strip()
        return None if said == READY else said or "its sampler did not start"

    def check(self) -> str | None:
        return None if self._process.poll() is None else self.stop() or "its sampler ended"

    def stop(self) -> str | None:
        return self._process.communicate()[0].decode(errors="replace").strip() or None


def _gpu_nodes(ray: Any, count: int) -> list[str]:
    deadline_s = time.monotonic() + _JOIN_S
    while True:
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
        if len(nodes) == count:
            return nodes
        # On a larger cluster nobody knows which nodes the job will get, nor what runs on the others.
        if len(nodes) > count or time.monotonic() > deadline_s:
            raise VrambenchError(f"the job needs a Ray cluster of {count} GPU nodes, and it has {len(nodes)}")
        time.sleep(0.2)


def _ask(ray: Any, calls: list[Any]) -> None:
    for node, problem in enumerate(ray.get(calls)):
        if problem:
            raise VrambenchError(f"node {node}: {problem}")


def _sample_nodes(ray: Any, nodes: int, command: list[str], options: dict[str, Any]) -> None:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ray.init(address=os.environ.get("RAY_ADDRESS", "auto"), log_to_driver=False)
    for number in STOP_SIGNALS:  # Ray has just set a handler of its own
        signal.signal(number, signal.SIG_IGN)
    actor = ray.remote(num_cpus=0, runtime_env=_SEES_GPUS)(NodeSampler)
    samplers = [
        actor.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()
        for node in _gpu_nodes(ray, nodes)
    ]
    _ask(ray, [one.start.remote(command, options | {"node": node}) for node, one in enumerate(samplers)])
    print(READY, flush=True)
    while not select.select([sys.stdin], [], [], _CHECK_S)[0]:
        _ask(ray, [one.check.remote() for one in samplers])
    _ask(ray, [one.stop.remote() for one in samplers])


if __name__ == "__main__":
    import ray

    try:
        _sample_nodes(ray, int(sys.argv[1]), sys.argv[2:], json.loads(sys.stdin.readline()))
    except (VrambenchError, ConnectionError, ray.exceptions.RayError) as error:
        print(" ".join(str(error).split())[:500], flush=True)
        sys.exit(1)
