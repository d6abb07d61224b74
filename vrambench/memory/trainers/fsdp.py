"""PyTorch's FSDP, versions 1 and 2 (`torch/distributed/fsdp`)."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from vrambench.memory.behaviour import ExtrapolationError, behaviour_of
from vrambench.memory.levers import Lever, switch, trained_parts
from vrambench.memory.roles import Role
from vrambench.memory.terms import CACHE, EXACT, MIB, Terms
from vrambench.memory.trainers.base import TRAINERS, Footprint, TrainerBackend, adam_footprint, sync_bucket
from vrambench.memory.trainers.wrapping import fragmentation_mib
from vrambench.spec import Job, Trainer


class Fsdp2(TrainerBackend):
    title = "FSDP2"
    extrapolation_error: ExtrapolationError | None = ExtrapolationError(200, 0.02)
    sharded = True

    def prepare(self, job: Job, role: Role) -> Role:
        if not (behaviour_of(job).upcasts_trained and role.trained and role.compute_bytes < 4):
            return role
        return role._replace(upcast=True, master_bytes=role.master_bytes if role.lora_rank else 4)

    def footprint(self, role: Role) -> Footprint:
        return adam_footprint(role, role.group, 4 if role.upcast else role.master_bytes)

    def loading(self, role: Role) -> Terms:
        """The unit being wrapped. Every shard passes through the GPU, whatever the offload policy."""
        passing = self.footprint(role).weights_mib if role.cpu_offload else 0
        return [("loading", _largest_unit_mib(role) + passing, EXACT)]

    def gather_buffer_mib(self, role: Role) -> float:
        """It gathers into a buffer and copies out of it, so the root exists twice as a pass begins."""
        return self.root_mib(role)

    def left_gathered_mib(self, job: Job, trainer: Trainer, role: Role) -> float:
        return 0 if behaviour_of(job).torch_reshards_root else self.root_mib(role)

    def stages_for_sync(self, job: Job, role: Role) -> bool:
        return behaviour_of(job).stages_shards_for_sync or role.lora_rank > 0

    def export(self, job: Job, trainer: Trainer, role: Role, *, first: bool) -> list[Terms]:
        if not behaviour_of(job).exports_state_dict:
            return super().export(job, trainer, role, first=first)
        adapters_only = bool(role.lora_rank) and not trainer.lora_merge
        sends_base = not adapters_only or (first and job.rollout.load_format.startswith("dummy"))
        # Adapters are gathered whole on every rank, and the engine takes a half-precision copy of them.
        copies = role.trainable * (role.master_bytes + 2) / MIB
        adapters: Terms = [("sync_copies", copies, EXACT)] if adapters_only else []
        largest = sends_base * role.shape.largest_tensor_parameters * role.master_bytes / MIB
        return self._export_state_dict(job, role, adapters, largest, first)

    def _export_state_dict(
        self, job: Job, role: Role, adapters: Terms, largest_mib: float, first: bool
    ) -> list[Terms]:
        """One tensor at a time is gathered and laid out again. `largest_mib` is 0 unless the base is sent."""
        return [[*sync_bucket(job), *adapters, ("sync_copies", 2 * largest_mib, EXACT)]]

    def levers(self, job: Job, trainer: Trainer) -> Iterator[Lever]:
        effect = "gradients are reduced after each micro-batch; more traffic between GPUs"
        yield switch("gradient sync", trainer.deferred_sync, {"trainer.deferred_sync": False}, 0.3, effect)
        for owner, prefix, part in trained_parts(trainer):
            yield switch(
                f"{owner}offload policy",
                not part.cpu_offload,
                {"trainer.strategy": "fsdp2", f"{prefix}cpu_offload": True},
                12,
                f"FSDP2 keeps {owner}weights and optimizer on the host; much slower, and needs host RAM",
            )


class Fsdp1(Fsdp2):
    """The same shards, cut from one flat parameter for each unit."""

    title = "FSDP1"
    extrapolation_error = None
    layers_gathered_at_head = 2

    def footprint(self, role: Role) -> Footprint:
        return _flat_footprint(role)

    def loading(self, role: Role) -> Terms:
        """It holds the unit that it wraps twice: as the module's tensors, and flattened."""
        return [("loading", 2 * _largest_unit_mib(role), EXACT)]

    def gather_buffer_mib(self, role: Role) -> float:
        return 0.0

    def cast_shard_mib(self, role: Role) -> float:
        """It keeps the shard that it cast for gathering the root."""
        return self.root_mib(role) / role.group if role.group > 1 else 0

    def left_gathered_mib(self, job: Job, trainer: Trainer, role: Role) -> float:
        """It frees its root only in a backward pass, unless it is told to."""
        ranks = {"never": 0, "with_several_gpus": job.gpus, "with_shard_group": trainer.shard_group_size or 0}
        return 0 if ranks[behaviour_of(job).reshards_root] > 1 else self.root_mib(role)

    def stages_for_sync(self, job: Job, role: Role) -> bool:
        return True

    def _export_state_dict(
        self, job: Job, role: Role, adapters: Terms, largest_mib: float, first: bool
    ) -> list[Terms]:
        size, element, bucket = self.footprint(role), role.master_bytes / MIB, sync_bucket(job)
        gather: Terms = [("sync_gather", role.root_parameters * element, "sync_gather")]
        if first and not role.param_offload:
            # The first use of a unit allocates its half-precision buffer too, only to free it.
            gather.append((CACHE, self.root_mib(role), "sync_gather"))
        gaps = 0 if role.param_offload else size.fragmentation_mib

        if not adapters:
            # The sharded state dict is a clone of the shards.
            clones: Terms = [("sync_copies", max(0.0, size.weights_mib - gaps), "sync_clones")]
            merging = [("sync_gather", role.parameters * element, EXACT)] if role.lora_rank else []
            return [[*clones, *gather], [*clones, *bucket, ("sync_gather", largest_mib, EXACT)], merging]
        if not job.rollout.layered_summon or largest_mib:
            # The whole model is gathered; on one GPU, its state dict is a clone.
            whole = role.parameters * element
            return [
                [("sync_gather", whole, EXACT), *adapters],
                [*bucket, ("sync_copies", largest_mib, EXACT)],
            ]
        if behaviour_of(job).layered_summon_falls_back:
            layers = (role.shape.parameters - role.root_parameters) * element / role.group
            return [[("sync_copies", max(0.0, layers - gaps), "sync_clones")], gather, [*bucket, *adapters]]
        layer = ("sync_gather", role.shape.layer_parameters * element, EXACT)
        return [[layer, *adapters], [*bucket, *adapters]]

    def copies_adapted_model(self, job: Job) -> bool:
        return job.rollout.layered_summon and behaviour_of(job).layered_summon_falls_back

    def levers(self, job: Job, trainer: Trainer) -> Iterator[Lever]:
        yield switch(
            "FSDP2", True, {"trainer.strategy": "fsdp2"}, 3, "FSDP2 cannot resume a checkpoint of FSDP1"
        )
        yield from super().levers(job, trainer)


@lru_cache(maxsize=256)
def _flat_footprint(role: Role) -> Footprint:
    gaps = fragmentation_mib(role.shape, role.group, role.master_bytes)
    return replace(Fsdp2().footprint(role), fragmentation_mib=gaps)


def _largest_unit_mib(role: Role) -> float:
    return max(role.root_parameters, role.shape.layer_parameters) * role.master_bytes / MIB


TRAINERS.register("fsdp", Fsdp1())
TRAINERS.register("fsdp2", Fsdp2())
