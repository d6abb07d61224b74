"""What a job's own log would print: PyTorch's counters in the training process, and the engine's cache."""

from collections.abc import Iterator

from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.terms import CACHE, Moment, Terms
from vrambench.memory.timeline import Timeline
from vrambench.spec import Job, Stage

_UNCOUNTED = frozenset(
    {"driver", "other_processes", "contexts", "kernels", "engine_workspace", "cuda_graphs"}
    | {CACHE, "trainer_cache", "allocator_holes"}
)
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
    for stage, terms, only_asked in line.moments:
        loading = stage is Stage.INITIALIZING and any(term[0] == "loading" for term in terms)
        if not only_asked and not (loading and pool):
            yield Moment(stage, [*pool, *(term for term in terms if term[0] not in left_out)])
