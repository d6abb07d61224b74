"""A checkpoint's quantisation, from its `quantization_config` or, without one, from its name."""

import re
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from vrambench.spec.quantization import BITSANDBYTES, FP8, Part, Quantization

_GROUP = 128
# A module of each part, by which the lists of modules that stay unquantised are tried.
_MODULES: dict[Part, tuple[str, ...]] = {
    "attention": ("self_attn.q_proj", "self_attn.o_proj", "linear_attn.out_proj", "mixer.out_proj"),
    "mlp": ("mlp.up_proj", "mlp.down_proj"),
    "shared_experts": ("mlp.shared_experts.up_proj", "mlp.shared_expert.up_proj"),
    "experts": ("mlp.experts.0.up_proj",),
}
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "llm_int8_skip_modules")
# What follows a model's name, and the `quantization_config` that such copies are published with.
_SUFFIXES: dict[str, dict[str, Any]] = {
    r"fp8(?:[-_](?:dynamic|block|kv))?|(?:quantized\.)?w8a(?:8|16)": {"quant_method": "fp8"},
    r"awq(?:[-_]int4)?": {"quant_method": "awq"},
    r"gptq(?:[-_]int4)?|int4|(?:quantized\.)?w4a16": {"quant_method": "gptq"},
    r"gptq[-_]int8": {"quant_method": "gptq", "bits": 8},
    "unsloth-bnb-4bit": {"quant_method": "bitsandbytes", "base_format": "4bit_dynamic"},
    "bnb-4bit": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_use_double_quant": True},
}


def quantization_from(values: Mapping[str, Any]) -> Quantization | None:
    """None for a method or a layout that is not known.

    A part of which any layer is skipped counts as unquantised in all, which errs on the large side.
    """
    found = _format(str(values.get("quant_method")).lower(), values)
    if found is None or values.get("dynamic") or values.get("modules_in_block_to_quantize"):
        return None
    skipped = [str(name) for key in _SKIP_LISTS if isinstance(values.get(key), list) for name in values[key]]
    in_tower = [name for name in skipped if re.search("vis(?:ual|ion)", name)]
    patterns = {re.sub(r"(?<=\.)\d+(?=\.|$)", "0", name) for name in {*skipped} - {*in_tower}}
    kept = {*found.kept, *(["tower"] if in_tower else [])} | {
        part
        for part, modules in _MODULES.items()
        if any(_skips(pattern, f"model.layers.0.{module}") for pattern in patterns for module in modules)
    }
    return replace(found, kept=tuple(part for part in (*_MODULES, "tower") if part in kept))


def _format(method: str, values: Mapping[str, Any]) -> Quantization | None:
    if method in ("fp8", "fbgemm_fp8"):
        return FP8
    if method == "mxfp4":  # an 8-bit exponent for each 32 weights, in the routed experts alone
        return Quantization(method, 4 + 8 / 32, ("attention", "mlp", "shared_experts", "tower"))
    if method == "bitsandbytes":
        if values.get("base_format") == "4bit_dynamic":  # told by the name alone
            return BITSANDBYTES["4bit_dynamic"]
        four = "4bit_nested" if values.get("bnb_4bit_use_double_quant") else "4bit"
        return BITSANDBYTES[four if values.get("load_in_4bit") else "8bit"]  # type: ignore[index]
    schemes: list[Any] = []
    if method in ("awq", "gptq"):
        schemes = [{"num_bits": values.get("bits", 4), "group_size": values.get("group_size", _GROUP)}]
    elif method == "compressed-tensors" and isinstance(groups := values.get("config_groups"), dict):
        whole = [each for each in groups.values() if isinstance(each, dict)]
        if any(each.get("targets") == ["Linear"] for each in whole):
            schemes = [each.get("weights") for each in whole]
    bits = [_bits(scheme) for scheme in schemes]
    return Quantization(method, max(bits)) if bits and all(bits) else None


def _bits(scheme: Any) -> float:
    """Each group has a 16-bit scale and a zero point; of floats, an 8-bit scale. 0 if it cannot be read."""
    bits, group = (
        scheme.get(key) if isinstance(scheme, dict) else None for key in ("num_bits", "group_size")
    )
    if type(bits) is not int or not 1 <= bits <= 8:
        return 0
    beside = 8 if scheme.get("type") == "float" else 16 + bits * (not scheme.get("symmetric"))
    return bits + beside / group if type(group) is int and group > 0 else bits


def _skips(pattern: str, module: str) -> bool:
    """compressed-tensors marks a regular expression with `re:`; the others give a part of the path."""
    if pattern.startswith("re:"):
        try:
            return re.match(pattern[3:], module) is not None
        except re.error:
            return True
    inner = re.sub(r"^(?:model\.|language_model\.)+", "", pattern).rstrip(".")
    return fnmatchcase(f".{module}.", f"*.{inner}.*")


def split_name(name: str) -> tuple[str, dict[str, Any]] | None:
    """`Qwen3-8B-FP8` as the plain model's name and a `quantization_config`."""
    for suffix, config in _SUFFIXES.items():
        if found := re.fullmatch(rf"(.+?)[-_](?:{suffix})", name, re.IGNORECASE):
            return found[1], config
    return None
