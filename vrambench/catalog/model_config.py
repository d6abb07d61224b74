"""A model's shape from its `config.json`, without transformers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from vrambench.catalog import gemma4
from vrambench.catalog.quantization import quantization_from
from vrambench.catalog.towers import TOWERS
from vrambench.errors import InputError
from vrambench.spec import ModelShape
from vrambench.spec.families import FAMILIES, OTHER_SPELLINGS, UNKNOWN, Family, Flag
from vrambench.spec.tower import Tower

_LARGEST = 2**31
_USUAL_POSITIONS = 32768
_DELTA_CHUNK = 64
_MOST_LAYERS = 10_000
_RECURRENT = re.compile("mamba|ssm|linear_att(?:entio)?n|conv_l_cache|hybrid_override|recurrent")

# A hybrid's layers by Nemotron-H's letters, under the names that configs give them.
_LETTERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "moe": "E",
    "mlp": "-",
}


@dataclass(frozen=True)
class _Config:
    values: Mapping[str, Any]
    place: str

    def size(self, key: str, default: int | None = None) -> int:
        """A whole number; zero or absent only if there is a default to take its place."""
        for spelling in (key, *OTHER_SPELLINGS.get(key, ())):
            value = self.values.get(spelling)
            if isinstance(value, list) and value and all(type(item) is int for item in value):
                value = max(value)  # One for each layer, in a few architectures that are not known here.
            if value is None or (value == 0 and default is not None):
                continue
            if type(value) not in (int, float) or not 0 < value < _LARGEST or value != int(value):
                raise InputError(f"{self.place}: {spelling} is {value!r:.60}, not a positive whole number.")
            return int(value)
        if default is None:
            raise InputError(f"{self.place} has no {key}; give the config.json of a decoder language model.")
        return default

    def flag(self, flag: Flag) -> bool:
        value = flag if isinstance(flag, bool) else self.values.get(flag) or False
        if value not in (True, False):
            raise InputError(f"{self.place}: {flag} is {value!r:.60}, not true or false.")
        return bool(value)

    def listed(self, key: str) -> list[Any]:
        value = self.values.get(key)
        return value if isinstance(value, list) else []


def shape_from_config(document: Any, name: str, place: str) -> ModelShape:
    """The shape that a parsed `config.json` describes. `place` names the file in messages."""
    if not isinstance(document, dict):
        raise InputError(f"{place} is not a model's config.json: it does not hold a JSON object.")
    text = _text_part(document)
    model_type = str(text.get("model_type") or "unknown").removesuffix("_text")
    if text.get("is_encoder_decoder") or model_type.endswith(("bert", "roberta", "deberta-v2", "t5", "vit")):
        raise InputError(f"{place} describes a {model_type:.60} model; only decoders can be forecast.")
    family = FAMILIES.get(model_type, UNKNOWN)
    config = _Config({**family.defaults, **text}, place)
    if family.unlike_layers:
        config = _Config(gemma4.in_first_spelling(config.values), place)
    if family.mamba:
        pattern = _pattern(config)
        config = _Config({**config.values, "num_hidden_layers": len(pattern)}, place)
    shape = _with_experts(_with_mixers(_dense(config, family, name, model_type), config), config)
    shape = _with_mamba(shape, config, pattern) if family.mamba else _with_windows(shape, config)
    if shape.heads % shape.kv_heads:
        raise InputError(f"{place}: {shape.kv_heads} key-value heads do not divide {shape.heads} heads.")
    stored = config.values.get("quantization_config")
    shape = replace(
        _with_layer_kinds(shape, config) if family.unlike_layers else _with_vectors(shape, config),
        tower=_tower(document, shape, place),
        quantization=quantization_from(stored) if isinstance(stored, dict) else None,
    )
    return replace(shape, unmodelled=_unmodelled(shape, config))


def _with_layer_kinds(shape: ModelShape, config: _Config) -> ModelShape:
    if shape.layers > _MOST_LAYERS:
        raise InputError(f"{config.place}: num_hidden_layers is {shape.layers:,}, which no model has.")
    shape, audio = (
        gemma4.with_layer_kinds(shape, config.values, config.size),
        config.values.get("audio_config"),
    )
    if not isinstance(audio, dict):
        return shape
    return gemma4.with_audio(shape, _Config(audio, f"{config.place}: audio_config").size)


def _tower(document: dict[str, Any], shape: ModelShape, place: str) -> Tower | None:
    vision = document.get("vision_config")
    if not isinstance(vision, dict):
        return None
    kinds = (str(part.get("model_type")) for part in (document, vision))
    build = next((TOWERS[kind] for kind in kinds if kind in TOWERS), None)
    config = _Config(vision, f"{place}: vision_config")
    return (
        build(config.size, shape.hidden_size, len(config.listed("deepstack_visual_indexes")))
        if build
        else None
    )


def _text_part(document: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model nests its decoder's config, but the head belongs to the outer model."""
    for key in ("text_config", "llm_config", "language_config"):
        if isinstance(inner := document.get(key), dict):
            tying = {name: value for name, value in document.items() if name == "tie_word_embeddings"}
            return {**document, **inner, **tying}
    return document


