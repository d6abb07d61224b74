"""What a user's own runs say, which is less than a study's do when their lengths are unknown."""

from dataclasses import replace

from vrambench.catalog.workloads import profile_of
from vrambench.errors import first_few
from vrambench.fitting.design import Bound, Observation, Setting, observations_of, stage_peaks_mib
from vrambench.fitting.realised import with_profile
from vrambench.memory.forecast import unmodelled_of
from vrambench.memory.timeline import timeline
from vrambench.spec import Job, Profile, Run, Stage, State

SHORTEST = Profile(1, 1, 1, None, 1)
_BEYOND_CAPACITY_MIB = 200
_STAGE_NOISE_MIB = 300


def has_known_lengths(job: Job) -> bool:
    """Whether the job's forecast is for its real lengths, and not just for its caps."""
    return profile_of(job.lengths) is not None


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


def equations_of(setting: Setting) -> list[Observation]:
    """As `observations_of`, with the stage of each crash.

    Read as a run at the caps, one of unknown lengths would lower every constant. Its peaks say only that
    the caps need no less, and the shortest sequences no more.
    """
    found = observations_of(setting) + _sync_bound(setting)
    if not has_known_lengths(setting.job):
        shortest = observations_of(replace(setting, job=with_profile(setting.job, SHORTEST)))
        found = [
            *(_bounded(each, Bound.AT_LEAST) for each in found if each.bound is not Bound.AT_MOST),
            *(_bounded(each, Bound.AT_MOST) for each in shortest if each.bound is not Bound.AT_LEAST),
        ]
    crashes = {run.terminal_stage: run for run in setting.runs if run.state is State.MEMORY_FAILURE}
    if timeline(setting.job).cache_has_room:
        found += [crash_bound(run, _STAGE_NOISE_MIB) for stage, run in crashes.items() if stage]
    return found


def crash_bound(run: Run, noise_mib: float) -> Observation:
    """The stage in which a run died needed more than the GPU has; if that is unknown, some stage did."""
    (bound,) = observations_of(Setting(run.job, (run,)))
    stages = [moment.stage for moment in timeline(run.job).moments]
    rows = [row for row, stage in enumerate(stages) if stage is run.terminal_stage] or list(
        range(len(stages))
    )
    level_mib = bound.capacity_mib + _BEYOND_CAPACITY_MIB
    return replace(bound, need=bound.need[rows], cache=bound.cache[rows], mib=level_mib, noise_mib=noise_mib)


def _sync_bound(setting: Setting) -> list[Observation]:
    """Marks that miss the wake-up give the weight sync no peak, but still a floor. A run's peak that lies in
    no marked stage was that wake-up. With few runs, nothing else would say which stage to raise."""
    marked = [run for run in setting.runs if run.completed and Stage.WEIGHT_SYNC in run.stage_peaks_mib]
    if not marked or (Stage.WEIGHT_SYNC,) in stage_peaks_mib(setting):
        return []
    run = max(marked, key=lambda run: run.observed_peak_mib or 0)
    peak_mib, floor_mib = run.observed_peak_mib or 0, run.stage_peaks_mib[Stage.WEIGHT_SYNC]
    unmarked = peak_mib > max(run.stage_peaks_mib.values()) + _STAGE_NOISE_MIB
    whole = observations_of(Setting(setting.job, (replace(run, stage_peaks_mib={}),)))[:1]
    stages = [moment.stage for moment in timeline(setting.job).moments if not moment.only_asked]
    rows = [row for row, stage in enumerate(stages) if stage is Stage.WEIGHT_SYNC]
    level_mib = peak_mib if unmarked else floor_mib
    return [
        replace(each, need=each.need[rows], cache=each.cache[rows], mib=level_mib, bound=Bound.AT_LEAST)
        for each in whole
        if rows
    ]


def _bounded(observation: Observation, bound: Bound) -> Observation:
    return replace(observation, bound=bound)
