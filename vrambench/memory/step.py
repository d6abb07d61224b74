"""The trainer's side of a step: its passes, and what they leave behind."""

import math
from dataclasses import dataclass, replace

from vrambench.memory import joint
from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.routing import replayed
from vrambench.memory.states import ModelStates, RoleStates
from vrambench.memory.terms import CACHE, EXACT, MIB, Terms
from vrambench.memory.tokens import MANY_STEPS, fullest_batch
from vrambench.spec import Job, Stage, Trainer

_STATES = frozenset({"optimizer_state", "critic_optimizer_state"})
_WORKING = frozenset(
    {"saved_activations", "routed_activations", "layer_activations", "logits", "optimizer_step"}
)
_TRANSIENT = _WORKING | {"allocator_holes", "gathered_weights", "gradients", "unsharded_gradients"}
# FSDP allocates gathered weights and gradients on streams of their own, whose pools are emptied.
_ON_DEFAULT_STREAM = _WORKING | _STATES
_AMPLE_GAPS = 10  # times the optimizer's state

Size = tuple[int, int | None]  # a micro-batch, and the token budget that takes its place
Pass = tuple[Stage, Terms, Terms]  # what is resident, and what the pass adds


@dataclass(frozen=True, slots=True)
class Step:
    """Each moment's terms are all that the trainer holds then."""

    moments: list[tuple[Stage, Terms]]
    kept: Terms  # freed by the trainer, and on some stacks still not returned when the weights are synced
    cached_mib: float  # what the allocator holds when the update ends, unless it is emptied


def training_step(job: Job, trainer: Trainer, states: ModelStates) -> Step:
    """The fullest moments of the last step, and of saving a checkpoint."""
    passes = [*_forward_passes(job, trainer, states), *_updates(job, trainer, states)]
    moments = [(stage, [*resident, *added]) for stage, resident, added in passes]
    actor, after = states.actor, states.after_update
    # The update inherits the cache of the fullest pass so far. Offloading empties it, where emptying works.
    fullest = max(_sum_mib(added, _TRANSIENT) for _, _, added in passes)
    cached = [
        *after,
        *actor.reloaded,
        (CACHE, fullest, "cache_kept" if trainer.param_offload else "cache_inherited"),
    ]
    moments.append((Stage.ACTOR_UPDATE, cached))
    if job.schedule.steps != 1:
        moments.append((passes[0][0], [*after, *actor.reloaded, (CACHE, fullest, "cache_kept")]))
    if job.schedule.checkpoint:
        moments.append((Stage.CHECKPOINT, cached))
        root = actor.role.root_parameters * actor.role.master_bytes / MIB
        gathered = ("sync_gather", root if states.backend.sharded else 0, EXACT)
        moments.append((Stage.CHECKPOINT, [*after, *actor.offloaded, gathered]))
    kept = ("trainer_cache", _pinned_share(states) * _freed_mib(passes, after), "cache_kept")
    return Step(moments, [kept], fullest + _outgrown_mib(job, trainer, passes))


def _pinned_share(states: ModelStates) -> float:
    """Freed segments are pinned by the optimizer's state, unless it fits in the gaps of FSDP's wrapping.

    That is a guess at why 7B on four MI250X returned its whole cache, and on two did not. There the gaps
    were 17 times the state; small ones are too scattered to take all of it.
    """
    gaps = _sum_mib(states.at_start, frozenset({"allocator_holes"}))
    return max(0.0, 1 - gaps / _AMPLE_GAPS / (_sum_mib(states.after_update, _STATES) or math.inf))


def segments_expand(job: Job) -> bool:
    """Whether the allocator can join freed blocks. ROCm's runs behave as if it could not."""
    return behaviour_of(job).expandable_segments and job.device.vendor != "amd"


def _outgrown_mib(job: Job, trainer: Trainer, passes: list[Pass]) -> float:
    """Without expandable segments, each micro-batch larger than all before it gets new blocks for its logits.

    Among n in random order, the number of such records has a mean and a variance of about ln n. This is the
    most of them in any step on any GPU.
    """
    if segments_expand(job) or not trainer.remove_padding:
        return 0.0
    size = trainer.micro_batch, trainer.token_budget
    records = math.log(fullest_batch(job, trainer.batch_size, *size, trainer.sequence_parallel).micro_batches)
    records += math.sqrt(2 * records * math.log(job.gpus * (job.schedule.steps or MANY_STEPS)))
    return records * max(_sum_mib(added, frozenset({"logits"})) for _, _, added in passes)


