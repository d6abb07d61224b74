"""What a request would run, worked out without a GPU, a framework or any writing."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vrambench.measure.checks.problem import Problem
from vrambench.measure.commands import Launch
from vrambench.measure.gpus.visible import pinning_variables
from vrambench.measure.preflight import preflight
from vrambench.measure.request import Request
from vrambench.measure.secrets import hide, hide_in_command, secret_values
from vrambench.memory.forecast import forecast_reading
from vrambench.spec import Forecast, Job, Reading
from vrambench.spec.reading import REFUSED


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
