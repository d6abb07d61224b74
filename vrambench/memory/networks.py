"""What a trainer's networks hold, whatever the lengths: weights, gradients, optimizer state."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from vrambench.memory.terms import ELEMENT_BYTES, MIB
from vrambench.memory.wrapping import stranded_mib
from vrambench.spec import Critic, Job, ModelShape, Trainer

_ADAM_8BIT_BYTES = 2 * (1 + 4 / 256)  # two states, and one fp32 scale for each block of 256


class Network(NamedTuple):
    """The actor, the critic or a separate reference, as it is laid out over the GPUs."""

    shape: ModelShape
    strategy: str
    group: int  # GPUs that share one copy
    master_bytes: int
    compute_bytes: int
    reshards: bool
    value_head: bool = False
    trained: bool = True
    lora_rank: int = 0
    lora_targets: tuple[str, ...] | None = None
    optimizer: str = "adamw"
    fused_optimizer: bool = False
    upcast: bool = False  # trained parameters are kept in fp32, whatever they were loaded in

    @property
    def sharded(self) -> bool:
        """Whether weights are cut into shards and gathered for each use."""
        return self.strategy in ("fsdp", "fsdp2", "zero3")

    @property
    def stream_bytes(self) -> int:
        """The width of the residual stream: under autocast it stays that of the stored weights."""
        return self.master_bytes if self.strategy == "ddp" else self.compute_bytes


@dataclass(frozen=True, slots=True)
class Footprint:
    """Elements of the whole network, and MiB on one GPU."""

    parameters: int  # adapters included
    trainable: int
    root_parameters: int  # FSDP's outermost unit: the embedding and the head
    weights_mib: float
    holes_mib: float
    gradients_mib: float
    optimizer_mib: float
    step_scratch_mib: float  # the temporary of AdamW's `foreach` step
    root_mib: float  # the root unit, gathered in the compute dtype
    layer_mib: float  # one layer, likewise


def actor_network(job: Job, trainer: Trainer) -> Network:
    """The policy. Under FSDP with mixed precision, Accelerate upcasts what is trained (`fsdp_utils.py`)."""
    upcast = (
        job.framework == "trl" and trainer.strategy.startswith("fsdp") and trainer.compute_dtype != "fp32"
    )
    fused = job.framework == "trl" if trainer.fused_optimizer is None else trainer.fused_optimizer
    return Network(
        shape=job.model,
        strategy=trainer.strategy,
        group=min(trainer.shard_group_size or job.gpus, job.gpus),
        master_bytes=4 if upcast and not trainer.lora_rank else ELEMENT_BYTES[trainer.master_dtype],
        compute_bytes=ELEMENT_BYTES[trainer.compute_dtype],
        reshards=trainer.reshard_after_forward,
        lora_rank=trainer.lora_rank,
        lora_targets=trainer.lora_targets,
        optimizer=trainer.optimizer,
        fused_optimizer=fused,
        upcast=upcast,
    )


def critic_network(actor: Network, critic: Critic) -> Network:
    """PPO's value model."""
    return actor._replace(
        shape=critic.model or actor.shape,
        value_head=True,
        lora_rank=critic.lora_rank,
        optimizer=critic.optimizer,
    )


def reference_network(job: Job, trainer: Trainer) -> Network:
    """The frozen copy that full fine-tuning needs. With LoRA the actor serves, its adapters switched off."""
    loaded = ELEMENT_BYTES[trainer.master_dtype]
    return actor_network(job, trainer)._replace(trained=False, lora_rank=0, master_bytes=loaded)


@lru_cache(maxsize=1024)
def footprint(network: Network) -> Footprint:
    """The sizes that follow from a network's layout."""
    shape, group, master = network.shape, network.group, network.master_bytes
    dropped_head = shape.embedding_parameters if network.value_head and not shape.tied_embeddings else 0
    adapters = shape.lora_parameters(network.lora_rank, network.lora_targets) if network.lora_rank else 0
    parameters = shape.parameters - dropped_head + adapters
    trainable = (adapters or parameters) if network.trained else 0
    root = shape.non_layer_parameters - dropped_head
    # PEFT keeps adapters in fp32, unless verl casts them to their base's dtype.
    trained_bytes = 4 if network.upcast or (adapters and network.strategy == "ddp") else master
    state_bytes = _ADAM_8BIT_BYTES if network.optimizer == "adamw_8bit" else 2 * trained_bytes
    holes = 0.0

    if network.strategy.startswith("zero"):
        # DeepSpeed keeps weights and gradients in the compute dtype, and an fp32 copy with the optimizer.
        weights = parameters * network.compute_bytes / (group if network.sharded else 1)
        gradients = trainable * network.compute_bytes / (1 if network.strategy == "zero1" else group)
        optimizer = trainable * (4 + (state_bytes if network.optimizer == "adamw_8bit" else 8)) / group
        scratch = trainable * 4 / group
    else:
        shards = group if network.sharded else 1
        weights = ((parameters - trainable) * master + trainable * trained_bytes) / shards
        gradients, optimizer = trainable * trained_bytes / shards, trainable * state_bytes / shards
        # With several GPUs, DDP's buckets hold the gradients a second time.
        weights += gradients if network.strategy == "ddp" and group > 1 else 0
        scratch = gradients if network.optimizer == "adamw" and not network.fused_optimizer else 0
        holes = stranded_mib(shape, group, master) if network.strategy == "fsdp" else 0

    gathered_bytes = network.compute_bytes if network.sharded else 0
    return Footprint(
        parameters=parameters,
        trainable=trainable,
        root_parameters=root,
        weights_mib=weights / MIB,
        holes_mib=holes,
        gradients_mib=gradients / MIB,
        optimizer_mib=optimizer / MIB,
        step_scratch_mib=scratch / MIB,
        root_mib=root * gathered_bytes / MIB,
        layer_mib=(shape.layer_parameters + adapters / shape.layers) * gathered_bytes / MIB,
    )
