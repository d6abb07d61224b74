"""A changed job, forecast again and spelt in the user's own options."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vrambench.advice.levers import Changes, Lever
from vrambench.frameworks.overrides import job_with, overrides_for
from vrambench.memory.constants import Constants
from vrambench.memory.forecast import at_caps, forecast_reading
from vrambench.spec import Forecast, Job, Reading


@dataclass(frozen=True, slots=True)
class Option:
    """Overrides to paste, what they lead to, and what they cost. Speed is only ever given as a direction."""

    overrides: tuple[str, ...]
    changes: Changes
    forecast: Forecast
    costs: tuple[str, ...]
    changes_training: bool

    def to_dict(self) -> dict[str, Any]:
        """The option as JSON values."""
        return {
            "overrides": list(self.overrides),
            **brief(self.forecast),
            "costs": list(self.costs),
            "changes_training": self.changes_training,
            "changes": self.changes,
        }


def brief(result: Forecast) -> dict[str, Any]:
    """The part of a forecast's JSON that says how the job ends."""
    return {
        "state": result.state.value,
        "peak_mib": result.peak_mib,
        "interval_mib": list(result.interval_mib),
        "failure_probability": result.failure_probability,
        "limiting_stage": result.limiting_stage.value,
        "safe": result.safe,
        "host_mib": result.host_mib,
        "evidence": result.evidence.value,
        "other_verdict": result.other_verdict and result.other_verdict.to_dict(),
    }


@dataclass(frozen=True, slots=True)
class Asker:
    """The job that a plan is about, and how its forecasts are made."""

    reading: Reading
    constants: Constants
    worst_case: bool

    @property
    def job(self) -> Job:
        """The job, with the lengths that decide its verdict."""
        return at_caps(self.reading.job) if self.worst_case else self.reading.job

    def expressible(self, levers: Sequence[Lever], beside: Changes | None = None) -> list[Lever]:
        """The levers that the user's framework has."""
        return [lever for lever in levers if overrides_for(self.reading, (beside or {}) | lever.steps[0])]

    def option(self, changes: Changes, levers: Sequence[Lever]) -> Option | None:
        """The option, unless the framework cannot express it or its own forecast is not safe."""
        overrides = overrides_for(self.reading, changes) if changes else []
        if overrides is None:
            return None
        # The forecast is of what the user's input says once the overrides are pasted, not of what was meant.
        changed = Reading(job_with(self.reading, overrides), unmodelled=self.reading.unmodelled)
        result = forecast_reading(changed, self.constants, worst_case=self.worst_case)
        if not result.safe:
            return None
        costs = tuple(dict.fromkeys(lever.effect for lever in levers))
        return Option(
            tuple(overrides), changes, result, costs, any(lever.changes_training for lever in levers)
        )
