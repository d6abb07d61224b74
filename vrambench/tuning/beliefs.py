"""Whether a setting fits, from the runs made so far and from the forecast that they have calibrated."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial

from vrambench.fitting.equations import SHORTEST, has_known_lengths, lacked_cache_room
from vrambench.fitting.realised import as_it_ran, with_profile
from vrambench.memory.constants import Constants
from vrambench.memory.forecast import forecast_once
from vrambench.memory.uncertainty import Z_90, probability_above
from vrambench.spec import Evidence, Forecast, Job, Run, State
from vrambench.tuning.sizes import at_most, sizes_of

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
    grounds = (
        (Standing.RULED_OUT, Basis.MEASURED, [run for run in own if _too_large(run, job)]),
        (Standing.RULED_OUT, Basis.IMPLIED, [run for run in family if _would_crash_too(run, job)]),
        (Standing.FITS, Basis.MEASURED, [run for run in proofs if run in own]),
        (
            Standing.RULED_OUT,
            Basis.IMPLIED,
            [run for run in family if run.completed and at_most(run.job, job) and _too_large(run, job)],
        ),
        (Standing.FITS, Basis.IMPLIED, proofs if starts else []),
    )
    for standing, basis, runs in grounds:
        if runs and result.host_fits:
            return belief(standing, basis, tuple(runs))
    # A trial that gave no outcome may have died of memory in a way that its log does not show.
    trusted = not confirm and result.evidence is not Evidence.EXTRAPOLATED and all(r.completed for r in own)
    if trusted and result.safe and result.interval_mib[1] <= job.limit_mib:
        return belief(Standing.FITS, Basis.FORECAST)
    hopeless = not result.host_fits or _chance(result) < _HOPELESS
    return belief(Standing.RULED_OUT if hopeless else Standing.OPEN, Basis.FORECAST)


def _chance(result: Forecast) -> float:
    spread_mib = max(result.peak_mib - result.interval_mib[0], 1.0) / Z_90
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
