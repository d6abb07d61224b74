"""Everything that can be checked before a launch, so that a user learns of all problems at once."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vrambench.errors import InputError, MissingRequirementError, VrambenchError, suggest
from vrambench.frameworks.launching.launcher import CHECKS, Launch, Problem, launcher_of
from vrambench.measure.checks import common_checks, node_cpus
from vrambench.measure.gpus.base import DeviceError
from vrambench.measure.gpus.visible import pinning_variables
from vrambench.measure.launch import job_to_run, launch_context
from vrambench.measure.machine import Machine, find_machine
from vrambench.measure.progress import SILENT, Observer
from vrambench.measure.request import Request
from vrambench.measure.secrets import hide, hide_in_command, secret_values
from vrambench.measure.store import next_attempt
from vrambench.memory.behaviour import FRAMEWORKS
from vrambench.memory.forecast import forecast_reading
from vrambench.spec import Forecast, Job, Reading
from vrambench.spec.reading import REFUSED

SKIP_VARIABLE = "VRAMBENCH_SKIP_CHECKS"
_PLACEHOLDERS = (Path("/tmp/vb-SCRATCH"), 29500)  # each attempt gets its own folder and port as it starts
_ALWAYS = ("gpus", "script", "launch", "slurm")  # checks that cannot be left out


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
        if names := dict.fromkeys(problem.check for problem in stopping if problem.check not in _ALWAYS):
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
    launch = Launch(request.command)
    if job:
        launcher = launcher_of(job.framework)
        if job.nodes > 1 and launcher.cluster is None:
            title = FRAMEWORKS[job.framework].title
            raise InputError(f"a {title} job is launched on one node only. Give --gpus for one node.")
        context = launch_context(request, job, machine, "run-ID", folder.resolve(), *_PLACEHOLDERS)
        context = replace(context, here=sbatch is None, cpus=node_cpus(sbatch, job.gpus // job.nodes))
        try:
            launch = launcher.launch(context)
        except MissingRequirementError as fault:
            problems.append(Problem(str(fault), check="launch"))
        checks = launcher.checks(context, launch), common_checks(request, context, launch, sbatch)
        problems += _unskipped(context.variables.get(SKIP_VARIABLE, ""), *checks)
    elif not shutil.which(request.command[0], path=(os.environ | request.variables).get("PATH")):
        problems.append(
            Problem(f"{request.command[0]}: no such command, or it is not executable.", check="launch")
        )
    if sbatch is not None and find_spec("submitit") is None:
        fix = "In vrambench's folder, run: pip install '.[slurm]'"
        problems.append(Problem("Slurm needs submitit.", fix, check="slurm"))
    if sbatch is not None and not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
        fix = "Run this on a login node of the cluster."
        problems.append(Problem("sbatch is not on the PATH.", fix, check="slurm"))
    return Preflight(folder, machine, job, launch, tuple(problems), error)


def _unskipped(skip: str, *checks: Mapping[str, Iterable[Problem]]) -> Iterator[Problem]:
    known = dict.fromkeys(name for names in (CHECKS, *checks) for name in names)
    skipped = set(skip.replace(",", " ").split())
    for name in sorted(skipped - {*known, "all"}):
        raise InputError(
            f"{SKIP_VARIABLE} has {name}; the checks are {', '.join(known)}.{suggest(name, known)}"
        )
    for name in (name for name in known if not skipped & {name, "all"}):
        yield from (replace(problem, check=name) for some in checks for problem in some.get(name, ()))


def missing_requirements(request: Request) -> list[str]:
    """Sentences on what keeps a request from starting on any node. `preflight` also checks this one."""
    return [str(it) for it in preflight(request, sbatch={}).problems if it.stops and it.check != "slurm"]


def check_requirements(request: Request) -> None:
    """Refuse a request that cannot start on any node."""
    if missing := missing_requirements(request):
        raise MissingRequirementError("\n".join(missing))


@dataclass(frozen=True, slots=True)
class Preview:
    """`missing` has a sentence on each thing that would keep it from running."""

    folder: Path
    job: Job | None
    launch: Launch
    forecast: Forecast | None  # None for a plain command and for a rehearsal
    missing: tuple[str, ...]
    sbatch: dict[str, str] | None
    problems: tuple[Problem, ...] = ()  # those of `missing`, and warnings

    def to_dict(self) -> dict[str, Any]:
        """The preview as JSON values."""
        return {
            "format_version": 1,
            "folder": str(self.folder),
            "command": list(self.launch.command),
            "variables": self.launch.variables,
            "sbatch": self.sbatch,
            "ready": not self.missing,
            "missing": list(self.missing),
            "problems": [
                {"check": it.check, "stops": it.stops, "problem": it.what, "fix": it.fix or None}
                for it in self.problems
            ],
            "job": self.job.to_dict() if self.job else None,
            "forecast": self.forecast.to_dict() if self.forecast else None,
        }


def preview(request: Request, sbatch: dict[str, str] | None = None) -> Preview:
    """The job as it would run, here or with `sbatch` options on Slurm, and its command without secrets."""
    checked = preflight(request, sbatch)
    machine, job, launch, problems = checked.machine, checked.job, checked.launch, checked.problems
    variables = request.variables | (pinning_variables(machine.gpus) if machine else {}) | launch.variables
    secrets = secret_values(request.variables, launch.command)
    shown = Launch(
        hide_in_command(launch.command, os.environ | request.variables),
        {name: hide(value, secrets) for name, value in variables.items() if value is not None},
    )
    expected = None
    if job and request.device == "gpu":
        lines, unmodelled = (request.provenance.get(name, ()) for name in ("assumptions", "unmodelled"))
        refusals = request.refusals or [it.what for it in problems if it.check == "settings"]
        assumed = {line: line for line in lines} | {REFUSED + line: line for line in refusals}
        expected = forecast_reading(Reading(job, assumed, tuple(unmodelled)))
    missing = tuple(str(problem) for problem in problems if problem.stops)
    return Preview(checked.folder, job, shown, expected, missing, sbatch, problems)
