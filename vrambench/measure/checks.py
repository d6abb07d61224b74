"""The checks before any framework's launch: the node's memory and disk, the model, prompts and settings."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from vrambench.catalog.hub import is_hub_id
from vrambench.errors import InputError
from vrambench.files.locations import cache_dir
from vrambench.frameworks.launching.launcher import Launch, LaunchContext, Problem, launcher_of
from vrambench.frameworks.launching.random_model import model_folder
from vrambench.frameworks.launching.variables import HOST_KILLS_AT
from vrambench.measure.gpus.base import MIB
from vrambench.measure.isolation import scratch_parent
from vrambench.measure.launch import prompts_of, writes_weights
from vrambench.measure.machine import usable_cpus, usable_memory_mib
from vrambench.measure.prompts import HUB_SOURCES, Prompts, cached_files, file_chats, hub_fault
from vrambench.measure.request import SYNTHETIC, Request
from vrambench.memory.host import host_mib
from vrambench.spec import Job
from vrambench.spec.forecast import gib

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
# Allowances, not measurements: logs and traces, compiled kernels, and shared buffers.
_EVIDENCE_MIB, _SCRATCH_MIB, _SHARED_MIB = 16, 512, 256
_SHARED = Path("/dev/shm")
_SLURM_UNITS_MIB = {"K": 1 / 1024, "": 1, "M": 1, "G": 1024, "T": 1024**2}


def common_checks(
    request: Request, context: LaunchContext, launch: Launch, sbatch: dict[str, str] | None
) -> dict[str, Iterable[Problem]]:
    """By the name of each check. None is made until its problems are asked for."""
    job = context.job
    return {
        "host_memory": _host_memory(job, sbatch) if launch.on_gpus else (),
        "disk": _disk(_writes(request, context, launch)),
        "model": _model(launch.model, here=context.here) if launch.model and not context.model else (),
        "data": _data(prompts_of(request, job)),
        "settings": _refusals(request, job),
    }


def _count(text: str | None) -> int:
    return int(text) if text and text.isdecimal() else 0


def node_cpus(sbatch: dict[str, str] | None, gpus: int) -> int:
    """The CPUs that the job will have on a node."""
    if sbatch is None:
        return usable_cpus()
    return _count(sbatch.get("cpus-per-task")) or gpus * _count(sbatch.get("cpus-per-gpu")) or 1


def _slurm_memory_mib(sbatch: dict[str, str], gpus: int) -> float | None:
    """None for all of a node's, which `mem=0` asks for."""
    for name, times in (("mem", 1), ("mem-per-gpu", gpus), ("mem-per-cpu", node_cpus(sbatch, gpus))):
        if size := re.fullmatch(r"([0-9]{1,12})([KMGT]?)B?", sbatch.get(name, "").upper()):
            return times * int(size[1]) * _SLURM_UNITS_MIB[size[2]] or None
    return None


