"""Reward models, teachers and pools: what a job holds beside its policy, on the trainer's GPUs or others."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vrambench.memory import joint
from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.engines import ENGINES, CacheRoom, EngineMemory
from vrambench.memory.levers import Lever, halvings, ladder
from vrambench.memory.roles import Role
from vrambench.memory.states import ModelStates
from vrambench.memory.terms import CACHE, ELEMENT_BYTES, EXACT, MIB, PINNED_ROUNDING, Moment, Terms
from vrambench.memory.tokens import fullest_batch, longest_sequence
from vrambench.memory.trainers import TRAINERS, TrainerBackend
from vrambench.memory.weights import engine_quantization
from vrambench.spec import Job, Lengths, ModelShape, Rollout, Stage, Trainer
from vrambench.spec.job import Resident

_CONTEXT = ("contexts", 1 / 3, "contexts")  # of one more process


class Served(NamedTuple):
    """An engine beside the trainer's own, as a job that only generates."""

    name: str
    path: str  # of its `Rollout` in the whole job
    job: Job
    shares_gpus: bool


def served(job: Job) -> list[Served]:
    """The rollout's own pool, and each resident that an engine serves."""
    if job.trainer is None or not (job.residents or job.rollout.pool_gpus):
        return []
    found = []
    if job.rollout.pool_gpus:
        share = job.rollout.pool_utilization or job.rollout.utilization
        rollout = replace(job.rollout, utilization=share, pool_utilization=None)
        model = replace(job.model, quantization=engine_quantization(job))
        found.append(Served("rollout", "rollout.", _alone(job, model, rollout), shares_gpus=False))
    for index, each in enumerate(job.residents or ()):
        if each.serving:
            # Whole sequences are its prompts. A generative judge's answer takes no more than the KV cache.
            lengths = Lengths(longest_sequence(job.lengths), 1)
            alone = _alone(job, each.model, replace(each.serving, pool_gpus=None), each.serving.pool_gpus)
            name, path = f"{each.role} {each.name}".strip(), f"residents.{index}.serving."
            found.append(Served(name, path, replace(alone, lengths=lengths), not each.serving.pool_gpus))
    return found


