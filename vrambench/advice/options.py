"""A changed job, forecast again and spelt in the user's own options."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vrambench.advice.repair import Repair, joined, refusal_keys
from vrambench.errors import InputError
from vrambench.frameworks.overrides import overrides_for, reading_with
from vrambench.memory.constants import Constants
from vrambench.memory.forecast import at_caps, forecast_reading
from vrambench.memory.levers import Changes, Lever
from vrambench.spec import Forecast, Job, Reading

_NO_REPAIR = Repair()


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
        "unsafe_because": list(result.unsafe_because),
        "host_mib": result.host_mib,
        "evidence": result.evidence.value,
        "other_verdict": result.other_verdict and result.other_verdict.to_dict(),
    }


@dataclass(frozen=True, slots=True)
class PlanContext:
    """The job that a plan is about, and how its forecasts are made. `reading` is that after `repair`."""

    reading: Reading
    constants: Constants
    worst_case: bool
    allow_unmodelled: bool = False
    repair: Repair = _NO_REPAIR

    @property
    def job(self) -> Job:
        """The job, with the lengths that decide its verdict."""
        return at_caps(self.reading.job) if self.worst_case else self.reading.job

    def expressible(self, levers: Sequence[Lever], beside: Changes | None = None) -> list[Lever]:
        """The levers that the user's framework has, and that do not crash it even at a checkpoint."""
        saving = self.job.changed((beside or {}) | {"schedule.checkpoint": True})
        known = refusal_keys(saving)
        return [
            lever
            for lever in levers
            if refusal_keys(saving.changed(lever.steps[0])) <= known
            and overrides_for(self.reading, (beside or {}) | lever.steps[0])
        ]

    def option(self, changes: Changes, levers: Sequence[Lever]) -> Option | None:
        """The option, if the framework can express it, its memory fits safely and it adds no new doubt.

        Its forecast is still unsafe where the job keeps a refusal, or a part that is not modelled.
        """
        overrides = overrides_for(self.reading, changes) if changes else []
        if overrides is None:
            return None
        # The forecast is of what the user's input says once the overrides are pasted, not of what was meant.
        try:
            changed = reading_with(self.reading, overrides) if overrides else self.reading
        except InputError:
            return None
        if set(changed.unmodelled) - set(self.reading.unmodelled):
            return None
        result = forecast_reading(changed, self.constants, worst_case=self.worst_case, allow_unmodelled=True)
        if len(result.unsafe_because) > len(result.refusals):
            return None
        if result.unmodelled and not self.allow_unmodelled:
            result = forecast_reading(changed, self.constants, worst_case=self.worst_case)
        repair = self.repair
        return Option(
            overrides=joined((*repair.overrides, *overrides)),
            changes=dict(repair.changes) | changes,
            forecast=result,
            costs=tuple(dict.fromkeys((*repair.costs, *(lever.effect for lever in levers)))),
            changes_training=repair.changes_training or any(lever.changes_training for lever in levers),
        )
