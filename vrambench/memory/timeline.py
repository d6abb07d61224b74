"""A job's fullest moments, in the order in which they come."""

from dataclasses import dataclass

from vrambench.catalog.behaviour import verl_behaviour
from vrambench.memory.constants import prior_mib
from vrambench.memory.engine import Engine, build_engine, generation_without_vllm
from vrambench.memory.networks import footprint
from vrambench.memory.residents import Residents, residents_of
from vrambench.memory.step import training_step
from vrambench.memory.sync import sync_moments
from vrambench.memory.terms import EXACT, MIB, Moment, Terms, as_cache
from vrambench.spec import Job, Stage, Trainer

_KERNELS = ("kernels", 1, "trainer_kernels")


@dataclass(frozen=True, slots=True)
class Timeline:
    """`engine` is absent when vLLM does not run on these GPUs."""

    moments: list[Moment]
    engine: Engine | None

    @property
    def cache_has_room(self) -> bool:
        """Whether the KV cache holds one sequence of the greatest length."""
        return self.engine is None or self.engine.context_cache_mib <= self.engine.cache_room_mib


def timeline(job: Job) -> Timeline:
    """The moments of a valid job."""
    floor = _floor(job)
    if job.trainer is None:
        return _generation_alone(job, floor)
    residents = residents_of(job, job.trainer)
    if job.rollout.engine == "vllm" and job.rollout.colocated:
        return _colocated(job, job.trainer, floor, residents)
    return _trainer_alone(job, job.trainer, floor, residents)


def _floor(job: Job) -> Terms:
    """What the GPU holds before any tensor: the driver's reserve, and each process's context."""
    two_processes = job.framework == "verl" and verl_behaviour(job.versions.verl).engine_in_own_process
    both = two_processes and job.trainer is not None and job.rollout.colocated
    return [
        ("driver", job.device.capacity_mib - job.device.usable_mib, EXACT),
        ("other_processes", job.already_used_mib, EXACT),
        ("contexts", 1 if both else 2 / 3, "contexts"),
    ]


def _loading(floor: Terms, residents: Residents) -> list[Moment]:
    """FSDP1 holds the unit that it wraps twice, as the module's tensors and flattened; FSDP2 once.

    Every shard passes through the GPU, whatever is offloaded afterwards (`fsdp2_load_full_state_dict`).
    """
    moments = []
    for learner in filter(None, (residents.actor, residents.critic)):
        network, size = learner.network, footprint(learner.network)
        unit = max(size.root_parameters, network.shape.layer_parameters) * network.master_bytes / MIB
        wrapping: Terms = [("loading", {"fsdp": 2, "fsdp2": 1}.get(network.strategy, 0) * unit, EXACT)]
        if learner.offloaded:
            wrapping += [*learner.offloaded, ("allocator_holes", size.holes_mib, "holes")]
        elif learner.settings.cpu_offload and network.strategy == "fsdp2":
            wrapping.append(("loading", size.weights_mib, EXACT))
        moments.append(Moment(Stage.INITIALIZING, [*floor, *residents.at_start, *wrapping]))
    return moments


def _engine_start(engine: Engine, resident: Terms) -> list[Moment]:
    moments = []
    if engine.behaviour.admission_check:
        asked = [*resident, ("vllm_reservation", engine.budget_mib, EXACT)]
        moments.append(Moment(Stage.INITIALIZING, asked, only_asked=True))
    return [*moments, Moment(Stage.INITIALIZING, [*resident, *engine.awake, *engine.warm_up])]


def _generation_alone(job: Job, floor: Terms) -> Timeline:
    if job.rollout.engine != "vllm":
        weights = ("weights", job.model.parameters * 2 / MIB, EXACT)
        return Timeline([Moment(Stage.ROLLOUT, [*floor, weights, *generation_without_vllm(job, 2)])], None)
    engine = build_engine(job, floor)
    generating = Moment(Stage.ROLLOUT, [*floor, *engine.awake, *engine.generating])
    return Timeline([*_engine_start(engine, floor), generating], engine)


