"""A job's fullest moments, in the order in which they come. It knows stages, and no library."""

from dataclasses import dataclass, replace

from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.constants import bare_context_mib, prior_mib
from vrambench.memory.engines.base import CacheRoom, EngineMemory, engine_of
from vrambench.memory.handover import exports, offloaded_for_rollout, reloaded_copies, staged_for_sync
from vrambench.memory.processes import process_moments
from vrambench.memory.residents import (
    lasting_terms,
    pool_moments,
    resident_moments,
    shared_caches,
    with_sending,
)
from vrambench.memory.states import ModelStates, model_states
from vrambench.memory.step import training_step
from vrambench.memory.terms import EXACT, Moment, Terms, as_cache
from vrambench.memory.trainers import TRAINERS
from vrambench.spec import Job, Stage, Trainer

_KERNELS = ("kernels", 1, "trainer_kernels")


@dataclass(frozen=True, slots=True)
class Timeline:
    """`engine` is absent unless one runs on these GPUs with weights of its own."""

    moments: list[Moment]
    engine: EngineMemory | None = None
    states: ModelStates | None = None
    cached_mib: float = 0  # what the trainer's allocator may hold beside its model states
    others_have_room: bool = True  # in the KV caches of the other engines on these GPUs

    @property
    def cache(self) -> CacheRoom | None:
        return self.engine.cache if self.engine else None

    @property
    def cache_has_room(self) -> bool:
        """Whether the KV cache holds one sequence of the greatest length."""
        return self.others_have_room and (self.cache is None or self.cache.needed_mib <= self.cache.room_mib)


def timeline(job: Job) -> Timeline:
    """The moments of a valid job, on each pipeline stage that may be the fullest."""
    trainer = job.trainer
    stages = TRAINERS[trainer.strategy].fullest_stages(job, trainer) if trainer else [0]
    lines = [stage_timeline(job, stage) for stage in stages]
    if len(lines) == 1:
        return lines[0]
    # The engine takes the least room that any of its ranks has, and the host's share is the largest stage's.
    return replace(
        min(lines, key=lambda line: line.cache.room_mib if line.cache else 0),
        moments=[moment for same in zip(*(line.moments for line in lines), strict=True) for moment in same],
        states=max((line.states for line in lines if line.states), key=_weights_mib),
        cached_mib=max(line.cached_mib for line in lines),
    )


def _weights_mib(states: ModelStates) -> float:
    return states.backend.footprint(states.actor.role).weights_mib


def stage_timeline(job: Job, pipeline_stage: int) -> Timeline:
    """The moments on the GPUs of one pipeline stage."""
    if job.trainer and behaviour_of(job).processes:
        bare = [term for term in _floor(job) if term[0] != "contexts"]
        return Timeline(*process_moments(job, job.trainer, bare, pipeline_stage))
    floor, engine = _floor(job) + lasting_terms(job), engine_of(job)
    if job.trainer is None:
        memory = engine.memory(job, floor)
        generating = Moment(Stage.ROLLOUT, [*floor, *memory.awake, *memory.generating])
        if engine.shares_weights:
            return Timeline([generating])
        return Timeline([*memory.start(floor), generating, *pool_moments(job, floor, memory)], memory)
    states = model_states(job, job.trainer, pipeline_stage)
    build = _colocated if job.rollout.colocated and not engine.shares_weights else _trainer_alone
    line = build(job, job.trainer, floor, states)
    if not (job.residents or job.rollout.pool_gpus or job.trainer.reference_model):
        return line
    idle = (line.engine.asleep if job.rollout.sleep else line.engine.awake) if line.engine else []
    others = resident_moments(job, job.trainer, floor, states, [*idle, _KERNELS])
    return replace(
        line,
        moments=sorted(
            [*with_sending(job, line.moments), *others], key=lambda each: each.stage is not Stage.INITIALIZING
        ),
        others_have_room=all(cache.needed_mib <= cache.room_mib for _, cache in shared_caches(job)),
    )


def _floor(job: Job) -> Terms:
    """What the GPU holds before any tensor: the driver's reserve, and each process's context."""
    both = behaviour_of(job).engine_in_own_process and job.trainer is not None and job.rollout.colocated
    return [
        ("driver", job.device.capacity_mib - job.device.usable_mib, EXACT),
        ("other_processes", job.already_used_mib, EXACT),
        ("contexts", bare_context_mib(job.device), EXACT)
        if behaviour_of(job).bare_on_one_gpu and job.gpus == 1
        else ("contexts", 1 if both else 2 / 3, "contexts"),
    ]


