"""Runs into a profile, and how much nearer its forecasts come for it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from statistics import mean
from typing import Any

from vrambench.errors import InputError, first_few, suggest
from vrambench.fitting.calibration import calibrated_without_each
from vrambench.fitting.equations import Repeats, by_stack, settings_of, why_unmodelled
from vrambench.fitting.gather import LeftOut, distinct
from vrambench.fitting.learning import as_logged, lesson_of
from vrambench.fitting.logged_times import timed_log, times_row
from vrambench.fitting.profiles import LocalProfile, fit_profile, load_profile, profile_path, save_profile
from vrambench.fitting.realised import as_it_ran, has_known_lengths
from vrambench.measure.isolation import locked
from vrambench.memory.constants import Constants, shipped, software_of
from vrambench.memory.forecast import forecast_once
from vrambench.spec import Run, State, codec

_STRAINED_MIB = 2000  # a crash this far above its forecast is more than the constants' own errors explain


@dataclass(frozen=True, slots=True)
class Folded:
    """A profile after a change, and what the change was."""

    name: str
    profile: LocalProfile
    added: int = 0
    already_there: int = 0
    forgotten: int = 0
    left_out: tuple[LeftOut, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The change, the profile's runs, and its errors, as JSON values."""
        return {
            "format_version": 1,
            "profile": self.name,
            "path": str(profile_path(self.name)),
            "added": self.added,
            "already_there": self.already_there,
            "forgotten": self.forgotten,
            "left_out": [asdict(each) for each in self.left_out],
            "gpus": list(_summaries(self.profile)),
            "warnings": warnings_of(self.profile),
            "runs": [_row(run, self.profile.constants) for run in self.profile.runs],
            "logs": [_log_row(run, self.profile.constants) for run in _logs(self.profile)],
        }


def fold(
    name: str, runs: Sequence[Run], left_out: Sequence[LeftOut] = (), forget: Collection[str] = ()
) -> Folded:
    """Add usable runs to a profile, made if need be, and take out those whose ids are in `forget`."""
    path = profile_path(name)
    with _alone():
        old = load_profile(name) if forget or path.exists() else LocalProfile(shipped(), ())
        ids = {run.run_id for run in old.runs}
        for unknown in sorted(set(forget) - ids):
            raise InputError(f"the profile {name!r} has no run {unknown!r}.{suggest(unknown, ids)}")
        logs = {
            run.run_id: run for run in reversed(runs) if run.logged is not None
        }  # perhaps with more times
        kept = [logs.get(run.run_id, run) for run in old.runs if run.run_id not in forget]
        every = distinct([*kept, *runs])
        if not every and not left_out:
            raise InputError(f"that would leave the profile {name!r} without runs; delete it with --remove.")
        if not every:
            reasons = first_few(f"{each.run_id} ({each.reason})" for each in left_out)
            raise InputError(f"no run can calibrate a forecast, so no profile was made. Left out: {reasons}.")
        added, forgotten, profile = len(every) - len(kept), len(old.runs) - len(kept), old
        if added or forgotten or [run.details for run in kept] != [run.details for run in old.runs]:
            profile = fit_profile(name, every)
            save_profile(name, profile)
    return Folded(name, profile, added, len(runs) - added, forgotten, tuple(left_out))


@contextmanager
def _alone() -> Iterator[None]:
    """Jobs that end together may fold their runs in together, and none may be lost."""
    lock = profile_path("any").with_name(".lock")
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        lock.touch()
    except OSError:
        yield  # the profile may be elsewhere; if it is not, writing it says what is wrong
        return
    with locked(lock, lambda: None):
        yield


def _summaries(profile: LocalProfile) -> Iterator[dict[str, Any]]:
    """Each stack's errors with the shipped constants, the profile, and one made without each setting."""
    for (gpu, software), own in by_stack(settings_of(_fitted(profile)), "name").items():
        held_out = calibrated_without_each(own, shipped())
        yield {
            "gpu": gpu,
            "software": str(software),
            "runs": sum(len(setting.runs) for setting in own),
            "settings": len(own),
            "crashed_settings": sum(setting.failed for setting in own),
            "before": _accuracy((setting, shipped()) for setting in own),
            "after_on_fitted_runs": _accuracy((setting, profile.constants) for setting in own),
            "after_leaving_each_out": _accuracy(held_out) if held_out else None,
        }


