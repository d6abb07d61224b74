"""Which settings fit, by the runs so far and the forecast that they calibrate, and which to measure next."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial

from vrambench.fitting.calibration import calibrate, half_width_mib
from vrambench.fitting.equations import lacked_cache_room
from vrambench.fitting.gather import why_unsound, why_unusable
from vrambench.fitting.realised import SHORTEST, as_it_ran, has_known_lengths, with_profile
from vrambench.memory.constants import Constants
from vrambench.memory.forecast import forecast_once
from vrambench.memory.uncertainty import Z_90, probability_above
from vrambench.spec import Forecast, Job, Run, State
from vrambench.tuning.candidates import at_most, family_of, size_of, sizes_of

_HOPELESS = 0.05  # the chance below which the 90% interval lies wholly above the limit
_GROWTH_DOUBT = 1.25  # on what a full job is forecast to need beyond its trial
_REPEAT_MIB = 500  # how far repeats of a run differ, which matters when the margin is small


class Standing(StrEnum):
    FITS = "fits"
    OPEN = "open"
    RULED_OUT = "ruled_out"


class Basis(StrEnum):
    MEASURED = "measured"  # a run of this very setting
    IMPLIED = "implied"  # a larger setting fitted, or a smaller one did not
    FORECAST = "forecast"


@dataclass(frozen=True, slots=True)
class Belief:
    """`runs` are those that decide a standing that is not the forecast's."""

    forecast: Forecast
    tried: bool
    standing: Standing
    basis: Basis
    runs: tuple[Run, ...] = ()

    @property
    def job(self) -> Job:
        return self.forecast.job

    @property
    def chance(self) -> float:
        """That the job stays within its margin, by the forecast."""
        return _chance(self.forecast)


def belief_about(job: Job, family: Sequence[Run], constants: Constants, *, confirm: bool) -> Belief:
    """`family` are the runs of the job's family. With `confirm`, a forecast alone never says it fits."""
    result = forecast_once(job, constants)
    own = [run for run in family if sizes_of(run.job) == sizes_of(job)]
    belief = partial(Belief, result, bool(own))
    starts = all(check.passed for check in result.checks if check.name == "kv_cache_room")
    proofs = [run for run in family if at_most(job, run.job) and _proves(run, result, constants)]
    too_large = [run for run in family if at_most(run.job, job) and _too_large(run, job)]
    grounds = (
        (Standing.RULED_OUT, Basis.MEASURED, [run for run in too_large if run in own]),
        (Standing.RULED_OUT, Basis.IMPLIED, [run for run in family if _would_crash_too(run, job)]),
        (Standing.FITS, Basis.MEASURED, [run for run in proofs if run in own]),
        (Standing.RULED_OUT, Basis.IMPLIED, [run for run in too_large if run.completed]),
        (Standing.FITS, Basis.IMPLIED, proofs if starts else []),
    )
    for standing, basis, runs in grounds:
        if runs and result.host_fits:
            return belief(standing, basis, tuple(runs))
    confirm = confirm or bool(job.uncounted_savings)  # its trials do not correct the forecast
    # A trial that gave no outcome may have died of memory in a way that its log does not show.
    # Public logs do not show the whole card's peak, so they are no ground to skip a trial.
    trusted = not confirm and not result.evidence_notes and all(r.completed for r in own)
    if trusted and result.safe and result.interval_mib[1] <= job.limit_mib:
        return belief(Standing.FITS, Basis.FORECAST)
    hopeless = not result.host_fits or _chance(result) < _HOPELESS
    return belief(Standing.RULED_OUT if hopeless else Standing.OPEN, Basis.FORECAST)


def _chance(result: Forecast) -> float:
    spread_mib = half_width_mib(result) / Z_90
    above = probability_above(result.peak_mib, spread_mib, result.job.limit_mib)
    return 1 - max(above, result.failure_probability)


def _too_large(run: Run, job: Job) -> bool:
    return run.state is State.MEMORY_FAILURE or (
        run.completed and (run.observed_peak_mib or 0) > job.limit_mib
    )


def _would_crash_too(run: Run, job: Job) -> bool:
    if run.state is not State.MEMORY_FAILURE:
        return False
    if lacked_cache_room(run):
        return job.rollout.utilization <= run.job.rollout.utilization
    return at_most(run.job, job)


def _proves(run: Run, result: Forecast, constants: Constants) -> bool:
    """Whether a trial's peak stays within the margin once the full job's steps and lengths are added."""
    if not run.completed or run.observed_peak_mib is None:
        return False
    job, ran = result.job, as_it_ran(run).job
    ran = ran if has_known_lengths(ran) else with_profile(ran, SHORTEST)
    full = run.job.changed(
        {"lengths": job.lengths, "schedule": job.schedule, "already_used_mib": job.already_used_mib}
    )
    growth_mib = forecast_once(full, constants).peak_mib - forecast_once(ran, constants).peak_mib
    peak_mib = run.observed_peak_mib + _GROWTH_DOUBT * max(growth_mib, 0)
    return peak_mib <= min(job.limit_mib, job.device.capacity_mib - _REPEAT_MIB)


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
    def larger(self) -> list[Belief]:
        """The settings that would be a better answer if they turned out to fit."""
        least = size_of(best.job) if (best := self.best) else (0.0, 0, False)
        return [each for each in self.beliefs if size_of(each.job) > least]

    @property
    def doubtful(self) -> list[Belief]:
        return [each for each in self.larger if each.standing is Standing.OPEN]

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
    beliefs = (
        belief_about(job, families.get(family_of(job), ()), constants, confirm=confirm) for job in jobs
    )
    return Outlook(tuple(beliefs), constants)


def _settled(trial: Belief, doubtful: Sequence[Belief]) -> float:
    """If it fits, no smaller setting matters any more; if not, those that need more are out too."""
    smaller = sum(size_of(each.job) <= size_of(trial.job) for each in doubtful)
    fuller = sum(each.forecast.peak_mib >= trial.forecast.peak_mib for each in doubtful)
    return trial.chance * smaller + (1 - trial.chance) * fuller
