"""A job whose models each have a process of their own, on the actor's GPUs or on others.

The engine starts first, on empty GPUs. The processes of one GPU then take turns, and each empties its cache
after its turn. From OpenRLHF's `cli/train_ppo_ray.py` and `trainer/ppo_trainer.py` (0.6 to 0.11), and slime's
`train.py` and `backends/megatron_utils/actor.py` (0.2 to 0.3).
"""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import NamedTuple

from vrambench.memory.behaviour import Processes, behaviour_of
from vrambench.memory.engines import ENGINES, EngineMemory
from vrambench.memory.residents import sent_at_once_mib, served
from vrambench.memory.roles import Batch, Role
from vrambench.memory.routing import replayed
from vrambench.memory.states import ModelStates, RoleStates, model_states
from vrambench.memory.terms import CACHE, EXACT, MIB, PINNED_ROUNDING, Moment, Terms
from vrambench.memory.tokens import fullest_batch
from vrambench.memory.trainers.pipeline import layer_shares
from vrambench.memory.weights import quantizing
from vrambench.spec import Critic, Job, ModelShape, Stage, Trainer
from vrambench.spec.job import RolePool

ROLES = ("actor", "reference", "critic", "reward")
_CONTEXT = ("contexts", 2 / 3, "contexts")  # of one process, with its communicators
_KERNELS = ("kernels", 1, "trainer_kernels")
_SHARED = tuple({each.name for each in fields(Critic)} & {each.name for each in fields(Trainer)} - {"model"})


class _Process(NamedTuple):
    idle: Terms  # while another has its turn
    turns: list[tuple[Stage, Terms]]  # all that it holds at the fullest moments of its own
    host_mib: float


def with_actors_settings(trainer: Trainer) -> Trainer:
    """The trainer, with its own settings written into a critic that is `like_actor`."""
    if not (trainer.critic and trainer.critic.like_actor):
        return trainer
    critic = replace(
        trainer.critic,
        forward_micro_batch=trainer.logprob_micro_batch,
        forward_token_budget=trainer.logprob_token_budget,
        **{name: getattr(trainer, name) for name in _SHARED},
    )
    return replace(trainer, critic=critic)


def roles_here(job: Job, trainer: Trainer) -> tuple[str, ...]:
    """The job's models that are on these GPUs."""
    has = {"actor": True, "reference": trainer.reference, "critic": trainer.critic, "reward": job.residents}
    away = {role for pool in trainer.apart or () for role in pool.roles}
    return tuple(role for role in ROLES if has[role] and role not in away)


def other_pools(job: Job) -> dict[str, Job]:
    """By name, each further set of GPUs as a job of its own."""
    pools = {each.name: each.job for each in served(job) if not each.shares_gpus}
    trainer = job.trainer
    if not (trainer and trainer.apart and "actor" in roles_here(job, trainer)):
        return pools
    every = (RolePool(roles_here(job, trainer), job.gpus, job.nodes), *trainer.apart)
    for pool in trainer.apart:
        pools[" and ".join(pool.roles)] = replace(
            job,
            model=_shape(job, trainer, pool.roles[0]),
            gpus=pool.gpus,
            nodes=pool.nodes,
            trainer=replace(trainer, apart=tuple(each for each in every if each is not pool)),
            rollout=replace(job.rollout, colocated=False, pool_gpus=None),
            host_memory_mib=None,
            unmodelled=(),
            uncounted_savings=(),
        )
    return pools


def _shape(job: Job, trainer: Trainer, role: str) -> ModelShape:
    if role == "reward" and job.residents:
        return job.residents[0].model
    return (trainer.critic.model if role == "critic" and trainer.critic else None) or job.model


