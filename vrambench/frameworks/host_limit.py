"""The host memory that a script asks Slurm or a container for."""

import re
from collections.abc import Sequence
from contextlib import suppress
from math import ceil

from vrambench.config.settings import HostLimit
from vrambench.shell import Command, Launcher
from vrambench.shell.launchers import size_mib, slurm_variables

_SLURM = ("sbatch", "salloc", "srun")
_MEMORY = ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_GPU", "SLURM_MEM_PER_CPU")


def host_limit(job: Command, commands: Sequence[Command]) -> HostLimit | None:
    """The limit on the job's workers. In a Ray cluster they run in the step of `ray start`, not the job's."""
    ray = next((command for command in commands if "ray start" in _text(command)), None)
    launchers = [launcher for launcher in job.launchers if not ray or launcher.name != "srun"]
    if ray:
        launchers += [*ray.launchers, Launcher(ray.words[0].text, ray.words[1:])]
    stated = {name: word.text for name, word in job.environment.items() if not word.unknown}
    for launcher in launchers:
        if launcher.name in _SLURM:
            own = slurm_variables(" ".join("?" if word.unknown else word.text for word in launcher.arguments))
            if own.keys() & _MEMORY:
                stated = {name: value for name, value in stated.items() if name not in _MEMORY}
            stated |= own
        elif launcher.name in ("docker", "podman") and (size := launcher.option("--memory", "-m")):
            with suppress(ValueError):
                if size.text[-1:].isalpha() and (mib := size_mib(size.text)):
                    return HostLimit(mib, f"{launcher.name}'s --memory={size.text}")
    counts = {
        name.removeprefix("SLURM_"): int(value)
        for name, value in stated.items()
        if name.startswith("SLURM_") and re.fullmatch("[0-9]{1,12}", value)
    }
    return _of_slurm(counts)


def _text(command: Command) -> str:
    return " ".join(word.text for word in command.words[:60]) if command.words[0].text != "echo" else ""


def _of_slurm(counts: dict[str, int]) -> HostLimit | None:
    """`--mem=0` asks for all that a node has."""
    if mib := counts.get("MEM_PER_NODE"):
        return HostLimit(mib, "Slurm's --mem")
    nodes = counts.get("NNODES") or 1
    gpus = counts.get("GPUS_ON_NODE") or ceil(counts.get("GPUS", 0) / nodes)
    if mib := counts.get("MEM_PER_GPU"):
        return HostLimit(mib, "Slurm's --mem-per-gpu", per_gpu=True, gpus=gpus)
    if not (mib := counts.get("MEM_PER_CPU")):
        return None
    if cpus := counts.get("CPUS_PER_GPU"):
        return HostLimit(mib * cpus, f"Slurm's --mem-per-cpu for {cpus} CPUs a GPU", per_gpu=True, gpus=gpus)
    tasks = counts.get("NTASKS_PER_NODE") or ceil(counts.get("NTASKS", 1) / nodes)
    cpus = max(1, tasks * counts.get("CPUS_PER_TASK", 1))
    return HostLimit(mib * cpus, f"Slurm's --mem-per-cpu for {cpus} CPU(s)")
