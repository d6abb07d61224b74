"""Moments in MiB, and the verdict and stages that follow from them."""

from collections.abc import Mapping
from math import inf
from typing import NamedTuple

from vrambench.memory.terms import CACHE, Moment, amounts_mib
from vrambench.spec import Job, Stage, StageForecast, State, state_of_peak

_DUST_MIB = 1e-6
_STAGES = tuple(Stage)
_FORWARD = (Stage.OLD_LOGPROB, Stage.REFERENCE_LOGPROB, Stage.CRITIC_VALUES)
_UPDATES = (Stage.CRITIC_UPDATE, Stage.ACTOR_UPDATE)


class Usage(NamedTuple):
    """A moment, once the constants are known."""

    moment: Moment
    need_mib: float  # without the allocator's cache
    peak_mib: float  # as NVML would count it
    counts: bool  # False for an admission check that passes, which takes nothing


def usages_of(moments: list[Moment], factors: Mapping[str, float], capacity_mib: float) -> list[Usage]:
    """The cache fills what room there is, and no more."""
    usages = []
    for moment in moments:
        need = cache = 0.0
        for name, mib, constant in moment.terms:
            if name == CACHE:
                cache += mib * factors[constant]
            else:
                need += mib * factors[constant] if constant else mib
        peak = need if need > capacity_mib or not cache else min(need + cache, capacity_mib)
        usages.append(Usage(moment, need, peak, need > capacity_mib or not moment.only_asked))
    return usages


def judge(job: Job, usages: list[Usage], cache_has_room: bool) -> tuple[State, float, Stage]:
    """The state, the peak, and the stage that fails first or else is the largest."""
    capacity = job.device.capacity_mib
    top = max((usage for usage in usages if usage.counts), key=lambda usage: usage.peak_mib)
    if not cache_has_room:
        return State.MEMORY_FAILURE, top.peak_mib, Stage.INITIALIZING
    failing = [usage for usage in usages if usage.need_mib > capacity] if top.peak_mib > capacity else []
    limiting = min(failing, key=lambda usage: _passes_the_first_step(job, usage), default=top)
    return state_of_peak(top.peak_mib, capacity, job.margin_mib), top.peak_mib, limiting.moment.stage


def _passes_the_first_step(job: Job, usage: Usage) -> bool:
    """A pass that fails only beside the optimizer's state does so in step 2, after the first wake-up."""
    stage, terms, _ = usage.moment
    if stage in _FORWARD:
        absent: tuple[str, ...] = ("optimizer_state", "critic_optimizer_state")
    elif stage in _UPDATES and job.trainer and (job.trainer.mini_batch_size or inf) >= job.trainer.batch_size:
        absent = () if any(term[0] == "optimizer_step" for term in terms) else ("optimizer_state",)
    else:
        return False
    return usage.need_mib - sum(mib for name, mib, _ in terms if name in absent) <= job.device.capacity_mib


def stages_of(job: Job, usages: list[Usage], factors: Mapping[str, float]) -> dict[Stage, StageForecast]:
    """A stage's terms are those of its neediest moment; the cache makes up the rest of its peak."""
    neediest: dict[Stage, Usage] = {}
    peaks: dict[Stage, float] = {}
    for usage in usages:
        if usage.counts:
            stage = usage.moment.stage
            if usage.peak_mib > peaks.get(stage, 0):
                peaks[stage] = usage.peak_mib
            if stage not in neediest or usage.need_mib > neediest[stage].need_mib:
                neediest[stage] = usage
    stages, own = {}, f"{job.rollout.engine}_"
    for stage in _STAGES:
        if stage in peaks:
            amounts = amounts_mib(neediest[stage].moment.terms, factors)
            amounts[CACHE] = peaks[stage] - neediest[stage].need_mib
            stages[stage] = StageForecast(
                peaks[stage],
                {name.replace("engine_", own): mib for name, mib in amounts.items() if mib > _DUST_MIB},
            )
    return stages