def _dense(config: _Config, family: Family, name: str, model_type: str) -> ModelShape:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    # GPT-2 and its kin leave the usual width unstated; a model of experts alone needs none.
    optional = model_type not in FAMILIES or not family.gated_mlp or config.size("moe_intermediate_size", 0)
    # Models from before gated MLPs leave their width unstated, or use GPT-2's or OPT's key.
    widths = ("intermediate_size", "ffn_hidden_size", "moe_intermediate_size")
    states_width = any(config.values.get(key) for key in widths)
    return ModelShape(
        name=name,
        model_type=model_type,
        hidden_size=hidden,
        intermediate_size=config.size("intermediate_size", 4 * hidden if optional else None),
        layers=config.size("num_hidden_layers"),
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_dim=config.size("head_dim", max(1, hidden // heads)),
        vocab_size=config.size("vocab_size"),
        tied_embeddings=config.flag("tie_word_embeddings"),
        max_positions=config.size("max_position_embeddings", _USUAL_POSITIONS),
        qkv_bias=config.flag(family.qkv_bias),
        qk_norm=config.flag(family.qk_norm),
        fused_projections=family.fused == "all",
        fused_mlp=family.fused == "mlp",
        gated_mlp=family.gated_mlp and (model_type in FAMILIES or states_width),
    )


def _with_mixers(shape: ModelShape, config: _Config) -> ModelShape:
    if rank := config.size("kv_lora_rank", 0):
        rope = config.size("qk_rope_head_dim")
        return replace(
            shape,
            head_dim=config.size("qk_nope_head_dim") + rope,
            kv_lora_rank=rank,
            q_lora_rank=config.size("q_lora_rank", 0),
            rope_head_dim=rope,
            value_head_dim=config.size("v_head_dim"),
        )
    if not shape.family.delta_net:
        return shape
    kinds = config.listed("layer_types")[: shape.layers]
    full = (
        kinds.count("full_attention") if kinds else shape.layers // config.size("full_attention_interval", 4)
    )
    heads, head_dim = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
    keys = config.size("linear_num_key_heads") * config.size("linear_key_head_dim")
    kernel = config.size("linear_conv_kernel_dim", 4)
    convolution = (2 * keys + heads * head_dim) * kernel
    return replace(
        shape,
        gated_attention=True,
        delta_layers=shape.layers - full,
        delta_key_size=keys,
        delta_value_size=heads * head_dim,
        delta_value_heads=heads,
        delta_vectors=2 * shape.hidden_size + convolution + 2 * heads + head_dim,
        state_size=config.size("linear_key_head_dim"),
        conv_kernel=kernel,
        scan_chunk=_DELTA_CHUNK,
        fp32_state=config.values.get("mamba_ssm_dtype") == "float32",
    )


def _pattern(config: _Config) -> str:
    """A letter for each layer of a Mamba hybrid."""
    listed = config.listed("layers_block_type") or config.listed("layer_types")
    pattern = "".join(_LETTERS.get(str(kind), "?") for kind in listed)
    pattern = pattern or str(config.values.get("hybrid_override_pattern") or "")
    if not pattern or set(pattern) - set(_LETTERS.values()):
        raise InputError(
            f"{config.place} does not say which layers are Mamba, attention, MLP or experts; it needs "
            "layer_types, layers_block_type or hybrid_override_pattern, with only those kinds."
        )
    return pattern


def _with_mamba(shape: ModelShape, config: _Config, pattern: str) -> ModelShape:
    heads, dense, routed = config.size("mamba_num_heads"), pattern.count("-"), pattern.count("E")
    if routed and not shape.experts:
        raise InputError(f"{config.place} has layers of experts, but no n_routed_experts.")
    expanded = config.size("mamba_expand", 2) * shape.hidden_size
    stated = config.values.get("mamba_d_head") != "auto" and config.size("mamba_head_dim", 0)
    if dense + routed:
        shape = replace(shape, mlp_layers=dense + routed, dense_layers=dense if routed else 0)
        shape = shape if routed else replace(shape, experts=0, experts_per_token=0)
    elif not shape.experts:  # Granite's one MLP is then the shared one
        width = config.size("shared_expert_intermediate_size", shape.intermediate_size)
        shape = replace(shape, intermediate_size=width)
    return replace(
        shape,
        mamba_layers=pattern.count("M"),
        mamba_size=heads * stated or expanded,
        mamba_heads=heads,
        mamba_groups=config.size("n_groups", 1),
        state_size=config.size("ssm_state_size"),
        conv_kernel=config.size("conv_kernel", 4),
        scan_chunk=config.size("chunk_size", 128),
        fp32_state=config.values.get("mamba_ssm_cache_dtype") == "float32",
        expert_latent_size=config.size("moe_latent_size", 0),
    )


def _with_windows(shape: ModelShape, config: _Config) -> ModelShape:
    """Qwen's window counts only with `use_sliding_window`. An unknown architecture's is not trusted."""
    values, layers = config.values, shape.layers
    used = values.get("use_sliding_window", "max_window_layers" not in values)
    window = values.get("sliding_window") if shape.model_type in FAMILIES else None
    if not used or type(window) is not int or not 0 < window < shape.max_positions:
        return shape
    if kinds := config.listed("layer_types"):
        sliding = kinds[:layers].count("sliding_attention")
    elif every := shape.family.full_attention_every:
        sliding = layers - layers // config.size("sliding_window_pattern", every)
    else:
        sliding = layers - config.size("max_window_layers", 0)
    return replace(shape, sliding_layers=sliding, sliding_window=window) if sliding > 0 else shape


def _with_experts(shape: ModelShape, config: _Config) -> ModelShape:
    experts, dense = config.size("num_experts", 0), _dense_layers(config, shape.layers)
    if not experts or dense >= shape.layers:
        return shape
    width = config.size("moe_intermediate_size", shape.intermediate_size)
    shared = config.size("shared_expert_intermediate_size", config.size("n_shared_experts", 0) * width)
    return replace(
        shape,
        experts=experts,
        experts_per_token=min(experts, config.size("num_experts_per_tok")),
        expert_intermediate_size=width,
        dense_layers=min(dense, shape.layers - shape.delta_layers),
        shared_expert_size=shared,
        shared_expert_gate=shape.family.shared_expert_gate,
        adaptable_experts=shape.family.adaptable_experts,
    )


def _dense_layers(config: _Config, layers: int) -> int:
    if kinds := config.listed("mlp_layer_types"):
        return kinds[:layers].count("dense")
    step = config.size("decoder_sparse_step", config.size("interleave_moe_layer_step", 1))
    only = {index for index in config.listed("mlp_only_layers") if isinstance(index, int)}
    routed = layers // step - sum(0 <= index < layers and (index + 1) % step == 0 for index in only)
    return max(layers - routed, config.size("first_k_dense_replace", 0))


def _with_vectors(shape: ModelShape, config: _Config) -> ModelShape:
    """Norms and biases are stated only where they differ from Llama's, so that common shapes stay short."""
    family, hidden, queries, keys = shape.family, shape.hidden_size, shape.query_size, shape.key_size
    biases = (queries * (1 + shape.gated_attention) + 2 * keys) * shape.qkv_bias
    biases += hidden * config.flag(family.output_bias)
    if config.flag(family.mlp_bias):
        width = shape.expert_intermediate_size or shape.intermediate_size
        biases += max(1, shape.experts) * ((1 + shape.gated_mlp) * width + hidden)
    norm = hidden * family.norm_vectors
    qk_norms = 2 * shape.head_dim if family.qk_norm_over == "head" else queries + keys
    vectors = family.norms * norm + shape.qk_norm * qk_norms + shape.kv_lora_rank + shape.q_lora_rank + biases
    vectors += family.sinks * (shape.heads + shape.experts)
    outer = norm + family.head_bias * shape.vocab_size
    outer += family.learned_positions * shape.max_positions * hidden
    # Gemma 3n has an embedding for each layer too.
    per_layer = config.size("vocab_size_per_layer_input", 0) * config.size("hidden_size_per_layer_input", 0)
    outer += shape.layers * per_layer
    if family.builds_draft_layers:  # each is a layer, three norms and a projection of two hidden states
        outer += config.size("num_nextn_predict_layers", 0) * (
            shape.layer_parameters + hidden * (2 * hidden + 3)
        )
    stated = replace(shape, layer_vectors=vectors)
    shape = shape if stated.parameters == shape.parameters else stated
    return replace(shape, outer_parameters=None if outer == hidden else outer)


def _unmodelled(shape: ModelShape, config: _Config) -> tuple[str, ...]:
    values, sentences = config.values, []
    if shape.model_type not in FAMILIES:
        sentences.append(
            f"The architecture {shape.model_type!r:.60} is not known; its {shape.parameters / 1e9:.2f}B "
            "parameters are an approximate count, as for a Llama of these dimensions."
        )
    for sense, counted in (("vision", shape.tower), ("audio", shape.audio_parameters)):
        if values.get(f"{sense}_config") is not None and not counted:
            sentences.append(
                f"The model's {sense} tower and its inputs are left out; the job needs more than this."
            )
    if isinstance(quantised := values.get("quantization_config"), dict) and not shape.quantization:
        method = str(quantised.get("quant_method") or "unnamed method")
        sentences.append(f"The base is quantised ({method:.40}); its weights are counted as if it were not.")
    kinds = [str(kind) for kind in config.listed("layer_types")]
    if not (shape.family.mamba or shape.family.delta_net) and any(
        _RECURRENT.search(name.lower()) for name in (*values, *kinds)
    ):
        sentences.append("State-space or linear-attention layers are counted as attention layers.")
    return tuple(sentences)
