"""The checks of Unsloth's loaders and of `load_vllm`, and those of TRL's that it leaves in place."""

import re
from collections.abc import Iterator
from dataclasses import replace

from vrambench.config.values import is_set
from vrambench.frameworks.refusals import Fault, Rules, Setup
from vrambench.frameworks.trl import rules as trl
from vrambench.frameworks.unsloth.config import GRPO, LOAD, PEFT
from vrambench.frameworks.unsloth.reader import ANY_MICRO_BATCH
from vrambench.memory.engines.unsloth import RANKS, before_ampere, sizing, slot_rank

_SERVED_TOWERS = (
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_5",
    "gemma",
    "mistral",
    "ministral",
)  # `VLLM_SUPPORTED_VLM`
_AMPERE = re.compile(r"A\d|RTX.?(?:A\d|30)")

RULES = Rules("unsloth")
RULES.listed.extend(
    replace(rule, library="unsloth")
    for rule in trl.RULES.listed
    if rule.name in ("one_generation", "generation_batch")
)


def _serves(case: Setup) -> bool:
    return case.job.rollout.engine == "vllm"


@RULES.add(
    before=ANY_MICRO_BATCH, fix="Make per_device_train_batch_size a multiple of num_generations.", prints=""
)
def groups_in_micro_batch(case: Setup) -> Iterator[Fault]:
    """The reader makes Unsloth's own change, so this only keeps a plan from undoing it."""
    job, path = case.job, "trainer.micro_batch"
    if job.trainer and job.trainer.micro_batch % job.rollout.samples:
        yield Fault(path, "its micro-batches hold whole groups", {path: job.rollout.samples})


@RULES.add(
    (2025, 3),
    fix="Set load_in_4bit=False in from_pretrained: it is on by default.",
    prints="""can only load in 4bit or 8bit
    `load_in_fp8` is not compatible with `load_in_4bit`
    should be set to false for loading fp8""",
)
def two_precisions(case: Setup) -> Iterator[Fault]:
    key, job = LOAD + "load_in_4bit", case.job
    other = case.is_on(LOAD + "load_in_8bit") or (job.rollout.quantization and _serves(case))
    if other and case.is_on(key) and job.at("trainer.lora_rank"):
        yield Fault(key, "the model is asked for in 4 bits and in 8", settings={key: False})


@RULES.add(
    fix="Set fast_inference=False, or train adapters.", prints="cannot be used together with `full_finetuning"
)
def full_with_vllm(case: Setup) -> Iterator[Fault]:
    key = LOAD + "fast_inference"
    if _serves(case) and case.job.at("trainer.lora_rank") == 0:
        yield Fault(key, "fast_inference serves adapters, and no fully trained model", settings={key: False})


@RULES.add(
    fix="Raise max_lora_rank in from_pretrained to get_peft_model's r.",
    prints="is greater than max_lora_rank",
)
def rank_above_slot(case: Setup) -> Iterator[Fault]:
    rank, path = case.job.at("trainer.lora_rank") or 0, "rollout.max_lora_rank"
    if _serves(case) and rank > slot_rank(case.job):
        enough = next((each for each in RANKS if each >= rank), None)
        reason = f"an adapter of rank {rank} does not fit vLLM's slot of {slot_rank(case.job)}"
        yield Fault(path, reason, {path: enough} if enough else {})


@RULES.add(
    (2025, 9),
    fix="Set finetune_vision_layers=False in get_peft_model, or fast_inference=False.",
    prints="finetuning vision layers is not supported for fast_inference",
)
def tower_with_vllm(case: Setup) -> Iterator[Fault]:
    job, path = case.job, "trainer.frozen_tower"
    if _serves(case) and job.model.tower and job.at("trainer.lora_rank") and not job.at(path):
        yield Fault(path, "vLLM serves no adapters on a vision tower", {path: True}, changes_training=True)


