"""DeepSpeed's ZeRO (`runtime/zero/stage_1_and_2.py`, `stage3.py`)."""

import math
from collections.abc import Iterator

from vrambench.memory.behaviour import ExtrapolationError, behaviour_of
from vrambench.memory.levers import Changes, Lever, switch
from vrambench.memory.roles import Role
from vrambench.memory.terms import EXACT, MIB, PINNED_ROUNDING, Terms
from vrambench.memory.trainers.base import ADAM_8BIT_BYTES, TRAINERS, Footprint, TrainerBackend, base_bytes
from vrambench.memory.trainers.ddp import sharding_lever
from vrambench.spec import Job, Trainer

_BUCKET_ELEMENTS = 5e8  # `reduce_bucket_size`
_SUB_GROUP_ELEMENTS = 1e9  # `sub_group_size`


class Zero(TrainerBackend):
    """Stage 1 shards the optimizer's state, stage 2 the gradients too, and stage 3 the weights."""

    extrapolation_error = ExtrapolationError(200, 0.02)

    def __init__(self, stage: int) -> None:
        self.stage, self.title, self.sharded = stage, f"ZeRO-{stage}", stage == 3

    def footprint(self, role: Role) -> Footprint:
        """Weights and gradients are in the compute dtype. The optimizer has an fp32 copy of both.

        In stage 3 that of the gradients is made for one sub-group at a time, from a flattened one.
        """
        trained, element = role.trainable / MIB, role.compute_bytes
        states = ADAM_8BIT_BYTES if role.optimizer == "adamw_8bit" else 8
        sub_group = _SUB_GROUP_ELEMENTS * (element + 4) / MIB if self.sharded else math.inf
        stored = (
            base_bytes(role, element) + role.adapters * element if role.base else role.parameters * element
        )
        return Footprint(
            weights_mib=stored / (role.group if self.sharded else 1) / MIB,
            gradients_mib=trained * element / (role.group if self.stage > 1 else 1),
            optimizer_mib=trained * (4 + states) / role.group,
            step_scratch_mib=min(trained * 4 / role.group, sub_group),
        )

    def on_gpu_in_update(self, role: Role) -> Footprint:
        """Offloaded state is stepped on the host, where from stage 2 the gradients go as they come."""
        size = self.footprint(role)
        if role.optimizer_offload or role.cpu_offload:
            return Footprint(size.weights_mib, size.gradients_mib * (self.stage == 1), 0)
        return size

    def host_mib(self, role: Role) -> float:
        if role.cpu_offload or not role.optimizer_offload:
            return super().host_mib(role)
        gradients = role.trainable * 4 / role.group / MIB
        return self.footprint(role).optimizer_mib + gradients * PINNED_ROUNDING

    def between_updates(self, role: Role) -> Terms:
        """Stage 3 makes its bucket and its partition of the gradients once (`_setup_for_real_optimizer`)."""
        partition = ("gradients", self.on_gpu_in_update(role).gradients_mib, EXACT)
        return [partition, *self.reduction_buffers(role)] if self.sharded else []

    def reduction_buffers(self, role: Role) -> Terms:
        return [("gradients", _BUCKET_ELEMENTS * role.compute_bytes / MIB, EXACT)]

    def export(self, job: Job, trainer: Trainer, role: Role, *, first: bool) -> list[Terms]:
        """An adapter is merged first, which gathers everything."""
        if self.sharded and role.lora_rank:
            return [[("sync_gather", role.parameters * role.compute_bytes / MIB, EXACT)]]
        return super().export(job, trainer, role, first=first)

    def levers(self, job: Job, trainer: Trainer) -> Iterator[Lever]:
        if not self.sharded:
            yield sharding_lever(job, "zero3")
        if not behaviour_of(job).processes:
            return
        effect = "Adam's state and the gradients wait on the host between updates; slower, and needs host RAM"
        yield switch("DeepSpeed sleep", not trainer.sleeps, {"trainer.sleeps": True}, 1.5, effect)
        frozen: Changes = {"trainer.reference_param_offload": True} if trainer.reference else {}
        frozen |= {"residents.0.placement": "host"} if job.residents else {}
        wanted = self.sharded and any(job.at(path) != value for path, value in frozen.items())
        effect = "the reference and the reward model wait on the host; slower, and needs host RAM"
        yield switch("frozen models' offload", wanted, frozen, 1, effect)


for _stage in (1, 2, 3):
    TRAINERS.register(f"zero{_stage}", Zero(_stage))
