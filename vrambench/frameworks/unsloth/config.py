"""Unsloth's arguments, each under the call that takes it, and their defaults by release."""

import re
from dataclasses import dataclass, replace
from typing import Any

from vrambench.catalog.versions import release_of
from vrambench.config.options import Options
from vrambench.config.settings import Setting, Source, merged
from vrambench.frameworks.trl import config as trl

LOAD, PEFT, GRPO, TRAINER = "from_pretrained.", "get_peft_model.", "GRPOConfig.", "GRPOTrainer."
VARIABLE = "os.environ."
STANDBY, KEEPS_UTILIZATION = (VARIABLE + "UNSLOTH_VLLM_STANDBY" + end for end in ("", "_UTIL_OVERRIDE"))
LOADER = LOAD + "cls"  # the class whose `from_pretrained` it is
WHOLE_LENGTH = "prompt_and_completion_length"  # where only their sum can be read
SUPERVISED = "SFTConfig.per_device_train_batch_size"  # of a stage before GRPO
LOADERS = ("FastLanguageModel", "FastModel", "FastVisionModel", "FastTextModel")
CLUSTER = ("num_processes", "nproc_per_node", "num_machines")

# From `unsloth/models/loader.py`, `llama.py` and `vision.py`.
_LOADING: dict[str, Any] = {
    **dict.fromkeys(("model_name", "dtype")),
    **dict.fromkeys(("load_in_8bit", "load_in_16bit", "load_in_fp8", "full_finetuning"), False),
    **dict.fromkeys(("fast_inference", "float8_kv_cache", "enforce_eager", "unsloth_vllm_standby"), False),
    **dict.fromkeys(("use_exact_model_name", "offload_embedding", "float32_mixed_precision"), False),
    "cls": LOADERS[0],
    "load_in_4bit": True,
    "max_seq_length": 2048,
    "gpu_memory_utilization": 0.5,
    "max_lora_rank": 64,
    "max_num_seqs": 256,
    "use_gradient_checkpointing": "unsloth",
}
_ADAPTING: dict[str, Any] = {
    **{f"finetune_{part}": True for part in ("vision_layers", "attention_modules", "mlp_modules")},
    **dict.fromkeys(("target_modules", "modules_to_save")),
    "r": 16,
    "lora_dropout": 0,
    "bias": "none",
    "use_gradient_checkpointing": "unsloth",
}
# What `unsloth/models/rl.py` puts in the place of TRL's.
_TRAINING = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "optim": "adamw_8bit"}
_TRAINING |= {"per_device_eval_batch_size": 4, "num_iterations": 1, "bf16": False, "loss_type": "dapo"}
_AS_IN_TRL = (
    *(
        "num_generations",
        "steps_per_generation",
        "generation_batch_size",
        "num_prompts",
        "temperature",
        "beta",
    ),
    *("max_prompt_length", "max_completion_length", "max_steps", "eval_strategy", "save_strategy"),
    *("use_vllm", "fp16", "gradient_checkpointing"),
)
_CALLS = dict.fromkeys(_LOADING, LOAD) | dict.fromkeys(_ADAPTING, PEFT)
_CALLS |= dict.fromkeys(("device_map", "quantization_config", "unsloth_tiled_mlp", "qat_scheme"), LOAD)
_CALLS |= dict.fromkeys(("lora_alpha", "use_rslora", "use_dora", "target_parameters"), PEFT)
_CALLS |= dict.fromkeys((*CLUSTER, WHOLE_LENGTH), "")
# By TRL's name for them.
_OTHER_NAMES = {
    **dict.fromkeys(("model_name_or_path", "base_model_name_or_path"), "model_name"),
    "lora_r": "r",
    "lora_target_modules": "target_modules",
}
_QUALIFIED = re.compile(
    r"(?:\w+\.)?((?:from_pretrained|get_peft_model|GRPOConfig|GRPOTrainer|SFTConfig|os\.environ)\..+)"
)
_NOTED = (
    *("lengths.max_response", "rollout.samples", "rollout.utilization", "rollout.max_model_len"),
    *("rollout.max_lora_rank", "rollout.engine"),
    *(f"trainer.{name}" for name in ("micro_batch", "batch_size", "lora_rank", "optimizer", "base_format")),
)


@dataclass(frozen=True)
class UnslothConfig(trl.TrlConfig):
    """TRL's names stand for `GRPOConfig`'s arguments. `release` is Unsloth's."""

    def key(self, name: str) -> str:
        return name if name in CLUSTER else GRPO + name

    def has(self, name: str) -> bool:
        return self.options.has(self.key(name))

    @property
    def model_key(self) -> str:
        return LOAD + "model_name"


def qualified(key: str) -> str:
    """An argument's name with its call, whatever section of the user's own it lies in.

    One that no other call is known to take is `GRPOConfig`'s.
    """
    if found := _QUALIFIED.fullmatch(key):
        return found[1]
    section, _, name = key.rpartition(".")
    if not trl.name_of(f"{section}.beta"):  # the section of a reward model, a data set or the like
        return GRPO + key
    if name not in _CALLS:
        name = trl.name_of(key) or (name if name in _OTHER_NAMES or name in _TRAINING else key)
        name = _OTHER_NAMES.get(name, name)
    return _CALLS.get(name, GRPO) + name


def config_of(source: Source, version: str | None, trl_version: str | None = None) -> UnslothConfig:
    """A source's settings over the defaults of a release, and of the TRL under it."""
    release = release_of(version)
    exported = (
        Setting(VARIABLE + name, value, "the environment")
        for name, value in source.environment.items()
        if name.startswith("UNSLOTH_")
    )
    given = merged((*exported, *(replace(each, key=qualified(each.key)) for each in source.settings)))
    under = trl.defaults_of(release_of(trl_version))
    training = {name: under[name] for name in _AS_IN_TRL} | _TRAINING
    training |= {"beta": 0.001} if release >= (2025, 6) else {}
    defaults: dict[str, Any] = {STANDBY: "0", KEEPS_UTILIZATION: "0"} | dict.fromkeys(CLUSTER, 1)
    for call, values in ((LOAD, _LOADING), (PEFT, _ADAPTING), (GRPO, training)):
        defaults |= {call + name: value for name, value in values.items()}
    if not source.from_code and GRPO + "use_vllm" in given:  # a configuration may say it in TRL's word alone
        defaults[LOAD + "fast_inference"] = f"${{{GRPO}use_vllm}}"
    if not source.from_code and GRPO + "unsloth_num_chunks" in given:  # a run wrote it, with any quantisation
        defaults[LOAD + "load_in_4bit"] = False
    options = Options(given, defaults, f"Unsloth {version}", _NOTED, source.environment)
    return UnslothConfig(options, release, {}, frozenset())