def _alone(job: Job, model: ModelShape, rollout: Rollout, gpus: int | None = None) -> Job:
    gpus, per_node = gpus or rollout.pool_gpus or job.gpus, max(8, job.gpus // job.nodes)
    return replace(
        job,
        model=model,
        gpus=gpus,
        nodes=gpus // per_node if gpus % per_node == 0 else 1,
        rollout=replace(rollout, colocated=True),
        trainer=None,
        residents=None,
        host_memory_mib=None,
        unmodelled=(),
        uncounted_savings=(),
    )


def _named(role: str, terms: Terms) -> Terms:
    return [
        (name if name == CACHE else f"{role}_{name.removeprefix('engine_')}", mib, constant)
        for name, mib, constant in terms
    ]


def _sharing(job: Job, beside: Terms) -> Iterator[tuple[Served, EngineMemory]]:
    for each in served(job):
        if each.shares_gpus:
            yield each, ENGINES[each.job.rollout.engine].memory(each.job, beside)


def _unserved(job: Job, trainer: Trainer) -> Iterator[tuple[Resident, TrainerBackend, Role]]:
    for each in job.residents or ():
        if not each.serving:
            whole, element = each.placement == "whole", ELEMENT_BYTES[each.dtype]
            role = Role(
                each.model, 1 if whole else job.gpus, element, element, value_head=True, trained=False
            )
            backend = TRAINERS["ddp" if whole else trainer.strategy]
            if each.placement == "sharded" and not (backend.sharded or trainer.megatron):
                backend = TRAINERS["zero3"]  # it has a DeepSpeed stage of its own
            yield each, backend, role._replace(cpu_offload=each.placement == "host")


def lasting_terms(job: Job) -> Terms:
    """What the residents keep on these GPUs through every stage."""
    if job.trainer is None:
        # A worker in a process of its own receives the weights, and hands them to the engine.
        return [_CONTEXT] if job.rollout.pool_gpus and behaviour_of(job).sync_bucket else []
    terms = joint.scores(job, 1)
    for each, engine in _sharing(job, []):
        terms += [_CONTEXT, *_named("reward", engine.asleep if each.job.rollout.sleep else engine.awake)]
    for part, backend, role in _unserved(job, job.trainer):
        if role.cpu_offload:
            terms.append((f"{part.role}_root", backend.left_gathered_mib(job, job.trainer, role), EXACT))
        else:
            terms.append(
                (f"{part.role}_weights", role.parameters * role.master_bytes / role.group / MIB, EXACT)
            )
    return terms


def sent_at_once_mib(job: Job) -> float:
    """The largest weight; or a bucket of smaller ones, where they travel without a buffer of their own."""
    shape, processes = job.model, behaviour_of(job).processes
    largest = shape.largest_tensor_parameters
    if behaviour_of(job).own_parallel_head:  # Megatron keeps each expert apart, and gate and up as one
        largest = max(shape.embedding_parameters, 2 * shape.intermediate_size * shape.hidden_size)
    return max(job.rollout.bucket_mib if processes else 0, largest * 2 / MIB)


def pool_moments(job: Job, floor: Terms, engine: EngineMemory) -> Iterator[Moment]:
    """Where an engine has GPUs to itself: scoring prompts, and receiving the trainer's weights."""
    rollout, behaviour = job.rollout, behaviour_of(job)
    if rollout.prompt_logprobs:
        # `_get_prompt_logprobs_dict`, which the engine's profile leaves out: one request's logits, their
        # fp32 copy and its log-softmax, while that of the request before is still held.
        tokens = min(job.lengths.max_prompt, rollout.max_batched_tokens)
        before = min(tokens, rollout.max_batched_tokens - tokens)
        logits = ("logits", (10 * tokens + 4 * before) * job.model.vocab_size / MIB, EXACT)
        yield Moment(Stage.ROLLOUT, [*floor, *engine.awake, logits])
    if rollout.pool_gpus:
        released = behaviour.releases_cache_for_sync and rollout.sleep and engine.weights is not None
        held = [*engine.asleep, *(engine.weights or ())] if released else engine.awake
        # `nccl_checkpoint_engine.py` alternates two buckets, and a third goes to the engine.
        buckets = ("sync_bucket", 3 * rollout.bucket_mib * behaviour.sync_bucket, EXACT)
        tensor = ("sync_gather", sent_at_once_mib(job), EXACT)
        yield Moment(Stage.WEIGHT_SYNC, [*floor, *held, buckets, tensor])


def resident_moments(
    job: Job, trainer: Trainer, floor: Terms, states: ModelStates, idle: Terms
) -> Iterator[Moment]:
    """Loading each resident, and scoring a step's responses. `idle`: what the rollout's engine then holds."""
    at_start = [*floor, *states.at_start]
    scoring = [*floor, *idle, *(states.at_start if job.schedule.steps == 1 else states.after_update)]
    if states.reference and trainer.reference_model:
        reference = states.reference._replace(cpu_offload=states.reference_on_host)
        yield Moment(Stage.INITIALIZING, [*at_start, *_named("reference", states.backend.loading(reference))])
    for each, engine in _sharing(job, []):
        # It starts before the rollout's engine, and wakes once that sleeps. The floor has it at rest.
        resting = engine.asleep if each.job.rollout.sleep else engine.awake
        woken = [*engine.awake, *((name, -mib, constant) for name, mib, constant in resting)]
        yield Moment(Stage.INITIALIZING, [*at_start, *_named("reward", woken + engine.warm_up)])
        yield Moment(Stage.ROLLOUT, [*scoring, *_named("reward", woken + engine.generating)])
    for part, backend, role in _unserved(job, trainer):
        yield Moment(Stage.INITIALIZING, [*at_start, *_named(part.role, backend.loading(role))])
        yield Moment(
            Stage.ROLLOUT, [*scoring, *_named(part.role, _forward(job, trainer, part, backend, role))]
        )


def _forward(job: Job, trainer: Trainer, part: Resident, backend: TrainerBackend, role: Role) -> Terms:
    trainer = replace(trainer, remove_padding=part.remove_padding)
    lengths = Lengths(1, max(1, part.max_length - 1)) if part.max_length else job.lengths
    own = replace(job, model=part.model, trainer=trainer, lengths=lengths)
    size = part.micro_batch or trainer.batch_size * job.rollout.samples
    batch = fullest_batch(own, trainer.batch_size, size, part.token_budget, part.sequence_parallel)
    cache = part.keeps_cache * batch.tokens * part.model.kv_elements_per_token(1) * role.master_bytes / MIB
    return [
        *backend.forward(own, trainer, role, batch),
        ("kv_cache", cache, EXACT),
        *joint.outputs(job, role, batch),
    ]


def with_sending(job: Job, moments: list[Moment]) -> list[Moment]:
    """Sending to another pool alternates two buckets, of which the weight sync counts one."""
    if not (job.rollout.pool_gpus and behaviour_of(job).sync_bucket):
        return moments
    second = ("sync_bucket", job.rollout.bucket_mib, EXACT)
    return [
        each._replace(terms=[*each.terms, second]) if each.stage is Stage.WEIGHT_SYNC else each
        for each in moments
    ]


def shared_caches(job: Job) -> list[tuple[Served, CacheRoom]]:
    """The KV caches of the other engines on the trainer's GPUs."""
    return [(each, engine.cache) for each, engine in _sharing(job, []) if engine.cache]


def residents_host_mib(job: Job, trainer: Trainer) -> float:
    """For one rank: an engine's weights while it sleeps at level 1, and offloaded shards."""
    pinned = sum(
        role.parameters * role.master_bytes / role.group
        for _, _, role in _unserved(job, trainer)
        if role.cpu_offload
    )
    for each in served(job):
        if each.shares_gpus and (rollout := each.job.rollout).sleep:
            pinned += each.job.model.parameters * ELEMENT_BYTES[rollout.dtype] / rollout.tensor_parallel
    return pinned / MIB * PINNED_ROUNDING


def resident_levers(job: Job) -> Iterator[Lever]:
    """Each engine's own levers, and room for weights that its share does not hold."""
    for each in served(job):
        if each.path == "rollout." and job.rollout.colocated:
            continue  # the two engines have one set of options, which has its levers already
        engine, alone = ENGINES[each.job.rollout.engine], each.job
        if each.path != "rollout.":  # a judge's prompt has a template of unknown length, so leave it room
            alone = replace(alone, lengths=Lengths(alone.lengths.max_prompt, alone.lengths.max_prompt))
        for lever in engine.levers(alone):
            steps = tuple(
                {each.path + path.removeprefix("rollout."): value for path, value in step.items()}
                for step in lever.steps
            )
            yield replace(lever, name=f"{each.name}: {lever.name}", steps=steps)
        if alone.rollout.prompt_logprobs:
            fewer = halvings(alone.rollout.max_batched_tokens, max(1024, alone.rollout.max_num_seqs))
            effect = "prompts are scored in smaller chunks"
            yield ladder(f"{each.name}: batched tokens", each.path + "max_batched_tokens", fewer, 1, effect)
    for index, part in enumerate(job.residents or ()):
        name = "token_budget" if part.token_budget else "micro_batch"
        least = -(-longest_sequence(job.lengths) // part.sequence_parallel) if part.token_budget else 1
        smaller = halvings(getattr(part, name) or 1, least)
        effect = "more, smaller micro-batches; usually slower"
        yield ladder(f"{part.role} micro-batch", f"residents.{index}.{name}", smaller, 0.3, effect)
