"""The two tests that vLLM makes before it starts, with the reason in the user's terms."""

from vrambench.memory.engine import Engine
from vrambench.memory.terms import Moment
from vrambench.spec import Check, Job, Stage


def admission_check(job: Job, moment: Moment, need_mib: float) -> Check:
    """vLLM's whole budget must be free when it starts (`request_memory` in `v1/worker/utils.py`)."""
    asked = job.rollout.utilization * job.device.usable_mib
    taken = need_mib - asked
    free = job.device.capacity_mib - taken
    message = f"vLLM asks for {asked:,.0f} MiB at start-up, and {free:,.0f} MiB are free."
    if asked > free:
        holder = "The trainer's weights, the" if job.trainer else "The"
        message = (
            f"vLLM refuses to start: gpu_memory_utilization {job.rollout.utilization:g} asks for "
            f"{asked:,.0f} MiB of free memory, and only {max(free, 0):,.0f} MiB are free. "
            f"{holder} contexts and anything else on the GPU already hold {taken:,.0f} MiB."
        )
    return Check("vllm_admission", moment.stage, asked, free, message)


def cache_room_check(job: Job, engine: Engine) -> Check:
    """The KV cache must hold one sequence of `max_model_len` tokens (`v1/core/kv_cache_utils.py`)."""
    room, needed = engine.cache_room_mib, engine.context_cache_mib
    sequence = f"one sequence of {engine.context_tokens:,} tokens needs {needed:,.0f} MiB"
    message = f"The KV cache gets {room:,.0f} MiB; {sequence}."
    if room <= 0:
        message = (
            f"vLLM refuses to start: its weights and activations exceed its budget of "
            f"{engine.budget_mib:,.0f} MiB by {-room:,.0f} MiB, which leaves nothing for the KV cache."
        )
    elif needed > room:
        unset = (
            " (max_model_len is unset, so it is the model's limit)" if not job.rollout.max_model_len else ""
        )
        message = f"vLLM refuses to start: the KV cache gets {room:,.0f} MiB, and {sequence}{unset}."
    return Check("kv_cache_room", Stage.INITIALIZING, needed, room, message)
