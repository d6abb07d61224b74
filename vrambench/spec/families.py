"""All that differs by `model_type`. The values are in families.json."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

Flag = bool | str  # fixed, or the key of config.json that says


@dataclass(frozen=True)
class Family:
    """How an architecture departs from Llama, in transformers 5 and in the libraries around it."""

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
    mamba: bool = False
    unlike_layers: bool = False  # Gemma 4's: see `catalog/gemma4.py`
    full_attention_every: int = 0  # where the config lists no layer types, the others slide; 0: all do
    builds_draft_layers: bool = False  # for multi-token prediction, which transformers' own classes leave out
    defaults: Mapping[str, Any] = field(default_factory=dict)  # the config class's, for keys that files omit
    # The fields above are read into a `ModelShape`, and stored with it. Those below are looked up on use.
    fused_delta_net: bool = False  # two input projections, not four
    module_names: Mapping[str, str] = field(default_factory=dict)  # by Llama's name
    expert_names: Mapping[str, str] = field(default_factory=dict)  # as PEFT's targets name them
    plain_router: str | None = None  # its name, if it is an `nn.Linear` beside experts that PEFT leaves alone
    logit_copies: int = 1  # more if it scales or soft-caps its logits out of place
    vllm_v2_runner: bool = False  # in 0.21 to 0.24; from 0.25 every dense model uses that runner
    vllm_reuses_embedding: bool = False  # until 0.26; the others allocate a head, and then tie it
    vllm_float16: bool = True  # `config/model.py`


_DOCUMENT = json.loads(Path(__file__).with_suffix(".json").read_bytes())
FAMILIES = {name: Family(**values) for name, values in _DOCUMENT["families"].items()}
OTHER_SPELLINGS: dict[str, list[str]] = _DOCUMENT["other_spellings"]  # of Llama's keys in config.json
UNKNOWN = replace(FAMILIES["llama"], qk_norm="use_qk_norm", vllm_v2_runner=False)  # any other architecture
