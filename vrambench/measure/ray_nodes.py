"""A Ray cluster over the nodes of one Slurm allocation, for as long as one run takes."""

import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from vrambench.errors import MissingRequirementError
from vrambench.files.atomic import write_text
from vrambench.frameworks.marks import RUN_VARIABLE
from vrambench.measure.host import usable_cpus
from vrambench.measure.isolation import own_port, scratch_folder
from vrambench.measure.processes import end_processes, tagged

_ADDRESS = "ray-address"
_TOKEN = "ray-token"
_DONE = "ray-done"
_POLL_S = 0.2


@contextmanager
def head_node(meeting: Path, host: str, gpus: int, cpus: int = 0) -> Iterator[None]:
    """Be the head while the block runs, with `RAY_ADDRESS` set. `meeting` is a private, shared folder."""
    try:
        write_text(meeting / _TOKEN, secrets.token_hex(32))
        with own_port() as port, scratch_folder() as scratch:
            options = ["--head", f"--port={port}", f"--temp-dir={scratch}", "--include-dashboard=false"]
            with _ray_node(meeting, gpus, cpus, "--disable-usage-stats", *options):
                os.environ["RAY_ADDRESS"] = f"{host}:{port}"
                write_text(meeting / _ADDRESS, os.environ["RAY_ADDRESS"])
                yield
    finally:
        (meeting / _DONE).touch()


def worker_node(meeting: Path, gpus: int, cpus: int = 0) -> None:
    """Join the head, and return once it has finished."""
    while not any((meeting / name).exists() for name in (_ADDRESS, _DONE)):
        time.sleep(_POLL_S)
    if (meeting / _DONE).exists():
        return
    with _ray_node(meeting, gpus, cpus, f"--address={(meeting / _ADDRESS).read_text()}"):
        while not (meeting / _DONE).exists():
            time.sleep(_POLL_S)


@contextmanager
def _ray_node(meeting: Path, gpus: int, cpus: int, *options: str) -> Iterator[None]:
    """`ray stop` would end every Ray process of the user's on the node, so ours carry a tag."""
    # Ray refuses to start a cluster without a token that all its nodes and clients hold.
    os.environ["RAY_AUTH_TOKEN_PATH"] = str((meeting / _TOKEN).resolve())
    tag = f"ray-{os.urandom(8).hex()}"
    resources = (f"--num-gpus={gpus}", f"--num-cpus={max(cpus, usable_cpus())}")
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", *resources, *options]
    # Slurm sets both, and verl's workers, which inherit them from here, refuse the pair.
    clashing = "ROCR_VISIBLE_DEVICES" if "CUDA_VISIBLE_DEVICES" in os.environ else None
    variables = {name: value for name, value in os.environ.items() if name != clashing}
    try:
        if code := subprocess.call(command, env=variables | {RUN_VARIABLE: tag}):
            raise MissingRequirementError(f"ray start ended with status {code}; see the Slurm job's output.")
        yield
    finally:
        end_processes(partial(tagged, tag))
