"""How verl drives SGLang: which options reach it in each release, and the settings at which either stops.

From `workers/rollout/sglang_rollout/{sglang_rollout,async_sglang_server}.py`.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vrambench.catalog.versions import Release, release_of
from vrambench.config.values import count, counts, flag, optional, whole, word
from vrambench.frameworks import sglang, vllm
from vrambench.frameworks.base import Written
from vrambench.frameworks.refusals import Fault, Rules, Setup
from vrambench.frameworks.unsupported import Effect
from vrambench.frameworks.verl.config import VerlConfig
from vrambench.frameworks.verl.defaults import MODEL, OLD_BUCKET, ROLLOUT, SGLANG
from vrambench.spec import Job, Rollout

RULES = Rules("sglang")
Keys = dict[str, tuple[str, Any]]  # by the rollout's field: the option that decides it, and how to read that

# What each release's `sglang` extra pins.
VERSIONS: dict[Release, str] = {(0, 9, 1): "0.5.12", (0, 8): "0.5.8", (0, 7): "0.5.6", (0, 6, 1): "0.5.5"}
VERSIONS |= {(0, 6): "0.5.2", (0, 4): "0.4.6.post5", (0,): "0.4.4.post3"}

# Arguments that win over one of verl's own options.
_WINNING = {
    "utilization": "mem_fraction_static",
    "max_num_seqs": "max_running_requests",
    "enforce_eager": "disable_cuda_graph",
    "load_format": "load_format",
    "dtype": "dtype",
}
_OWN: Keys = {
    "kv_cache_dtype": ("kv_cache_dtype", word),
    "kv_cache_tokens": ("max_total_tokens", optional(count)),
    "graph_sizes": ("cuda_graph_bs", optional(counts)),
    "largest_graph": ("cuda_graph_max_bs", optional(count)),
    "prefill_chunk": ("chunked_prefill_size", optional(whole)),
    "prefill_graphs": ("disable_piecewise_cuda_graph", lambda value: not flag(value)),
    "attention_backend": ("attention_backend", optional(word)),
}
_VLLMS_ALONE = ("max_batched_tokens", "kv_cache_bytes")
_NO_RADIX, _DP_ATTENTION = "disable_radix_cache", "enable_dp_attention"
_MTP = MODEL + "mtp."
_DRAFT_TOKENS = _MTP + "speculative_num_draft_tokens"
# The options that `effect_of` answers for.
OWN_OPTIONS = re.compile(r"\.engine_kwargs\.|multi_stage_wake_up$|\.mtp\.(?:enable_rollout|speculative_\w+)$")
_WITHOUT_FA3 = re.compile(r"\b(?:G?B[23]00|RTX (?:50\d0|PRO)|V100|T4)\b")
_HOPPER = re.compile(r"\bG?H\d")


def serves(config: VerlConfig) -> bool:
    """Whether SGLang runs as a server. Inside verl's workers it gets few of its options."""
    mode = config.options.value(config.rollout + "mode", word, "")
    return config.release >= (0, 7) or (config.release >= (0, 6) and mode == "async")


def _reaches(config: VerlConfig, argument: str) -> bool:
    """Whether one of `engine_kwargs` is passed on."""
    return config.release >= (0, 6) and (
        argument == "attention_backend" or (serves(config) and config.release >= (0, 6, 1))
    )


def keys_of(config: VerlConfig, verls: Keys) -> Keys:
    """verl's own options, less those for vLLM alone, and SGLang's arguments."""
    section = config.rollout + SGLANG
    keys = {name: each for name, each in verls.items() if name not in (*_VLLMS_ALONE, *_OWN)}
    for name, argument in _WINNING.items():
        if config.options.has(section + argument) and _reaches(config, argument):
            keys[name] = section + argument, keys[name][1]
    if (0, 5) <= config.release < (0, 7, 1):
        keys["bucket_mib"] = config.rollout + OLD_BUCKET, count
    return keys | {name: (section + key, read) for name, (key, read) in _OWN.items() if _reaches(config, key)}


def as_launched(job: Job, config: VerlConfig) -> Job:
    """The job with what verl decides whatever the options say."""
    options, rollout = config.options, job.rollout
    if rollout.enforce_eager and not serves(config):
        rollout = replace(rollout, enforce_eager=False)
        options.assumed["rollout.enforce_eager"] = (
            f"SGLang captures CUDA graphs: {options.owner} does not pass enforce_eager on from its workers."
        )
    backend = rollout.attention_backend or _backend(config.release, job)
    # verl's `enable_prefix_caching` is for vLLM.
    keeps = not (job.model.recurrent_layers and _is_passed(config, _NO_RADIX))
    drafts = all(options.value(_MTP + name, flag, False) for name in ("enable", "enable_rollout"))
    if drafts and config.release >= (0, 7, 1):
        tokens = options.get(_DRAFT_TOKENS, count) if options.has(_DRAFT_TOKENS) else 4
        rollout = replace(rollout, draft_tokens=tokens)
    return replace(job, rollout=replace(rollout, attention_backend=backend, prefix_caching=keeps))


def _is_passed(config: VerlConfig, switch: str) -> bool:
    return _reaches(config, switch) and config.options.value(config.rollout + SGLANG + switch, flag, False)


