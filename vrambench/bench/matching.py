"""The measured configuration that stands closest to a job."""

from collections.abc import Callable, Iterable
from math import log

from vrambench.dataset.model import Configuration
from vrambench.spec import Job, Trainer


def _trainer(job: Job) -> Trainer:
    return job.trainer or Trainer()


def _level(job: Job) -> tuple[int, float, bool]:
    return _trainer(job).micro_batch, job.rollout.utilization, _trainer(job).param_offload


def _apart(one: float, other: float) -> float:
    return round(abs(log(one / other)), 9)


def donor_for(job: Job, pool: Iterable[Configuration]) -> Configuration | None:
    """The study's choice: the same workload and level; then the same GPU, count, family and nearest size."""
    level, workload = _level(job), job.lengths.workload
    return min(
        (each for each in pool if each.job.lengths.workload == workload and _level(each.job) == level),
        key=lambda each: (
            each.job.device != job.device,
            each.job.gpus != job.gpus,
            each.job.model.model_type != job.model.model_type,
            _apart(each.job.model.parameters, job.model.parameters),
            each.id,
        ),
        default=None,
    )


def nearest_to(job: Job, pool: Iterable[Configuration]) -> Configuration | None:
    """The closest in the settings that matter most to memory, taken in that order."""
    closest = list(pool)
    distances: tuple[Callable[[Job], float], ...] = (
        lambda other: _apart(other.rollout.utilization, job.rollout.utilization),
        lambda other: other.rollout.sleep != job.rollout.sleep,
        lambda other: _trainer(other).param_offload != _trainer(job).param_offload,
        lambda other: _apart(other.model.parameters, job.model.parameters),
        lambda other: other.gpus != job.gpus,
        lambda other: _apart(_trainer(other).micro_batch, _trainer(job).micro_batch),
        lambda other: other.lengths.workload != job.lengths.workload,
        lambda other: (other.lengths != job.lengths) + (other.schedule != job.schedule),
    )
    for distance in distances:
        closest = _least(closest, distance)
    return min(closest, key=lambda each: each.id, default=None)


def _least(pool: list[Configuration], distance: Callable[[Job], float]) -> list[Configuration]:
    distances = [distance(each.job) for each in pool]
    least = min(distances, default=0)
    return [each for each, apart in zip(pool, distances, strict=True) if apart == least]
