"""How a model's weight matrices are stored, where that is in fewer than 16 bits."""

from dataclasses import dataclass
from typing import Literal

Part = Literal["attention", "mlp", "shared_experts", "experts", "tower"]
BaseFormat = Literal["4bit", "4bit_nested", "8bit", "4bit_dynamic"]


@dataclass(frozen=True, slots=True)
class Quantization:
    """The embedding, the head, routers, norms and biases always keep the model's dtype."""

    method: str  # `quant_method`
    bits: float  # for each weight, with its share of the scales and zero points
    kept: tuple[Part, ...] = ("tower",)  # the other parts that keep it


FP8 = Quantization("fp8", 8 + 32 / 128**2)  # a scale for each block of 128 by 128
# 4 bits have an fp32 scale for each 64 weights; nested, those take 8 bits, with a scale for each 256 of them.
# Only `nn.Linear` is replaced, which the fused experts of transformers 5 are not.
BITSANDBYTES: dict[BaseFormat, Quantization] = {
    "4bit": Quantization("bitsandbytes", 4 + 32 / 64, ("experts",)),
    "4bit_nested": Quantization("bitsandbytes", 4 + (8 + 32 / 256) / 64, ("experts",)),
    "8bit": Quantization("bitsandbytes", 8, ("experts",)),
    # Unsloth's dynamic copies keep some modules in 16 bits. `approximate_vllm_memory_usage` allows 5 in all.
    "4bit_dynamic": Quantization("bitsandbytes", 5, ("experts", "tower")),
}