def options_for(rollout: Rollout, config: VerlConfig) -> Written:
    """What the plain options leave out. A whole job that needs the server of 0.6 asks for it."""
    section, plain = config.rollout, Rollout()
    own = {name: getattr(rollout, name) for name in _OWN} | {"prefill_graphs": not rollout.prefill_graphs}
    changed = [name for name in _OWN if getattr(rollout, name) != getattr(plain, name)]
    written = {
        f"rollout.{name}": {section + SGLANG + key: own[name]}
        for name, (key, _) in _OWN.items()
        if _reaches(config, key) or (name in changed and config.release >= (0, 6, 1))
    }
    written["rollout.prefix_caching"] = {section + SGLANG + _NO_RADIX: not rollout.prefix_caching}
    if rollout.draft_tokens:
        switches = {_MTP + "enable": True, _MTP + "enable_rollout": True}
        written["rollout.draft_tokens"] = switches | {_DRAFT_TOKENS: rollout.draft_tokens}
    if rollout.data_parallel > 1:
        sizes = {section + "data_parallel_size": rollout.data_parallel}
        written["rollout.data_parallel"] = sizes | {section + SGLANG + _DP_ATTENTION: True}
    if (0, 6) <= config.release < (0, 7) and (rollout.enforce_eager or set(changed) - {"attention_backend"}):
        written["rollout.engine"] = {section + "name": "sglang", section + "mode": "async"}
    return written


def _backend(release: Release, job: Job) -> str | None:
    if release >= (0, 9) and job.device.vendor == "amd":
        return "aiter"
    if release >= (0, 8) and release_of(job.versions.of("sglang")) >= (0, 5, 12):
        return "flashinfer"
    return "fa3" if release >= (0, 5) else None


def effect_of(key: str, job: Job, config: VerlConfig) -> Effect | None:
    """Of an option that only an SGLang job reads, and that no field holds."""
    if key == config.rollout + "multi_stage_wake_up" and config.release < (0, 6):
        return Effect("less", "the KV cache is counted as awake during the weight sync.")
    if key == _MTP + "speculative_algorithm" and job.rollout.draft_tokens:
        return sglang.OTHER_DRAFTS
    if key == _MTP + "speculative_eagle_topk" and job.rollout.draft_tokens:
        return sglang.DRAFT_TREE
    name = key.removeprefix(config.rollout + SGLANG)
    if name == key or name in _WINNING.values() or sglang.HARMLESS.fullmatch(name):
        return None
    if not _reaches(config, name):
        return Effect("nothing", f"{config.options.owner} does not pass this on.")
    return sglang.effect_of(name, job)


def note_unsupported(job: Job, config: VerlConfig) -> None:
    """Fields whose value has no term."""
    options, trainer = config.options, job.trainer
    if job.rollout.attention_backend not in sglang.BACKENDS:
        key = config.rollout + SGLANG + "attention_backend"
        options.leave_out(key, "this backend's workspace is not counted.")
    if job.rollout.data_parallel > 1 and not _is_passed(config, _DP_ATTENTION):
        what = f"it is counted as with {SGLANG}{_DP_ATTENTION}=True, without which SGLang wants more GPUs."
        options.leave_out(config.rollout + "data_parallel_size", what)
    if trainer and trainer.lora_rank and not trainer.lora_merge and config.release < (0, 8):
        key = options.spelling["trainer.lora_rank"]
        options.leave_out(key, "verl gives SGLang adapters only from 0.8; the sync is counted all the same.")


@RULES.add(
    (0, 5, 5),
    fix="Remove expandable_segments:True from PYTORCH_CUDA_ALLOC_CONF.",
    prints="torchmemorysaver is disabled for the current process because expandable_segments",
)
def saver_segments(case: Setup) -> Iterator[Fault]:
    """torch_memory_saver checks from 0.0.9, and verl always turns it on."""
    if "expandable_segments:True" in case.options.environment.get(name := "PYTORCH_CUDA_ALLOC_CONF", ""):
        yield Fault(name, "its memory saver does not take expandable segments")


@RULES.add(
    fix=f"Set +{ROLLOUT}{SGLANG}attention_backend=flashinfer, which verl passes on from 0.6.",
    prints="flashattention v3 backend requires",
)
def attention_backend(case: Setup) -> Iterator[Fault]:
    job, path = case.job, "rollout.attention_backend"
    card = job.device.name.replace("-", " ")
    older = bool(job.model.kv_lora_rank) and re.search(r"\b(?:RTX|[AL]\d)", card) and not _HOPPER.search(card)
    if job.rollout.attention_backend == "fa3" and (older or _WITHOUT_FA3.search(card)):
        reason = f"FlashAttention 3 does not run {'latent attention ' * bool(older)}on a {job.device.name}"
        yield Fault(path, reason, {path: "flashinfer"} if case.release >= (0, 6) else {})


@RULES.add(
    fix="Raise {max_model_len} to the prompt cap plus the response cap.",
    prints="max_model_len should be greater than total sequence length",
)
def context_below_caps(case: Setup) -> Iterator[Fault]:
    lengths, path = case.job.lengths, "rollout.max_model_len"
    caps, length = lengths.max_prompt + lengths.max_response, case.job.rollout.max_model_len
    if (0, 4) <= case.release < (0, 7) and length and length < caps:
        yield Fault(path, f"a context of {length:,} tokens is below the caps' {caps:,}", {path: caps})


@RULES.add(fix="Use verl 0.3 or later.", prints="")
def before_sglang(case: Setup) -> Iterator[Fault]:
    if case.release < (0, 3):
        yield Fault("versions.verl", "verl has had an SGLang rollout only since 0.3")


# verl's server makes these two checks for either engine, in the same words.
RULES.listed.extend(
    replace(rule, library="sglang", since=())
    for rule in vllm.RULES.listed
    if rule.name in ("context_above_positions", "prompt_fills_context")
)