def _freed_mib(passes: list[Pass], after: Terms) -> float:
    """The default stream's high-water mark, less the optimizer's state, which settles in it."""
    highest = max(_sum_mib(resident + added, _ON_DEFAULT_STREAM) for _, resident, added in passes)
    return highest - _sum_mib(after, _STATES)


def _sum_mib(terms: Terms, names: frozenset[str]) -> float:
    """Of terms whose constants are all near 1, so that passes can be compared before any fit."""
    return sum([mib for name, mib, _ in terms if name in names])


def _size(micro_batch: int | None, budget: int | None, fallback: Size) -> Size:
    return fallback if micro_batch is None and budget is None else (micro_batch or 1, budget)


def _forward_passes(job: Job, trainer: Trainer, states: ModelStates) -> list[Pass]:
    actor, resident = (
        states.actor,
        states.at_start if job.schedule.steps == 1 else states.after_update,
    )
    loaded = [*resident, *actor.reloaded]
    old = _size(
        trainer.logprob_micro_batch, trainer.logprob_token_budget, (trainer.micro_batch, trainer.token_budget)
    )
    batch = fullest_batch(job, trainer.batch_size, *old, trainer.sequence_parallel)
    entropy = behaviour_of(job).entropy_with_old_logprobs
    added = states.backend.forward(job, trainer, actor.role, batch, entropy=entropy)
    passes = [(Stage.OLD_LOGPROB, loaded, [*added, *replayed(job, batch.tokens)])]
    if trainer.reference:
        size = _size(trainer.reference_micro_batch, trainer.reference_token_budget, old)
        if size != old:
            batch = fullest_batch(job, trainer.batch_size, *size, trainer.sequence_parallel)
        added = states.backend.forward(job, trainer, states.reference or actor.role, batch)
        added += joint.outputs(job, states.reference or actor.role, batch)
        beside = loaded
        if states.reference:
            # The pass counts its own root. The actor's is still there from the pass before.
            beside = [term for term in resident if term not in states.gathered_reference]
            beside.append(
                ("gathered_weights", states.backend.left_gathered_mib(job, trainer, actor.role), EXACT)
            )
        passes.append((Stage.REFERENCE_LOGPROB, beside, added))
    if (critic := states.critic) and (part := trainer.critic):
        size = _size(
            part.forward_micro_batch, part.forward_token_budget, (part.micro_batch, part.token_budget)
        )
        size = old if joint.is_joint(job) else size
        batch = fullest_batch(job, trainer.batch_size, *size, part.sequence_parallel)
        added = states.backend.forward(job, trainer, critic.role, batch)
        added += joint.outputs(job, critic.role, batch)
        passes.append((Stage.CRITIC_VALUES, [*resident, *critic.reloaded], added))
    return passes[1:] if joint.is_joint(job) else passes  # its generation gives the old log-probabilities


def _updates(job: Job, trainer: Trainer, states: ModelStates) -> list[Pass]:
    prompts = min(trainer.mini_batch_size or trainer.batch_size, trainer.batch_size)
    first_step = job.schedule.steps == 1
    # With several mini-batches, the optimizer steps within the first update already.
    warm = not first_step or prompts < trainer.batch_size

    def update(stage: Stage, each: RoleStates, others: Terms) -> list[Pass]:
        part = each.settings
        batch = fullest_batch(job, prompts, part.micro_batch, part.token_budget, part.sequence_parallel)
        resident = [term for term in states.at_start if term not in each.buffers]  # the pass counts those
        resident += [*states.gathered_reference, *others, *each.reloaded]
        resident += replayed(job, batch.tokens)
        return [
            (stage, resident, added)
            for added in states.backend.update(job, trainer, each.role, each.update_batch(batch), warm=warm)
        ]

    actor, critic = states.actor, states.critic
    if critic is None:
        return update(Stage.ACTOR_UPDATE, actor, [])
    if joint.is_joint(job):  # one backward pass goes through the policy, and then through the value model
        policy = update(Stage.ACTOR_UPDATE, actor, critic.optimizer)
        value = update(Stage.CRITIC_UPDATE, replace(critic, settings=actor.settings), actor.optimizer)
        saved = joint.waiting(value[0][2], "saved_activations", "gradients", "gathered_weights")
        computed = joint.waiting(policy[-1][2], "gradients")
        return [
            *((stage, resident, added + saved) for stage, resident, added in policy[:-1]),
            *((stage, resident, added + computed) for stage, resident, added in value),
        ]
    return [
        *update(Stage.CRITIC_UPDATE, critic, [] if first_step else actor.optimizer),
        *update(Stage.ACTOR_UPDATE, actor, critic.optimizer),
    ]
