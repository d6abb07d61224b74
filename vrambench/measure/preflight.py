"""Everything that can be checked before a launch, so that a user learns of all problems at once."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from vrambench.errors import InputError, MissingRequirementError, VrambenchError, suggest
from vrambench.measure.checks import inputs, resources, software
from vrambench.measure.checks.problem import Planned, Problem
from vrambench.measure.commands import Launch, Places
from vrambench.measure.gpus.base import DeviceError
from vrambench.measure.launch import job_to_run, plan_launch
from vrambench.measure.machine import Machine, find_machine
from vrambench.measure.progress import SILENT, Observer
from vrambench.measure.request import Request
from vrambench.measure.store import next_attempt
from vrambench.spec import Job

SKIP_VARIABLE = "VRAMBENCH_SKIP_CHECKS"
CHECKS: dict[str, Callable[[Planned], Iterable[Problem]]] = {
    "packages": software.packages,
    "versions": software.versions,
    "driver": software.driver,
    "compiler": software.compiler,
    "flash_attn": software.flash_attn,
    "cpus": resources.cpus,
    "host_memory": resources.host_memory,
    "disk": resources.disk,
    "model": inputs.model,
    "data": inputs.data,
    "settings": inputs.settings,
}
# Each attempt gets its own of these as it starts.
_RUN_ID, _SCRATCH, _PORT = "run-ID", Path("/tmp/vb-SCRATCH"), 29500


@dataclass(frozen=True, slots=True)
class Preflight:
    """The launch as it would be, and what is wrong with it."""

    folder: Path
    machine: Machine | None  # None without the GPUs, and under Slurm
    job: Job | None
    launch: Launch
    problems: tuple[Problem, ...]
    error: type[VrambenchError] = MissingRequirementError

    def require(self, observer: Observer = SILENT) -> None:
        """Raise one error that has every problem, if any stops the launch. Else pass the warnings on."""
        stopping = [problem for problem in self.problems if problem.stops]
        if not stopping:
            for warning in self.problems:
                observer.note(f"Warning: {warning}")
            return
        lines = [f"{'' if it.stops else 'Warning: '}{it}" for it in self.problems]
        if len(lines) > 1:
            lines = ["the run cannot start.", *(f"  - {line}" for line in lines)]
        if names := dict.fromkeys(problem.check for problem in stopping if problem.check in CHECKS):
            lines.append(f"If a check is mistaken, set {SKIP_VARIABLE}={','.join(names)} to leave it out.")
        raise self.error("\n".join(lines))


def preflight(request: Request, sbatch: dict[str, str] | None = None) -> Preflight:
    """Check a request for this machine or, with `sbatch` options, for a node of Slurm's, which checks
    itself when the job reaches it. Nothing is written. Only a request that is itself wrong raises."""
    problems: list[Problem] = []
    error: type[VrambenchError] = MissingRequirementError
    try:
        machine = None if sbatch is not None and request.device == "gpu" else find_machine(request)
        job = job_to_run(request, machine)
    except (DeviceError, InputError) as fault:  # one that is not about this machine's GPUs is raised again
        machine, job, error = None, job_to_run(request, None), type(fault)
        problems.append(Problem(str(fault), check="gpus"))
    problems += [Problem(line, check="script") for line in request.unknown]
    folder = next_attempt(request.output)[0]
    cpus = resources.node_cpus(sbatch, job.gpus // job.nodes) if job else None
    try:
        launch = plan_launch(request, job, Places(_RUN_ID, folder.resolve(), _SCRATCH, _PORT, cpus))
    except MissingRequirementError as fault:
        launch = Launch(request.command)
        problems.append(Problem(str(fault), check="launch"))
    if job:
        planned, skipped = Planned(request, job, launch, machine, sbatch), _skipped(request)
        for name in (name for name in CHECKS if name not in skipped):
            problems += [replace(problem, check=name) for problem in CHECKS[name](planned)]
    elif not shutil.which(request.command[0], path=(os.environ | request.variables).get("PATH")):
        problems.append(
            Problem(f"{request.command[0]}: no such command, or it is not executable.", check="launch")
        )
    problems += () if sbatch is None else _slurm_problems()
    return Preflight(folder, machine, job, launch, tuple(problems), error)


def _skipped(request: Request) -> set[str]:
    names = set((os.environ | request.variables).get(SKIP_VARIABLE, "").replace(",", " ").split())
    for name in sorted(names - {*CHECKS, "all"}):
        raise InputError(
            f"{SKIP_VARIABLE} has {name}; the checks are {', '.join(CHECKS)}.{suggest(name, CHECKS)}"
        )
    return set(CHECKS) if "all" in names else names


def _slurm_problems() -> Iterator[Problem]:
    if find_spec("submitit") is None:
        fix = "In vrambench's folder, run: pip install '.[slurm]'"
        yield Problem("Slurm needs submitit.", fix, check="slurm")
    if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
        yield Problem("sbatch is not on the PATH.", "Run this on a login node of the cluster.", check="slurm")
