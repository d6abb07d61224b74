"""From a job to Unsloth's arguments, each under the call that takes it."""

from typing import Any

from vrambench.catalog.unsloth import four_bit_format
from vrambench.config.hydra_syntax import format_value
from vrambench.config.values import DTYPE_NAMES
from vrambench.frameworks.base import Values, Written
from vrambench.frameworks.trl import writer as trl
from vrambench.frameworks.unsloth.config import (
    GRPO,
    KEEPS_UTILIZATION,
    LOAD,
    LOADER,
    PEFT,
    STANDBY,
    UnslothConfig,
)
from vrambench.frameworks.unsloth.reader import checkpointing_key
from vrambench.memory.engines.unsloth import before_ampere
from vrambench.spec import Job, Trainer

# Unsloth works these out from other arguments and from the card.
DERIVED = (
    *(f"rollout.{name}" for name in ("max_num_seqs", "dtype", "image_limit", "video_limit")),
    *(f"trainer.{name}" for name in ("master_dtype", "compute_dtype", "fused_layers")),
    *("trainer.logprob_micro_batch", "trainer.reference_micro_batch", "trainer.supervised_tokens"),
)
# The fields that `GRPOConfig` sets as it does under TRL.
_AS_IN_TRL = (
    *("gpus", "nodes", "lengths.max_prompt", "lengths.max_response", "rollout.samples"),
    *("rollout.temperature", "schedule.steps", "schedule.validation", "schedule.checkpoint"),
    *(f"trainer.{name}" for name in ("micro_batch", "batch_size", "mini_batch_size", "reference")),
    *(f"trainer.{name}optimizer" for name in ("", "paged_", "fused_")),
)
_CORRECTION = GRPO + "vllm_importance_sampling_correction"  # for which the old log-probabilities are computed
_SINCE = {STANDBY: (2025, 6), KEEPS_UTILIZATION: (2025, 11, 6), LOAD + "offload_embedding": (2025, 9)}


def format_override(key: str, value: Any, config: UnslothConfig) -> str | None:
    """One override, with Python's words; None if the release has no such argument."""
    text = str(value) if value is None or isinstance(value, bool) else format_value(value)
    return f"{key}={text}" if config.release >= _SINCE.get(key, ()) else None


def options_for(job: Job, config: UnslothConfig) -> Written:
    """For each field of the job, the arguments that set it."""
    rollout, shared = job.rollout, trl.options_for(job, config)
    served = rollout.engine == "vllm"
    written = {path: shared[path] for path in _AS_IN_TRL if path in shared}
    written["rollout.engine"] = {LOAD + "fast_inference": served}
    written["rollout.engine"] |= {GRPO + "use_vllm": served} if config.has("use_vllm") else {}
    written["rollout.quantization"] = {LOAD + "load_in_fp8": bool(rollout.quantization)}
    if served:
        written |= {
            "rollout.utilization": {LOAD + "gpu_memory_utilization": rollout.utilization},
            "rollout.max_model_len": {LOAD + "max_seq_length": rollout.max_model_len},
            "rollout.max_lora_rank": {LOAD + "max_lora_rank": rollout.max_lora_rank},
            "rollout.max_num_seqs": {LOAD + "max_num_seqs": rollout.max_num_seqs},
            "rollout.enforce_eager": {LOAD + "enforce_eager": rollout.enforce_eager},
            "rollout.kv_cache_dtype": {LOAD + "float8_kv_cache": rollout.kv_cache_dtype == "fp8"},
            "rollout.sleep": {STANDBY: int(rollout.sleep)},
            "rollout.keeps_utilization": {KEEPS_UTILIZATION: int(rollout.keeps_utilization)},
        }
    if job.trainer:
        written |= {f"trainer.{name}": values for name, values in _trainer(job, job.trainer, config).items()}
    return written


def _trainer(job: Job, trainer: Trainer, config: UnslothConfig) -> Written:
    rank, base = trainer.lora_rank, trainer.base_format or ""
    saving: Values = {
        checkpointing_key(rank): "unsloth" if trainer.activation_offload else trainer.gradient_checkpointing
    }
    if config.has("gradient_checkpointing"):
        saving[GRPO + "gradient_checkpointing"] = trainer.gradient_checkpointing
    loading: Values = {LOAD + "load_in_4bit": base.startswith("4bit"), LOAD + "load_in_8bit": base == "8bit"}
    loading[LOAD + "load_in_16bit"] = False
    if base.startswith("4bit") and four_bit_format(job.model.name) == "4bit_dynamic":
        loading[LOAD + "use_exact_model_name"] = base != "4bit_dynamic"
    weights = "fp32" if rank and trainer.master_dtype == "fp32" else job.rollout.dtype
    usual = weights == ("fp16" if before_ampere(job) else "bf16")
    own_class = trainer.fused_layers or job.rollout.image_limit == 0
    return {
        "lora_rank": {LOAD + "full_finetuning": not rank} | ({PEFT + "r": rank} if rank else {}),
        "lora_targets": {PEFT + "target_modules": trainer.lora_targets and list(trainer.lora_targets)},
        "base_format": loading,
        "gradient_checkpointing": saving,
        "activation_offload": saving,
        "frozen_tower": {PEFT + "finetune_vision_layers": not trainer.frozen_tower},
        "embedding_offload": {LOAD + "offload_embedding": trainer.embedding_offload},
        "compute_dtype": {LOAD + "dtype": None if usual else DTYPE_NAMES[weights]},
        "master_dtype": {LOAD + "float32_mixed_precision": trainer.master_dtype == "fp32"},
        "fused_layers": {LOADER: "FastLanguageModel" if own_class else "FastModel"},
        "logprob_micro_batch": {_CORRECTION: bool(trainer.logprob_micro_batch)},
        "epochs": {GRPO + "num_iterations": trainer.epochs or 1},
    }
