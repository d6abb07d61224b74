"""What a trainer holds between its passes."""

from dataclasses import dataclass
from typing import NamedTuple

from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.roles import Batch, Role
from vrambench.memory.terms import CACHE, ELEMENT_BYTES, EXACT, Terms
from vrambench.memory.trainers import TRAINERS, TrainerBackend
from vrambench.memory.weights import base_quantization
from vrambench.spec import Critic, Job, Trainer


@dataclass(frozen=True, slots=True)
class RoleStates:
    """A trained role, its settings, and its long-lived memory."""

    role: Role
    settings: Trainer | Critic
    weights: Terms  # always on the GPU
    optimizer: Terms  # likewise, once it has stepped
    offloaded: Terms  # on the host, and brought back for each pass
    buffers: Terms  # of its update, which stay between updates

    @property
    def reloaded(self) -> Terms:
        """The offloaded shards once they are back."""
        return [*self.offloaded, *((CACHE, mib, "reload_cache") for _, mib, _ in self.offloaded)]

    def update_batch(self, batch: Batch) -> Batch:
        """A lasting buffer of gradients is there in the first micro-batch, as it would be in a second."""
        return batch._replace(micro_batches=max(2, batch.micro_batches)) if self.buffers else batch


@dataclass(frozen=True, slots=True)
class ModelStates:
    """The roles of a job, and all that stays on the GPU while none of them works."""

    backend: TrainerBackend
    actor: RoleStates
    critic: RoleStates | None
    reference: Role | None  # a separate one; with LoRA the actor serves, its adapters switched off
    reference_on_host: bool
    at_start: Terms  # before the first step
    gathered_reference: Terms  # from the reference's first pass on
    after_update: Terms


class Roles(NamedTuple):
    """A job's networks, in the dtypes that its backend gives them."""

    actor: Role
    critic: Role | None
    reference: Role | None  # a separate one


def roles_of(job: Job, trainer: Trainer, stage: int = 0) -> Roles:
    """The roles on the GPUs of a pipeline stage."""
    backend, loaded = TRAINERS[trainer.strategy], _role(job, trainer, trainer, stage)
    critic = reference = None
    if part := trainer.critic:
        value_model = _role(job, trainer, part, stage)._replace(
            shape=part.model or job.model, value_head=True
        )
        critic = backend.prepare(job, value_model)
    if trainer.reference and not trainer.lora_rank:
        frozen = loaded._replace(shape=trainer.reference_model or job.model, trained=False)
        reference = backend.prepare(job, _as_frozen(job, frozen))
    return Roles(backend.prepare(job, _as_frozen(job, loaded)), critic, reference)


def model_states(job: Job, trainer: Trainer, stage: int = 0) -> ModelStates:
    """The trainer's roles, as its backend lays them out on the GPUs of a pipeline stage."""
    backend, roles = TRAINERS[trainer.strategy], roles_of(job, trainer, stage)
    actor, critic = _states(backend, roles.actor, trainer, ""), None
    at_start, optimizers = [*actor.weights, *actor.buffers], [*actor.optimizer]
    if roles.critic and trainer.critic:
        critic = _states(backend, roles.critic, trainer.critic, "critic_")
        at_start += [*critic.weights, *critic.buffers]
        optimizers += critic.optimizer
    gathered: Terms = []
    on_host = backend.reference_on_host(job, trainer)
    if reference := roles.reference:
        if not on_host:
            at_start.append(("reference_weights", backend.footprint(reference).weights_mib, EXACT))
        gathered = [("reference_root", backend.left_gathered_mib(job, trainer, reference), EXACT)]
    after = [*at_start, *gathered, *optimizers]
    return ModelStates(backend, actor, critic, reference, on_host, at_start, gathered, after)


def actor_of(job: Job, trainer: Trainer) -> Role:
    """The policy."""
    return TRAINERS[trainer.strategy].prepare(job, _as_frozen(job, _role(job, trainer, trainer)))


def _as_frozen(job: Job, role: Role) -> Role:
    """With its frozen weights in 16 bits, where the framework casts them. Adapters keep their dtype."""
    if behaviour_of(job).half_frozen_weights and (role.lora_rank or not role.trained):
        return role._replace(master_bytes=2, upcast=role.trained and role.master_bytes == 4)
    return role


def _role(job: Job, trainer: Trainer, part: Trainer | Critic, stage: int = 0) -> Role:
    fused, base = trainer.fused_optimizer, base_quantization(job)
    return Role(
        shape=job.model,
        group=min(trainer.shard_group_size or job.gpus, job.gpus),
        master_bytes=4
        if base and behaviour_of(job).upcasts_beside_base
        else ELEMENT_BYTES[trainer.master_dtype],
        compute_bytes=ELEMENT_BYTES[trainer.compute_dtype],
        reshards=trainer.reshard_after_forward,
        lora_rank=part.lora_rank,
        lora_targets=trainer.lora_targets,
        optimizer=part.optimizer,
        fused_optimizer=behaviour_of(job).fused_optimizer if fused is None else fused,
        gradient_checkpointing=part.gradient_checkpointing,
        param_offload=part.param_offload,
        optimizer_offload=part.optimizer_offload,
        cpu_offload=part.cpu_offload,
        megatron=part.megatron,
        pipeline_stage=min(stage, part.megatron.pipeline - 1) if part.megatron else 0,
        context_parallel=part.sequence_parallel,
        paged_optimizer=trainer.paged_optimizer,
        frozen_tower=trainer.frozen_tower and part is trainer,
        base=base,
        kahan_optimizer=trainer.kahan_optimizer,
        fake_quantized=trainer.fake_quantized if part is trainer else None,
    )


def _states(backend: TrainerBackend, role: Role, settings: Trainer | Critic, prefix: str) -> RoleStates:
    buffers = [(prefix + name, mib, constant) for name, mib, constant in backend.between_updates(role)]
    if role.cpu_offload:
        return RoleStates(role, settings, [], [], [], buffers)
    size = backend.footprint(role)
    shards: Terms = [(f"{prefix}weights", size.weights_mib, EXACT)]
    state: Terms = [] if role.optimizer_offload else [(f"{prefix}optimizer_state", size.optimizer_mib, EXACT)]
    if role.param_offload:
        return RoleStates(role, settings, backend.kept(role), state, shards, buffers)
    return RoleStates(
        role,
        settings,
        [*shards, *backend.kept(role), ("allocator_holes", size.fragmentation_mib, "holes")],
        state,
        [],
        buffers,
    )
