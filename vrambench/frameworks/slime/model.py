"""The model that Megatron's flags describe. slime's scripts keep those in a file of `scripts/models`."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vrambench.catalog import registry
from vrambench.catalog.model_config import shape_from_config
from vrambench.catalog.models import resolve_model
from vrambench.catalog.quantization import split_name
from vrambench.config.options import Options
from vrambench.config.values import count, flag, optional
from vrambench.errors import InputError, VrambenchError
from vrambench.frameworks.fields import model_at
from vrambench.frameworks.slime.config import SlimeConfig
from vrambench.spec import ModelShape

_NEEDED = {
    "num_hidden_layers": "num-layers",
    "hidden_size": "hidden-size",
    "num_attention_heads": "num-attention-heads",
}
_OPTIONAL = {
    "intermediate_size": "ffn-hidden-size",
    "head_dim": "kv-channels",
    "max_position_embeddings": "max-position-embeddings",
    "num_experts": "num-experts",
    "num_experts_per_tok": "moe-router-topk",
    "moe_intermediate_size": "moe-ffn-hidden-size",
    "shared_expert_intermediate_size": "moe-shared-expert-intermediate-size",
}
_LATENT = {
    "kv_lora_rank": "kv-lora-rank",
    "q_lora_rank": "q-lora-rank",
    "qk_nope_head_dim": "qk-head-dim",
    "qk_rope_head_dim": "qk-pos-emb-head-dim",
    "v_head_dim": "v-head-dim",
}
_PLAIN_SPEC = re.compile(r"get_(?:glm|minimax_m2)\w*_spec")  # these differ in their norms alone
_REPEATED = re.compile(r"\[([01,]*)\](?:\*(\d{1,4}))?")


def model_in(config: SlimeConfig) -> tuple[ModelShape, tuple[str, ...]]:
    """The checkpoint's model if the flags agree with it, since its config says more; else the flags' own."""
    options, key = config.options, config.model_key
    named, problem = None, f"no model is named. Set {key}, or give --model."
    try:
        named = model_at(options, key) if options.has(key) else None
    except VrambenchError as error:
        problem = str(error)
        # Behind an unknown folder, a last slash may stand before an unknown name. The dimensions tell.
        with suppress(VrambenchError):
            path = str(options.given[key].value)
            named = (
                resolve_model(path.rstrip("/")) if options.has("num-layers") and path.endswith("/") else None
            )
    if named and (options.overridden(key) or _agrees(options, named[0])):
        return named
    if not all(map(options.has, (*_NEEDED.values(), "vocab-size"))):
        raise InputError(
            f"{problem} Or put the file with the model's arguments (--num-layers, --hidden-size, "
            "--vocab-size and so on) where the script sources it."
        )
    shape = _described(options, str(options.given[key].value) if options.has(key) else "")
    note = f"The model's {shape.parameters / 1e9:.1f}B parameters are counted from Megatron's flags"
    note += f", which are not those of {named[0].name}." if named else "."
    rest = f"Its checkpoint is taken to have {shape.max_positions:,} positions"
    rest += "" if shape.quantization else " and weights in 16 bits"
    return shape, (note, f"{rest}; --model with its config.json tells.")


def _agrees(options: Options, shape: ModelShape) -> bool:
    sizes = {"num-layers": shape.layers, "hidden-size": shape.hidden_size, "num-experts": shape.experts}
    sizes |= {"num-attention-heads": shape.heads}
    return all(options.value(key, count, size) == size for key, size in sizes.items())


def _described(options: Options, path: str) -> ModelShape:
    def is_on(key: str) -> bool:
        return options.get(key, flag)

    latent = is_on("multi-latent-attention")
    keys = _OPTIONAL | (_LATENT if latent else {})
    values: dict[str, Any] = {name: options.get(key, optional(count)) for name, key in keys.items()}
    values |= {
        name: options.get(key, count) for name, key in (_NEEDED | {"vocab_size": "vocab-size"}).items()
    }
    if is_on("group-query-attention") and not latent:
        values["num_key_value_heads"] = options.get("num-query-groups", count)
    if values["num_experts"]:
        layers = values["num_hidden_layers"]
        values["first_k_dense_replace"] = options.get(
            "moe-layer-freq", lambda freq: dense_layers(freq, layers)
        )
        family = "deepseek_v3" if latent else "glm4_moe"
    elif is_on("post-self-attn-layernorm"):
        family = "glm4"
    else:
        family = "qwen3" if is_on("qk-layernorm") else "qwen2" if is_on("add-qkv-bias") else "llama"
    if not (latent or values["head_dim"]):
        values["head_dim"] = max(1, values["hidden_size"] // values["num_attention_heads"])
    name = registry.folder_name(path) or "the script's model"
    values |= {
        "model_type": family,
        "attention_bias": is_on("add-qkv-bias"),
        "use_qk_norm": is_on("qk-layernorm"),
        "intermediate_size": values["intermediate_size"] or 4 * values["hidden_size"],
        "tie_word_embeddings": not is_on("untie-embeddings-and-output-weights"),
        "quantization_config": (split_name(name) or ("", None))[1],
    }
    shape = shape_from_config(values, name, options.given["num-layers"].place)
    shape = replace(shape, gated_mlp=is_on("swiglu"))
    if options.has("spec") and not _PLAIN_SPEC.search(str(options.given["spec"].value)):
        what = (
            "The layers of --spec are counted as plain attention; give the model's config.json with --model."
        )
        return replace(shape, unmodelled=(*shape.unmodelled, what))
    return shape


def dense_layers(frequency: Any, layers: int) -> int:
    """By `--moe-layer-freq`: experts in every nth layer, a list of 0 and 1, or a sum of such lists."""
    text = re.sub(r"[\s()]", "", str(frequency))
    if text.isdecimal():
        return layers - -(-layers // count(text))
    parts = [_REPEATED.fullmatch(part) for part in text.split("+")]
    if not all(parts):
        raise ValueError("a number, or a list such as [0]*3+[1]*58")
    return sum(part[1].count("0") * int(part[2] or 1) for part in parts if part)
