"""What stands between a job and "safe", in the user's terms: an engine's two start-up tests, and our own."""

from collections.abc import Iterator

from vrambench.memory.engines import ENGINES, CacheRoom
from vrambench.memory.usage import Usage
from vrambench.spec import Check, Forecast, Job, Stage, State
from vrambench.spec.forecast import gib

_SAFE_RISK = 0.05  # the share of runs that lie above a 90% interval


def admission_check(job: Job, usage: Usage) -> Check:
    """The engine's whole budget must be free when it starts."""
    title, asked = ENGINES[job.rollout.engine].title, usage.moment.terms[-1][1]
    taken = usage.need_mib - asked
    free = job.device.capacity_mib - taken
    message = f"{title} asks for {gib(asked)} GiB at start-up, and {gib(free)} GiB are free."
    if asked > free:
        holder = "The trainer's weights, the" if job.trainer else "The"
        message = (
            f"{title} refuses to start: gpu_memory_utilization {job.rollout.utilization:g} asks for "
            f"{gib(asked, free)} GiB of free memory, and only {gib(max(free, 0), asked)} GiB are free. "
            f"{holder} contexts and anything else on the GPU already hold {gib(taken)} GiB."
        )
    return Check(f"{job.rollout.engine}_admission", usage.moment.stage, asked, free, message)


def cache_room_check(job: Job, cache: CacheRoom) -> Check:
    """The KV cache must hold one sequence of `max_model_len` tokens."""
    room, needed = cache.room_mib, cache.needed_mib
    refuses = f"{ENGINES[job.rollout.engine].title} refuses to start"
    sequence = f"one sequence of {cache.tokens:,} tokens needs {gib(needed, room)} GiB"
    if cache.states:
        sequence = (
            f"a recurrent state for each of max_num_seqs={cache.states:,} needs {gib(needed, room)} GiB"
        )
    message = f"The KV cache gets {gib(room, needed)} GiB; {sequence}."
    if cache.of_free_memory and room <= 0:
        message = (
            f"{refuses}: gpu_memory_utilization {job.rollout.utilization:g} is a share of the memory that is "
            f"free at launch, and gives {gib(max(cache.budget_mib, 0))} GiB. Its weights"
            f"{' and recurrent states' * bool(job.model.recurrent_layers)} take "
            f"{gib(abs(room))} GiB more, which leaves nothing for the KV cache."
        )
    elif cache.of_free_memory and needed > room:
        message += " Longer prompts are refused, and responses are cut short."
    elif room <= 0:
        others = ", with all else on the GPU," if cache.shares_budget else ""
        message = (
            f"{refuses}: its weights and activations{others} exceed its budget of "
            f"{gib(cache.budget_mib)} GiB by {gib(abs(room))} GiB, which leaves nothing for the KV cache."
        )
    elif needed > room:
        stated = job.rollout.max_model_len or cache.states
        unset = "" if stated else " (max_model_len is unset, so it is the model's limit)"
        message = f"{refuses}: the KV cache gets {gib(room, needed)} GiB, and {sequence}{unset}."
    return Check("kv_cache_room", Stage.INITIALIZING, needed, room, message)


def unsafe_because(result: Forecast, allow_unmodelled: bool) -> Iterator[str]:
    """Every reason why a job may not run, its refusals aside."""
    yield from gpu_reasons(result)
    if not result.host_fits:
        needed, room = result.host_mib / 1024, (result.job.host_memory_mib or 0) / 1024
        yield f"Each node needs about {needed:,.0f} GiB of host memory, and has {room:,.0f}."
    if not allow_unmodelled:
        yield from (f"Not modelled: {part}" for part in result.unmodelled)


def gpu_reasons(result: Forecast) -> Iterator[str]:
    """Why the GPUs may not hold the job."""
    job, peak, high, risk = result.job, result.peak_mib, result.interval_mib[1], result.failure_probability
    capacity, stage = job.device.capacity_mib, result.limiting_stage.value
    if failed := [check.message for check in result.checks if not check.passed]:
        yield from failed
    elif result.state is State.MEMORY_FAILURE:
        needs = f"{gib(peak, capacity)} GiB of {gib(capacity, peak)}"
        yield f"It runs out of GPU memory in {stage}: it needs {needs}."
    elif result.state is State.ABOVE_MARGIN:
        yield f"The peak of {gib(peak)} GiB leaves less than the margin of {gib(job.margin_mib)} GiB free."
    elif high >= capacity:
        yield f"The 90% interval reaches {gib(high, capacity)} GiB, and the GPU has {gib(capacity, high)}."
    elif risk >= _SAFE_RISK:
        yield f"The chance of a memory failure is {risk:.0%}, which is not below {_SAFE_RISK:.0%}."
