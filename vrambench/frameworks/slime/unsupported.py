"""The flags of slime, Megatron and SGLang that no field of a job holds."""

import re

from vrambench.config.values import flag, word
from vrambench.frameworks import sglang
from vrambench.frameworks.flagged import note_effects
from vrambench.frameworks.slime.config import SlimeConfig
from vrambench.frameworks.unsupported import MULTI_TURN, SAVING, Effect, above, record
from vrambench.spec import Job

_HARMLESS = re.compile(
    # slime's own
    r"(?:use-|disable-)?(?:wandb|tensorboard|tb|log|ci|eval|save|load|rm|tis|opsm|eps-clip|kl-loss)(?:-.*)?"
    r"|ref-.*|critic-(?:load|save|lr.*)|opd-.*|(?:input|label|metadata|tool|reward)-key|prompt-data|balance-.*"
    r"|apply-chat-template.*|rollout-(?:shuffle|seed|stop.*|top-k|skip-.*|health-.*|buffer-url|task-type)"
    r"|(?:custom-(?:rm|reward|tis|convert|advantage|pg-loss|rollout-log|eval)|dynamic-sampling|buffer-filter"
    r"|data-source|rollout-(?:sample|all-samples|data))-.*|n-samples-per-eval-prompt|num-(?:epoch|critic-.*)"
    r"|(?:mask-offpolicy-in-)?partial-rollout|use-(?:unbiased-kl|rollout-(?:logprobs|entropy)|fault-tolerance"
    r"|slime-router|distributed-(?:post|optimizer)|routing-replay|dynamic-global-batch-size)|group-rm|gamma"
    r"|lambd|value-clip|normalize-advantages|disable-(?:grpo|rewards|rollout|compute)-.*|get-mismatch-metrics"
    r"|loss-(?:mask-)?type|model-name|start-rollout-id|skip-eval-.*|dump-details|http-proxy|num-gpus-per-node"
    r"|update-weight-(?:transport|disk-.*|local-.*|delta-.*)|enable-mtp-training|mtp-loss-.*|async-save"
    r"|rollout-num-gpus-per-node"
    r"|megatron-to-hf-mode|distributed-.*|(?:slime-)?router-.*|sglang-router-.*|check-.*|reset-optimizer-states"
    # SGLang's, which matter only beside another
    r"|sglang-(?:speculative-num-steps|deepep-mode|disaggregation-.*)"
    # Megatron's
    r"|(?:min-)?lr(?:-.*)?|adam-.*|weight-decay|clip-grad|seed|seq-length|bf16|ckpt-.*|tokenizer-.*|finetune"
    r"|(?:attention|hidden)-dropout|attention-(?:softmax-in-fp32|output-gate)|accumulate-allreduce-grads-in-fp32"
    r"|calculate-per-token-loss|deterministic-mode|overlap-(?:cpu-optimizer-d2h-h2d|grad-reduce|param-gather)"
    r"|normalization|norm-epsilon|(?:use-)?(?:rotary|rope|mscale).*|position-embedding.*|disable-bias-linear"
    r"|apply-layernorm-1p|use-gated-attention|post-mlp-layernorm|make-vocab-size-divisible-by|padded-vocab-size"
    r"|moe-(?:router-.*|aux-loss-coeff|grouped-gemm|permute-fusion|token-drop-policy|shared-expert-gate)"
    r"|moe-token-dispatcher-type|enable-experimental|masked-softmax-fusion|use-flash-attn|qwen-gdn-backend"
    r"|gradient-accumulation-fusion|override-opt.param-scheduler|original-max-position-embeddings"
)
_OWN_ROLLOUTS = re.compile(r"slime\.rollout\.(?:sglang|fully_async)_rollout\.")
_CODE = Effect("gpu", "this code is not read, and may hold tensors of its own.")
_FILE = Effect("gpu", "this file is not read, and may change any option.")
_NONE = Effect("nothing", "", lambda _: False)
_SAME_SHARE = Effect("nothing", "it moves memory between SGLang's weights and its cache, within one share.")
_EFFECTS = {
    "rollout-function-path": MULTI_TURN._replace(when=lambda name: not _OWN_ROLLOUTS.match(str(name))),
    "custom-(?:megatron-.*|model-provider-path|loss-function-path)": _CODE,
    "(?:custom|megatron)-config-path|sglang-config": _FILE,
    "prefill-num-servers": Effect("gpu", "separate prefill and decode engines are not modelled."),
    "fp8-param-gather": Effect("gpu", "weights that are stored in fp8 are not modelled."),
    "fp8-(?!format).*": Effect("nothing", "weights in fp8 are counted with the finest scales."),
    "optimizer": Effect("gpu", "its state is counted as Adam's.", lambda name: word(name) != "adam"),
    "attention-backend": Effect(
        "gpu", "attention matrices are not counted.", lambda name: word(name) in ("unfused", "local")
    ),
    "transformer-impl": Effect(
        "gpu", "Transformer Engine's layers are counted.", lambda name: name == "local"
    ),
    "qkv-format": Effect("gpu", "sequences are counted as packed.", lambda name: name != "thd"),
    "data-pad-size-multiplier": Effect("gpu", "the padding is not counted.", above(256)),
    "allgather-cp": Effect("gpu", "the gathered keys and values are not counted."),
    "moe-enable-deepep": Effect("nothing", "DeepEP's buffers are left to the interval."),
    "update-weight-mode": Effect(
        "host", "the last weights sent are not counted.", lambda name: name != "full"
    ),
    "train-memory-margin-bytes": Effect("gpu", "a margin of 1 GiB is counted.", above(1 << 30)),
    "train-env-vars": Effect(
        "gpu", "the allocator is modelled at its defaults.", lambda each: "ALLOC" in str(each)
    ),
    "log-probs-max-tokens-per-gpu": Effect("nothing", "slime never reads it."),
    "log-probs-chunk-size|recompute-loss-function": Effect("less", "the update still has the whole softmax."),
    "(?:only-train|freeze)-params-name-list|use-stateless-adam|cross-entropy-loss-fusion": SAVING,
    "sglang-speculative-algorithm": sglang.OTHER_DRAFTS,
    "sglang-speculative-eagle-topk": sglang.DRAFT_TREE,
    "sglang-attention-backend": Effect(
        "gpu", "this backend's workspace is not counted.", lambda name: word(name) not in sglang.BACKENDS
    ),
    "sglang-quantization": Effect("less", "the engine is counted in 16 bits.", lambda name: name != "fp8"),
    "sglang-(?:moe-dense-tp-size|enable-dp-lm-head|enable-ep-moe)": _SAME_SHARE,
    "sglang-moe-a2a-backend": Effect(
        "gpu", "its buffers are not counted.", lambda name: name not in ("none", "deepep")
    ),
}
_UNMEASURED = (
    "No peak of slime has been measured: its terms come from the libraries' source, and the interval is "
    "wider for that. SGLang's CUDA graphs are counted even while it sleeps."
)


