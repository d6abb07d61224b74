"""Counts against the real classes, built on the meta device, and against PEFT."""

import json

import pytest

from tests.needs import need_modules
from vrambench.catalog.model_config import shape_from_config
from vrambench.spec.families import FAMILIES

need_modules("torch", "transformers", "peft")

# No two sizes are alike, so that one in the wrong place shows.
SMALL = {
    "hidden_size": 96,
    "intermediate_size": 176,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "vocab_size": 211,
    "max_position_embeddings": 130,
    "pad_token_id": 0,
}
OWN_HEADS = {"head_dim": None}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
LOCAL_EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3}
SHARED = {"shared_expert_intermediate_size": 56}
DEEPSEEK = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
DEEPSEEK |= {"n_shared_experts": 2, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 20, "q_lora_rank": 28, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8}
LATENT |= {"v_head_dim": 10, "num_key_value_heads": 6, **OWN_HEADS}
DELTA = {"linear_num_key_heads": 2, "linear_key_head_dim": 14, "linear_num_value_heads": 4}
DELTA |= {"linear_value_head_dim": 18}
MAMBA = {"mamba_num_heads": 10, "mamba_head_dim": 12, "n_groups": 2, "ssm_state_size": 14, "chunk_size": 8}
NEMOTRON = MAMBA | {"hybrid_override_pattern": "ME*-", "n_routed_experts": 7, "num_experts_per_tok": 3}
NEMOTRON |= {"moe_intermediate_size": 40, "moe_shared_expert_intermediate_size": 56}
GRANITE = {"layer_types": ["mamba", "mamba", "attention", "mamba"], "shared_intermediate_size": 56}
GRANITE |= {"mamba_n_heads": 12, "mamba_d_state": 14, **OWN_HEADS}
BIASES = {"attention_bias": True, "mlp_bias": True}
GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 40}
LAYER_INPUTS = {"vocab_size_per_layer_input": 211, "hidden_size_per_layer_input": 30}
LAYER_INPUTS |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
KEYS_AS_VALUES |= {
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 40,
}
CASES = [
    *((name, {}) for name in ("llama", "granite", "smollm3", "mistral", "ministral", "ministral3", "qwen2")),
    *((name, {}) for name in ("qwen3", "phi3", "gemma", "gemma2", "gemma3_text", "olmo2", "olmo3", "glm")),
    *((name, {}) for name in ("glm4", "seed_oss", "starcoder2", "cohere")),
    *((name, OWN_HEADS) for name in ("olmo", "phi", "cohere2")),
    ("llama", BIASES | {"tie_word_embeddings": True}),
    ("qwen3", {"attention_bias": True}),
    ("gpt_neox", {**OWN_HEADS, "num_key_value_heads": None}),
    ("gpt2", {**OWN_HEADS, "num_key_value_heads": None, "intermediate_size": None}),
    ("mixtral", LOCAL_EXPERTS),
    ("granitemoe", LOCAL_EXPERTS),
    ("gpt_oss", LOCAL_EXPERTS),
    ("olmoe", {"num_experts": 7, "num_experts_per_tok": 3, **OWN_HEADS}),
    ("qwen2_moe", EXPERTS | SHARED),
    ("qwen3_moe", EXPERTS),
    ("qwen3_moe", EXPERTS | {"decoder_sparse_step": 2, "mlp_only_layers": [0, 1]}),
    ("qwen3_next", EXPERTS | SHARED | DELTA),
    ("qwen3_5_text", DELTA),
    ("qwen3_5_moe_text", EXPERTS | SHARED | DELTA),
    ("glm4_moe", DEEPSEEK | {"attention_bias": True, "use_qk_norm": True}),
    ("hy_v3", EXPERTS),
    ("glm4_moe_lite", DEEPSEEK | LATENT),
    ("deepseek_v2", DEEPSEEK | LATENT | {"q_lora_rank": None}),
    ("deepseek_v3", DEEPSEEK | LATENT),
    ("minimax_m2", LOCAL_EXPERTS),
    ("gemma4_text", GEMMA4 | LAYER_INPUTS),
    ("gemma4_text", GEMMA4 | KEYS_AS_VALUES),
    ("nemotron_h", NEMOTRON),
    ("nemotron_h", NEMOTRON | {"moe_latent_size": 36}),
    ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*-"}),
    ("granitemoehybrid", GRANITE | LOCAL_EXPERTS),
    ("granitemoehybrid", GRANITE | {"num_local_experts": 0}),
]
IDS = [name for name, _ in CASES]
VISION = {"qwen2_vl": {}, "qwen2_5_vl": {}, "qwen3_vl": {}, "qwen3_vl_moe": EXPERTS, "glm4v": {}}


