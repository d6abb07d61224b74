"""What an estimator is given and what it answers: the one protocol of the benchmark."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from vrambench.dataset.model import Configuration
from vrambench.spec import Forecast, Job, Run, Stage, State


@dataclass(frozen=True, slots=True)
class Query:
    """A job to predict. Nothing here says how it ended."""

    query_id: str
    job: Job
    matched_source: Configuration | None = None  # the closest measurement; None if the task has none


@dataclass(frozen=True, slots=True)
class TaskView:
    """All that an estimator may see at once. Each source has its `job`, `state`, `peak_mib` and `runs`."""

    task_id: str
    track: str
    sources: tuple[Configuration, ...]
    queries: tuple[Query, ...]

    @property
    def runs(self) -> tuple[Run, ...]:
        """The runs of every source."""
        return tuple(run for source in self.sources for run in source.runs)


@dataclass(frozen=True, slots=True)
class Prediction:
    """The answer to one query. Only the state is required; whatever else is given is scored too."""

    query_id: str
    state: State
    peak_mib: float | None = None
    interval_mib: tuple[float, float] | None = None  # 90%
    failure_probability: float | None = None
    stage_peaks_mib: dict[Stage, float] = field(default_factory=dict)
    limiting_stage: Stage | None = None
    fallback: bool = False  # the method could not be applied, and this is its stand-in answer
    saw_targets: bool = False  # the method's constants were fitted to this target, among others
    step_s: float | None = None  # on the track `step_time`
    interval_s: tuple[float, float] | None = None  # 90%

    @classmethod
    def from_forecast(cls, query_id: str, forecast: Forecast) -> "Prediction":
        """Everything in a forecast that can be scored."""
        return cls(
            query_id,
            forecast.state,
            forecast.peak_mib,
            forecast.interval_mib,
            forecast.failure_probability,
            {stage: part.peak_mib for stage, part in forecast.stages.items()},
            forecast.limiting_stage,
        )


class Predictor(Protocol):
    """An estimator. It is made without arguments, anew for each task, since one task's targets are
    another's sources.

    A class whose constants were fitted to the benchmark's own runs sets `saw_targets = True`, and the
    leaderboard marks it.
    """

    def predict(self, task: TaskView) -> Iterable[Prediction]:
        """One prediction for each of the task's queries, in any order."""
        ...