def note_unsupported(job: Job, config: SlimeConfig, ran: bool) -> None:
    """Record what may take more memory than is forecast, and what takes less."""
    options, effects = config.options, dict(_EFFECTS)
    options.assumed["trainer.megatron"] = _UNMEASURED
    bounded = Effect("nothing", "its turns are taken to end at rollout-max-context-len.")
    unbounded = Effect("gpu", f"{MULTI_TURN.what} Give their limit as rollout-max-context-len=N.")
    effects["custom-generate-function-path"] = (
        bounded if options.has("rollout-max-context-len") else unbounded
    )
    for key in options.given:
        name = key.removeprefix("sglang-").replace("-", "_")
        if key.startswith("sglang-") and key not in options.defaults and not _HARMLESS.fullmatch(key):
            effects.setdefault(
                re.escape(key), _NONE if sglang.HARMLESS.fullmatch(name) else sglang.effect_of(name, job)
            )
    note_effects(job, options, effects, _HARMLESS, ran)
    if job.at("trainer.apart") and options.get("colocate", flag):
        options.leave_out("colocate", "the engines on the critic's GPUs are not counted.")
    if options.get("use-opd", flag) and options.value("opd-type", word, "") == "sglang":
        record(
            job, options, "opd-type", Effect("nothing", "the teacher's server is taken to have other GPUs.")
        )
    if config.release < (0, 2):
        options.unmodelled.append(f"version=old: {options.owner} is counted as 0.2, the first that was read.")
