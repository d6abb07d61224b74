"""The seconds of each stage of a step. It knows stages, and no library."""

import math
from functools import lru_cache
from typing import NamedTuple

from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.engines import ENGINES
from vrambench.memory.residents import served
from vrambench.memory.roles import Role
from vrambench.memory.states import roles_of
from vrambench.memory.terms import ELEMENT_BYTES
from vrambench.memory.timeline import timeline
from vrambench.memory.trainers import TRAINERS
from vrambench.spec import Job, Stage, Trainer
from vrambench.spec.device import Speed
from vrambench.timing.constants import TimeConstants
from vrambench.timing.hardware import LARGEST_NODE, Hardware, hardware_of
from vrambench.timing.lengths import StepLengths, step_lengths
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
    if ENGINES[job.rollout.engine].shares_weights:
        return math.inf
    if job.trainer and not job.rollout.colocated:
        return _pool_room_mib(served(job.changed({"rollout.pool_gpus": pool_gpus(job)}))[0].job)
    cache = timeline(job).cache
    return cache.room_mib if cache else math.inf


@lru_cache(maxsize=256)
def _pool_room_mib(pool: Job) -> float:
    return cache_room_mib(pool)


def timed_stages(job: Job, speed: Speed, cache_mib: float, known: TimeConstants) -> Timed:
    """Falling asleep belongs to the rollout and waking to the weight sync, as in verl's timers."""
    trainer, sequences = job.trainer, sequences_of(job)
    lengths, gpu = step_lengths(job.lengths, sequences), hardware_of(job, speed, known)
    roles = roles_of(job, trainer) if trainer else None
    if shares := ENGINES[job.rollout.engine].shares_weights:
        generation = padded_generation(job, roles and roles.actor, sequences, lengths, gpu, known)
    else:
        pool = pool_gpus(job)
        gpus = pool + (job.gpus if job.rollout.colocated or not pool else 0)
        there = gpu if job.rollout.colocated else gpu._replace(node=LARGEST_NODE)
        generation = batched_generation(job, sequences, gpus, lengths, cache_mib, there, known)
    stages = {Stage.ROLLOUT: generation.seconds}
    if trainer is None or roles is None:
        return Timed(stages, generation, sequences * lengths.sequence)

    backend = TRAINERS[trainer.strategy]
    actor = network_of(backend, roles.actor)

    def run(network: Network, how: Pass) -> float:
        return pass_s(job, trainer, network, how, lengths, gpu, known)

    rounds = math.ceil(trainer.batch_size / (trainer.mini_batch_size or trainer.batch_size))
    update = Pass(
        trainer.micro_batch, trainer.token_budget, trainer.sequence_parallel, packed=trainer.remove_padding
    )
    old = _sized(update, trainer.logprob_micro_batch, trainer.logprob_token_budget)
    # A model that generates for itself and steps once has the old log-probabilities in its update.
    if not shares or rounds > 1:
        stages[Stage.OLD_LOGPROB] = run(actor, old._replace(entropy=True))
    if trainer.reference:
        how = _sized(old, trainer.reference_micro_batch, trainer.reference_token_budget)
        stages[Stage.REFERENCE_LOGPROB] = (
            run(
                network_of(backend, roles.reference),
                how._replace(on_host=backend.reference_on_host(job, trainer)),
            )
            if roles.reference
            else run(actor, how._replace(adapters_off=True))
        )
    if roles.critic and (part := trainer.critic):
        critic = network_of(backend, roles.critic)
        how = Pass(part.micro_batch, part.token_budget, part.sequence_parallel, packed=trainer.remove_padding)
        stages[Stage.CRITIC_VALUES] = run(
            critic, _sized(how, part.forward_micro_batch, part.forward_token_budget)
        )
        stages[Stage.CRITIC_UPDATE] = run(critic, how._replace(mini_batches=rounds))
    stages[Stage.ACTOR_UPDATE] = run(
        actor, update._replace(mini_batches=rounds, entropy=trainer.entropy_in_update)
    )

    if shares:
        stages[Stage.ROLLOUT] += gpu.ring_s(actor.gathered, actor.role.group)
    else:
        asleep_s, waking_s = sleep_s(job, gpu, known)
        if not job.rollout.colocated and behaviour_of(job).overlaps_rollout:
            # The trainer waits only for what its own passes do not hide.
            training_s = sum(stages.values()) - generation.seconds
            stages[Stage.ROLLOUT] = math.hypot(generation.seconds, training_s) - training_s
        stages[Stage.ROLLOUT] += asleep_s + known.dispatch_s
        stages[Stage.WEIGHT_SYNC] = waking_s + sync_s(job, backend, actor, gpu, known)
    if job.residents:
        stages[Stage.ROLLOUT] += _scoring_s(job, trainer, lengths, gpu, known)
    if job.schedule.steps == 1:
        for stage in list(stages)[:2]:  # the engine's kernels, then the trainer's
            stages[stage] += known.first_step_s
        stages[Stage.ACTOR_UPDATE] += known.first_update_s
    return Timed(stages, generation, sequences * lengths.sequence)


def _sized(fallback: Pass, micro_batch: int | None, budget: int | None) -> Pass:
    if micro_batch is None and budget is None:
        return fallback
    return Pass(micro_batch or 1, budget, fallback.sequence_parallel, packed=fallback.packed)


def _scoring_s(
    job: Job, trainer: Trainer, lengths: StepLengths, gpu: Hardware, known: TimeConstants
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
            how = how._replace(on_host=part.placement == "host", packed=part.remove_padding)
            seconds += pass_s(job, trainer, network, how, lengths, gpu, known)
    return seconds
