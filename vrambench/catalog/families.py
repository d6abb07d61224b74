"""How each `model_type` of transformers 5 departs from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Flag = bool | str  # fixed, or the key of config.json that says


@dataclass(frozen=True)
class Family:
    """`defaults` are those of the config class, for the keys that real files leave out."""

    qkv_bias: Flag = False
    output_bias: Flag = False
    mlp_bias: Flag = False
    qk_norm: Flag = False
    qk_norm_over: Literal["head", "all heads"] = "head"
    norms: int = 2  # per layer
    norm_vectors: int = 1  # a weight; with a bias, 2; 0 for a norm that learns nothing
    gated_mlp: bool = True
    fused: Literal["none", "mlp", "all"] = "none"
    learned_positions: bool = False
    head_bias: bool = False
    sinks: bool = False  # a learned logit per head, and a bias on the router
    shared_expert_gate: bool = False
    adaptable_experts: bool = True
    delta_net: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def with_defaults(self, **defaults: Any) -> "Family":
        return replace(self, defaults={**self.defaults, **defaults})


_PLAIN = Family()
_BIASED = Family(qkv_bias="attention_bias", output_bias="attention_bias")
_LLAMA = replace(_BIASED, mlp_bias="mlp_bias")
_QWEN2 = Family(qkv_bias=True)
_QWEN3 = replace(_BIASED, qk_norm=True)
_DELTA = replace(_QWEN3, delta_net=True, shared_expert_gate=True).with_defaults(head_dim=256)
_GEMMA = _BIASED.with_defaults(tie_word_embeddings=True, head_dim=256, vocab_size=256000)
_OLMO2 = replace(_BIASED, qk_norm=True, qk_norm_over="all heads")
_GLM = Family(qkv_bias="attention_bias", fused="mlp").with_defaults(attention_bias=True, head_dim=128)
_CLASSIC = Family(qkv_bias=True, output_bias=True, mlp_bias=True, norm_vectors=2, gated_mlp=False)
_GEMMA3 = replace(_GEMMA, norms=4, qk_norm=True).with_defaults(
    vocab_size=262208, num_attention_heads=8, num_key_value_heads=4, max_position_embeddings=131072
)

FAMILIES = {
    "llama": _LLAMA,
    "granite": _LLAMA,
    "smollm3": _LLAMA.with_defaults(tie_word_embeddings=True),
    "mistral": _PLAIN,
    "ministral": _PLAIN,
    "ministral3": _PLAIN,
    "mixtral": _PLAIN,
    "qwen2": _QWEN2,
    "qwen2_vl": _QWEN2,
    "qwen2_5_vl": _QWEN2,
    "qwen2_moe": Family(qkv_bias="qkv_bias", shared_expert_gate=True).with_defaults(qkv_bias=True),
    "qwen3": _QWEN3.with_defaults(head_dim=128),
    "qwen3_vl": _QWEN3.with_defaults(head_dim=128),
    "qwen3_moe": _QWEN3,
    "qwen3_vl_moe": replace(_QWEN3, adaptable_experts=False),
    "qwen3_next": _DELTA,
    "qwen3_5": _DELTA,
    "qwen3_5_moe": replace(_DELTA, adaptable_experts=False),
    "phi": replace(_CLASSIC, norms=1, head_bias=True),
    "phi3": Family(fused="all"),
    "gemma": _GEMMA,
    "gemma2": replace(_GEMMA, norms=4),
    "gemma3": _GEMMA3,
    "olmo": replace(_BIASED, norm_vectors=0),
    "olmo2": _OLMO2,
    "olmo3": _OLMO2,
    "olmoe": _OLMO2,
    "granitemoe": replace(_BIASED, adaptable_experts=False),
    "glm": _GLM,
    "glm4": replace(_GLM, norms=4),
    "glm4_moe": Family(qkv_bias="attention_bias", qk_norm="use_qk_norm"),
    "glm4_moe_lite": _PLAIN,
    "gpt_oss": replace(_BIASED, mlp_bias=True, sinks=True, adaptable_experts=False).with_defaults(
        attention_bias=True, head_dim=64
    ),
    "deepseek_v2": _PLAIN,
    "deepseek_v3": _PLAIN,
    "kimi_k2": _PLAIN,  # DeepSeek V3's architecture
    "seed_oss": replace(_LLAMA, output_bias="attention_out_bias").with_defaults(
        attention_bias=True, head_dim=128
    ),
    "cohere": replace(_BIASED, norms=1).with_defaults(tie_word_embeddings=True),
    "cohere2": replace(_BIASED, norms=1).with_defaults(tie_word_embeddings=True),
    "gpt2": replace(_CLASSIC, fused="all", learned_positions=True).with_defaults(tie_word_embeddings=True),
    "gpt_neox": replace(
        _CLASSIC, qkv_bias="attention_bias", output_bias="attention_bias", fused="all"
    ).with_defaults(attention_bias=True),
    "starcoder2": replace(
        _CLASSIC, qkv_bias="use_bias", output_bias="use_bias", mlp_bias="use_bias"
    ).with_defaults(use_bias=True, tie_word_embeddings=True),
}

# Other architectures are counted as Llama's.
UNKNOWN = replace(_LLAMA, qk_norm="use_qk_norm")