@RULES.add(
    (2025, 9),
    fix="Set fast_inference=False.",
    prints="""fast inference is only supported for language models
    does not support bitsandbytes weights
    fast inference does not support `trust_remote_code`""",
)
def model_without_vllm(case: Setup) -> Iterator[Fault]:
    job, key, reason = case.job, LOAD + "fast_inference", ""
    if job.model.tower and not job.model.model_type.startswith(_SERVED_TOWERS):
        reason = f"fast_inference does not take a {job.model.model_type} model"
    elif job.model.experts and job.at("trainer.base_format") and case.release >= (2026, 10):
        reason = "fast_inference does not take experts that bitsandbytes has quantised"
    elif job.at("trainer.fused_layers") and case.is_on(LOAD + "trust_remote_code"):
        reason = "fast_inference does not take trust_remote_code"
    if reason and _serves(case):
        yield Fault(key, reason, settings={key: False})


@RULES.add(
    (2025, 10),
    fix="Load the model in 4 or 16 bits: fp8 needs an L4, an RTX 40 card, an H100 or later.",
    prints="fp8 quantization is only supported on",
)
def fp8_before_ada(case: Setup) -> Iterator[Fault]:
    job, path = case.job, "rollout.quantization"
    if job.at(path) and (before_ampere(job) or job.device.vendor == "amd" or _AMPERE.match(job.device.name)):
        yield Fault(path, f"it has no fp8 on the {job.device.name}", {path: None}, changes_training=True)


@RULES.add(
    fix="Leave modules_to_save and bias out of get_peft_model, or set fast_inference=False.",
    prints="currently fast inference does not work with",
)
def more_than_adapters(case: Setup) -> Iterator[Fault]:
    trained = case.options.value(PEFT + "modules_to_save", is_set, False)
    if _serves(case) and (trained or case.word(PEFT + "bias", "none") != "none"):
        reason = "fast_inference serves adapters alone, and no trained embedding, head or bias"
        yield Fault(PEFT + "modules_to_save", reason, settings={LOAD + "fast_inference": False})


@RULES.add(fix="Set float8_kv_cache=False.", prints="too old for float8 kv cache")
def fp8_cache_before_ampere(case: Setup) -> Iterator[Fault]:
    if case.job.at(path := "rollout.kv_cache_dtype") == "fp8" and before_ampere(case.job):
        yield Fault(path, f"a {case.job.device.name} has no float8 KV cache", {path: "auto"})


@RULES.add(
    fix="Leave bf16 and fp16 out of GRPOConfig: Unsloth takes the model's.",
    prints="precision but you want to use",
)
def other_precision(case: Setup) -> Iterator[Fault]:
    own = case.job.at("trainer.compute_dtype")
    key = GRPO + ("bf16" if own == "fp16" else "fp16")
    if own in ("fp16", "bf16") and case.is_on(key):
        yield Fault(key, f"the model is loaded in {own}, and {key} is set", settings={key: False})


@RULES.add(
    (2026, 2),
    fix="Install another vLLM, such as 0.11.2 or 0.15.1, or turn UNSLOTH_VLLM_STANDBY off.",
    prints="""crashes with std::bad_alloc when standby
    which crashes standby mode""",
)
def standby_with_vllm(case: Setup) -> Iterator[Fault]:
    if _serves(case) and case.job.rollout.sleep and case.engine_release[:2] in ((0, 10), (0, 14)):
        yield Fault("rollout.sleep", "standby crashes this release of vLLM", {"rollout.sleep": False})


@RULES.add(
    fix="Raise gpu_memory_utilization, or load the model in 4 bits, so that the KV cache holds a sequence.",
    prints="",
)
def context_cut_to_prompt(case: Setup) -> Iterator[Fault]:
    job, asked = case.job, case.job.rollout.max_model_len or 0
    if _serves(case) and (held := sizing(job).context) <= job.lengths.max_prompt < asked:
        reason = f"it cuts vLLM's context to {held:,} tokens, and prompts reach {job.lengths.max_prompt:,}"
        yield Fault("rollout.utilization", reason)
