"""slime's flags (`utils/arguments.py`, 0.2 to 0.3), with Megatron's, and SGLang's behind `sglang-`."""

import re
from dataclasses import dataclass, replace
from typing import Any

from vrambench.catalog.versions import release_of
from vrambench.config.documents import load_mapping
from vrambench.config.options import Config, Options
from vrambench.config.settings import Setting, Source, flatten
from vrambench.files.locations import nearby_file
from vrambench.frameworks.flagged import NOTED, by_key

# These are no flags: the command starts `train_async.py`, and two variables.
ASYNC, INT4_TRAINING, DISPATCH_TOKENS = "train-async", "int4-training", "deepep-dispatch-tokens"
_VARIABLES = {
    INT4_TRAINING: "OPEN_TRAINING_INT4_FAKE_QAT_FLAG",
    DISPATCH_TOKENS: "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK",
}
_SWITCHES = f"""
    {ASYNC} colocate offload release-train keep-old-actor use-dynamic-batch-size use-kl-loss use-opd fp16
    use-rollout-routing-replay debug-train-only debug-rollout-only sequence-parallel recompute-activations
    account-for-embedding-in-pipeline-split account-for-loss-in-pipeline-split use-precision-aware-optimizer
    optimizer-cpu-offload grad-reduce-in-bf16 use-megatron-fsdp sglang-enable-dp-attention
    sglang-disable-cuda-graph sglang-disable-piecewise-cuda-graph sglang-disable-radix-cache swiglu
    group-query-attention untie-embeddings-and-output-weights add-qkv-bias qk-layernorm
    multi-latent-attention post-self-attn-layernorm sglang-enable-deterministic-inference {INT4_TRAINING}
"""
_UNSET = """
    hf-checkpoint rollout-num-gpus offload-train offload-rollout rollout-max-prompt-len
    rollout-max-response-len rollout-max-context-len over-sampling-batch-size num-rollout rollout-batch-size
    num-steps-per-rollout global-batch-size max-tokens-per-gpu eval-interval save-interval opd-type
    critic-num-nodes critic-num-gpus-per-node rollout-external-engine-addrs load-debug-rollout-data
    custom-generate-function-path multimodal-keys mtp-num-layers expert-tensor-parallel-size
    num-layers-per-virtual-pipeline-stage num-virtual-stages-per-pipeline-rank
    decoder-first-pipeline-num-layers decoder-last-pipeline-num-layers pipeline-model-parallel-layout
    recompute-granularity recompute-method recompute-num-layers recompute-modules sglang-mem-fraction-static
    sglang-max-running-requests sglang-max-total-tokens sglang-cuda-graph-bs sglang-cuda-graph-max-bs
    sglang-chunked-prefill-size sglang-attention-backend sglang-speculative-algorithm sglang-quantization
    num-layers hidden-size ffn-hidden-size num-attention-heads kv-channels vocab-size max-position-embeddings
    num-experts moe-ffn-hidden-size moe-shared-expert-intermediate-size q-lora-rank spec fp8-format
"""
_ONE = """
    actor-num-nodes rollout-num-gpus-per-engine n-samples-per-prompt micro-batch-size update-weights-interval
    tensor-model-parallel-size pipeline-model-parallel-size context-parallel-size expert-model-parallel-size
    sglang-dp-size sglang-ep-size sglang-pp-size num-query-groups moe-layer-freq rollout-temperature
    optimizer-offload-fraction rollout-top-p
"""
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(_SWITCHES.split(), False),
    **dict.fromkeys(_UNSET.split()),
    **dict.fromkeys(_ONE.split(), 1),
    **dict.fromkeys(("main-grads-dtype", "exp-avg-dtype", "exp-avg-sq-dtype"), "fp32"),
    "actor-num-gpus-per-node": 8,
    "update-weight-buffer-size": 512 << 20,
    "train-backend": "megatron",
    "advantage-estimator": "grpo",
    "kl-coef": 0,
    "entropy-coef": 0,
    "sglang-kv-cache-dtype": "auto",
    "sglang-server-concurrency": 512,
    "sglang-speculative-num-draft-tokens": 4,
    "moe-router-topk": 2,
    DISPATCH_TOKENS: 128,
    "sglang-moe-a2a-backend": "none",
    "kv-lora-rank": 32,
    "qk-head-dim": 128,
    "qk-pos-emb-head-dim": 64,
    "v-head-dim": 128,
}
# With a `--no-` of their own.
PAIRED = ("offload-train", "offload-rollout")
SWITCHES = frozenset(name.replace("-", "_") for name in (*_SWITCHES.split(), *PAIRED))
_ALIASES = {
    "sglang-data-parallel-size": "sglang-dp-size",
    "sglang-expert-parallel-size": "sglang-ep-size",
    "sglang-ep": "sglang-ep-size",
    "sglang-pipeline-parallel-size": "sglang-pp-size",
}
_SERVED = re.compile(r"sglang_|fp8|moe_|optimizer|custom_")  # the libraries' own, among the user's
# The last release that has each.
REMOVED = dict.fromkeys(
    ("critic_num_nodes", "critic_num_gpus_per_node", "critic_load", "critic_save", "critic_lr"), "0.2.4"
)
REMOVED |= dict.fromkeys(("megatron_to_hf_mode", "train_memory_margin_bytes", "use_slime_router"), "0.3.0")


@dataclass(frozen=True)
class SlimeConfig(Config):
    """Its options are keyed with dashes, as its flags are."""

    @property
    def model_key(self) -> str:
        return "hf-checkpoint"


def with_custom_config(source: Source) -> Source:
    """The file of `--custom-config-path` wins over the flags. Its other keys are for the user's own code."""
    named = [each for each in source.settings if each.key == "custom_config_path"]
    path = nearby_file(str(named[-1].value), source.folder) if named and not named[-1].unknown else None
    if path is None:
        return source
    settings = flatten(load_mapping(path), str(path))
    own = [each for each in settings if each.key.replace("_", "-") in DEFAULTS or _SERVED.match(each.key)]
    return replace(source, settings=(*(each for each in source.settings if each not in named), *own))


def config_of(source: Source, version: str | None) -> SlimeConfig:
    """A source's settings over the defaults of a version."""
    release, keys = release_of(version), (each.key.replace("_", "-") for each in source.settings)
    given = by_key(zip((_ALIASES.get(key, key) for key in keys), source.settings, strict=True))
    defaults = DEFAULTS | {"rollout-max-response-len": 1024} if release < (0, 2, 2) else DEFAULTS
    exported = {key: value for key, name in _VARIABLES.items() if (value := source.environment.get(name))}
    given = {key: Setting(key, value, _VARIABLES[key]) for key, value in exported.items()} | given
    return SlimeConfig(Options(given, defaults, f"slime {version}", NOTED, source.environment), release)
