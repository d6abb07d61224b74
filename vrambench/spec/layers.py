"""The kinds of block that a decoder's layers are made of. Their activations are in `memory/layers.py`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from vrambench.spec.model import ModelShape


class Linear(NamedTuple):
    """One `nn.Linear` of a layer, under its name in transformers."""

    name: str
    inputs: int
    outputs: int


class LayerCache(NamedTuple):
    """What each of some alike layers keeps for one sequence as it generates, in elements on one device."""

    layers: int
    token_elements: int = 0  # keys and values, for each token
    window: int = 0  # the most tokens that it reads; 0: all
    conv_elements: int = 0  # a recurrent layer's last inputs
    state_elements: int = 0  # and its state, whatever the length


@dataclass(frozen=True, slots=True)
class LayerKind:
    """Alike layers of a model whose attention and MLP differ from layer to layer."""

    layers: int
    sliding: bool
    head_dim: int
    kv_heads: int
    kv_projections: int  # 1: the keys' serves the values too; 0: it reads an earlier layer's cache
    intermediate_size: int
    vectors: int


class LayerBlock(ABC):
    """Half of a layer: what mixes tokens, or the MLP that follows."""

    def __init__(self, shape: "ModelShape") -> None:
        names = shape.family.module_names
        self.shape = shape
        self.linears = tuple(Linear(names.get(name, name), *sizes) for name, *sizes in self._modules(shape))

    @abstractmethod
    def _modules(self, shape: "ModelShape") -> list[Linear]:
        """The linear modules, under Llama's names."""

    def tensors(self) -> list[int]:
        """Elements of each weight matrix."""
        return [linear.inputs * linear.outputs for linear in self.linears]

    def adapter_width(self, chosen: Callable[[str], bool]) -> int:
        """Adapter elements per unit of rank, on the modules whose names are chosen."""
        return sum(linear.inputs + linear.outputs for linear in self.linears if chosen(linear.name))

    def cache_elements(self, tensor_parallel: int) -> int:
        """What one token adds to the KV cache of one device."""
        return 0

    def recurrent_elements(self, tensor_parallel: int) -> tuple[int, int]:
        """One sequence's convolution state and recurrent state, on one device."""
        return 0, 0


class NoMixer(LayerBlock):
    """In Nemotron-H a layer is a mixer or an MLP, never both."""

    def _modules(self, shape: "ModelShape") -> list[Linear]:
        return []


