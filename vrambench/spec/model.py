"""A decoder's dimensions, and the element counts that follow from them."""

import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from vrambench.spec.codec import NOT_IN_ID

# Where transformers does not use Llama's names.
_NEOX_NAMES = {"qkv_proj": "query_key_value", "o_proj": "dense"}
_NEOX_NAMES |= {"up_proj": "dense_h_to_4h", "down_proj": "dense_4h_to_h"}
_NAMES = {
    "gpt2": {"qkv_proj": "c_attn", "o_proj": "c_proj", "up_proj": "c_fc", "down_proj": "c_proj"},
    "gpt_neox": _NEOX_NAMES,
    "phi": {"o_proj": "dense", "up_proj": "fc1", "down_proj": "fc2"},
    "starcoder2": {"up_proj": "c_fc", "down_proj": "c_proj"},
}
_EXPERT_TARGETS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class Linear(NamedTuple):
    """One `nn.Linear` of a layer, under its name in transformers."""

    name: str
    inputs: int
    outputs: int


class _Layers(NamedTuple):
    """Layers that are alike."""

    number: int
    linears: tuple[Linear, ...]
    routed: bool
    parameters: int  # of one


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
    fused_projections: bool = False  # one module for query, key and value, and one for gate and up
    experts: int = 0
    experts_per_token: int = 0
    expert_intermediate_size: int = 0
    gated_mlp: bool = True
    fused_mlp: bool = False  # one module for gate and up, but three for the attention
    gated_attention: bool = False  # the query projection also yields a gate
    layer_vectors: int | None = None  # elements of a layer's norms and biases; None: Llama's, by the flags
    outer_parameters: int | None = None  # outside the layers, embedding and head; None: the last norm
    dense_layers: int = 0  # of a model with experts, the layers without them
    shared_expert_size: int = 0
    shared_expert_gate: bool = False
    adaptable_experts: bool = True  # whether PEFT puts adapters on the fused experts and their router
    # Multi-head latent attention. `head_dim` then counts the rotary part too.
    kv_lora_rank: int = 0
    q_lora_rank: int = 0
    rope_head_dim: int = 0
    value_head_dim: int = 0
    # Gated DeltaNet layers, which take the place of attention and keep no KV cache.
    delta_layers: int = 0
    delta_key_size: int = 0
    delta_value_size: int = 0
    delta_value_heads: int = 0
    delta_vectors: int = 0
    unmodelled: tuple[str, ...] = field(default=(), metadata=NOT_IN_ID)

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        """The linear modules of the largest layer. Routed experts are fused tensors, and not among them."""
        return max(self._layers, key=lambda layers: layers.parameters).linears

    @cached_property
    def layer_parameters(self) -> int:
        """Elements of the largest layer."""
        return max(layers.parameters for layers in self._layers)

    @cached_property
    def all_layer_parameters(self) -> int:
        """Elements of all layers together."""
        return sum(layers.number * layers.parameters for layers in self._layers)

    @property
    def embedding_parameters(self) -> int:
        """Elements of the token embedding, and so of the output head."""
        return self.vocab_size * self.hidden_size

    @property
    def non_layer_parameters(self) -> int:
        """Elements outside the layers: the embeddings, the last norm and an untied head."""
        outer = self.hidden_size if self.outer_parameters is None else self.outer_parameters
        return self.embedding_parameters * (1 if self.tied_embeddings else 2) + outer

    @cached_property
    def parameters(self) -> int:
        """Every element of the model, a tied head counted once."""
        return self.all_layer_parameters + self.non_layer_parameters

    @cached_property
    def largest_tensor_parameters(self) -> int:
        """Elements of the largest single weight. Transformers 5 holds all experts' gate and up in one."""
        fused_experts = self.experts * self.hidden_size * 2 * self.expert_intermediate_size
        weights = (linear.inputs * linear.outputs for layers in self._layers for linear in layers.linears)
        return max(self.embedding_parameters, fused_experts, *weights)

    @cached_property
    def active_intermediate_size(self) -> int:
        """The MLP width that one token passes through: with experts, those it is routed to and the shared."""
        if not self.experts:
            return self.intermediate_size
        routed = self.experts_per_token * self.expert_intermediate_size + self.shared_expert_size
        return max(routed, self.intermediate_size if self.dense_layers else 0)

    def lora_parameters(self, rank: int, targets: tuple[str, ...] | None = None) -> int:
        """Elements of the adapters on the named modules; `None` is PEFT's `all-linear`."""
        return rank * (self._all_linear_width if targets is None else _adapted_width(self, targets))

    def kv_elements_per_token(self, tensor_parallel: int = 1) -> int:
        """Cache elements that one token takes on one device, over all layers."""
        layers = self.layers - self.delta_layers
        if self.kv_lora_rank:  # The latent is shared by all heads, so every device holds all of it.
            return layers * (self.kv_lora_rank + self.rope_head_dim)
        return 2 * layers * max(1, self.kv_heads // tensor_parallel) * self.head_dim

    @cached_property
    def _all_linear_width(self) -> int:
        return _adapted_width(self, None)

    @cached_property
    def _layers(self) -> tuple[_Layers, ...]:
        dense = self.dense_layers if self.experts else 0
        routed, vectors = self.experts > 0, self._vectors()
        kinds = (
            (dense, self._attention(), False, vectors),
            (self.delta_layers, self._delta_net(), routed, self.delta_vectors),
            (self.layers - dense - self.delta_layers, self._attention(), routed, vectors),
        )
        return tuple(self._alike(*kind) for kind in kinds if kind[0] > 0)

    def _alike(self, number: int, mixer: list[Linear], routed: bool, vectors: int) -> _Layers:
        names = _NAMES.get(self.model_type, {})
        modules = mixer + self._mlp(self.shared_expert_size if routed else self.intermediate_size)
        if routed and self.shared_expert_gate:
            modules.append(Linear("shared_expert_gate", self.hidden_size, 1))
        linears = tuple(linear._replace(name=names.get(linear.name, linear.name)) for linear in modules)
        experts = self.experts * self.hidden_size * (3 * self.expert_intermediate_size + 1) if routed else 0
        weights = sum(linear.inputs * linear.outputs for linear in linears)
        return _Layers(number, linears, routed, weights + experts + vectors)

    def _vectors(self) -> int:
        if self.layer_vectors is not None:
            return self.layer_vectors
        biases = (self.heads + 2 * self.kv_heads) * self.head_dim if self.qkv_bias else 0
        return biases + 2 * self.hidden_size + (2 * self.head_dim if self.qk_norm else 0)

    def _attention(self) -> list[Linear]:
        if self.kv_lora_rank:
            return self._latent_attention()
        hidden, queries, keys = self.hidden_size, self.heads * self.head_dim, self.kv_heads * self.head_dim
        output = Linear("o_proj", queries, hidden)
        if self.fused_projections:
            return [Linear("qkv_proj", hidden, queries + 2 * keys), output]
        query = Linear("q_proj", hidden, queries * (2 if self.gated_attention else 1))
        return [query, Linear("k_proj", hidden, keys), Linear("v_proj", hidden, keys), output]

    def _latent_attention(self) -> list[Linear]:
        hidden, queries, rank = self.hidden_size, self.heads * self.head_dim, self.q_lora_rank
        low_rank = [Linear("q_a_proj", hidden, rank), Linear("q_b_proj", rank, queries)]
        expanded = self.heads * (self.head_dim - self.rope_head_dim + self.value_head_dim)
        return [
            *(low_rank if rank else [Linear("q_proj", hidden, queries)]),
            Linear("kv_a_proj_with_mqa", hidden, self.kv_lora_rank + self.rope_head_dim),
            Linear("kv_b_proj", self.kv_lora_rank, expanded),
            Linear("o_proj", self.heads * self.value_head_dim, hidden),
        ]

    def _delta_net(self) -> list[Linear]:
        values, heads = self.delta_value_size, self.delta_value_heads
        qkv = 2 * self.delta_key_size + values
        if self.model_type == "qwen3_next":
            widths = {"qkvz": qkv + values, "ba": 2 * heads}
        else:
            widths = {"qkv": qkv, "z": values, "b": heads, "a": heads}
        inputs = [Linear(f"in_proj_{name}", self.hidden_size, width) for name, width in widths.items()]
        return [*inputs, Linear("out_proj", values, self.hidden_size)]

    def _mlp(self, width: int) -> list[Linear]:
        if not width:
            return []
        up, down = Linear("up_proj", self.hidden_size, width), Linear("down_proj", width, self.hidden_size)
        if not self.gated_mlp:
            return [up, down]
        if self.fused_projections or self.fused_mlp:
            return [Linear("gate_up_proj", self.hidden_size, 2 * width), down]
        return [up._replace(name="gate_proj"), up, down]


@lru_cache(maxsize=256)
def _adapted_width(shape: ModelShape, targets: tuple[str, ...] | None) -> int:
    """Adapter elements per unit of rank."""

    def chosen(name: str) -> bool:
        return targets is None or any(_names(target, name) for target in targets)

    hidden, inner = shape.hidden_size, shape.expert_intermediate_size
    gate, up, down = (
        chosen(old if shape.model_type == "mixtral" else new) for new, old in _EXPERT_TARGETS.items()
    )
    # PEFT adapts the fused gate and up at twice the rank.
    per_expert = (gate + up) * (hidden + 2 * inner) + down * (hidden + inner)
    routed = shape.experts * per_expert + chosen("gate") * (hidden + shape.experts)
    if not shape.adaptable_experts:  # Granite's router is a plain linear module, named `layer`.
        routed = (shape.model_type == "granitemoe" and chosen("layer")) * (hidden + shape.experts)
    width = sum(shape.vocab_size + hidden for name in ("lm_head", "embed_tokens") if name in (targets or ()))
    for layers in shape._layers:
        own = sum(linear.inputs + linear.outputs for linear in layers.linears if chosen(linear.name))
        width += layers.number * (own + layers.routed * routed)
    return width


def _names(target: str, module: str) -> bool:
    """PEFT takes a module's name, the end of its path, or a regular expression for the whole path."""
    if re.fullmatch(r"[\w.-]+", target):
        return target == "all-linear" or target.rpartition(".")[2] == module
    block = "mlp" if module.startswith(("gate", "up", "down", "shared")) else "self_attn"
    try:
        return re.fullmatch(target, f"model.layers.0.{block}.{module}") is not None
    except re.error:
        return False
