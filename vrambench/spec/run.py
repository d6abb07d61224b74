"""One measured execution of a job."""

from dataclasses import dataclass, field

from vrambench.spec.forecast import Logged
from vrambench.spec.job import Job
from vrambench.spec.labels import Stage, State


@dataclass(frozen=True, slots=True)
class Run:
    """A failed run's peak is where it died, not what it needed. `None` is unknown, never zero."""

    run_id: str
    job: Job
    state: State
    study: str = ""
    configuration_id: str = ""
    seed: int | None = None
    observed_peak_mib: float | None = None
    stage_peaks_mib: dict[Stage, float] = field(default_factory=dict)
    failure_kind: str | None = None
    terminal_stage: Stage | None = None  # where a failed run died
    elapsed_seconds: float | None = None
    panel: str = ""  # the table it came from: "benchmark", or a run table's name
    condition: str = ""  # what tells apart configurations of one job within a study
    other_peaks_mib: dict[str, float] = field(default_factory=dict)  # between stages, such as "idle"
    details: dict[str, str] = field(default_factory=dict)  # whatever else was recorded, as text
    logged: Logged | None = None  # what its ordinary training log printed, if it is known from one alone

    @property
    def completed(self) -> bool:
        """Whether the run did all its work, so that its peak is what the job needs."""
        return self.state in (State.WITHIN_MARGIN, State.ABOVE_MARGIN)
