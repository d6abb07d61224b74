"""Runs as equations: each measured peak is the largest of some linear functions of the constants."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from vrambench.errors import first_few
from vrambench.fitting.realised import SHORTEST, has_known_lengths, with_profile
from vrambench.memory.constants import PRIORS, Software, software_of
from vrambench.memory.forecast import unmodelled_of
from vrambench.memory.terms import CACHE, EXACT
from vrambench.memory.timeline import timeline
from vrambench.spec import Job, Run, Stage, State

Floats = NDArray[np.float64]

NAMES = tuple(PRIORS)
_COLUMNS = {name: column for column, name in enumerate((EXACT, *NAMES))}
_EVERY_STAGE = frozenset(Stage)

# How far a stage's peak strays for reasons that no constant can explain, in MiB: lengths, mostly.
_NOISE_MIB = {Stage.INITIALIZING: 100, Stage.WEIGHT_SYNC: 100, Stage.ROLLOUT: 200, Stage.VALIDATION: 200}
_PASS_NOISE_MIB = 600
_RUN_NOISE_MIB = 100
_AMD_NOISE = 3  # repeats on MI250X differ by about 300 MiB
_BEYOND_CAPACITY_MIB = 200
_STAGE_NOISE_MIB = 300


class Bound(IntEnum):
    """What a measurement says of the memory: a failure gives no peak, only a level that it exceeded."""

    AT_MOST = -1
    EQUAL = 0
    AT_LEAST = 1


@dataclass(frozen=True, slots=True)
class Observation:
    """One equation. A row of `need` or `cache` is a moment; its first column is free of constants."""

    need: Floats
    cache: Floats
    capacity_mib: float
    mib: float
    noise_mib: float
    bound: Bound = Bound.EQUAL


@dataclass(frozen=True, slots=True)
class Repeats:
    """One setting: the resolved runs of one job within one study."""

    job: Job
    runs: tuple[Run, ...]

    @property
    def failed(self) -> bool:
        return any(run.state is State.MEMORY_FAILURE for run in self.runs)

    @property
    def peak_mib(self) -> float | None:
        """The highest peak of a completed repeat."""
        return max(
            (run.observed_peak_mib for run in self.runs if run.completed and run.observed_peak_mib),
            default=None,
        )


def settings_of(runs: Iterable[Run]) -> list[Repeats]:
    """Group runs. Unresolved runs and rehearsals on a CPU say nothing about a GPU, and logs have no peak."""
    groups: dict[tuple[str, str, Job], list[Run]] = {}
    for run in runs:
        if run.state is not State.UNRESOLVED and run.job.device.vendor != "cpu" and run.logged is None:
            groups.setdefault((run.study, run.configuration_id, run.job), []).append(run)
    return [Repeats(job, tuple(group)) for (_, _, job), group in groups.items()]


def by_stack(settings: Iterable[Repeats], hardware: str) -> dict[tuple[str, Software], list[Repeats]]:
    """Settings by their software, and by their device's `hardware`: its "name" or its "vendor"."""
    groups: dict[tuple[str, Software], list[Repeats]] = {}
    for each in settings:
        groups.setdefault((getattr(each.job.device, hardware), software_of(each.job)), []).append(each)
    return dict(sorted(groups.items(), key=lambda group: (group[0][0], -len(group[1]), str(group[0][1]))))


def stage_peaks_mib(setting: Repeats) -> dict[tuple[Stage, ...], float]:
    """The highest peak of the completed repeats in each stage, keyed by the stages that the figure covers."""
    peaks: dict[tuple[Stage, ...], float] = {}
    for run in setting.runs:
        for stage, peak in run.stage_peaks_mib.items() if run.completed else ():
            covered: tuple[Stage, ...] = (stage,)
            if stage is Stage.REFERENCE_LOGPROB and Stage.OLD_LOGPROB not in run.stage_peaks_mib:
                covered = (Stage.OLD_LOGPROB, stage)
            # A stage after an awake engine begins with its memory, and the MI250X marks miss the wake-up.
            blurred = stage is Stage.OLD_LOGPROB or (
                stage is Stage.WEIGHT_SYNC and run.job.device.vendor == "amd"
            )
            if not blurred and stage is not Stage.CHECKPOINT:
                peaks[covered] = max(peak, peaks.get(covered, 0))
    return peaks


@lru_cache(maxsize=4096)
def _matrices(job: Job) -> tuple[Floats, Floats, list[tuple[Stage, bool]], bool]:
    """Need and cache by moment, each moment's stage and whether it is an admission check, and KV room."""
    line = timeline(job)
    need, cache = np.zeros((2, len(line.moments), len(_COLUMNS)))
    for row, moment in enumerate(line.moments):
        for name, mib, constant in moment.terms:
            (cache if name == CACHE else need)[row, _COLUMNS[constant]] += mib
    return need, cache, [(moment.stage, moment.only_asked) for moment in line.moments], line.cache_has_room


