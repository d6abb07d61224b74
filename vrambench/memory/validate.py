"""Jobs that no machine could run."""

from collections.abc import Iterator

from vrambench.errors import InputError
from vrambench.memory.behaviour import FRAMEWORKS, behaviour_of
from vrambench.memory.engines import serving_engine
from vrambench.memory.processes import ROLES
from vrambench.memory.residents import served
from vrambench.memory.trainers import TRAINERS
from vrambench.spec.job import Critic, Job, Trainer

_LARGEST = 1 << 31
_MOST_CHUNKS = 4096


def validate(job: Job) -> None:
    """Refuse an impossible job, with the first reason. The registries refuse a library that they lack."""
    FRAMEWORKS[job.framework]
    if job.trainer:
        TRAINERS[job.trainer.strategy]
    for name, value in _counts(job):
        if value is not None and not 1 <= value <= _LARGEST:
            raise InputError(f"{name} is {value}; it must be between 1 and {_LARGEST:,}.")
    for reason in _problems(job):
        raise InputError(reason)
    for each in served(job):
        try:
            validate(each.job)
        except InputError as error:
            raise InputError(f"the {each.name} engine: {error}") from None


def _counts(job: Job) -> Iterator[tuple[str, int | None]]:
    rollout, trainer = job.rollout, job.trainer
    yield "the number of GPUs", job.gpus
    yield "the number of nodes", job.nodes
    yield "the host memory in MiB", job.host_memory_mib
    yield "the longest prompt", job.lengths.max_prompt
    yield "the longest response", job.lengths.max_response
    yield "the forced response length", job.lengths.forced_response
    yield "the number of steps", job.schedule.steps
    yield "the number of responses per prompt", rollout.samples
    yield "tensor parallelism", rollout.tensor_parallel
    yield "the rollout's data parallelism", rollout.data_parallel
    yield "the rollout's pipeline parallelism", rollout.pipeline_parallel
    yield "max_model_len", rollout.max_model_len
    yield "max_num_seqs", rollout.max_num_seqs
    yield "max_num_batched_tokens", rollout.max_batched_tokens
    yield "the weight sync's bucket", rollout.bucket_mib
    if trainer is None:
        return
    for each in job.residents or ():
        for name in ("micro_batch", "token_budget", "sequence_parallel", "max_length"):
            yield f"the {each.role} model's {name}", getattr(each, name)
    for pool in trainer.apart or ():
        yield from ((f"the number of a pool's {name}", getattr(pool, name)) for name in ("gpus", "nodes"))
    yield "the batch size", trainer.batch_size
    yield "the mini-batch size", trainer.mini_batch_size
    yield "the shard group size", trainer.shard_group_size
    yield "the log-probability micro-batch", trainer.logprob_micro_batch
    yield "the log-probability token budget", trainer.logprob_token_budget
    yield "the reference's micro-batch", trainer.reference_micro_batch
    yield "the reference's token budget", trainer.reference_token_budget
    for owner, part in _trained(trainer):
        yield f"the {owner}'s micro-batch", part.micro_batch
        yield f"the {owner}'s token budget", part.token_budget
        yield f"the {owner}'s sequence parallelism", part.sequence_parallel
    if trainer.critic:
        yield "the critic's forward micro-batch", trainer.critic.forward_micro_batch
        yield "the critic's forward token budget", trainer.critic.forward_token_budget


def _trained(trainer: Trainer) -> list[tuple[str, Trainer | Critic]]:
    return [("actor", trainer), ("critic", trainer.critic)] if trainer.critic else [("actor", trainer)]


def _problems(job: Job) -> Iterator[str]:
    capacity = job.device.capacity_mib
    if job.gpus % job.nodes:
        yield f"{job.gpus} GPUs cannot be spread evenly over {job.nodes} nodes."
    if not 0 <= job.margin_mib < capacity:
        yield f"the margin is {job.margin_mib:,} MiB; it must be 0 or more and below the GPU's {capacity:,}."
    if not 0 <= job.already_used_mib <= capacity:
        yield f"{job.already_used_mib:,} MiB cannot already be used on a GPU of {capacity:,} MiB."
    if engine := serving_engine(job):
        yield from engine.problems(job)
    elif job.trainer is None and not job.rollout.colocated:
        yield "the job has no trainer and generates on other GPUs, so nothing runs on these."
    if job.trainer:
        yield from _trainer_problems(job, job.trainer)


def _trainer_problems(job: Job, trainer: Trainer) -> Iterator[str]:
    for pool in trainer.apart or ():
        if not pool.roles or set(pool.roles) - set(ROLES[1:]):
            yield f"a pool holds {pool.roles}; it may hold {', '.join(ROLES[1:])}."
        if pool.gpus % trainer.sequence_parallel:
            ways, owner = trainer.sequence_parallel, " and ".join(pool.roles)
            yield f"sequence parallelism {ways} does not divide the {pool.gpus} GPU(s) of the {owner}."
    group = trainer.shard_group_size
    if group and group < job.gpus and job.gpus % group:
        yield f"the shard group size {group} does not divide the number of GPUs, {job.gpus}."
    for owner, part in _trained(trainer):
        model = (part.model if isinstance(part, Critic) else None) or job.model
        ways = part.sequence_parallel
        if not 0 <= part.lora_rank <= _LARGEST:
            yield f"the {owner}'s LoRA rank is {part.lora_rank}; it must be 0 (no LoRA) or a positive size."
        if dims := part.megatron:
            # Layouts that do not divide are the framework's to refuse, so that a plan can mend them.
            sizes = dims.tensor, dims.virtual, dims.expert, dims.expert_tensor or 1, dims.recompute_layers
            if min(dims.pipeline, *sizes) < 1 or dims.pipeline * dims.virtual > _MOST_CHUNKS:
                yield f"the {owner}'s parallel sizes must be 1 or more, in at most {_MOST_CHUNKS:,} chunks."
            if not 0 <= dims.cpu_optimizer_share <= 1:
                yield f"the {owner}'s share of the optimizer on the host must be from 0 to 1."
            continue
        if job.gpus % ways:
            yield (
                f"the {owner}'s sequence parallelism {ways} does not divide the number of GPUs, {job.gpus}. "
                "Lower it, or give more GPUs with --gpus."
            )
        if model.heads % ways and not behaviour_of(job).ring_attention:
            yield (
                f"the {owner}'s sequence parallelism {ways} does not divide the {model.heads} attention "
                f"heads of {model.name}."
            )
