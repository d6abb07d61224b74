"""The settings that `tune` chooses among: micro-batches and reservations around the user's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from vrambench.advice.levers import saving_levers, spending_levers
from vrambench.advice.pressure import CACHE_RESERVE_MIB, is_possible
from vrambench.errors import InputError
from vrambench.frameworks.overrides import job_with, overrides_for
from vrambench.memory.constants import Constants
from vrambench.memory.forecast import forecast_once
from vrambench.memory.levers import Changes
from vrambench.memory.timeline import timeline
from vrambench.spec import Job, Reading, State
from vrambench.tuning.sizes import RESERVATION, batch_of, batch_path, reserves

_TRADED = 0.2  # the most reservation that is given up for a larger micro-batch


@dataclass(frozen=True, slots=True)
class Candidate:
    """`job` is what the user's input says once the overrides are appended to it."""

    overrides: tuple[str, ...]
    changes: Changes
    job: Job


def candidates_of(
    reading: Reading, constants: Constants, batches: Sequence[int] = (), reservations: Sequence[float] = ()
) -> list[Candidate]:
    """Every pair of the given values, or of those that `plan` tries, which the framework accepts."""
    job = reading.job
    if job.trainer is None:
        raise InputError("tune needs a job that trains. For generation alone, use vrambench plan.")
    if reservations and not reserves(job):
        raise InputError("--reservations has no effect: this job gives no engine a share of these GPUs.")
    own = {batch_path(job): batch_of(job), RESERVATION: job.rollout.utilization}
    sizes = sorted(set(batches or [batch_of(job), *_steps(job, batch_path(job))]))
    shares = sorted(set(reservations or [job.rollout.utilization, *_steps(job, RESERVATION)]))
    pairs = list(product(sizes, shares))
    if not reservations:
        least = _highest_fitting(job, sizes[0], shares, constants) - _TRADED - 0.001
        pairs = [
            (size, share) for size, share in pairs if share >= least or size <= max(batch_of(job), sizes[0])
        ]
    found = []
    for pair in pairs:
        changes = {path: value for path, value in zip(own, pair, strict=True) if value != own[path]}
        overrides = overrides_for(reading, changes) if changes else []
        if overrides is not None and is_possible(changed := job_with(reading, overrides)):
            found.append(Candidate(tuple(overrides), changes, changed))
    _refuse_unused("--batches", batches, {batch_of(each.job) for each in found})
    _refuse_unused("--reservations", reservations, {each.job.rollout.utilization for each in found})
    return [each for each in found if reservations or not each.changes or not _is_starved(each.job)]


def _steps(job: Job, path: str) -> list[Any]:
    levers = (*saving_levers(job), *spending_levers(job))
    return [step[path] for lever in levers for step in lever.steps if step.keys() == {path}]


def _highest_fitting(job: Job, size: int, shares: Sequence[float], constants: Constants) -> float:
    """The job's reservation, or the highest below it that is forecast to fit with the least micro-batch."""
    for share in reversed([share for share in shares if share <= job.rollout.utilization]):
        small = job.changed({batch_path(job): size, RESERVATION: share})
        if forecast_once(small, constants).state is State.WITHIN_MARGIN:
            return share
    return 0.0


def _is_starved(job: Job) -> bool:
    engine = timeline(job).cache if reserves(job) else None
    return engine is not None and engine.room_mib < engine.needed_mib + CACHE_RESERVE_MIB


def _refuse_unused(flag: str, given: Sequence[float], used: set[float]) -> None:
    for value in (value for value in given if value not in used):
        raise InputError(
            f"{flag}: the job cannot run with {value:g}, or with the other values given. A micro-batch must "
            "divide each GPU's share of the mini-batch, and a token budget must hold the longest sequence."
        )
