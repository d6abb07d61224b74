"""What a user's own runs say, which is less than a study's do when their lengths are unknown."""

from dataclasses import replace

from vrambench.catalog.workloads import profile_of
from vrambench.fitting.design import Bound, Observation, Setting, observations_of
from vrambench.fitting.realised import with_profile
from vrambench.memory.timeline import timeline
from vrambench.spec import Job, Profile, Run, State

NO_CACHE_ROOM = "vllm_kv_too_small"

SHORTEST = Profile(1, 1, 1, None, 1)
_BEYOND_CAPACITY_MIB = 200
_STAGE_NOISE_MIB = 300


def has_known_lengths(job: Job) -> bool:
    """Whether the job's forecast is for its real lengths, and not just for its caps."""
    return profile_of(job.lengths) is not None


def is_modelled(run: Run) -> bool:
    """False for a run that vLLM refused for too small a KV cache: no constant enters that check."""
    return not (run.state is State.MEMORY_FAILURE and run.failure_kind == NO_CACHE_ROOM)


def equations_of(setting: Setting) -> list[Observation]:
    """As `observations_of`, with the stage of each crash.

    Read as a run at the caps, one of unknown lengths would lower every constant. Its peaks say only that
    the caps need no less, and the shortest sequences no more.
    """
    found = observations_of(setting)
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


def _bounded(observation: Observation, bound: Bound) -> Observation:
    return replace(observation, bound=bound)
