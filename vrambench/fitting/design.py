"""Runs as equations: each measured peak is the largest of some linear functions of the constants."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from vrambench.memory.constants import PRIORS, Software, software_of
from vrambench.memory.terms import CACHE, EXACT
from vrambench.memory.timeline import timeline
from vrambench.spec import Job, Run, Stage, State

Floats = NDArray[np.float64]

NAMES = tuple(PRIORS)
_COLUMNS = {name: column for column, name in enumerate((EXACT, *NAMES))}

# How far a stage's peak strays for reasons that no constant can explain, in MiB: lengths, mostly.
_NOISE_MIB = {Stage.INITIALIZING: 100, Stage.WEIGHT_SYNC: 100, Stage.ROLLOUT: 200, Stage.VALIDATION: 200}
_PASS_NOISE_MIB = 600
_RUN_NOISE_MIB = 100
_AMD_NOISE = 3  # repeats on MI250X differ by about 300 MiB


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
class Setting:
    """The resolved repeats of one job within one study."""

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


def settings_of(runs: Iterable[Run]) -> list[Setting]:
    """Group runs. Unresolved runs and rehearsals on a CPU say nothing about a GPU."""
    groups: dict[tuple[str, str, Job], list[Run]] = {}
    for run in runs:
        if run.state is not State.UNRESOLVED and run.job.device.vendor != "cpu":
            groups.setdefault((run.study, run.configuration_id, run.job), []).append(run)
    return [Setting(job, tuple(group)) for (_, _, job), group in groups.items()]


def by_stack(settings: Iterable[Setting], hardware: str) -> dict[tuple[str, Software], list[Setting]]:
    """Settings by their software, and by their device's `hardware`: its "name" or its "vendor"."""
    groups: dict[tuple[str, Software], list[Setting]] = {}
    for each in settings:
        groups.setdefault((getattr(each.job.device, hardware), software_of(each.job)), []).append(each)
    return dict(sorted(groups.items(), key=lambda group: (group[0][0], -len(group[1]), str(group[0][1]))))


def stage_peaks_mib(setting: Setting) -> dict[tuple[Stage, ...], float]:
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
def _matrices(job: Job) -> tuple[Floats, Floats, Sequence[Stage | None], bool]:
    """Need and cache by moment, each moment's stage (`None` for the admission check), and KV room."""
    line = timeline(job)
    need, cache = np.zeros((2, len(line.moments), len(_COLUMNS)))
    for row, moment in enumerate(line.moments):
        for name, mib, constant in moment.terms:
            (cache if name == CACHE else need)[row, _COLUMNS[constant]] += mib
    return (
        need,
        cache,
        [None if moment.only_asked else moment.stage for moment in line.moments],
        line.cache_has_room,
    )


def observations_of(setting: Setting) -> list[Observation]:
    """Everything that a setting's runs say."""
    need, cache, stages, has_room = _matrices(setting.job)
    capacity = setting.job.device.capacity_mib
    noisier = _AMD_NOISE if setting.job.device.vendor == "amd" else 1
    found = []

    def observe(chosen: Sequence[Stage | None], mib: float, noise: float, bound: Bound = Bound.EQUAL) -> None:
        if rows := [row for row, stage in enumerate(stages) if stage in chosen]:
            cached = cache[rows] * (bound is Bound.EQUAL)
            found.append(Observation(need[rows], cached, capacity, mib, noise, bound))

    if setting.failed and has_room:
        observe([None, *Stage], capacity + _RUN_NOISE_MIB * noisier, _RUN_NOISE_MIB * noisier, Bound.AT_LEAST)
    if setting.peak_mib is not None:
        observe(list(Stage), setting.peak_mib, _RUN_NOISE_MIB * noisier)
        observe([None], capacity, _RUN_NOISE_MIB, Bound.AT_MOST)
    for covered, peak in stage_peaks_mib(setting).items():
        noise = _NOISE_MIB[covered[0]] * noisier if covered[0] in _NOISE_MIB else _PASS_NOISE_MIB
        observe(covered, peak, noise)
    return found