def settings(changes):
    return {key: value for key, value in (SMALL | changes).items() if value is not None or "lora" in key}


def build(model_type, values):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(model_type, **values)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def shape_of(config):
    return shape_from_config(json.loads(config.to_json_string()), "small", "config.json")


def elements(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_every_family_has_a_case():
    covered = {name.removesuffix("_text") for name in IDS} | VISION.keys()
    assert FAMILIES.keys() - covered == {"kimi_k2", "mimo"}  # remote code


@pytest.mark.parametrize(("model_type", "changes"), CASES, ids=IDS)
def test_counts_are_exact(model_type, changes):
    model = build(model_type, settings(changes))
    layers = model.transformer.h if model_type == "gpt2" else model.base_model.layers
    shape = shape_of(model.config)
    assert shape.parameters == elements(model)
    assert shape.all_layer_parameters == elements(layers)
    assert shape.layer_parameters == max(map(elements, layers))
    assert shape.largest_tensor_parameters == max(parameter.numel() for parameter in model.parameters())
    sparse = shape_from_config({"model_type": model_type, **settings(changes)}, "small", "config.json")
    assert sparse.parameters == shape.parameters, "the defaults of absent keys differ"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("model_type", "changes"), CASES, ids=IDS)
def test_all_linear_adapters_are_exact(model_type, changes):
    model = build(model_type, settings(changes))
    # PEFT refuses Nemotron-H's `out_proj`, and so `all-linear`.
    named = ("in_proj", "q_proj", "o_proj") if model_type == "nemotron_h" else None
    assert shape_of(model.config).lora_parameters(4, named) == adapter_elements(model, named or "all-linear")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("qwen2", ["q_proj", "self_attn.v_proj", "lm_head"]),
        ("qwen2", r".*\.mlp\.(gate|up)_proj"),
        ("phi3", ["q_proj", "o_proj", "up_proj"]),
        ("gpt2", ["c_attn", "c_proj"]),
        ("qwen3_moe", ["q_proj", "k_proj"]),
        ("qwen2_moe", ["gate_proj", "up_proj", "down_proj"]),
        ("mixtral", ["w1", "w2", "w3", "q_proj"]),
    ],
)
def test_named_adapters_are_exact(model_type, targets):
    model = build(model_type, settings(dict(CASES)[model_type]))
    named = (targets,) if isinstance(targets, str) else tuple(targets)
    assert shape_of(model.config).lora_parameters(4, named) == adapter_elements(model, targets)


def adapter_elements(model, targets):
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(model, LoraConfig(r=4, target_modules=targets), low_cpu_mem_usage=True)
    return sum(parameter.numel() for name, parameter in adapted.named_parameters() if "lora_" in name)


@pytest.mark.parametrize("model_type", VISION)
def test_a_vision_model_counts_its_tower(model_type):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = settings(VISION[model_type] | OWN_HEADS)
    merged = "hidden_size" if model_type == "qwen2_vl" else "out_hidden_size"
    vision = {"depth": 2, merged: text["hidden_size"]}
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)
    shape = shape_of(config)
    assert (shape.parameters, shape.tower.parameters) == (elements(model), elements(model.model.visual))
    assert not shape.unmodelled


@pytest.mark.parametrize("model_type", ["gemma3", "mistral3", "glm4v"])
def test_other_towers(model_type):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    vision = {"vision_use_head": False} if model_type == "gemma3" else None
    config = AutoConfig.for_model(model_type, text_config={"num_hidden_layers": 1}, vision_config=vision)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config).model
    assert shape_of(config).tower.parameters == elements(model) - elements(model.language_model)