def process_moments(
    job: Job, trainer: Trainer, floor: Terms, pipeline_stage: int
) -> tuple[list[Moment], EngineMemory | None, ModelStates, float]:
    """The moments of one GPU, its engine, the model states, and the most that a turn leaves in the cache.

    `floor` has no process's context.
    """
    trainer = with_actors_settings(trainer)
    states, behaviour = model_states(job, trainer, pipeline_stage), _behaviour(job)
    processes = dict(_processes(job, trainer, states))
    engine, moments, resting = None, list[Moment](), floor
    if job.rollout.colocated:
        floor = [*floor, _CONTEXT]
        engine = ENGINES[job.rollout.engine].memory(job, floor)
        moments = engine.start(floor)
        resting = [*floor, *(engine.asleep if job.rollout.sleep else engine.awake)]
    contexts = [_CONTEXT, _KERNELS] * len(processes)

    def beside(*working: str) -> Terms:
        idle = (each.idle for name, each in processes.items() if name not in working)
        return [*contexts, *(term for terms in idle for term in terms)]

    margin = ("memory_saver_margin", behaviour.margin_mib * trainer.sleeps, EXACT)
    for name, each in processes.items():
        moments += [Moment(stage, [*resting, *beside(name), margin, *terms]) for stage, terms in each.turns]
    if behaviour.updates_together and not trainer.sleeps and {"actor", "critic"} <= processes.keys():
        both = [term for name in ("actor", "critic") for term in _fullest(processes[name])]
        moments.append(Moment(Stage.ACTOR_UPDATE, [*resting, *beside("actor", "critic"), *both]))
    if "actor" in processes:
        sent = [
            *beside(),
            ("sync_gather", behaviour.sync_copies * sent_at_once_mib(job), EXACT),
            *quantizing(job),
        ]
        receiving = resting
        if engine and job.rollout.sleep:
            receiving = [*floor, *engine.awake] if engine.weights is None else [*resting, *engine.weights]
        first = [Stage.INITIALIZING] if behaviour.syncs_at_start else []
        moments += [Moment(stage, [*receiving, *sent]) for stage in (*first, Stage.WEIGHT_SYNC)]
    if engine:
        awake = [*floor, *engine.awake, *beside()]
        moments.append(Moment(Stage.ROLLOUT, [*awake, *engine.generating]))
        if job.schedule.validation:
            moments.append(Moment(Stage.VALIDATION, [*awake, *engine.validating]))
    order = list(Stage)
    cached = max((_mib(_fullest(each)) - _mib(each.turns[0][1]) for each in processes.values()), default=0)
    return sorted(moments, key=lambda moment: order.index(moment.stage)), engine, states, cached


def processes_host_mib(job: Job, trainer: Trainer, states: ModelStates) -> float:
    """What the processes of one GPU keep on the host."""
    each = [process for _, process in _processes(job, with_actors_settings(trainer), states)]
    return (
        sum(process.host_mib for process in each) + (len(each) - 1) * behaviour_of(job).host_mib_per_gpu / 2
    )


def _behaviour(job: Job) -> Processes:
    return behaviour_of(job).processes or Processes()


def _mib(terms: Terms) -> float:
    return sum(mib for name, mib, _ in terms if name != CACHE)


def _fullest(process: _Process) -> Terms:
    return max((terms for _, terms in process.turns), key=_mib)


def _forward_batch(job: Job, trainer: Trainer) -> Batch:
    """All the passes without gradients get the same micro-batches."""
    size = trainer.logprob_micro_batch or trainer.micro_batch
    budget = trainer.logprob_token_budget or (None if trainer.logprob_micro_batch else trainer.token_budget)
    return fullest_batch(job, trainer.batch_size, size, budget, trainer.sequence_parallel)