def _observe(
    job: Job, stages: Collection[Stage], mib: float, noise_mib: float, bound: Bound = Bound.EQUAL
) -> list[Observation]:
    """Of the moments of these stages, if the job has any. A crash may be the admission check's, and only
    that check has a ceiling; cached memory is given up before either."""
    need, cache, moments, _ = _matrices(job)
    checks = {Bound.EQUAL: (False,), Bound.AT_LEAST: (False, True), Bound.AT_MOST: (True,)}[bound]
    rows = [row for row, (stage, asked) in enumerate(moments) if stage in stages and asked in checks]
    cached = cache[rows] * (bound is Bound.EQUAL)
    return [Observation(need[rows], cached, job.device.capacity_mib, mib, noise_mib, bound)] if rows else []


def _noisier(job: Job) -> int:
    return _AMD_NOISE if job.device.vendor == "amd" else 1


def observations_of(setting: Repeats) -> list[Observation]:
    """Everything that a study's runs of a setting say."""
    job, found = setting.job, []
    capacity, noise = job.device.capacity_mib, _RUN_NOISE_MIB * _noisier(job)
    if setting.failed and _matrices(job)[-1]:
        found += _observe(job, _EVERY_STAGE, capacity + noise, noise, Bound.AT_LEAST)
    if setting.peak_mib is not None:
        found += _observe(job, _EVERY_STAGE, setting.peak_mib, noise)
        found += _observe(job, _EVERY_STAGE, capacity, _RUN_NOISE_MIB, Bound.AT_MOST)
    for covered, peak in stage_peaks_mib(setting).items():
        noise = _NOISE_MIB.get(covered[0], 0) * _noisier(job) or _PASS_NOISE_MIB
        found += _observe(job, covered, peak, noise)
    return found


def lacked_cache_room(run: Run) -> bool:
    """Whether the engine refused to start, for too small a KV cache."""
    return run.state is State.MEMORY_FAILURE and (run.failure_kind or "").endswith("_kv_too_small")


def why_unmodelled(run: Run) -> str | None:
    """Why a sound measurement would teach the constants what is not true of other jobs."""
    if lacked_cache_room(run):
        return "the engine found its KV cache too small, a check that no fitted constant enters"
    for parts, what in (
        (unmodelled_of(run.job), "a part that is not modelled, which would raise"),
        (run.job.uncounted_savings, "a saving that is not counted, which would lower"),
    ):
        if parts:
            named = first_few(part.partition(": ")[0].rstrip(".") for part in parts)
            return f"its job has {what} the forecasts of other jobs ({named})"
    return None


def equations_of(setting: Repeats) -> list[Observation]:
    """What a user's own runs say: as `observations_of`, with the stage of each crash.

    Read as a run at the caps, one of unknown lengths would lower every constant. Its peaks say only that
    the caps need no less, and the shortest sequences no more.
    """
    found = observations_of(setting) + _sync_bound(setting)
    if not has_known_lengths(setting.job):
        shortest = observations_of(replace(setting, job=with_profile(setting.job, SHORTEST)))
        found = [replace(each, bound=Bound.AT_LEAST) for each in found if each.bound is not Bound.AT_MOST]
        found += [replace(each, bound=Bound.AT_MOST) for each in shortest if each.bound is not Bound.AT_LEAST]
    crashes = {run.terminal_stage: run for run in setting.runs if run.state is State.MEMORY_FAILURE}
    if _matrices(setting.job)[-1]:
        found += [crash_bound(run, _STAGE_NOISE_MIB) for stage, run in crashes.items() if stage]
    return found


def crash_bound(run: Run, noise_mib: float) -> Observation:
    """The stage in which a run died needed more than the GPU has; if that is unknown, some stage did."""
    how = run.job.device.capacity_mib + _BEYOND_CAPACITY_MIB, noise_mib, Bound.AT_LEAST
    known = run.terminal_stage and _observe(run.job, [run.terminal_stage], *how)
    return (known or _observe(run.job, _EVERY_STAGE, *how))[0]


def _sync_bound(setting: Repeats) -> list[Observation]:
    """Marks that miss the wake-up give the weight sync no peak, but still a floor. A run's peak that lies in
    no marked stage was that wake-up. With few runs, nothing else would say which stage to raise."""
    sync, job = Stage.WEIGHT_SYNC, setting.job
    marked = [run for run in setting.runs if run.completed and sync in run.stage_peaks_mib]
    run = max(marked, key=lambda run: run.observed_peak_mib or 0, default=None)
    if not run or not run.observed_peak_mib or (sync,) in stage_peaks_mib(setting):
        return []
    unmarked = run.observed_peak_mib > max(run.stage_peaks_mib.values()) + _STAGE_NOISE_MIB
    level_mib = run.observed_peak_mib if unmarked else run.stage_peaks_mib[sync]
    found = _observe(job, [sync], level_mib, _RUN_NOISE_MIB * _noisier(job))
    return [replace(each, bound=Bound.AT_LEAST) for each in found]
