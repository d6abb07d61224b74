"""What fits over the update's micro-batch and vLLM's reservation, all else unchanged."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from vrambench.advice.levers import saving_levers, spending_levers
from vrambench.advice.options import Asker
from vrambench.memory.forecast import forecast
from vrambench.report.html.text import TONES, gib
from vrambench.spec import Forecast, State

_COLUMNS = 7  # as many as a phone can show
_RESERVATION = "rollout.utilization"
_TITLES = {
    "trainer.micro_batch": "Micro-batch",
    "trainer.token_budget": "Token budget",
    _RESERVATION: "Reservation",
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
    """A row for each reservation, and in it a cell for each batch size."""

    batch: Axis
    reservation: Axis
    rows: tuple[tuple[Cell, ...], ...]


def tone_of(result: Forecast) -> str:
    """Good only where `predict --check` would pass."""
    if result.state is not State.WITHIN_MARGIN or result.safe:
        return TONES[result.state]
    return "doubt" if result.host_fits else "bad"


def fit_map(asker: Asker) -> FitMap | None:
    """The values are those that `plan` would try. None if neither setting can change."""
    job = asker.reading.job
    trainer = job.trainer
    batch_path = "trainer.token_budget" if trainer and trainer.token_budget else "trainer.micro_batch"
    own_batch = (trainer.token_budget or trainer.micro_batch) if trainer else None
    batch, reservation = (
        _axis(asker, batch_path, own_batch),
        _axis(asker, _RESERVATION, job.rollout.utilization),
    )
    if len(batch.values) * len(reservation.values) == 1:
        return None

    def cell(size: float | None, share: float | None) -> Cell:
        changes = {path: value for path, value in ((batch_path, size), (_RESERVATION, share)) if value}
        result = forecast(job.changed(changes), asker.constants, worst_case=asker.worst_case)
        return Cell(result, (size, share) == (batch.own, reservation.own))

    rows = tuple(tuple(cell(size, share) for size in batch.values) for share in reservation.values)
    return FitMap(batch, reservation, rows)


def _axis(asker: Asker, path: str, own: float | None) -> Axis:
    levers = [*saving_levers(asker.job), *spending_levers(asker.job)]
    values = {step[path] for lever in levers for step in lever.steps if path in step}
    if own is None or (path == _RESERVATION and not values):
        return Axis(_TITLES[path], "", None, (None,))
    shown = sorted(values | {own}) if path == _RESERVATION else _around(own, sorted(values))
    return Axis(_TITLES[path], asker.reading.spelling.get(path, ""), own, tuple(shown))


def _around(own: float, values: Sequence[float]) -> list[float]:
    """The job's own value and its neighbours; where there are many, one for each doubling."""
    if len(values) >= _COLUMNS:
        values = [next(alike) for _, alike in groupby(values, lambda value: int(value).bit_length())]
    ordered = sorted({own, *values})
    first = max(0, min(ordered.index(own) - _COLUMNS // 2, len(ordered) - _COLUMNS))
    return ordered[first : first + _COLUMNS]
