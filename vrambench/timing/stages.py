"""The seconds of each stage of a step. It knows stages, and no library."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.engines.base import engine_of
from vrambench.memory.processes import with_actors_settings
from vrambench.memory.residents import served
from vrambench.memory.roles import Role
from vrambench.memory.states import Roles, roles_of
from vrambench.memory.terms import ELEMENT_BYTES
from vrambench.memory.timeline import timeline
from vrambench.memory.trainers import TRAINERS
from vrambench.spec import Job, Stage, Trainer
from vrambench.spec.device import Speed
from vrambench.timing.constants import TimeConstants
from vrambench.timing.hardware import LARGEST_NODE, Hardware, hardware_of
from vrambench.timing.lengths import BatchLengths, step_lengths
from vrambench.timing.passes import Network, Pass, network_of, pass_s
from vrambench.timing.rollout import Generation, batched_generation, padded_generation, prefill_s
from vrambench.timing.sync import sleep_s, sync_s
from vrambench.timing.work import work_of


class Timed(NamedTuple):
    """A step, before anything is said of how sure that is."""

    stages: dict[Stage, float]
    generation: Generation
    tokens: float


def sequences_of(job: Job) -> int:
    """A step's responses. A job that only generates is taken to fill each engine once."""
    rollout = job.rollout
    if job.trainer:
        return job.trainer.batch_size * rollout.samples
    return rollout.max_num_seqs * max(1, job.gpus // (rollout.tensor_parallel * rollout.pipeline_parallel))


def pool_gpus(job: Job) -> int:
    """The GPUs that only generate. A server of unknown size is taken to be one engine."""
    rollout = job.rollout
    if rollout.colocated or job.trainer is None:
        return (job.trainer and rollout.pool_gpus) or 0
    return rollout.pool_gpus or rollout.tensor_parallel * rollout.pipeline_parallel * rollout.data_parallel


def cache_room_mib(job: Job) -> float:
    """The KV cache on each of the GPUs that generate."""
    if engine_of(job).shares_weights:
        return math.inf
    if job.trainer and not job.rollout.colocated:
        return _pool_room_mib(served(job.changed({"rollout.pool_gpus": pool_gpus(job)}))[0].job)
    cache = timeline(job).cache
    return cache.room_mib if cache else math.inf


@lru_cache(maxsize=256)
def _pool_room_mib(pool: Job) -> float:
    return cache_room_mib(pool)


def overlaps(job: Job) -> bool:
    """Whether the next batch is generated while this one trains."""
    rollout = job.rollout
    return not rollout.colocated and (rollout.overlapped or behaviour_of(job).overlaps_rollout)


def rounds_of(trainer: Trainer) -> int:
    """The optimizer's steps for one batch."""
    return math.ceil(trainer.batch_size / (trainer.mini_batch_size or trainer.batch_size)) * (
        trainer.epochs or 1
    )


def timed_stages(job: Job, speed: Speed, cache_mib: float, known: TimeConstants) -> Timed:
    """Falling asleep belongs to the rollout and waking to the weight sync, as in verl's timers."""
    trainer, sequences = job.trainer and with_actors_settings(job.trainer), sequences_of(job)
    lengths, gpu = step_lengths(job.lengths, sequences), hardware_of(job, speed, known)
    roles = roles_of(job, trainer) if trainer else None
    if shares := engine_of(job).shares_weights:
        generation = padded_generation(job, roles and roles.actor, sequences, lengths, gpu, known)
    else:
        pool = pool_gpus(job)
        gpus = pool + (job.gpus if job.rollout.colocated or not pool else 0)
        there = gpu if job.rollout.colocated else gpu._replace(node=LARGEST_NODE)
        generation = batched_generation(job, sequences, gpus, lengths, cache_mib, there, known)
    rollout_s, tokens = generation.seconds, sequences * lengths.sequence
    if trainer is None or roles is None:
        return Timed({Stage.ROLLOUT: rollout_s}, generation, tokens)

    backend = TRAINERS[trainer.strategy]
    actor = network_of(backend, roles.actor)
    stages = _passes(job, trainer, roles, actor, lengths, gpu, known)
    if shares:
        rollout_s += gpu.ring_s(actor.gathered, actor.role.group)
    else:
        asleep_s, waking_s = sleep_s(job, gpu, known)
        rollout_s = _beyond(rollout_s, sum(stages.values())) if overlaps(job) else rollout_s
        rollout_s += asleep_s + known.dispatch_s
        stages[Stage.WEIGHT_SYNC] = waking_s + sync_s(job, backend, actor, gpu, known)
    if job.residents:
        rollout_s += _scoring_s(job, trainer, lengths, gpu, known)
    if job.schedule.steps == 1:
        rollout_s += known.first_step_s
        stages[next(iter(stages))] += known.first_step_s
        stages[Stage.ACTOR_UPDATE] += known.first_update_s
    return Timed({Stage.ROLLOUT: rollout_s} | stages, generation, tokens)


def _beyond(seconds: float, beside_s: float) -> float:
    """What is left to wait for, of work on other GPUs that runs beside the trainer's."""
    return math.hypot(seconds, beside_s) - beside_s


def _passes(
    job: Job,
    trainer: Trainer,
    roles: Roles,
    actor: Network,
    lengths: BatchLengths,
    gpu: Hardware,
    known: TimeConstants,
) -> dict[Stage, float]:
    backend, behaviour, rounds = TRAINERS[trainer.strategy], behaviour_of(job), rounds_of(trainer)

    def other_s(name: str, role: Role, how: Pass, beside_s: float) -> float:
        pool = next((each for each in trainer.apart or () if name in each.roles), None)
        there = replace(job, gpus=pool.gpus, nodes=pool.nodes) if pool else job
        network = network_of(backend, role._replace(group=pool.gpus) if pool else role)
        seconds = pass_s(there, trainer, network, how, lengths, gpu, known)
        return _beyond(seconds, beside_s) if pool else seconds

    update = Pass(
        trainer.micro_batch, trainer.token_budget, trainer.sequence_parallel, trainer.remove_padding
    )
    old = _sized(update, trainer.logprob_micro_batch, trainer.logprob_token_budget)
    learning = update._replace(updates=rounds, entropy=trainer.entropy_in_update)
    update_s = pass_s(job, trainer, actor, learning, lengths, gpu, known)
    stages, old_s = {}, 0.0
    # With one update, its own forward pass can give the old log-probabilities.
    if rounds > 1 or not (behaviour.reuses_logprobs or engine_of(job).shares_weights):
        old_s = pass_s(job, trainer, actor, old._replace(entropy=True), lengths, gpu, known)
        stages[Stage.OLD_LOGPROB] = old_s
    if trainer.reference:
        how = _sized(old, trainer.reference_micro_batch, trainer.reference_token_budget)
        if roles.reference:
            swapped = bool(behaviour.processes and behaviour.processes.swaps_reference)
            how = how._replace(on_host=swapped or backend.reference_on_host(job, trainer))
            stages[Stage.REFERENCE_LOGPROB] = other_s("reference", roles.reference, how, old_s)
        else:
            how = how._replace(adapters_off=True)
            stages[Stage.REFERENCE_LOGPROB] = pass_s(job, trainer, actor, how, lengths, gpu, known)
    if roles.critic and (part := trainer.critic):
        how = Pass(part.micro_batch, part.token_budget, part.sequence_parallel, trainer.remove_padding)
        values = _sized(how, part.forward_micro_batch, part.forward_token_budget)
        stages[Stage.CRITIC_VALUES] = other_s("critic", roles.critic, values, old_s)
        stages[Stage.CRITIC_UPDATE] = other_s("critic", roles.critic, how._replace(updates=rounds), update_s)
    stages[Stage.ACTOR_UPDATE] = update_s
    return stages


def _sized(fallback: Pass, micro_batch: int | None, budget: int | None) -> Pass:
    if micro_batch is None and budget is None:
        return fallback
    return Pass(micro_batch or 1, budget, fallback.sequence_parallel, fallback.packed)


def _scoring_s(
    job: Job, trainer: Trainer, lengths: BatchLengths, gpu: Hardware, known: TimeConstants
) -> float:
    """Reward models and teachers read every sequence once, after the rollout."""
    seconds, sequences = 0.0, sequences_of(job)
    for each in served(job):
        if each.path != "rollout.":
            alone, ways = each.job, each.job.rollout.tensor_parallel
            tokens = math.ceil(sequences * ways / alone.gpus) * lengths.sequence
            seconds += prefill_s(alone, work_of(alone.model), tokens, lengths.weighted, ways, gpu, known)
            seconds += sum(sleep_s(alone, gpu, known)) * each.shares_gpus
    for part in job.residents or ():
        if not part.serving:
            whole, element = part.placement == "whole", ELEMENT_BYTES[part.dtype]
            role = Role(
                part.model, 1 if whole else job.gpus, element, element, value_head=True, trained=False
            )
            network = network_of(TRAINERS["ddp" if whole else trainer.strategy], role)
            how = Pass(part.micro_batch or sequences, part.token_budget, part.sequence_parallel)
            if behaviour_of(job).processes:  # it takes the micro-batches of the other passes
                how = _sized(
                    how, trainer.logprob_micro_batch or trainer.micro_batch, trainer.logprob_token_budget
                )
            how = how._replace(on_host=part.placement == "host", packed=part.remove_padding)
            seconds += pass_s(job, trainer, network, how, lengths, gpu, known)
    return seconds
