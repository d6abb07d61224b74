"""What a job's own log would print: PyTorch's counters in the training process, and the engine's cache."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from vrambench.memory.behaviour import ExtrapolationError, behaviour_of
from vrambench.memory.constants import FieldFit, Stack
from vrambench.memory.residents import served
from vrambench.memory.step import segments_expand
from vrambench.memory.terms import CACHE, Moment, Terms, amounts_mib
from vrambench.memory.timeline import Timeline
from vrambench.memory.uncertainty import Z_90, lengths_vary, room_spread_mib, spread_mib
from vrambench.spec import Forecast, Job, Logged, Stage

_OUTSIDE = frozenset({"driver", "other_processes", "contexts", "kernels", "engine_workspace", "cuda_graphs"})
_UNCOUNTED = _OUTSIDE | {CACHE, "trainer_cache", "allocator_holes"}
_POOL = frozenset({"engine_weights", "discarded_head", "kv_cache"})
_ENGINE = _POOL | {"prefill_activations", "sampler"}


def allocated_moments(job: Job, line: Timeline) -> Iterator[Moment]:
    """The tensors of the training process at each moment: what `max_memory_allocated` is the largest of.

    An engine inside that process resets the counter as it starts. Its pool then counts even while it sleeps,
    since PyTorch does not learn that the memory was unmapped, so the figure can exceed the card.
    """
    engine, left_out, pool = line.engine, _UNCOUNTED, Terms()
    if engine and behaviour_of(job).engine_in_own_process:
        left_out |= _ENGINE
    elif engine and engine.unmaps_pool:
        left_out, pool = left_out | _POOL, [term for term in engine.awake if term[0] in _POOL]
    if behaviour_of(job).logs_without_pool:
        pool = []
    if any(each.shares_gpus for each in served(job)):  # in processes of its own
        left_out |= {term[0] for each in line.moments for term in each.terms if term[0].startswith("reward_")}
    if behaviour_of(job).processes:  # the actor's own
        names = {term[0] for each in line.moments for term in each.terms}
        left_out |= {
            name for name in names if name.startswith(("reward_", "critic_", "reference_", "memory_"))
        }
    for stage, terms, only_asked in line.moments:
        loading = stage is Stage.INITIALIZING and any(term[0] == "loading" for term in terms)
        if not only_asked and not (loading and pool):
            yield Moment(stage, [*pool, *(term for term in terms if term[0] not in left_out)])


def allocated_mib(job: Job, line: Timeline, factors: Mapping[str, float]) -> dict[str, float]:
    """The terms of the fullest of those moments."""
    return max((amounts_mib(each.terms, factors) for each in allocated_moments(job, line)), key=_total)


def logged_of(
    job: Job, line: Timeline, stack: Stack, field: FieldFit, beyond: Sequence[ExtrapolationError]
) -> Logged:
    """The figures once the run has settled. The counters are absent where nothing trains."""
    logged, intervals = Logged(), dict[str, tuple[float, ...]]()
    if cache := line.cache:
        room, width = max(0.0, cache.room_mib) / 1024, Z_90 * room_spread_mib(cache) / 1024
        logged = replace(logged, kv_cache_gib=room, kv_cache_tokens=cache.room_tokens)
        intervals["kv_cache_gib"] = (max(0.0, room - width), room + width)
    if job.trainer:
        amounts = allocated_mib(job, line, stack.factors)
        allocated, pool = _total(amounts), sum(amounts.get(name, 0) for name in _POOL)
        # An error in the engine's pool shows in this figure, although the GPU never holds both at once.
        spread = spread_mib(amounts | {"pool": pool}, lengths_vary(job), stack.interval_scale, beyond)
        intervals["max_memory_allocated_gib"] = (
            max(0.0, allocated - Z_90 * spread) / 1024,
            (allocated + Z_90 * spread) / 1024,
        )
        update = next(moment for moment in line.moments if moment.stage is Stage.ACTOR_UPDATE)
        held = amounts_mib(update.terms, stack.factors)
        outside = sum(mib for name, mib in held.items() if name in _OUTSIDE | (_POOL - amounts.keys()))
        ceiling = job.device.capacity_mib - outside + (0 if _POOL & held.keys() else pool)
        growth = field.expandable_cache_growth if segments_expand(job) else field.cache_growth
        grown = allocated + held.get("allocator_holes", 0) + growth * line.cached_mib
        reserved = max(allocated, min(grown, ceiling))
        logged = replace(
            logged, max_memory_allocated_gib=allocated / 1024, max_memory_reserved_gib=reserved / 1024
        )
    return replace(logged, interval_gib=intervals)


def long_run_peak_mib(result: Forecast, line: Timeline) -> float:
    """How high NVML may read as the allocator's cache grows. That is returned before anything fails."""
    if not (update := result.stages.get(Stage.ACTOR_UPDATE)):
        return result.peak_mib
    grown = update.peak_mib - update.terms.get(CACHE, 0) + line.cached_mib
    return max(result.peak_mib, min(grown, result.job.device.capacity_mib))


def _total(amounts: Mapping[str, float]) -> float:
    return sum(amounts.values())