def _loading(floor: Terms, states: ModelStates) -> list[Moment]:
    moments = []
    for each in filter(None, (states.actor, states.critic)):
        building = [*floor, *states.at_start, *states.backend.loading(each.role)]
        if each.offloaded:
            gaps = states.backend.footprint(each.role).fragmentation_mib
            building += [*each.offloaded, ("allocator_holes", gaps, "holes")]
        moments.append(Moment(Stage.INITIALIZING, building))
    return moments


def _earlier(job: Job, trainer: Trainer, beside: Terms, states: ModelStates) -> list[Moment]:
    passes = states.backend.earlier_training(job, trainer, states.actor.role)
    return [Moment(Stage.INITIALIZING, [*beside, _KERNELS, *states.at_start, *terms]) for terms in passes]


def _trainer_alone(job: Job, trainer: Trainer, floor: Terms, states: ModelStates) -> Timeline:
    """The trainer generates with its own model, or sends its weights to a rollout on other GPUs."""
    backend, actor, working = states.backend, states.actor, [*floor, _KERNELS]
    moments, step = _loading(floor, states), training_step(job, trainer, states)
    moments += _earlier(job, trainer, floor, states)
    if job.rollout.colocated:
        whole = backend.layer_mib(actor.role) * job.model.layers + backend.root_mib(actor.role)
        held = [*working, *(states.at_start if job.schedule.steps == 1 else states.after_update)]
        held += [*actor.offloaded, ("gathered_weights", whole, EXACT)]
        moments.append(Moment(Stage.ROLLOUT, held + engine_of(job).memory(job, held).generating))
    moments += [Moment(stage, working + terms) for stage, terms in step.moments]
    if not job.rollout.colocated:
        sending = [*working, *states.after_update, *actor.offloaded]
        sent = exports(job, trainer, states, first=False)
        moments += [Moment(Stage.WEIGHT_SYNC, sending + terms) for terms in sent]
    return Timeline(moments, None, states, step.cached_mib)


def _colocated(job: Job, trainer: Trainer, floor: Terms, states: ModelStates) -> Timeline:
    actor, at_start, behaviour = states.actor, states.at_start, behaviour_of(job)
    away = offloaded_for_rollout(job, states, first=True)
    beside = [*floor, *at_start, *away, *([] if behaviour.offloads_at_start else actor.offloaded)]
    engine, step = engine_of(job).memory(job, beside), training_step(job, trainer, states)
    awake = receiving = [*floor, *engine.awake]
    working = [*floor, *engine.asleep] if job.rollout.sleep else awake
    if job.rollout.sleep and engine.weights is not None:
        receiving = [*working, *engine.weights]
    staged = staged_for_sync(job, states)
    generating = [*engine.generating, *([] if behaviour.offloads_for_rollout else actor.offloaded)]

    moments = [*_loading(floor, states), *engine.start(beside), *_earlier(job, trainer, awake, states)]
    moments += [
        Moment(Stage.INITIALIZING, [*receiving, *at_start, *staged, *terms])
        for terms in exports(job, trainer, states, first=True)
    ]
    moments.append(Moment(Stage.ROLLOUT, [*awake, *at_start, *away, *generating]))
    training = [*working, _KERNELS, *reloaded_copies(job, states)]
    moments += [Moment(stage, [*training, *terms]) for stage, terms in step.moments]

    # From here on the optimizer's state exists, so a wake-up can fail although the start passed.
    if job.rollout.sleep and not behaviour.empties_cache_before_waking and not trainer.param_offload:
        held = [_KERNELS, *states.after_update]
        # The trainer's cache cannot outgrow the GPU, but another process cannot reclaim it.
        room = job.device.capacity_mib - prior_mib(working + held)
        cached = ("trainer_cache", max(0.0, min(step.cached_mib, room)), EXACT)
        moments.append(Moment(Stage.WEIGHT_SYNC, [*receiving, *held, cached]))
    trained = [_KERNELS, *states.after_update, *step.kept]
    not_returned = [("trainer_cache", mib, "shards_kept") for _, mib, _ in actor.offloaded]
    sending = [*receiving, *trained, *as_cache(not_returned), *staged]
    moments += [
        Moment(Stage.WEIGHT_SYNC, sending + terms) for terms in exports(job, trainer, states, first=False)
    ]
    woken = [*awake, *trained, *not_returned, *offloaded_for_rollout(job, states)]
    moments.append(Moment(Stage.WEIGHT_SYNC, woken))
    if job.schedule.steps != 1:
        moments.append(Moment(Stage.ROLLOUT, woken + generating))
    if job.schedule.validation:
        moments.append(Moment(Stage.VALIDATION, woken + engine.validating))
    return Timeline(moments, engine, states, step.cached_mib)
