"""What a request would run, worked out without a GPU, a framework or any writing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vrambench.errors import VrambenchError
from vrambench.measure.commands import Launch, Places
from vrambench.measure.gpus.visible import pinning_variables
from vrambench.measure.launch import job_to_run, missing_requirements, plan_launch
from vrambench.measure.machine import find_machine
from vrambench.measure.request import Request
from vrambench.measure.secrets import hide, secret_values
from vrambench.measure.store import next_attempt
from vrambench.memory.forecast import forecast_reading
from vrambench.spec import Forecast, Job, Reading

# Each attempt gets its own of these as it starts.
_RUN_ID, _SCRATCH, _PORT = "run-ID", Path("/tmp/vb-SCRATCH"), 29500


@dataclass(frozen=True, slots=True)
class Preview:
    """`missing` has a sentence on each thing that would keep it from running."""

    folder: Path
    job: Job | None
    launch: Launch
    forecast: Forecast | None  # None for a plain command and for a rehearsal
    missing: tuple[str, ...]
    sbatch: dict[str, str] | None

    def to_dict(self) -> dict[str, Any]:
        """The preview as JSON values."""
        return {
            "format_version": 1,
            "folder": str(self.folder),
            "command": list(self.launch.command),
            "variables": self.launch.variables,
            "sbatch": self.sbatch,
            "missing": list(self.missing),
            "job": self.job.to_dict() if self.job else None,
            "forecast": self.forecast.to_dict() if self.forecast else None,
        }


def preview(request: Request, sbatch: dict[str, str] | None = None) -> Preview:
    """The job as it would run, here or with `sbatch` options on Slurm, and its command without secrets."""
    try:
        machine = None if sbatch and request.device == "gpu" else find_machine(request)
        job, no_gpu = job_to_run(request, machine), None
    except VrambenchError as error:  # one that is not about this machine's GPUs is raised again here
        machine, job, no_gpu = None, job_to_run(request, None), str(error)
    folder = next_attempt(request.output)[0]
    launch = plan_launch(request, job, Places(_RUN_ID, folder.resolve(), _SCRATCH, _PORT))
    variables = request.variables | (pinning_variables(machine.gpus) if machine else {}) | launch.variables
    secrets = secret_values(request.variables, launch.command)
    shown = Launch(
        tuple(hide(word, secrets) for word in launch.command),
        {name: hide(value, secrets) for name, value in variables.items() if value is not None},
    )
    expected = None
    if job and request.device == "gpu":
        assumed, unmodelled = (request.provenance.get(name, ()) for name in ("assumptions", "unmodelled"))
        expected = forecast_reading(Reading(job, {line: line for line in assumed}, tuple(unmodelled)))
    missing = tuple(filter(None, (no_gpu, *missing_requirements(request))))
    return Preview(folder, job, shown, expected, missing, sbatch)
