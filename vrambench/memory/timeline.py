"""A job's fullest moments, in the order in which they come."""

from dataclasses import dataclass

from vrambench.catalog.behaviour import verl_behaviour
from vrambench.memory.engine import Engine, build_engine, generation_without_vllm
from vrambench.memory.networks import actor_network
from vrambench.memory.step import Step, training_step
from vrambench.memory.sync import sync_moments
from vrambench.memory.terms import EXACT, MIB, Moment, Terms, nominal_mib
from vrambench.spec import Job, Stage, Trainer

_CONTEXTS_MIB = 2000  # a round figure, for sizing an extensible cache before any constant is known


@dataclass(frozen=True, slots=True)
class Timeline:
    """`engine` is absent when vLLM does not run on these GPUs."""

    moments: list[Moment]
    engine: Engine | None


def timeline(job: Job) -> Timeline:
    """The moments of a valid job."""
    trainer = job.trainer
    if trainer is None:
        return _generation_alone(job)
    floor = _floor(job)
    step = training_step(job, trainer)
    if job.rollout.engine == "vllm" and job.rollout.colocated:
        return _colocated(job, trainer, floor, step)

    moments = [Moment(Stage.INITIALIZING, [*floor, *terms]) for terms in step.loading]
    if job.rollout.colocated:
        generating = generation_without_vllm(job, actor_network(job, trainer).stream_bytes)
        moments.append(Moment(Stage.ROLLOUT, [*floor, *step.before, *step.generating_weights, *generating]))
    moments += [
        Moment(stage, [*floor, ("kernels", 1, "trainer_kernels"), *terms]) for stage, terms in step.passes
    ]
    if not job.rollout.colocated:
        for terms in sync_moments(job, trainer, actor_network(job, trainer), first=False):
            moments.append(Moment(Stage.WEIGHT_SYNC, [*floor, *step.after, *step.reloaded, *terms]))
    moments += [Moment(Stage.CHECKPOINT, [*floor, *terms]) for terms in step.saving]
    return Timeline(moments, None)


def _floor(job: Job) -> Terms:
    """What the GPU holds before any tensor: the driver's reserve, and each process's context."""
    two_processes = job.framework == "verl" and verl_behaviour(job.versions.verl).engine_in_own_process
    both = two_processes and job.trainer is not None and job.rollout.colocated
    return [
        ("driver", job.device.capacity_mib - job.device.usable_mib, EXACT),
        ("other_processes", job.already_used_mib, EXACT),
        ("contexts", 1 if both else 2 / 3, "contexts"),
    ]


def _start(engine: Engine, resident: Terms) -> list[Moment]:
    moments = []
    if engine.behaviour.admission_check:
        asked = [*resident, ("vllm_reservation", engine.budget_mib, EXACT)]
        moments.append(Moment(Stage.INITIALIZING, asked, only_asked=True))
    awake = [*resident, *engine.asleep, *engine.weights, *engine.cache]
    return [*moments, Moment(Stage.INITIALIZING, [*awake, *engine.warm_up])]


def _generation_alone(job: Job) -> Timeline:
    floor = _floor(job)
    if job.rollout.engine != "vllm":
        weights = ("weights", job.model.parameters * 2 / MIB, EXACT)
        return Timeline([Moment(Stage.ROLLOUT, [*floor, weights, *generation_without_vllm(job, 2)])], None)
    engine = build_engine(job, job.already_used_mib + _CONTEXTS_MIB)
    awake = [*floor, *engine.asleep, *engine.weights, *engine.cache]
    return Timeline([*_start(engine, floor), Moment(Stage.ROLLOUT, [*awake, *engine.generating])], engine)


def _colocated(job: Job, trainer: Trainer, floor: Terms, step: Step) -> Timeline:
    beside = nominal_mib(term for term in [*floor, *step.at_start] if term[1] > 1)
    engine = build_engine(job, beside + _CONTEXTS_MIB)
    actor = actor_network(job, trainer)
    base = [*floor, *engine.asleep]
    awake = [*base, *engine.weights, *engine.cache]
    # Asleep, vLLM keeps what it allocated outside its pool; awake, that is paid from its budget.
    if job.rollout.sleep:
        working = [*base, ("vllm_workspace", 1, "engine_residue")]
        receiving = [*working, *engine.weights]
    else:
        working = receiving = awake

    moments = [Moment(Stage.INITIALIZING, [*floor, *terms]) for terms in step.loading]
    moments += _start(engine, [*floor, *step.at_start])
    for terms in sync_moments(job, trainer, actor, first=True):
        moments.append(Moment(Stage.INITIALIZING, [*receiving, *step.at_start, *step.reloaded, *terms]))
    moments.append(Moment(Stage.ROLLOUT, [*awake, *step.at_start, *engine.generating]))
    kernels = ("kernels", 1, "trainer_kernels")
    moments += [Moment(stage, [*working, kernels, *terms]) for stage, terms in step.passes]
    moments += [Moment(Stage.CHECKPOINT, [*working, kernels, *terms]) for terms in step.saving]
    for terms in sync_moments(job, trainer, actor, first=False):
        moments.append(Moment(Stage.WEIGHT_SYNC, [*receiving, kernels, *step.after, *step.reloaded, *terms]))
    moments.append(Moment(Stage.WEIGHT_SYNC, [*awake, kernels, *step.after, *step.kept]))
    if job.schedule.validation:
        moments.append(
            Moment(Stage.VALIDATION, [*awake, kernels, *step.after, *step.kept, *engine.validating])
        )
    if job.schedule.steps != 1:
        moments.append(Moment(Stage.ROLLOUT, [*awake, kernels, *step.after, *step.kept, *engine.generating]))
    return Timeline(moments, engine)
