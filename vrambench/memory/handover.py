"""How a trainer hands the GPU to its engine: what it sends, what it moves aside, and what that leaves."""

from collections.abc import Iterator
from math import ceil

from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.levers import Lever, ladder, switch
from vrambench.memory.states import ModelStates
from vrambench.memory.terms import EXACT, MIB, Terms
from vrambench.spec import Job, Trainer

_GROUPS = (4, 8, 16, 32, 64)
_ADAM_SHARE = 2 / 3  # of the state of an optimizer that keeps fp32 master weights beside the two moments


def staged_for_sync(job: Job, states: ModelStates) -> Terms:
    """The offloaded shards that are back on the GPU while weights are sent."""
    actor = states.actor
    if actor.role.lora_rank and behaviour_of(job).stages_adapters_by_layer:
        return [(name, mib / job.model.layers, constant) for name, mib, constant in actor.offloaded]
    return actor.offloaded if states.backend.stages_for_sync(job, actor.role) else []


def exports(job: Job, trainer: Trainer, states: ModelStates, *, first: bool) -> list[Terms]:
    """The fullest moments of sending weights: the backend's own, unless the framework gathers them itself.

    From ms-swift's `split_batches` and `_move_full_model_to_vllm`. The layers go in equal groups, then the
    embedding with the head, then a tower. The last group's tensors are still held as the next is gathered.
    """
    backend, role, rollout = states.backend, states.actor.role, job.rollout
    if not _syncs_in_groups(job, trainer):
        return backend.export(job, trainer, role, first=first)
    shape, gathered = role.shape, float(role.parameters)
    if rollout.sync_groups > 1:
        layers = ceil(shape.layers / rollout.sync_groups) * shape.layer_parameters
        rest = shape.non_layer_parameters, shape.tower.parameters if shape.tower else 0
        gathered = min(gathered, max(2 * layers, layers + rest[0], sum(rest)))
    merges = bool(role.lora_rank) and trainer.lora_merge
    # FSDP2's tensors cannot be merged in place, so each adapted one is copied.
    copies = backend.sharded * (2 if merges and trainer.strategy == "fsdp2" else 1)
    # PEFT computes a module's update in fp32, and casts it.
    update = 6 * max(linear.inputs * linear.outputs for linear in shape.linears) * bool(role.lora_rank)
    bucket = 0 if rollout.colocated else rollout.bucket_mib
    return [
        [
            ("sync_gather", copies * gathered * role.master_bytes / MIB, EXACT),
            ("sync_copies", update / MIB, EXACT),
            ("sync_bucket", bucket, EXACT),
        ]
    ]


def _syncs_in_groups(job: Job, trainer: Trainer) -> bool:
    behaviour = behaviour_of(job)
    by_tensor = trainer.megatron or (behaviour.syncs_full_by_tensor and not trainer.lora_rank)
    return behaviour.syncs_in_groups and not by_tensor


def offloaded_for_rollout(job: Job, states: ModelStates, *, first: bool = False) -> Terms:
    """What leaves the GPU while the engine starts or generates, as negative terms. `first`: before a step."""
    rollout, trainer = job.rollout, job.trainer
    if trainer is None or not (rollout.offloads_model or rollout.offloads_optimizer):
        return []
    away: Terms = []
    if rollout.offloads_model and not (first and trainer.strategy == "fsdp2"):
        away += [term for term in states.at_start if term[0] in ("weights", "reference_weights")]
        away.append(("weights", -_pinned_mib(job, trainer, states), EXACT))
    if dims := trainer.megatron:  # its gradient buffers are discarded, and its master weights exist already
        gradients = states.backend.footprint(states.actor.role).gradients_mib
        away.append(("gradients", gradients * rollout.offloads_model, EXACT))
        if rollout.offloads_optimizer and not dims.precision_aware:
            away += [term for term in states.at_start if term[0] == "master_weights"]
    if rollout.offloads_optimizer and not first:
        share = _ADAM_SHARE if trainer.strategy.startswith("zero") else 1
        away += [(name, share * mib, constant) for name, mib, constant in states.actor.optimizer]
    return [(name, -mib, constant) for name, mib, constant in away]


def reloaded_copies(job: Job, states: ModelStates) -> Terms:
    """Under ZeRO the trained weights return as copies, beside their flat buffer, until the next step."""
    trainer = job.trainer
    if trainer and job.rollout.offloads_model and trainer.strategy.startswith("zero"):
        return [("weights", _pinned_mib(job, trainer, states), EXACT)]
    return []


def _pinned_mib(job: Job, trainer: Trainer, states: ModelStates) -> float:
    """What moving each parameter's data does not free: ZeRO's flat buffer of trained ones, DDP's buckets."""
    role, backend = states.actor.role, states.backend
    if not states.actor.weights:
        return 0.0
    if trainer.strategy.startswith("zero"):
        return role.trainable * role.compute_bytes / (role.group if backend.sharded else 1) / MIB
    return backend.footprint(role).gradients_mib if trainer.strategy == "ddp" and job.gpus > 1 else 0.0


def handover_levers(job: Job) -> Iterator[Lever]:
    """The settings of those, where the framework has them."""
    behaviour, rollout, trainer = behaviour_of(job), job.rollout, job.trainer
    if trainer and behaviour.offloads_around_rollout:
        for name, what in (("model", "weights are"), ("optimizer", "Adam's moments are")):
            path, effect = f"rollout.offloads_{name}", f"{what} on the host for each rollout; needs host RAM"
            yield switch(f"{name} offload for the rollout", not job.at(path), {path: True}, 1.5, effect)
    if trainer and behaviour.processes and behaviour.processes.sleeps_whole:
        effect = "the whole trainer waits on the host during each rollout; slower, and needs host RAM"
        yield switch("trainer offload", not trainer.sleeps, {"trainer.sleeps": True}, 1.5, effect)
    if trainer and _syncs_in_groups(job, trainer):
        more = [groups for groups in _GROUPS if rollout.sync_groups < groups <= job.model.layers]
        yield ladder("sync groups", "rollout.sync_groups", more, 0.1, "the weight sync makes more transfers")
