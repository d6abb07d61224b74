"""The networks of a job: the actor, the critic and a separate reference."""

from typing import NamedTuple

from vrambench.spec import ModelShape
from vrambench.spec.parallel import Megatron
from vrambench.spec.quantization import Quantization


class Role(NamedTuple):
    """One network, and how it is to be laid out over the GPUs."""

    shape: ModelShape
    group: int  # GPUs that share one copy
    master_bytes: int
    compute_bytes: int
    reshards: bool = True
    value_head: bool = False
    trained: bool = True
    lora_rank: int = 0
    lora_targets: tuple[str, ...] | None = None
    optimizer: str = "adamw"
    fused_optimizer: bool = False
    gradient_checkpointing: bool = True
    param_offload: bool = False
    optimizer_offload: bool = False
    cpu_offload: bool = False
    upcast: bool = False  # trained parameters are kept in fp32, whatever they were loaded in
    autocast: bool = False  # weights are used as they are stored, and each operation casts them
    megatron: Megatron | None = None
    pipeline_stage: int = 0
    context_parallel: int = 1
    paged_optimizer: bool = False
    frozen_tower: bool = False
    base: Quantization | None = None  # of the frozen weights under the adapters
    kahan_optimizer: bool = False
    fused_layers: bool = False
    embedding_offload: bool = False
    frees_fp8_copies: bool = False
    fake_quantized: Quantization | None = None

    @property
    def stream_bytes(self) -> int:
        """The width of the residual stream: under autocast it stays that of the stored weights."""
        return self.master_bytes if self.autocast else self.compute_bytes

    @property
    def adapters(self) -> int:
        """Elements of the LoRA adapters. A tower is taken to have them throughout, unless it is frozen."""
        if not self.lora_rank:
            return 0
        width = self.shape.tower.adapter_width if self.shape.tower and not self.frozen_tower else 0
        return self.shape.lora_parameters(self.lora_rank, self.lora_targets) + self.lora_rank * width

    @property
    def root_parameters(self) -> int:
        """Elements outside the layers. A value head takes the place of an untied output head."""
        dropped = self.value_head and not self.shape.tied_embeddings
        merger = self.shape.tower.outer_parameters if self.shape.tower else 0
        return self.shape.non_layer_parameters + merger - dropped * self.shape.embedding_parameters

    @property
    def parameters(self) -> int:
        """Every element, adapters included."""
        tower = self.shape.tower
        blocks = tower.layers * tower.layer_parameters if tower else 0
        return self.shape.all_layer_parameters + blocks + self.root_parameters + self.adapters

    @property
    def trainable(self) -> int:
        """The elements that get gradients."""
        frozen = self.shape.tower.parameters if self.shape.tower and self.frozen_tower else 0
        return (self.adapters or self.parameters - frozen) if self.trained else 0


class Batch(NamedTuple):
    """The fullest micro-batch of a pass, on one GPU."""

    tokens: float  # through the layers, padding included
    response_tokens: float
    micro_batches: int  # in the pass
