"""PyTorch's DistributedDataParallel: every GPU holds the whole model."""

from collections.abc import Iterator
from dataclasses import replace

from vrambench.memory.behaviour import ExtrapolationError
from vrambench.memory.levers import Lever, switch
from vrambench.memory.roles import Role
from vrambench.memory.trainers.base import TRAINERS, Footprint, TrainerBackend, adam_footprint
from vrambench.spec import Job, Trainer


class Ddp(TrainerBackend):
    title = "DDP"
    extrapolation_error = ExtrapolationError(200, 0.02)

    def prepare(self, job: Job, role: Role) -> Role:
        return role._replace(autocast=True)

    def footprint(self, role: Role) -> Footprint:
        """PEFT keeps adapters in fp32. With several GPUs, the buckets hold the gradients a second time."""
        size = adam_footprint(role, 1, 4 if role.adapters else role.master_bytes)
        return replace(size, weights_mib=size.weights_mib + size.gradients_mib) if role.group > 1 else size

    def levers(self, job: Job, trainer: Trainer) -> Iterator[Lever]:
        yield sharding_lever(job, "fsdp2")
        if trainer.lora_rank and not (trainer.base_format or job.model.experts):  # experts stay unquantised
            effect = "the frozen base is quantised to 4 bits; slower, and needs bitsandbytes"
            yield Lever("QLoRA", ({"trainer.base_format": "4bit"},), 4, effect, changes_training=True)


def sharding_lever(job: Job, strategy: str) -> Lever:
    """The move from whole weights on every GPU to a strategy that shards them."""
    effect = "weights are sharded over the GPUs; more traffic between them"
    return switch("sharding", job.gpus > 1, {"trainer.strategy": strategy}, 2, effect)


TRAINERS.register("ddp", Ddp())