class Attention(LayerBlock):
    """Multi-head or grouped-query attention."""

    def __init__(self, shape: "ModelShape", kv_projections: int = 2) -> None:
        self.kv_projections = kv_projections
        super().__init__(shape)

    def _modules(self, shape: "ModelShape") -> list[Linear]:
        hidden, queries, keys = shape.hidden_size, shape.query_size, shape.key_size
        output = Linear("o_proj", queries, hidden)
        if shape.fused_projections:
            return [Linear("qkv_proj", hidden, queries + 2 * keys), output]
        query = Linear("q_proj", hidden, queries * (2 if shape.gated_attention else 1))
        own = [Linear(name, hidden, keys) for name in ("k_proj", "v_proj")[: self.kv_projections]]
        return [query, *own, output]

    def cache_elements(self, tensor_parallel: int) -> int:
        heads = max(1, self.shape.kv_heads // tensor_parallel) if self.kv_projections else 0
        return 2 * heads * self.shape.head_dim


class LatentAttention(LayerBlock):
    """DeepSeek's multi-head latent attention. All heads share the latent, so every device holds all of it."""

    def _modules(self, shape: "ModelShape") -> list[Linear]:
        hidden, queries, rank = shape.hidden_size, shape.query_size, shape.q_lora_rank
        low_rank = [Linear("q_a_proj", hidden, rank), Linear("q_b_proj", rank, queries)]
        expanded = shape.heads * (shape.head_dim - shape.rope_head_dim + shape.value_head_dim)
        return [
            *(low_rank if rank else [Linear("q_proj", hidden, queries)]),
            Linear("kv_a_proj_with_mqa", hidden, shape.kv_lora_rank + shape.rope_head_dim),
            Linear("kv_b_proj", shape.kv_lora_rank, expanded),
            Linear("o_proj", shape.heads * shape.value_head_dim, hidden),
        ]

    def cache_elements(self, tensor_parallel: int) -> int:
        return self.shape.kv_lora_rank + self.shape.rope_head_dim


class LinearAttention(LayerBlock):
    """Gated DeltaNet, which keeps no KV cache."""

    def _modules(self, shape: "ModelShape") -> list[Linear]:
        values, heads = shape.delta_value_size, shape.delta_value_heads
        qkv = 2 * shape.delta_key_size + values
        widths = {"qkv": qkv, "z": values, "b": heads, "a": heads}
        if shape.family.fused_delta_net:
            widths = {"qkvz": qkv + values, "ba": 2 * heads}
        inputs = [Linear(f"in_proj_{name}", shape.hidden_size, width) for name, width in widths.items()]
        return [*inputs, Linear("out_proj", values, shape.hidden_size)]

    def recurrent_elements(self, tensor_parallel: int) -> tuple[int, int]:
        keys, values = self.shape.delta_key_size, self.shape.delta_value_size
        convolution = (2 * keys + values) * max(0, self.shape.conv_kernel - 1)
        return convolution // tensor_parallel, values * self.shape.state_size // tensor_parallel


class StateSpace(LayerBlock):
    """Mamba-2, which keeps no KV cache."""

    def _modules(self, shape: "ModelShape") -> list[Linear]:
        inner, hidden = shape.mamba_size, shape.hidden_size
        projected = 2 * inner + 2 * shape.mamba_groups * shape.state_size + shape.mamba_heads
        return [Linear("in_proj", hidden, projected), Linear("out_proj", inner, hidden)]

    def recurrent_elements(self, tensor_parallel: int) -> tuple[int, int]:
        shape, inner = self.shape, self.shape.mamba_size // tensor_parallel
        groups = max(1, shape.mamba_groups // tensor_parallel)  # copied, if there are more devices
        return (inner + 2 * groups * shape.state_size) * (shape.conv_kernel - 1), inner * shape.state_size


class Mlp(LayerBlock):
    """A dense MLP."""

    experts_per_token = 0

    def __init__(self, shape: "ModelShape", width: int) -> None:
        self.width = self.active_width = width  # the second is what one token passes through
        super().__init__(shape)

    def _modules(self, shape: "ModelShape") -> list[Linear]:
        hidden, width = shape.hidden_size, self.width
        if not width:
            return []
        up, down = Linear("up_proj", hidden, width), Linear("down_proj", width, hidden)
        if not shape.gated_mlp:
            return [up, down]
        if shape.fused_projections or shape.fused_mlp:
            return [Linear("gate_up_proj", hidden, 2 * width), down]
        inputs = shape.layer_input_size
        mixing = (
            Linear("per_layer_input_gate", hidden, inputs),
            Linear("per_layer_projection", inputs, hidden),
        )
        return [Linear("gate_proj", hidden, width), up, down, *(mixing if inputs else ())]


class Experts(Mlp):
    """Routed experts, beside a shared one that is a dense MLP. Only that has linear modules."""

    def __init__(self, shape: "ModelShape") -> None:
        super().__init__(shape, shape.shared_expert_size)
        self.experts_per_token = shape.experts_per_token
        self.active_width += shape.experts_per_token * shape.expert_intermediate_size

    def _modules(self, shape: "ModelShape") -> list[Linear]:
        gate = [Linear("shared_expert_gate", shape.hidden_size, 1)] if shape.shared_expert_gate else []
        hidden, latent = shape.hidden_size, shape.expert_latent_size
        around = [Linear("fc1_latent_proj", hidden, latent), Linear("fc2_latent_proj", latent, hidden)]
        return super()._modules(shape) + gate + (around if latent else [])

    def tensors(self) -> list[int]:
        """Transformers 5 holds all experts' gate and up in one tensor, and their down in another."""
        shape = self.shape
        down = (
            shape.experts * (shape.expert_latent_size or shape.hidden_size) * shape.expert_intermediate_size
        )
        return [*super().tensors(), shape.experts * shape.hidden_size, (1 + shape.gated_mlp) * down, down]

    def adapter_width(self, chosen: Callable[[str], bool]) -> int:
        shape, family, shared = self.shape, self.shape.family, super().adapter_width(chosen)
        hidden, inner = shape.hidden_size, shape.expert_intermediate_size
        router = hidden + shape.experts
        if not shape.adaptable_experts:
            return shared + (router if family.plain_router and chosen(family.plain_router) else 0)
        names = ("gate_proj", "up_proj", "down_proj")
        gate, up, down = (chosen(family.expert_names.get(name, name)) for name in names)
        # PEFT adapts the fused gate and up at twice the rank.
        per_expert = (gate + up) * (hidden + 2 * inner) + down * (hidden + inner)
        return shared + shape.experts * per_expert + chosen("gate") * router


class LayerGroup(NamedTuple):
    """Layers that are alike. The other figures are those of one."""

    number: int
    mixer: LayerBlock
    mlp: Mlp
    vectors: int  # elements of the norms and biases

    @property
    def tensors(self) -> list[int]:
        return self.mixer.tensors() + self.mlp.tensors()

    @property
    def parameters(self) -> int:
        return sum(self.tensors) + self.vectors