def _trainer_alone(job: Job, trainer: Trainer, floor: Terms, residents: Residents) -> Timeline:
    """The trainer generates with its own model, or sends its weights to a rollout on other GPUs."""
    actor, working = residents.actor, [*floor, _KERNELS]
    moments = _loading(floor, residents)
    if job.rollout.colocated:
        size = footprint(actor.network)
        gathered = ("gathered_weights", size.layer_mib * job.model.layers + size.root_mib, EXACT)
        held = residents.at_start if job.schedule.steps == 1 else residents.after_update
        generating = generation_without_vllm(job, actor.network.stream_bytes)
        moments.append(Moment(Stage.ROLLOUT, [*working, *held, *actor.offloaded, gathered, *generating]))
    moments += [
        Moment(stage, [*working, *terms]) for stage, terms in training_step(job, trainer, residents).moments
    ]
    if not job.rollout.colocated:
        sending = [*working, *residents.after_update, *actor.offloaded]
        syncs = sync_moments(job, trainer, actor.network, first=False)
        moments += [Moment(Stage.WEIGHT_SYNC, [*sending, *terms]) for terms in syncs]
    return Timeline(moments, None)


def _colocated(job: Job, trainer: Trainer, floor: Terms, residents: Residents) -> Timeline:
    actor, at_start = residents.actor, residents.at_start
    verl = verl_behaviour(job.versions.verl if job.framework == "verl" else None)
    beside = [*floor, *at_start, *([] if verl.offloads_at_start else actor.offloaded)]
    engine = build_engine(job, beside)
    step = training_step(job, trainer, residents)
    awake = [*floor, *engine.awake]
    working = [*floor, *engine.asleep] if job.rollout.sleep else awake
    # verl's own copies of vLLM allocate their cache as they generate.
    in_parts = engine.behaviour.budget == "free" or (
        verl.wakes_weights_first and engine.behaviour.wakes_in_parts
    )
    receiving = [*working, *engine.weights] if job.rollout.sleep and in_parts else awake
    stays_on_host = trainer.strategy == "fsdp2" and not (verl.stages_fsdp2_for_sync or trainer.lora_rank)
    staged = [] if stays_on_host else actor.offloaded
    generating = [*engine.generating, *([] if verl.offloads_for_rollout else actor.offloaded)]

    moments = [*_loading(floor, residents), *_engine_start(engine, beside)]
    moments += [
        Moment(Stage.INITIALIZING, [*receiving, *at_start, *staged, *terms])
        for terms in sync_moments(job, trainer, actor.network, first=True)
    ]
    moments.append(Moment(Stage.ROLLOUT, [*awake, *at_start, *generating]))
    moments += [Moment(stage, [*working, _KERNELS, *terms]) for stage, terms in step.moments]

    # From here on the optimizer's state exists, so a wake-up can fail although the start passed.
    if job.rollout.sleep and not verl.empties_cache_before_waking and not trainer.param_offload:
        held = [*working, _KERNELS, *residents.after_update]
        # The trainer's cache cannot outgrow the GPU, but another process cannot reclaim it.
        room = job.device.capacity_mib - prior_mib(held)
        cached = ("trainer_cache", max(0.0, min(step.cached_mib, room)), EXACT)
        moments.append(Moment(Stage.WEIGHT_SYNC, [*held, cached, *engine.weights]))
    trained = [_KERNELS, *residents.after_update, *step.kept]
    not_returned = [("trainer_cache", mib, "shards_kept") for _, mib, _ in actor.offloaded]
    sending = [*receiving, *trained, *as_cache(not_returned), *staged]
    moments += [
        Moment(Stage.WEIGHT_SYNC, sending + terms)
        for terms in sync_moments(job, trainer, actor.network, first=False)
    ]
    woken = [*awake, *trained, *not_returned]
    moments.append(Moment(Stage.WEIGHT_SYNC, woken))
    if job.schedule.steps != 1:
        moments.append(Moment(Stage.ROLLOUT, woken + generating))
    if job.schedule.validation:
        moments.append(Moment(Stage.VALIDATION, woken + engine.validating))
    return Timeline(moments, engine)
