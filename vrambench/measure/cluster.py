"""The sampler of a multi-node job: it starts one on each GPU node of the running Ray cluster.

To the supervisor it looks like `sampler`. The nodes write their traces into the run's folder, so that folder
must be on a file system that they share.
"""

import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from vrambench.errors import VrambenchError
from vrambench.measure.gpus.visible import find_driver, visible_gpus
from vrambench.measure.layout import RECORD
from vrambench.measure.processes import own_module
from vrambench.measure.sampler import READY, Orders, ignore_stop_signals, ticks

_JOIN_S = 90.0
_CHECK_S = 1.0
# Without it, Ray hides every GPU from an actor that claims none.
_SEES_GPUS = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}


class NodeSampler:
    """A Ray actor. Each method gives a sentence on what is wrong, or None."""

    def start(self, orders: Orders, node: int) -> str | None:
        folder = Path(orders.folder)
        if not (folder / RECORD).is_file():
            return f"it does not see {folder}; put --output on a file system that all nodes share"
        try:
            gpus = tuple(replace(gpu, node=node) for gpu in visible_gpus(find_driver().gpus(), os.environ))
        except VrambenchError as error:
            return str(error)
        self._process = subprocess.Popen(
            own_module("measure.sampler"), stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        assert self._process.stdin and self._process.stdout
        # The job's workers here are children of the raylet, as this actor is.
        self._process.stdin.write(replace(orders, gpus=gpus, root_pid=os.getppid()).to_line())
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


def _sample_nodes(ray: Any, orders: Orders) -> None:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ray.init(address=os.environ.get("RAY_ADDRESS", "auto"), log_to_driver=False)
    ignore_stop_signals()  # Ray has just set a handler of its own
    actor = ray.remote(num_cpus=0, runtime_env=_SEES_GPUS)(NodeSampler)
    samplers = [
        actor.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()
        for node in _gpu_nodes(ray, orders.nodes)
    ]
    _ask(ray, [sampler.start.remote(orders, node) for node, sampler in enumerate(samplers)])
    print(READY, flush=True)
    for _ in ticks(_CHECK_S, sys.stdin.fileno()):
        _ask(ray, [sampler.check.remote() for sampler in samplers])
    _ask(ray, [sampler.stop.remote() for sampler in samplers])


def main() -> None:
    """A failure is one line on standard output, and exit status 1."""
    import ray

    try:
        _sample_nodes(ray, Orders.from_line(sys.stdin.readline()))
    except (VrambenchError, ConnectionError, ray.exceptions.RayError) as error:
        print(" ".join(str(error).split())[:500], flush=True)
        sys.exit(1)


if __name__ == "__main__":
    main()
