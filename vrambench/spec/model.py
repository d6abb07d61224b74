"""A decoder's dimensions, and the element counts that follow from them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vrambench.spec.codec import NOT_IN_ID


class Linear(NamedTuple):
    """One `nn.Linear` of a layer, under its name in transformers."""

    name: str
    inputs: int
    outputs: int


@dataclass(frozen=True)
class ModelShape:
    """What a `config.json` says about memory. The name may be a path, so it is no part of a job's id."""

    name: str = field(metadata=NOT_IN_ID)
    model_type: str
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    tied_embeddings: bool
    max_positions: int
    qkv_bias: bool = False
    qk_norm: bool = False
    fused_projections: bool = False
    experts: int = 0
    experts_per_token: int = 0
    expert_intermediate_size: int = 0

    @property
    def linears(self) -> tuple[Linear, ...]:
        """The linear modules of one layer."""
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shared = (Linear("o_proj", queries, hidden), Linear("down_proj", inner, hidden))
        if self.fused_projections:
            return (
                Linear("qkv_proj", hidden, queries + 2 * keys),
                Linear("gate_up_proj", hidden, 2 * inner),
                *shared,
            )
        return (
            Linear("q_proj", hidden, queries),
            Linear("k_proj", hidden, keys),
            Linear("v_proj", hidden, keys),
            Linear("gate_proj", hidden, inner),
            Linear("up_proj", hidden, inner),
            *shared,
        )

    @property
    def layer_parameters(self) -> int:
        """Elements of the largest layer."""
        biases = (self.heads + 2 * self.kv_heads) * self.head_dim if self.qkv_bias else 0
        norms = 2 * self.hidden_size + (2 * self.head_dim if self.qk_norm else 0)
        return sum(linear.inputs * linear.outputs for linear in self.linears) + biases + norms

    @property
    def embedding_parameters(self) -> int:
        """Elements of the token embedding, and so of the output head."""
        return self.vocab_size * self.hidden_size

    @property
    def non_layer_parameters(self) -> int:
        """Elements outside the layers: the embedding, the last norm and an untied head."""
        return self.embedding_parameters * (1 if self.tied_embeddings else 2) + self.hidden_size

    @property
    def parameters(self) -> int:
        """Every element of the model, a tied head counted once."""
        return self.layers * self.layer_parameters + self.non_layer_parameters

    @property
    def largest_tensor_parameters(self) -> int:
        """Elements of the largest single weight."""
        return max(self.embedding_parameters, *(linear.inputs * linear.outputs for linear in self.linears))

    @property
    def active_intermediate_size(self) -> int:
        """The MLP width that one token passes through: with experts, those it is routed to and the shared."""
        return self.intermediate_size

    def lora_parameters(self, rank: int, targets: tuple[str, ...] | None = None) -> int:
        """Elements of the adapters on the named modules; `None` is PEFT's `all-linear`."""
        chosen = (linear for linear in self.linears if targets is None or linear.name in targets)
        return self.layers * rank * sum(linear.inputs + linear.outputs for linear in chosen)

    def kv_elements_per_token(self, tensor_parallel: int = 1) -> int:
        """Cache elements that one token takes on one device, over all layers."""
        return 2 * self.layers * max(1, self.kv_heads // tensor_parallel) * self.head_dim
