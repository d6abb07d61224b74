"""Whether the node has the CPUs, memory and disk that the job needs."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from vrambench.files.locations import cache_dir
from vrambench.measure.checks.inputs import hub_model
from vrambench.measure.checks.problem import Planned, Problem
from vrambench.measure.commands import RAY_CPUS, ray_cpus, verl_option
from vrambench.measure.gpus.base import MIB
from vrambench.measure.host import usable_cpus, usable_memory_mib
from vrambench.measure.isolation import scratch_parent
from vrambench.measure.launch import writes_weights
from vrambench.measure.random_model import model_folder
from vrambench.memory.host import host_mib

_RAY_KILLS_AT = 0.95  # of the node's memory: RAY_memory_usage_threshold
# Allowances, not measurements: logs and traces, compiled kernels, and vLLM's and NCCL's shared buffers.
_EVIDENCE_MIB, _SCRATCH_MIB, _SHARED_MIB = 16, 512, 256
_SHARED = Path("/dev/shm")
_SLURM_UNITS_MIB = {"K": 1 / 1024, "": 1, "M": 1, "G": 1024, "T": 1024**2}


def _count(text: str | None) -> int:
    return int(text) if text and text.isdecimal() else 0


def node_cpus(sbatch: dict[str, str] | None, gpus: int) -> int:
    """The CPUs that the job will have on a node."""
    if sbatch is None:
        return usable_cpus()
    return _count(sbatch.get("cpus-per-task")) or gpus * _count(sbatch.get("cpus-per-gpu")) or 1


def cpus(planned: Planned) -> Iterator[Problem]:
    job = planned.job
    if job.framework != "verl":
        return
    needed, own = ray_cpus(job, planned.request.command), verl_option(planned.request.command, RAY_CPUS)
    there = node_cpus(planned.sbatch, job.gpus // job.nodes)
    wants = f"verl reserves {needed} CPUs in Ray, which waits for them without end"
    if job.nodes > 1 and planned.sbatch is None:
        if there < needed and "SLURM_JOB_ID" not in os.environ:
            fix = f"If it stalls, start each node with: ray start --num-cpus={needed}"
            yield Problem(f"{wants}, and this node has {there}.", fix, stops=False)
    elif isinstance(own, int) and own < needed:
        yield Problem(f"{wants}, and {RAY_CPUS} is {own}.", f"Add: {RAY_CPUS}={needed}")
    elif there < needed:
        fix = f"Ray is told that it has {own or needed}, so the job starts, but more CPUs would speed it up."
        yield Problem(f"{wants}, and the job has {there}.", fix, stops=False)


def _slurm_memory_mib(sbatch: dict[str, str], gpus: int) -> float | None:
    """None for all of a node's, which `mem=0` asks for."""
    for name, times in (("mem", 1), ("mem-per-gpu", gpus), ("mem-per-cpu", node_cpus(sbatch, gpus))):
        if size := re.fullmatch(r"([0-9]{1,12})([KMGT]?)B?", sbatch.get(name, "").upper()):
            return times * int(size[1]) * _SLURM_UNITS_MIB[size[2]] or None
    return None


def host_memory(planned: Planned) -> Iterator[Problem]:
    job = planned.job
    if not planned.on_gpus:
        return
    needed = host_mib(job)
    needs = f"the job is forecast to need about {needed / 1024:,.0f} GiB of host memory"
    if planned.sbatch is not None:
        asked = _slurm_memory_mib(planned.sbatch, job.gpus // job.nodes)
        if asked and asked < needed:
            fix = f"Ask for more, such as --slurm mem={needed * 1.25 / 1024:.0f}G."
            yield Problem(f"{needs}, and Slurm is asked for {asked / 1024:,.0f} GiB.", fix)
        return
    usable, memory = usable_memory_mib(), psutil.virtual_memory()
    free = min(usable * _RAY_KILLS_AT, memory.available / MIB)
    if needed > usable:
        limited = usable < memory.total // MIB
        where = "its container or allocation allows" if limited else "this machine has"
        first = "Raise that limit" if limited else "Use a larger machine"
        fix = f"{first}, or take fewer GPUs, a smaller model or less offloading."
        yield Problem(f"{needs}, and {where} {usable / 1024:,.0f} GiB.", fix)
    elif needed > free:
        yield Problem(f"{needs}, and {free / 1024:,.0f} GiB are free.", "End other programs.", stops=False)


def _writes(planned: Planned) -> Iterator[tuple[Path, float, str]]:
    """Each folder that the run writes to, how many MiB, and how to move it."""
    request, job, trainer = planned.request, planned.job, planned.job.trainer
    weights_mib = job.model.parameters * 2 / MIB
    saved_mib = 0.0
    if job.schedule.checkpoint and trainer and not (trainer.lora_rank and job.framework == "trl"):
        copies = (1 if trainer.lora_rank else 3) + (3 if trainer.critic else 0)  # with Adam's two moments
        saved_mib = weights_mib * copies * (2 if trainer.master_dtype == "fp32" else 1)
    yield request.output, _EVIDENCE_MIB + saved_mib, "give another --output"
    if planned.launch.data:
        unwritten = writes_weights(request, job) and not model_folder(job.model, weights=True).is_dir()
        yield cache_dir(), weights_mib * unwritten, "set VRAMBENCH_HOME"
    if hub_model(planned):
        from huggingface_hub.constants import HF_HUB_CACHE

        yield Path(HF_HUB_CACHE), weights_mib, "set HF_HOME"
    if planned.sbatch is None and planned.on_gpus and (job.gpus > 1 or job.rollout.engine == "vllm"):
        yield Path(scratch_parent()), _SCRATCH_MIB, "set TMPDIR to a short path"
        if _SHARED.is_dir():
            yield _SHARED, _SHARED_MIB, "start the container with --shm-size=10g"


def disk(planned: Planned) -> Iterator[Problem]:
    disks: dict[int, list[tuple[Path, float, str]]] = {}
    for folder, mib, move in _writes(planned):
        there = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
        if mib and not (there.is_dir() and os.access(there, os.W_OK)):
            yield Problem(f"{folder} cannot be written.", f"Correct that, or {move}.")
        elif mib:
            disks.setdefault(there.stat().st_dev, []).append((there, mib, move))
    for writes in disks.values():
        there, _, move = max(writes, key=lambda write: write[1])
        needed, free = sum(mib for _, mib, _ in writes), shutil.disk_usage(there).free / MIB
        if needed > free:
            what = (
                f"the run writes about {needed:,.0f} MiB to the disk of {there}, which has {free:,.0f} free."
            )
            yield Problem(what, f"Make room, or {move}.")