def _processes(job: Job, trainer: Trainer, states: ModelStates) -> Iterator[tuple[str, _Process]]:
    here, batch = roles_here(job, trainer), _forward_batch(job, trainer)
    swapped = "reference" in here and _behaviour(job).swaps_reference
    frozen = states.actor.role._replace(trained=False, lora_rank=0, base=None, optimizer_offload=False)
    if "actor" in here:
        passes = [Stage.OLD_LOGPROB, *([Stage.REFERENCE_LOGPROB] if swapped else [])]
        yield "actor", _trained(job, trainer, states, states.actor, batch, passes)
    if "reference" in here and not swapped:
        role = frozen._replace(cpu_offload=trainer.reference_param_offload)
        yield "reference", _frozen(job, trainer, states, role, batch)
    if "critic" in here and states.critic:
        yield "critic", _trained(job, trainer, states, states.critic, batch, [Stage.CRITIC_VALUES])
    for part in (job.residents or ()) if "reward" in here else ():
        role = frozen._replace(shape=part.model, value_head=True, cpu_offload=part.placement == "host")
        yield "reward", _frozen(job, trainer, states, role, batch)


def _frozen(job: Job, trainer: Trainer, states: ModelStates, role: Role, batch: Batch) -> _Process:
    """Only sharded weights can wait on the host."""
    name, stage = ("reward", Stage.ROLLOUT) if role.value_head else ("reference", Stage.REFERENCE_LOGPROB)
    backend = states.backend
    weights, offloaded = backend.footprint(role).weights_mib, role.cpu_offload and backend.sharded
    held: Terms = [] if offloaded else [(f"{name}_weights", weights, EXACT)]
    turn = [*held, *backend.forward(job, trainer, role, batch)]
    return _Process(held, [(stage, turn)], offloaded * weights * PINNED_ROUNDING)


def _trained(
    job: Job, trainer: Trainer, states: ModelStates, own: RoleStates, batch: Batch, passes: list[Stage]
) -> _Process:
    backend, role, behaviour = states.backend, own.role, _behaviour(job)
    stage = Stage.CRITIC_UPDATE if role.value_head else Stage.ACTOR_UPDATE
    idle = scoring = awake = [*own.weights, *own.optimizer, *own.buffers]
    size, host = backend.footprint(role), backend.host_mib(role)
    if trainer.sleeps and behaviour.sleeps_whole:
        # The memory saver copies all but the gradients, and the weights where they have a backup already.
        idle = []
        host += _mib(awake) - size.gradients_mib - size.weights_mib * (not role.value_head)
    elif trainer.sleeps and not role.optimizer_offload:
        idle = scoring = own.weights
        host += (size.optimizer_mib + size.gradients_mib) * PINNED_ROUNDING
    if behaviour.swaps_reference and not role.value_head:
        host += (1 + trainer.reference + trainer.weight_backups) * size.weights_mib * PINNED_ROUNDING

    added = [*backend.forward(job, trainer, role, batch), *replayed(job, batch.tokens)]
    added += _rounded_experts(role, saved=False)
    turns = [(Stage.INITIALIZING, awake), *((each, [*scoring, *added]) for each in passes)]
    prompts = min(trainer.mini_batch_size or trainer.batch_size, trainer.batch_size)
    batch = fullest_batch(job, prompts, trainer.micro_batch, trainer.token_budget, trainer.sequence_parallel)
    resident = [*own.weights, *replayed(job, batch.tokens), *_rounded_experts(role, saved=True)]
    turns += [
        (stage, [*resident, *terms])
        for terms in backend.update(job, trainer, role, own.update_batch(batch), warm=True)
    ]
    if job.schedule.checkpoint and not role.value_head:
        turns.append((Stage.CHECKPOINT, [*scoring, ("sync_gather", sent_at_once_mib(job), EXACT)]))
    return _Process(idle, turns, host)


def _rounded_experts(role: Role, *, saved: bool) -> Terms:
    """slime's patch of `TEGroupedLinear` copies a layer's experts, and autograd saves the copies."""
    if not (dims := role.megatron) or not dims.rounds_experts:
        return []
    layers = 1.0
    if saved:  # of every micro-batch in flight, which come to no more than the model's layers
        recomputed = role.gradient_checkpointing and not dims.recompute_block
        layers = dims.recompute_layers if recomputed else role.shape.layers
    experts = max(kind.experts for kind in layer_shares(role.shape, dims))
    return [("rounded_weights", 2 * layers * experts / MIB, EXACT)]
