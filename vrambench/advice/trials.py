"""One job of a search for speed, and the room that each of its stages leaves."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf

from vrambench.advice.options import refusal_keys
from vrambench.advice.search import CACHE_RESERVE_MIB, CUSHION_MIB, Overshoot, is_possible
from vrambench.memory.evidence import weigh_evidence
from vrambench.memory.forecast import unmodelled_of
from vrambench.memory.lessons import tensor_doubt, with_lessons
from vrambench.memory.processes import other_pools
from vrambench.memory.timeline import timeline
from vrambench.memory.uncertainty import Z_90, room_spread_mib, uncertainty_of
from vrambench.memory.usage import Usage, usages_of
from vrambench.spec import Job, Stage

_BY_UTILIZATION = frozenset({"kv_cache", "engine_reservation"})


@dataclass(frozen=True, slots=True)
class SpeedTrial:
    """Each excess is in MiB over what advice allows, and is negative where there is room.

    It tells a search which setting to move, and how far. Whether an option is safe is the forecast's to say.
    """

    job: Job
    excess: dict[Stage, float] = field(default_factory=dict)
    engine_excess: float = 0  # of the moments that grow with `gpu_memory_utilization`
    cache_mib: float = inf
    cache_shortfall: float = -inf
    other_excess: float = 0  # of the host and of other models' GPUs; infinite for a job that is refused

    @property
    def pressure(self) -> float:
        """Zero if the job is safe."""
        return sum(max(0.0, mib) for mib in (*self.excess.values(), self.cache_shortfall, self.other_excess))


def trial_of(job: Job, overshoot: Overshoot) -> SpeedTrial:
    """The judgement of `Overshoot.pressure`, stage by stage."""
    if not is_possible(job) or refusal_keys(job) - overshoot.refused:
        return SpeedTrial(job, other_excess=inf)
    constants, capacity = overshoot.constants, job.device.capacity_mib
    stack, line = constants.stack(job), with_lessons(job, timeline(job), constants)
    _, beyond = weigh_evidence(
        job, constants, stack, unmodelled=bool(overshoot.unmodelled or unmodelled_of(job))
    )
    errors, doubt = list(beyond.values()), tensor_doubt(job, constants) if beyond else 1.0
    groups: dict[tuple[Stage, bool], list[Usage]] = defaultdict(list)
    for usage in usages_of(line.moments, stack.factors, capacity):
        stage, terms, _ = usage.moment
        groups[stage, not line.cache or any(term[0] in _BY_UTILIZATION for term in terms)].append(usage)
    excess: dict[Stage, float] = {}
    engine_excess = -inf
    for (stage, with_engine), usages in groups.items():
        scale = overshoot.corrections.get(stage, 1)
        over = max(
            each.peak_mib * scale - (capacity if each.moment.only_asked else job.limit_mib - CUSHION_MIB)
            for each in usages
        )
        fullest = max(each.peak_mib for each in usages)
        if with_engine or fullest > capacity / 3:
            high = uncertainty_of(job, usages, fullest, None, stack, errors, doubt).high_mib
            over = max(over, high + 1 - capacity)
        excess[stage] = max(over, excess.get(stage, -inf))
        engine_excess = max(engine_excess, over) if with_engine else engine_excess
    shortfall = -inf
    if cache := line.cache:
        shortfall = cache.needed_mib + max(CACHE_RESERVE_MIB, Z_90 * room_spread_mib(cache)) - cache.room_mib
    other = overshoot.host_excess(job, line)
    if job.residents or other_pools(job):
        other = other or (0 if max(*excess.values(), shortfall) > 0 else overshoot.pressure(job))
    return SpeedTrial(job, excess, engine_excess, cache.room_mib if cache else inf, shortfall, other)
