"""Gemma 4's unlike layers and its audio tower, as transformers 5.23 builds them (`modeling_gemma4.py`)."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vrambench.catalog.towers import Size
from vrambench.spec import ModelShape
from vrambench.spec.layers import LayerKind

_SUBSAMPLING = 9 * 128 + 128 + 9 * 128 * 32 + 32  # two convolutions of 3 by 3, each with a norm
_SUBSAMPLED_WIDTH = 128 // 4 * 32


def with_layer_kinds(shape: ModelShape, values: Mapping[str, Any], size: Size) -> ModelShape:
    """Layers of full attention have wider heads, and the last layers read the keys of earlier ones."""
    listed = values.get("layer_types")
    names = listed[: shape.layers] if isinstance(listed, list) else []
    slides = [name == "sliding_attention" for name in names]
    slides += [(index + 1) % 6 > 0 for index in range(len(slides), shape.layers)]
    slides[-1] = False
    first_shared = max(1, shape.layers - size("num_kv_shared_layers", 0))
    as_values = bool(values.get("attention_k_eq_v"))
    full_kv_heads = size("num_global_key_value_heads", shape.kv_heads) if as_values else shape.kv_heads
    inputs, hidden = size("hidden_size_per_layer_input", 0), shape.hidden_size
    # With experts come three more norms, and the router's scales.
    norms = hidden * (4 + bool(inputs)) + bool(shape.experts) * (4 * hidden + shape.experts)
    kinds = []
    counts = Counter((sliding, index >= first_shared) for index, sliding in enumerate(slides))
    for (sliding, shared), layers in counts.items():
        head_dim = shape.head_dim if sliding else size("global_head_dim", 512)
        kv_heads = shape.kv_heads if sliding else full_kv_heads
        projections = 0 if shared else 1 if as_values and not sliding else 2
        width = shape.intermediate_size * (2 if shared and values.get("use_double_wide_mlp") else 1)
        biases = shape.qkv_bias * ((shape.heads + projections * kv_heads) * head_dim + hidden)
        vectors = norms + biases + head_dim * (1 if shared else 2)
        kinds.append(LayerKind(layers, sliding, head_dim, kv_heads, projections, width, vectors))
    table = size("vocab_size_per_layer_input", 0) * shape.layers * inputs
    return replace(
        shape,
        layer_kinds=tuple(kinds),
        sliding_layers=sum(slides),
        sliding_window=size("sliding_window", 512),
        shared_expert_size=shape.intermediate_size * bool(shape.experts),
        layer_input_size=inputs,
        layer_embedding_parameters=table,
        outer_parameters=hidden + table + (shape.layers * hidden + 1) * inputs,
    )


def in_first_spelling(values: Mapping[str, Any]) -> dict[str, Any]:
    """Later releases save the dimensions of full attention under `per_layer_config`, by layer."""
    by_layer, renamed = values.get("per_layer_config"), {}
    for layer in by_layer.values() if isinstance(by_layer, dict) else ():
        if isinstance(layer, dict):
            renamed["global_head_dim"] = layer.get("head_dim")
            renamed["num_global_key_value_heads"] = layer.get("num_key_value_heads")
    return {**renamed, **values, **({} if values.get("enable_moe_block") else {"num_experts": None})}


def with_audio(shape: ModelShape, size: Size) -> ModelShape:
    """A conformer. Its weights are counted with what lies outside the layers, and never as quantised."""
    hidden, layers, out = (
        size("hidden_size", 1024),
        size("num_hidden_layers", 12),
        size("output_proj_dims", 1536),
    )
    # Two MLPs, five projections of the attention, a gated convolution, and nine norms.
    layer = (16 + 5 + 3) * hidden**2 + (9 + size("conv_kernel_size", 5)) * hidden
    layer += hidden // size("num_attention_heads", 8)
    outer = _SUBSAMPLING + _SUBSAMPLED_WIDTH * hidden + (hidden + 1 + shape.hidden_size) * out
    return replace(
        shape,
        audio_parameters=layers * layer + outer,
        audio_adapter_width=layers * (20 + 10 + 5) * hidden,
    )
