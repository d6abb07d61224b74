"""What fits over the update's micro-batch and gpu_memory_utilization, all else unchanged."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from vrambench.advice.levers import saving_levers, spending_levers
from vrambench.advice.options import PlanContext
from vrambench.frameworks.overrides import job_with, overrides_for
from vrambench.memory.forecast import at_caps, forecast_once
from vrambench.report.html.text import TONES, gib
from vrambench.spec import Forecast, Job, Reading, State

_COLUMNS = 7  # as many as a phone can show
_UTILIZATION = "rollout.utilization"
_TITLES = {
    "trainer.micro_batch": "Micro-batch",
    "trainer.token_budget": "Token budget",
    _UTILIZATION: "gpu_memory_utilization",
}


@dataclass(frozen=True, slots=True)
class Axis:
    """One setting. A job that lacks it has the one value `None`."""

    title: str
    option: str  # as the user spells it
    own: float | None
    values: tuple[float | None, ...]


@dataclass(frozen=True, slots=True)
class Cell:
    """`own` marks the job as it is."""

    forecast: Forecast
    own: bool

    @property
    def tone(self) -> str:
        return tone_of(self.forecast)

    @property
    def words(self) -> str:
        """The peak; or the reason, where a peak that fits is not what stops the job."""
        result = self.forecast
        if self.tone != "bad" or result.peak_mib > result.job.device.capacity_mib:
            return gib(result.peak_mib)
        return "KV" if result.state is State.MEMORY_FAILURE else "host"


@dataclass(frozen=True, slots=True)
class FitMap:
    """A row for each utilization, highest first, and in it a cell for each batch size."""

    batch: Axis
    utilization: Axis
    rows: tuple[tuple[Cell, ...], ...]


def tone_of(result: Forecast) -> str:
    """Good only where `predict --check` would pass."""
    if result.state is not State.WITHIN_MARGIN or result.safe:
        return TONES[result.state]
    return "doubt" if result.host_fits and not result.refusals else "bad"


def fit_map(context: PlanContext) -> FitMap | None:
    """The values are those that `plan` would try. None if neither setting can change."""
    job, spelling = context.reading.job, context.reading.spelling
    levers = [*saving_levers(context.job), *spending_levers(context.job)]

    def tried(path: str) -> set[float]:
        return {step[path] for lever in levers for step in lever.steps if path in step}

    path, own_size = "trainer.micro_batch", job.trainer.micro_batch if job.trainer else None
    if job.trainer and job.trainer.token_budget:
        path, own_size = "trainer.token_budget", job.trainer.token_budget
    sizes = _around(own_size, sorted(tried(path))) if own_size else [None]
    columns = {size: sized for size in sizes if (sized := _sized(context.reading, path, size, own_size))}
    own_share = job.rollout.utilization if tried(_UTILIZATION) else None
    shares = sorted({own_share, *tried(_UTILIZATION)}, reverse=True) if own_share else [None]
    if len(columns) * len(shares) == 1:
        return None

    def cell(size: float | None, share: float | None) -> Cell:
        changed = columns[size].changed({_UTILIZATION: share} if share else {})
        judged = at_caps(changed) if context.worst_case else changed
        result = forecast_once(
            judged, context.constants, context.reading.unmodelled, context.allow_unmodelled
        )
        return Cell(result, (size, share) == (own_size, own_share))

    return FitMap(
        Axis(_TITLES[path], spelling.get(path, ""), own_size, tuple(columns)),
        Axis(_TITLES[_UTILIZATION], spelling.get(_UTILIZATION, ""), own_share, tuple(shares)),
        tuple(tuple(cell(size, share) for size in columns) for share in shares),
    )


def _sized(reading: Reading, path: str, size: float | None, own: float | None) -> Job | None:
    """The job as its framework would read the change, since it may derive the engine's batch from it."""
    if size == own:
        return reading.job
    overrides = overrides_for(reading, {path: size})
    return None if overrides is None else job_with(reading, overrides)


def _around(own: float, values: Sequence[float]) -> list[float]:
    """The job's own value and its neighbours; where there are many, one for each doubling."""
    if len(values) >= _COLUMNS:
        values = [next(alike) for _, alike in groupby(values, lambda value: int(value).bit_length())]
    ordered = sorted({own, *values})
    first = max(0, min(ordered.index(own) - _COLUMNS // 2, len(ordered) - _COLUMNS))
    return ordered[first : first + _COLUMNS]
