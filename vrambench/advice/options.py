"""A plan's options: changes written as the user's own overrides, after those that clear refusals."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vrambench.errors import InputError
from vrambench.frameworks.edits import edits_for
from vrambench.frameworks.fields import option_fields
from vrambench.frameworks.overrides import overrides_clearing, overrides_for, reading_with, refusals_in
from vrambench.frameworks.refusals import Refusal, find_refusals
from vrambench.memory.constants import Constants
from vrambench.memory.forecast import at_caps, unmodelled_of
from vrambench.memory.levers import Changes, Lever
from vrambench.memory.validate import validate
from vrambench.spec import Device, Forecast, Job, Reading
from vrambench.timing.forecast import forecast_reading

_MOST_STEPS = 24  # one fix can undo another, as a larger batch and a smaller mini-batch might


@dataclass(frozen=True, slots=True)
class Repair:
    """What every option of a plan starts with."""

    overrides: tuple[str, ...] = ()
    changes: tuple[tuple[str, object], ...] = ()
    costs: tuple[str, ...] = ()
    changes_training: bool = False


def repaired(reading: Reading) -> tuple[Reading, Repair]:
    """The reading with every refusal cleared that an override can clear, and what that took."""
    present, overrides = reading, list[str]()
    cleared: list[Refusal] = []
    tried: set[str] = set()
    for _ in range(_MOST_STEPS):
        refusal = next((each for each in refusals_in(present) if each.sentence not in tried), None)
        if refusal is None:
            break
        tried.add(refusal.sentence)
        if (more := overrides_clearing(present, refusal.fault)) and (changed := _with(present, more)):
            present = changed
            overrides += more
            cleared.append(refusal)
    before = option_fields(reading.job)
    changes = tuple(item for item in option_fields(present.job).items() if before.get(item[0]) != item[1])
    costs = tuple(f"clears a refusal: {each.fault.reason}" for each in cleared)
    return present, Repair(joined(overrides), changes, costs, any(e.fault.changes_training for e in cleared))


def joined(overrides: Iterable[str]) -> tuple[str, ...]:
    """Each option once, at its last value."""
    return tuple({override.partition("=")[0].lstrip("+"): override for override in overrides}.values())


def refusal_keys(job: Job) -> frozenset[str]:
    """What a job's own fields are refused for, in a form that can be compared between jobs."""
    return frozenset(f"{each.rule.name} {each.key}" for each in find_refusals(job))


def harmless_changes(job: Job) -> Changes:
    """The changes that clear those of a job's refusals which need not alter its training."""
    faults = (each.fault for each in find_refusals(job) if not each.fault.changes_training)
    return {path: value for fault in faults for path, value in fault.changes.items()}


def _with(reading: Reading, overrides: list[str]) -> Reading | None:
    try:
        changed = reading_with(reading, overrides)
        validate(changed.job)
    except InputError:
        return None
    return changed


@dataclass(frozen=True, slots=True)
class Cost:
    """What a setup's steps take. A price is in dollars for an hour of one GPU."""

    step_s: float
    gpus: int  # of every pool
    steps: int | None = None
    price: float | None = None
    break_even: float | None = None  # the price that ties with the cheapest setup, in that one's unit
    best_value: bool = False  # the fastest setup of those that cost little more than the cheapest

    @property
    def gpu_hours_per_step(self) -> float:
        return self.step_s * self.gpus / 3600

    @property
    def per_step(self) -> float:
        """Dollars; without a price, GPU-hours."""
        return self.gpu_hours_per_step * (self.price or 1)

    def to_dict(self) -> dict[str, Any]:
        """The cost as JSON values, null where the steps or the price are unknown."""
        steps, price = self.steps, self.price
        return {
            "price": price,
            "steps": steps,
            "hours": steps and steps * self.step_s / 3600,
            "gpu_hours": steps and steps * self.gpu_hours_per_step,
            "dollars": steps and price and steps * self.per_step,
            "gpu_hours_per_step": self.gpu_hours_per_step,
            "dollars_per_step": price and self.per_step,
            "break_even": self.break_even,
            "best_value": self.best_value,
        }


