"""Labels under another safety margin, recomputed from the peaks."""

from dataclasses import replace

from vrambench.dataset.model import Configuration, Dataset
from vrambench.errors import InputError
from vrambench.spec import Job, State


def with_margin(dataset: Dataset, margin_mib: int) -> Dataset:
    """Every job with this margin. A failure stays a failure; a completed run is judged by its peak."""
    return Dataset(tuple(_configuration(each, margin_mib) for each in dataset.configurations))


def _state(peak_mib: float | None, job: Job) -> State:
    if peak_mib is None:
        return State.UNRESOLVED
    return State.ABOVE_MARGIN if peak_mib > job.limit_mib else State.WITHIN_MARGIN


def _configuration(old: Configuration, margin_mib: int) -> Configuration:
    capacity_mib = old.job.device.capacity_mib
    if not 0 <= margin_mib < capacity_mib:
        raise InputError(
            f"the margin is {margin_mib} MiB; it must be at least 0 and below the GPU's {capacity_mib} MiB."
        )
    job = replace(old.job, margin_mib=margin_mib)
    new = replace(
        old, job=job, published={}, settings=old.settings | {"margin_limit_mib": str(job.limit_mib)}
    )
    if not old.runs:
        return replace(new, state=_state(old.peak_mib, job)) if old.completed else new
    return new.with_runs(
        replace(run, job=job, state=_state(run.observed_peak_mib, job) if run.completed else run.state)
        for run in old.runs
    )
