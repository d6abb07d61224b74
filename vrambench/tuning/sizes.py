"""What makes one setting of a job larger than another."""

from dataclasses import replace

from vrambench.memory.engines import serving_engine
from vrambench.spec import DEFAULT_MARGIN_MIB, Job, Lengths, Schedule

RESERVATION = "rollout.utilization"


def batch_path(job: Job) -> str:
    """The field that sizes the update's micro-batches."""
    return "trainer.token_budget" if job.trainer and job.trainer.token_budget else "trainer.micro_batch"


def batch_of(job: Job) -> int:
    """The token budget if there is one, else the micro-batch."""
    return (job.trainer.token_budget or job.trainer.micro_batch) if job.trainer else 1


def sizes_of(job: Job) -> tuple[int, float]:
    """What a search varies."""
    return batch_of(job), job.rollout.utilization


def reserves(job: Job) -> bool:
    """Whether the reservation decides how much of these GPUs the engine takes."""
    return serving_engine(job) is not None and job.rollout.kv_cache_bytes is None


def batch_name(job: Job) -> str:
    """What `batch_of` counts."""
    return "token budget" if job.trainer and job.trainer.token_budget else "micro-batch"


def describe(job: Job) -> str:
    """Such as `micro-batch 8, reservation 0.6`."""
    reservation = f", reservation {job.rollout.utilization:g}" if reserves(job) else ""
    return f"{batch_name(job)} {batch_of(job):,}{reservation}"


def size_of(job: Job) -> tuple[float, int, bool]:
    """Micro-batch times reservation, so that neither is starved for the other. Ties go to the larger
    micro-batch, and then to the job that offloads nothing."""
    offloads = bool(job.trainer and job.trainer.param_offload)
    return round(batch_of(job) * job.rollout.utilization, 6), batch_of(job), not offloads


def family_of(job: Job) -> str:
    """Equal for jobs that differ only in the two sizes, or in what a trial run changes."""
    lengths = job.lengths
    plain = replace(
        job,
        lengths=Lengths(lengths.max_prompt, lengths.forced_response or lengths.max_response),
        schedule=Schedule(),
        margin_mib=DEFAULT_MARGIN_MIB,
        already_used_mib=0,
        host_memory_mib=None,
    )
    if trainer := job.trainer:
        plain = replace(
            plain, trainer=replace(trainer, micro_batch=1, token_budget=trainer.token_budget and 1)
        )
    derived = {"rollout.max_num_seqs": 1, "rollout.max_batched_tokens": 1} if job.framework == "trl" else {}
    return plain.changed({RESERVATION: 1.0} | derived).id


def at_most(job: Job, other: Job) -> bool:
    """Whether neither size is above the other's, so that within a family it needs no more memory."""
    return batch_of(job) <= batch_of(other) and job.rollout.utilization <= other.rollout.utilization
