"""Which checkpoint Unsloth loads for a model's name, by the rules behind `unsloth/models/mapper.py`."""

import re
from dataclasses import replace

from vrambench.catalog.registry import folder_name
from vrambench.spec import ModelShape
from vrambench.spec.quantization import BaseFormat

# The families that have an `-unsloth-bnb-4bit` copy, to which their Hub ids lead.
_DYNAMIC = re.compile(
    r"(?:meta-)?llama-3\.(?:1-8b|2|3)|qwen2\.5-(?:0\.5|1\.5|3|7|14)b|qwen2(?:\.5)?-vl|qwen3-|qwq-32b$|phi-4"
    r"|deepseek-r1-(?:0528-qwen3|distill-(?:qwen-(?:1\.5|7|14)b|llama-8b))|(?:med|function)?gemma-[34]"
    r"|mistral-small-(?:24b|3)|ministral-3|magistral|devstral|pixtral|mixtral-8x7b|granite-(?:3\.2|4)|olmo-3"
)
# gpt-oss's has the size of a plain copy, and `BAD_MAPPINGS` turns the large Qwen3s away from theirs.
_PLAIN = re.compile(r"gpt-oss|qwen3-32b|qwen3.*-a\d+b")
_UNFUSED = re.compile(r"phi-3|phi-4(?!-mini|-reasoning)")


def four_bit_format(name: str) -> BaseFormat:
    """A folder is loaded as it is."""
    model = folder_name(name).lower()
    if model.endswith("-bnb-4bit"):
        dynamic = model.endswith("-unsloth-bnb-4bit")
    else:
        dynamic = bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and _DYNAMIC.match(model))
    return "4bit_dynamic" if dynamic and not _PLAIN.match(model) else "4bit_nested"


def as_loaded(shape: ModelShape, name: str) -> ModelShape:
    """Unsloth's copies of Phi-3 and Phi-4 are Llamas, with a module for each projection."""
    unfused = shape.fused_projections and _UNFUSED.match(folder_name(name).lower())
    return replace(shape, name=name, fused_projections=shape.fused_projections and not unfused)
