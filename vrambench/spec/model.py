"""A decoder's dimensions, and the element counts that follow from them."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from vrambench.spec.codec import NOT_IN_ID
from vrambench.spec.families import FAMILIES, UNKNOWN, Family
from vrambench.spec.layers import (
    Attention,
    Experts,
    LatentAttention,
    LayerCache,
    LayerGroup,
    LayerKind,
    Linear,
    LinearAttention,
    Mlp,
    NoMixer,
    StateSpace,
)
from vrambench.spec.quantization import Quantization
from vrambench.spec.tower import Tower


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
    # Mamba-2 layers, which keep no KV cache either.
    mamba_layers: int = 0
    mamba_size: int = 0
    mamba_heads: int = 0
    mamba_groups: int = 0
    # Of either kind: the state's elements for each value, the convolution's length, the scan's chunk.
    state_size: int = 0
    conv_kernel: int = 0
    scan_chunk: int = 0
    fp32_state: bool = False  # the config asks engines for it
    mlp_layers: int = 0  # layers that are an MLP or experts alone; if there are any, the others have no MLP
    expert_latent_size: int = 0  # the width that routed experts read and write; 0: the hidden size
    sliding_layers: int = 0  # attention layers that read only the last `sliding_window` tokens
    sliding_window: int = 0
    tower: Tower | None = None
    quantization: Quantization | None = None  # of the checkpoint
    layer_kinds: tuple[LayerKind, ...] | None = None  # None: all have the dimensions above
    # An embedding that gives each layer an input of its own. Its elements are among `outer_parameters`.
    layer_input_size: int = 0
    layer_embedding_parameters: int = 0
    audio_parameters: int = 0  # an audio tower, which is held and not run
    audio_adapter_width: int = 0

    @property
    def family(self) -> Family:
        """What is known of its `model_type`."""
        return FAMILIES.get(self.model_type, UNKNOWN)

    @property
    def query_size(self) -> int:
        """The width of all heads' queries."""
        return self.heads * self.head_dim

    @property
    def key_size(self) -> int:
        """The width of all heads' keys, and so of their values."""
        return self.kv_heads * self.head_dim

    @cached_property
    def layer_groups(self) -> tuple[LayerGroup, ...]:
        """The layers, by kind."""
        if self.layer_kinds:
            return tuple(map(self._group_of, self.layer_kinds))
        attention = LatentAttention(self) if self.kv_lora_rank else Attention(self)
        dense, vectors = Mlp(self, self.intermediate_size), self.layer_vectors
        mlp, first = (Experts(self), self.dense_layers) if self.experts else (dense, 0)
        if vectors is None:
            biases = self.qkv_bias * (self.query_size + 2 * self.key_size)
            vectors = biases + 2 * self.hidden_size + self.qk_norm * 2 * self.head_dim
        groups = [LayerGroup(first, attention, dense, vectors)]
        rest, norms = self.layers - first, 2 * self.hidden_size
        if self.mlp_layers:
            alone, norms = NoMixer(self), self.hidden_size
            groups = [
                LayerGroup(first, alone, dense, norms),
                LayerGroup(self.mlp_layers - first, alone, mlp, norms),
            ]
            rest, mlp, vectors = self.layers - self.mlp_layers, Mlp(self, 0), norms
        convolved = self.mamba_size + 2 * self.mamba_groups * self.state_size
        mamba_vectors = norms + convolved * (self.conv_kernel + 1) + 3 * self.mamba_heads + self.mamba_size
        groups += [
            LayerGroup(self.delta_layers, LinearAttention(self), mlp, self.delta_vectors),
            LayerGroup(self.mamba_layers, StateSpace(self), mlp, mamba_vectors),
            LayerGroup(rest - self.recurrent_layers, attention, mlp, vectors),
        ]
        return tuple(group for group in groups if group.number > 0)

    def _group_of(self, kind: LayerKind) -> LayerGroup:
        attention = Attention(
            replace(self, head_dim=kind.head_dim, kv_heads=kind.kv_heads), kind.kv_projections
        )
        mlp = Experts(self) if self.experts else Mlp(self, kind.intermediate_size)
        return LayerGroup(kind.layers, attention, mlp, kind.vectors)

    @property
    def recurrent_layers(self) -> int:
        """Layers that keep a state of fixed size in place of a KV cache."""
        return self.delta_layers + self.mamba_layers

    @cached_property
    def expert_layers(self) -> int:
        """Layers that have routed experts."""
        return sum(group.number for group in self.layer_groups if isinstance(group.mlp, Experts))

    @cached_property
    def expert_parameters(self) -> int:
        """Elements of all routed experts, without their routers and the shared ones."""
        return self.expert_layers * sum(Experts(self).tensors()[-2:])

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        """The linear modules of the largest layer. Routed experts are fused tensors, and not among them."""
        largest = max(self.layer_groups, key=lambda group: group.parameters)
        return largest.mixer.linears + largest.mlp.linears

    @cached_property
    def layer_parameters(self) -> int:
        """Elements of the largest layer."""
        return max(group.parameters for group in self.layer_groups)

    @cached_property
    def all_layer_parameters(self) -> int:
        """Elements of all layers together."""
        return sum(group.number * group.parameters for group in self.layer_groups)

    @cached_property
    def embedding_parameters(self) -> int:
        """Elements of the token embedding, and so of the output head."""
        return self.vocab_size * self.hidden_size

    @cached_property
    def non_layer_parameters(self) -> int:
        """Elements outside the layers: the embeddings, the last norm, an untied head and an audio tower."""
        outer = self.hidden_size if self.outer_parameters is None else self.outer_parameters
        return self.embedding_parameters * (1 if self.tied_embeddings else 2) + outer + self.audio_parameters

    @cached_property
    def decoder_parameters(self) -> int:
        """Every element but a vision tower's, a tied head counted once."""
        return self.all_layer_parameters + self.non_layer_parameters

    @cached_property
    def parameters(self) -> int:
        """Every element of the model."""
        return self.decoder_parameters + (self.tower.parameters if self.tower else 0)

    @cached_property
    def largest_tensor_parameters(self) -> int:
        """Elements of the largest single weight."""
        return max(
            self.embedding_parameters,
            self.layer_embedding_parameters,
            *(max(group.tensors) for group in self.layer_groups),
        )

    @cached_property
    def active_intermediate_size(self) -> int:
        """The MLP width that one token passes through: with experts, those it is routed to and the shared."""
        return max(group.mlp.active_width for group in self.layer_groups)

    def lora_parameters(self, rank: int, targets: tuple[str, ...] | None = None) -> int:
        """Elements of the adapters on the named modules; `None` is PEFT's `all-linear`."""
        return rank * (self._all_linear_width if targets is None else _adapted_width(self, targets))

    def kv_elements_per_token(self, tensor_parallel: int = 1) -> int:
        """Cache elements that one token takes on one device, over all layers."""
        return sum(group.number * group.mixer.cache_elements(tensor_parallel) for group in self.layer_groups)

    def caches(self, tensor_parallel: int = 1) -> tuple[LayerCache, ...]:
        """What the layers keep on one device, by kind: full attention, sliding windows, recurrent layers."""
        if self.layer_kinds:
            return tuple(
                LayerCache(kind.layers, each, kind.sliding * self.sliding_window)
                for kind, group in zip(self.layer_kinds, self.layer_groups, strict=True)
                if (each := group.mixer.cache_elements(tensor_parallel))
            )
        attending, elements, recurrent = 0, 0, []
        for number, mixer, _, _ in self.layer_groups:
            if each := mixer.cache_elements(tensor_parallel):
                attending, elements = attending + number, each
            elif any(state := mixer.recurrent_elements(tensor_parallel)):
                recurrent.append(LayerCache(number, 0, 0, *state))
        sliding = min(self.sliding_layers, attending)
        kinds = LayerCache(attending - sliding, elements), LayerCache(sliding, elements, self.sliding_window)
        return tuple(kind for kind in (*kinds, *recurrent) if kind.layers)

    @cached_property
    def _all_linear_width(self) -> int:
        return _adapted_width(self, None) + self.audio_adapter_width


@lru_cache(maxsize=256)
def _adapted_width(shape: ModelShape, targets: tuple[str, ...] | None) -> int:
    """Adapter elements per unit of rank."""

    def chosen(name: str) -> bool:
        return targets is None or any(_names(target, name) for target in targets)

    outer = sum(name in (targets or ()) for name in ("lm_head", "embed_tokens"))
    inputs = shape.layers * shape.layer_input_size
    projection = shape.hidden_size + inputs if inputs and chosen("per_layer_model_projection") else 0
    return (
        projection
        + outer * (shape.vocab_size + shape.hidden_size)
        + sum(
            group.number * (group.mixer.adapter_width(chosen) + group.mlp.adapter_width(chosen))
            for group in shape.layer_groups
        )
    )


def _names(target: str, module: str) -> bool:
    """PEFT takes a module's name, the end of its path, or a regular expression for the whole path."""
    if re.fullmatch(r"[\w.-]+", target):
        return target == "all-linear" or target.rpartition(".")[2] == module
    block = "mlp" if module.startswith(("gate", "up", "down", "shared")) else "self_attn"
    try:
        return re.fullmatch(target, f"model.layers.0.{block}.{module}") is not None
    except re.error:
        return False