def _fitted(profile: LocalProfile) -> list[Run]:
    """An older profile may hold runs that are left out today. It keeps them."""
    return [as_it_ran(run) for run in profile.runs if run.logged is None and not why_unmodelled(run)]


def _logs(profile: LocalProfile) -> list[Run]:
    return [run for run in profile.runs if run.logged is not None]


def _accuracy(pairs: Iterable[tuple[Repeats, Constants]]) -> dict[str, float | None]:
    """The error is over the settings that completed with known lengths."""
    errors_mib, missed = [], 0
    for setting, constants in pairs:
        result = forecast_once(setting.job, constants)
        if setting.failed:
            missed += result.state is not State.MEMORY_FAILURE
        elif setting.peak_mib is not None and has_known_lengths(setting.job):
            errors_mib.append(abs(result.peak_mib - setting.peak_mib))
    return {"mean_error_mib": mean(errors_mib) if errors_mib else None, "crashes_missed": missed}


def warnings_of(profile: LocalProfile) -> list[str]:
    """What the user should know of the runs that entered."""
    runs = _fitted(profile)
    warnings = [
        f"{run.run_id} is kept, but not fitted: {why}."
        for run in profile.runs
        if run.logged is None and (why := why_unmodelled(run))
    ]
    untaught = replace(profile.constants, lessons=None)
    for run in _logs(profile):
        warnings += (f"{run.run_id} {note}" for note in (*lesson_of(run, untaught)[1], *timed_log(run)[1]))
        crashed = run.state is State.MEMORY_FAILURE
        if crashed != (forecast_once(as_logged(run), profile.constants).state is State.MEMORY_FAILURE):
            warnings.append(
                f"{run.run_id} ran out of memory, which the forecast still does not show. Try `diagnose`."
                if crashed
                else f"{run.run_id} did not run out of memory, and is still forecast to: a log cannot lower "
                "a peak. A run from `vrambench measure` can."
            )
    if vague := [run.run_id for run in runs if run.completed and not has_known_lengths(run.job)]:
        warnings.append(
            f"The real lengths of {first_few(vague)} are unknown, so their peaks count as bounds "
            "and have no error."
        )
    if strained := [
        run.run_id
        for run in runs
        if not run.completed
        and (before := forecast_once(run.job, shipped())).state is not State.MEMORY_FAILURE
        and before.interval_mib[1] < run.job.device.capacity_mib - _STRAINED_MIB
    ]:
        warnings.append(
            f"{first_few(strained)} ran out of memory far above the shipped forecast, which raises the "
            "forecasts of other jobs on that GPU. If the cause was not the job, take it out with --forget."
        )
    return warnings


def _row(run: Run, constants: Constants) -> dict[str, Any]:
    job = as_it_ran(run).job
    return {
        "run_id": run.run_id,
        "gpu": job.device.name,
        "model": job.model.name,
        "state": run.state.value,
        "peak_mib": run.observed_peak_mib if run.completed else None,
        "shipped_forecast_mib": forecast_once(job, shipped()).peak_mib,
        "forecast_mib": forecast_once(job, constants).peak_mib,
    }


def _log_row(run: Run, constants: Constants) -> dict[str, Any]:
    job, lesson = as_logged(run), lesson_of(run, replace(constants, lessons=None))[0]
    before, after = (forecast_once(job, each, logged=True).logged for each in (shipped(), constants))
    general = lesson and (lesson.general or (lesson.crash and lesson.crash.general))
    times = times_row(run, constants)
    taught = "the stack" if general else "its own job" if lesson else "its times" if times else "nothing"
    return {
        "run_id": run.run_id,
        "software": str(software_of(job)),
        "crashed": run.state is State.MEMORY_FAILURE,
        "teaches": taught,
        "measured": codec.encode(run.logged),
        "before": codec.encode(before),
        "after": codec.encode(after),
        "times": times,
    }