def _host_memory(job: Job, sbatch: dict[str, str] | None) -> Iterator[Problem]:
    needed = host_mib(job)
    needs = f"the job is forecast to need about {needed / 1024:,.0f} GiB of host memory"
    if sbatch is not None:
        asked = _slurm_memory_mib(sbatch, job.gpus // job.nodes)
        if asked and asked < needed:
            fix = f"Ask for more, such as --slurm mem={needed * 1.25 / 1024:.0f}G."
            yield Problem(f"{needs}, and Slurm is asked for {asked / 1024:,.0f} GiB.", fix)
        return
    usable, memory = usable_memory_mib(), psutil.virtual_memory()
    free = min(usable * HOST_KILLS_AT, memory.available / MIB)
    if needed > usable:
        limited = usable < memory.total // MIB
        where = "its container or allocation allows" if limited else "this machine has"
        first = "Raise that limit" if limited else "Use a larger machine"
        fix = f"{first}, or take fewer GPUs, a smaller model or less offloading."
        yield Problem(f"{needs}, and {where} {usable / 1024:,.0f} GiB.", fix)
    elif needed > free:
        yield Problem(f"{needs}, and {free / 1024:,.0f} GiB are free.", "End other programs.", stops=False)


def _writes(request: Request, context: LaunchContext, launch: Launch) -> Iterator[tuple[Path, float, str]]:
    """Each folder that the run writes to, how many MiB, and how to move it."""
    job, trainer = context.job, context.job.trainer
    weights_mib = job.model.parameters * 2 / MIB
    saved_mib = 0.0
    if job.schedule.checkpoint and trainer and not launch.saves_only_adapters:
        copies = (1 if trainer.lora_rank else 3) + (3 if trainer.critic else 0)  # with Adam's two moments
        saved_mib = weights_mib * copies * (2 if trainer.master_dtype == "fp32" else 1)
    yield request.output, _EVIDENCE_MIB + saved_mib, "give another --output"
    if context.prompts:
        unwritten = writes_weights(request, job) and not model_folder(job.model, weights=True).is_dir()
        yield cache_dir(), weights_mib * unwritten, "set VRAMBENCH_HOME"
    if _to_download(None if context.model else launch.model):
        from huggingface_hub.constants import HF_HUB_CACHE

        yield Path(HF_HUB_CACHE), weights_mib, "set HF_HOME"
    if context.here and launch.on_gpus and launch.shares_memory:
        yield Path(scratch_parent()), _SCRATCH_MIB, "set TMPDIR to a short path"
        if _SHARED.is_dir():
            yield _SHARED, _SHARED_MIB, "start the container with --shm-size=10g"


def _disk(wanted: Iterable[tuple[Path, float, str]]) -> Iterator[Problem]:
    disks: dict[int, list[tuple[Path, float, str]]] = {}
    for folder, mib, move in wanted:
        there = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
        if mib and not (there.is_dir() and os.access(there, os.W_OK)):
            yield Problem(f"{folder} cannot be written.", f"Correct that, or {move}.")
        elif mib:
            disks.setdefault(there.stat().st_dev, []).append((there, mib, move))
    for writes in disks.values():
        there, _, move = max(writes, key=lambda write: write[1])
        needed, free = sum(mib for _, mib, _ in writes), shutil.disk_usage(there).free / MIB
        if needed > free:
            what = f"the run writes about {gib(needed)} GiB to the disk of {there}, with {gib(free)} free."
            yield Problem(what, f"Make room, or {move}.")


def _to_download(name: str | None) -> bool:
    if name is None or not is_hub_id(name) or Path(name).exists():
        return False
    return not any(cached_files(name, pattern, "model") for pattern in _WEIGHTS)


def _model(name: str, *, here: bool) -> Iterator[Problem]:
    """Unless it is for `here`, the node may have folders that this one lacks."""
    instead = "or give --random-weights, which downloads nothing."
    if _to_download(name):
        fix = f"Run `hf download {name}` where the Hub answers, {instead}"
        if fault := hub_fault(name, "model"):
            yield Problem(f"{name} is not in the Hub's cache, and cannot be fetched ({fault}).", fix)
        elif not here:
            yield Problem(
                f"{name} is not downloaded, and compute nodes may lack a network.", fix, stops=False
            )
    folder = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises on an unknown user)
    is_folder = name.startswith(("/", "~", ".")) or os.path.exists(name)  # noqa: PTH110
    if is_folder and not any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
        yield Problem(f"{name} holds no weights.", f"Name the model's folder with --model, {instead}", here)


def _data(prompts: Prompts | None) -> Iterator[Problem]:
    if prompts is None or prompts.data == SYNTHETIC or prompts.path.is_file():
        return
    if source := HUB_SOURCES.get(prompts.data):
        name = source.repository
        if not cached_files(name, source.files, "dataset") and (fault := hub_fault(name, "dataset")):
            yield Problem(
                f"the data set {name} is not in the Hub's cache, and cannot be fetched ({fault}).",
                "Give --data synthetic or --data FILE.parquet.",
            )
    else:
        try:
            if next(file_chats(Path(prompts.data)), None) is None:
                yield Problem(f"{prompts.data} has no prompts.", "Give another --data.")
        except InputError as error:
            yield Problem(str(error))


def _refusals(request: Request, job: Job) -> Iterator[Problem]:
    """Those of the reading behind a request. A study keeps only the command, which is then read again."""
    yield from map(Problem, request.refusals or ())
    if request.refusals is not None or not request.command or not launcher_of(job.framework).runs_own_command:
        return
    from vrambench.frameworks.request import JobRequest, read_job

    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in request.variables.items())
    named = {f"{name}_version": version for name, version in job.versions.items()}
    versions: dict[str, Any] = {name: version for name, version in named.items() if hasattr(JobRequest, name)}
    with suppress(InputError):  # an entry point that is not known to be the framework's
        text = exports + shlex.join(("python", *request.command[1:]))
        asked = JobRequest(text=text, gpu=job.device.name, gpu_memory=job.device.capacity_mib, **versions)
        yield from map(Problem, read_job(asked).refusals)
