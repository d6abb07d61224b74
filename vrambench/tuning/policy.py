"""Which setting to measure next, and when to stop."""

from collections.abc import Sequence
from dataclasses import dataclass

from vrambench.fitting.calibration import calibrate
from vrambench.fitting.gather import why_unsound, why_unusable
from vrambench.memory.constants import Constants
from vrambench.spec import Job, Run
from vrambench.tuning.beliefs import Belief, Standing, belief_about
from vrambench.tuning.sizes import family_of, size_of


@dataclass(frozen=True, slots=True)
class Outlook:
    """What is known of each candidate, in their order."""

    beliefs: tuple[Belief, ...]
    constants: Constants

    @property
    def best(self) -> Belief | None:
        """The largest setting that is sure to fit."""
        fitting = [belief for belief in self.beliefs if belief.standing is Standing.FITS]
        return max(fitting, key=lambda belief: size_of(belief.job), default=None)

    @property
    def doubtful(self) -> list[Belief]:
        """The settings that would be a better answer if they turned out to fit."""
        least = size_of(best.job) if (best := self.best) else (0.0, 0, False)
        return [each for each in self.beliefs if each.standing is Standing.OPEN and size_of(each.job) > least]

    @property
    def next_trial(self) -> Belief | None:
        """The run that is expected to settle the most doubtful settings; None once no run can."""
        untried = [belief for belief in self.doubtful if not belief.tried]
        return max(untried, key=lambda each: (_settled(each, untried), size_of(each.job)), default=None)


def outlook(jobs: Sequence[Job], runs: Sequence[Run], start: Constants, *, confirm: bool = False) -> Outlook:
    """Calibrate `start` on the runs, of whatever jobs, and judge each candidate."""
    usable = [run for run in runs if why_unusable(run) is None]
    constants = calibrate(usable, start, start.name) if usable else start
    families: dict[str, list[Run]] = {}
    for run in runs:
        if not (run.completed and why_unsound(run)):
            families.setdefault(family_of(run.job), []).append(run)
    return Outlook(
        tuple(
            belief_about(job, families.get(family_of(job), ()), constants, confirm=confirm) for job in jobs
        ),
        constants,
    )


def _settled(trial: Belief, doubtful: Sequence[Belief]) -> float:
    """If it fits, no smaller setting matters any more; if not, those that need more are out too."""
    smaller = sum(size_of(each.job) <= size_of(trial.job) for each in doubtful)
    fuller = sum(each.forecast.peak_mib >= trial.forecast.peak_mib for each in doubtful)
    return trial.chance * smaller + (1 - trial.chance) * fuller
