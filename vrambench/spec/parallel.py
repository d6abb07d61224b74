"""How Megatron cuts a network over the GPUs, and what its optimizer keeps."""

from dataclasses import dataclass
from typing import Literal

StateDtype = Literal["fp32", "bf16", "fp16", "fp8"]


@dataclass(frozen=True, slots=True)
class Megatron:
    """A role's settings that only Megatron has.

    Context parallelism is the role's `sequence_parallel`; full recomputation, its `gradient_checkpointing`.
    """

    tensor: int = 1
    pipeline: int = 1
    virtual: int = 1  # chunks of layers in each pipeline stage
    expert: int = 1
    expert_tensor: int | None = None  # None: as `tensor`
    split_sequence: bool = True  # Megatron's `sequence_parallel`: the residual stream is cut by `tensor` too
    first_layers: int | None = None  # of the first pipeline stage; None: an even share
    last_layers: int | None = None
    counts_embedding: bool = False  # as one layer, when the layers are shared out
    counts_loss: bool = False
    chunk_layers: tuple[int, ...] | None = (
        None  # an explicit layout: each chunk's layers, in the model's order
    )
    recompute_block: bool = (
        False  # only the first `recompute_layers` of each chunk; else all, so many at a time
    )
    recompute_layers: int = 1
    recompute_modules: tuple[str, ...] = ()  # selective recomputation
    distributed_optimizer: bool = True
    precision_aware: bool = False
    gradient_dtype: StateDtype = "fp32"
    first_moment_dtype: StateDtype = "fp32"
    second_moment_dtype: StateDtype = "fp32"
    cpu_optimizer_share: float = 0.0  # of the parameters, whose optimizer state and step are on the host
    sharded: bool = False  # Megatron's own FSDP: weights and gradients are cut as the optimizer's state is
    draft_layers: int = 0  # of multi-token prediction, on the last stage
    fp8: bool = False  # the layers multiply in fp8, with copies of their weights
    mbridge: bool = False  # it builds a model with a vision tower, and not Megatron-Bridge
    rounds_experts: bool = False  # to 4 bits in each forward pass, for quantisation-aware training

    @property
    def chunks(self) -> int:
        """Runs of consecutive layers in the whole model. Chunk i lies on stage i modulo `pipeline`."""
        return len(self.chunk_layers) if self.chunk_layers else self.pipeline * self.virtual

    def shares(self, layers: int) -> list[float]:
        """Each chunk's layers, by `transformer_block.get_num_layers_to_build`. Megatron wants whole ones."""
        if self.chunk_layers:
            return list(self.chunk_layers)
        ends = {0: self.first_layers, self.pipeline - 1: self.last_layers} if self.pipeline > 1 else {}
        if fixed := {stage: count for stage, count in ends.items() if count is not None}:
            rest = (layers - sum(fixed.values())) / max(1, self.pipeline - len(fixed))
            return [fixed.get(stage, rest) / self.virtual for stage in range(self.pipeline)] * self.virtual
        shares = [(layers + self.counts_embedding + self.counts_loss) / self.chunks] * self.chunks
        shares[0] -= self.counts_embedding
        shares[-1] -= self.counts_loss
        return shares
