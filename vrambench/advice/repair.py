"""The overrides that keep the libraries from refusing a job."""

from collections.abc import Iterable
from dataclasses import dataclass

from vrambench.errors import InputError
from vrambench.frameworks.fields import option_fields
from vrambench.frameworks.overrides import overrides_clearing, reading_with, refusals_in
from vrambench.frameworks.refusals import Refusal, find_refusals
from vrambench.memory.levers import Changes
from vrambench.memory.validate import validate
from vrambench.spec import Job, Reading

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
