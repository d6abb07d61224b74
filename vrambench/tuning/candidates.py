"""The settings that `tune` chooses among, and what makes one larger than another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from vrambench.advice.levers import saving_levers, spending_levers
from vrambench.advice.search import CACHE_RESERVE_MIB, is_possible
from vrambench.errors import InputError
from vrambench.frameworks.base import framework_named
from vrambench.frameworks.overrides import job_with, overrides_for
from vrambench.memory.constants import Constants
from vrambench.memory.engines import serving_engine
from vrambench.memory.forecast import forecast_once
from vrambench.memory.levers import Changes
from vrambench.memory.timeline import timeline
from vrambench.spec import DEFAULT_MARGIN_MIB, Job, Lengths, Reading, Schedule, State

UTILIZATION = "rollout.utilization"
_TRADED = 0.2  # the most utilization that is given up for a larger micro-batch


def batch_path(job: Job) -> str:
    """The field that sizes the update's micro-batches."""
    return "trainer.token_budget" if job.at("trainer.token_budget") else "trainer.micro_batch"


def batch_of(job: Job) -> int:
    """The token budget if there is one, else the micro-batch."""
    return job.at(batch_path(job)) or 1


def sizes_of(job: Job) -> tuple[int, float]:
    """What a search varies."""
    return batch_of(job), job.rollout.utilization


def uses_utilization(job: Job) -> bool:
    """Whether `gpu_memory_utilization` decides how much of these GPUs the engine takes."""
    return serving_engine(job) is not None and job.rollout.kv_cache_bytes is None


def batch_name(job: Job) -> str:
    """What `batch_of` counts."""
    return "token budget" if job.at("trainer.token_budget") else "micro-batch"


def describe(job: Job) -> str:
    """Such as `micro-batch 8, gpu_memory_utilization 0.6`."""
    share = f", gpu_memory_utilization {job.rollout.utilization:g}" if uses_utilization(job) else ""
    return f"{batch_name(job)} {batch_of(job):,}{share}"


def size_of(job: Job) -> tuple[float, int, bool]:
    """Micro-batch times utilization, so that neither is starved for the other. Ties go to the larger
    micro-batch, and then to the job that offloads nothing."""
    batch, utilization = sizes_of(job)
    return round(batch * utilization, 6), batch, not job.at("trainer.param_offload")


def family_of(job: Job) -> str:
    """Equal for jobs that differ only in the two sizes, or in what a trial run changes."""
    caps = Lengths(job.lengths.max_prompt, job.lengths.forced_response or job.lengths.max_response)
    plain = replace(
        job,
        lengths=caps,
        schedule=Schedule(),
        margin_mib=DEFAULT_MARGIN_MIB,
        already_used_mib=0,
        host_memory_mib=None,
    )
    sizes = (
        "trainer.micro_batch",
        "trainer.token_budget",
        UTILIZATION,
        *framework_named(job.framework).derived,
    )
    return plain.changed({path: 1 for path in sizes if job.at(path)}).id


def at_most(job: Job, other: Job) -> bool:
    """Whether neither size is above the other's, so that within a family it needs no more memory."""
    return batch_of(job) <= batch_of(other) and job.rollout.utilization <= other.rollout.utilization


@dataclass(frozen=True, slots=True)
class Candidate:
    """`job` is what the user's input says once the overrides are appended to it."""

    overrides: tuple[str, ...]
    changes: Changes
    job: Job


def candidates_of(
    reading: Reading, constants: Constants, batches: Sequence[int] = (), utilizations: Sequence[float] = ()
) -> list[Candidate]:
    """Every pair of the given values, or of those that `plan` tries, which the framework accepts."""
    job = reading.job
    if job.trainer is None:
        raise InputError("tune needs a job that trains. For generation alone, use vrambench plan.")
    if utilizations and not uses_utilization(job):
        raise InputError("--reservations has no effect: this job gives no engine a share of these GPUs.")
    own = {batch_path(job): batch_of(job), UTILIZATION: job.rollout.utilization}
    sizes = sorted(set(batches or [batch_of(job), *_steps(job, batch_path(job))]))
    shares = sorted(set(utilizations or [job.rollout.utilization, *_steps(job, UTILIZATION)]))
    pairs = list(product(sizes, shares))
    if not utilizations:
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
    _refuse_unused("--reservations", utilizations, {each.job.rollout.utilization for each in found})
    return [each for each in found if utilizations or not each.changes or not _is_starved(each.job)]


def _steps(job: Job, path: str) -> list[Any]:
    levers = (*saving_levers(job), *spending_levers(job))
    return [step[path] for lever in levers for step in lever.steps if step.keys() == {path}]


def _highest_fitting(job: Job, size: int, shares: Sequence[float], constants: Constants) -> float:
    """The job's utilization, or the highest below it that is forecast to fit with the least micro-batch."""
    for share in reversed([share for share in shares if share <= job.rollout.utilization]):
        small = job.changed({batch_path(job): size, UTILIZATION: share})
        if forecast_once(small, constants).state is State.WITHIN_MARGIN:
            return share
    return 0.0


def _is_starved(job: Job) -> bool:
    engine = timeline(job).cache if uses_utilization(job) else None
    return engine is not None and engine.room_mib < engine.needed_mib + CACHE_RESERVE_MIB


def _refuse_unused(flag: str, given: Sequence[float], used: set[float]) -> None:
    for value in (value for value in given if value not in used):
        raise InputError(
            f"{flag}: the job cannot run with {value:g}, or with the other values given. A micro-batch must "
            "divide each GPU's share of the mini-batch, and a token budget must hold the longest sequence."
        )
