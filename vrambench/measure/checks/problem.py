"""What a check looks at, and what it finds."""

import os
from dataclasses import dataclass

from vrambench.measure.commands import Launch, verl_option
from vrambench.measure.machine import Machine
from vrambench.measure.request import Request
from vrambench.spec import Job


@dataclass(frozen=True, slots=True)
class Problem:
    """One that does not stop the launch is a warning."""

    what: str
    fix: str = ""
    stops: bool = True
    check: str = ""

    def __str__(self) -> str:
        return f"{self.what} {self.fix}".strip()


@dataclass(frozen=True, slots=True)
class Planned:
    """A job about to be launched: here, or with `sbatch` options on a node that cannot be seen from here."""

    request: Request
    job: Job
    launch: Launch
    machine: Machine | None
    sbatch: dict[str, str] | None

    @property
    def variables(self) -> dict[str, str]:
        return os.environ | self.request.variables

    @property
    def on_gpus(self) -> bool:
        return self.request.device == "gpu" and self.option("trainer.device") != "cpu"

    def option(self, key: str) -> object:
        """What the command gives one of verl's options; None if nothing."""
        return verl_option(self.launch.command, key)