@dataclass(frozen=True, slots=True)
class Option:
    """Overrides to paste, what they lead to, and a sentence on each change."""

    overrides: tuple[str, ...]
    changes: Changes
    forecast: Forecast
    costs: tuple[str, ...]
    changes_training: bool
    time_ratio: float | None = None  # its step over the job's own
    cost: Cost | None = None  # in a plan by cost
    edits: tuple[str, ...] = ()  # the overrides as lines to change, where the job was read from code

    @property
    def step_s(self) -> float:
        """For ordering; 0 where the card's speed is unknown."""
        return self.forecast.time.step_s if self.forecast.time else 0.0

    def to_dict(self) -> dict[str, Any]:
        """The option as JSON values."""
        job, time = self.forecast.job, self.forecast.time
        return {
            "overrides": list(self.overrides),
            "edits": list(self.edits),
            **brief(self.forecast),
            "gpu": job.device.name,
            "gpus": job.gpus,
            "nodes": job.nodes,
            "time": time and time.to_dict(),
            "time_ratio": self.time_ratio and round(self.time_ratio, 3),
            "cost": self.cost and self.cost.to_dict(),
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
    repair: Repair = field(default_factory=Repair)
    own_step_s: float | None = None  # of the job as the user gave it

    @property
    def job(self) -> Job:
        """The job, with the lengths that decide its verdict."""
        return at_caps(self.reading.job) if self.worst_case else self.reading.job

    def on(self, device: Device) -> "PlanContext":
        """The same job on another kind of GPU."""
        return replace(self, reading=replace(self.reading, job=replace(self.reading.job, device=device)))

    def expressible(self, levers: Sequence[Lever], beside: Changes | None = None) -> list[Lever]:
        """The levers that the user's framework has, and that do not crash it even at a checkpoint."""
        steps = ((beside or {}) | lever.steps[0] for lever in levers)
        return [
            lever
            for lever, changes in zip(levers, steps, strict=True)
            if self.can_save(changes) and overrides_for(self.reading, changes)
        ]

    def can_save(self, changes: Changes) -> bool:
        """Whether some changes add no refusal, even to a job that saves a checkpoint."""
        saving = self.job.changed({"schedule.checkpoint": True})
        return refusal_keys(saving.changed(changes)) <= refusal_keys(saving)

    def job_with(self, changes: Changes) -> Job | None:
        """The changed job, with the fields that its framework derives; None if it cannot express that job."""
        read = self._read_back(changes)
        return read and replace(self, reading=read[1]).job

    def _read_back(self, changes: Changes) -> tuple[list[str], Reading] | None:
        """The overrides, and what the user's input says once they are pasted, whatever was meant."""
        overrides = overrides_for(self.reading, changes) if changes else []
        if overrides is None:
            return None
        try:
            changed = reading_with(self.reading, overrides) if overrides else self.reading
        except InputError:
            return None
        if set(changed.unmodelled) - {*self.reading.unmodelled, *unmodelled_of(self.job)}:
            return None
        return overrides, changed

    def option(self, changes: Changes, levers: Sequence[Lever]) -> Option | None:
        """The option, if the framework can express it, its memory fits safely and it adds no new doubt.

        Its forecast is still unsafe where the job keeps a refusal, or a part that is not modelled.
        """
        if not (read := self._read_back(changes)):
            return None
        overrides, changed = read
        result = forecast_reading(changed, self.constants, worst_case=self.worst_case, allow_unmodelled=True)
        if len(result.unsafe_because) > len(result.refusals):
            return None
        if result.unmodelled and not self.allow_unmodelled:
            result = forecast_reading(changed, self.constants, worst_case=self.worst_case)
        repair, written = self.repair, joined((*self.repair.overrides, *overrides))
        return Option(
            overrides=written,
            edits=tuple(edits_for(self.reading, written)),
            changes=dict(repair.changes) | changes,
            forecast=result,
            costs=tuple(dict.fromkeys((*repair.costs, *(lever.effect for lever in levers)))),
            changes_training=repair.changes_training or any(lever.changes_training for lever in levers),
            time_ratio=result.time.step_s / self.own_step_s if result.time and self.own_step_s else None,
        )
