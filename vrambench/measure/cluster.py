"""A framework's cluster over the nodes of one Slurm allocation, for as long as one run takes."""

import os
import secrets
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from vrambench.errors import MissingRequirementError
from vrambench.files.atomic import write_text
from vrambench.frameworks.launching.launcher import Cluster, ClusterNode, Launch
from vrambench.frameworks.marks import RUN_VARIABLE
from vrambench.measure.isolation import own_port, scratch_folder
from vrambench.measure.processes import end_processes, tagged

_ADDRESS, _TOKEN, _DONE = "address", "token", "done"
_POLL_S = 0.2


@contextmanager
def head_node(cluster: Cluster, meeting: Path, host: str, gpus: int, cpus: int) -> Iterator[None]:
    """Be the head while the block runs, and let jobs find it. `meeting` is a private, shared folder."""
    try:
        write_text(meeting / _TOKEN, secrets.token_hex(32))
        with own_port() as port, scratch_folder() as scratch:
            node = ClusterNode(f"{host}:{port}", (meeting / _TOKEN).resolve(), gpus, cpus, scratch)
            with _daemons(cluster.start(node)):
                os.environ.update(cluster.client_variables(node))
                write_text(meeting / _ADDRESS, node.address)
                yield
    finally:
        (meeting / _DONE).touch()


def worker_node(cluster: Cluster, meeting: Path, gpus: int, cpus: int) -> None:
    """Join the head, and return once it has finished."""
    while not any((meeting / name).exists() for name in (_ADDRESS, _DONE)):
        time.sleep(_POLL_S)
    if (meeting / _DONE).exists():
        return
    node = ClusterNode((meeting / _ADDRESS).read_text(), (meeting / _TOKEN).resolve(), gpus, cpus)
    with _daemons(cluster.start(node)):
        while not (meeting / _DONE).exists():
            time.sleep(_POLL_S)


@contextmanager
def _daemons(start: Launch) -> Iterator[None]:
    """A cluster's own stop command would end all the user's daemons on the node, so ours carry a tag."""
    tag = f"cluster-{os.urandom(8).hex()}"
    variables = {**os.environ, **start.variables, RUN_VARIABLE: tag}
    try:
        if code := subprocess.call(start.command, env={k: v for k, v in variables.items() if v is not None}):
            raise MissingRequirementError(
                f"the cluster's start ended with status {code}; see the Slurm job's output."
            )
        yield
    finally:
        end_processes(partial(tagged, tag))
