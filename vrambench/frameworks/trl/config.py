"""TRL's options on which memory depends: their defaults by release, their other names, and launch files."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from vrambench.catalog.versions import Release, release_of
from vrambench.config.documents import mapping_in
from vrambench.config.options import Config, Options
from vrambench.config.settings import Setting, Source, flatten, merged, named_text
from vrambench.config.values import canonical, is_unset

TRAINER = "trl_trainer"  # no option of TRL's: which of its trainers the job is for, where not GRPO
LOADED = "from_pretrained"  # nor this: the script loads the model itself
TOOL_IMAGES = "tool_images"  # nor this: the tools may return images
BY_HAND = "gradient_checkpointing_enable"  # nor this: the script calls that method of its model
# From `GRPOConfig`, `ModelConfig` and `accelerate launch`. None stands for an option that is unset.
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("model_name_or_path", "steps_per_generation", "generation_batch_size", "num_prompts")),
    **dict.fromkeys(("max_prompt_length", "vllm_max_model_length", "lora_target_modules", "bf16")),
    **dict.fromkeys(("num_processes", "nproc_per_node", "accelerate_config", "distributed_type")),
    **dict.fromkeys(("deepspeed", "zero_stage", "fsdp", "fsdp_version", "fsdp_sharding_strategy")),
    **dict.fromkeys(("use_vllm", "vllm_enable_sleep_mode", "use_peft", "fp16", "use_liger_kernel"), False),
    **dict.fromkeys(("use_deepspeed", "use_fsdp", "fsdp_offload_params", "use_adaptive_entropy"), False),
    **dict.fromkeys(("offload_optimizer_device", "offload_param_device"), "none"),
    **dict.fromkeys(("load_in_4bit", "load_in_8bit", "use_bnb_nested_quant"), False),
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "num_generations": 8,
    "max_completion_length": 512,
    "temperature": 1.0,
    "beta": 0.0,
    "entropy_coef": 0.0,
    "vllm_mode": "colocate",
    "vllm_gpu_memory_utilization": 0.3,
    "vllm_tensor_parallel_size": 1,
    "dtype": "float32",
    "lora_r": 16,
    "optim": "adamw_torch_fused",
    "gradient_checkpointing": True,
    "max_steps": -1,
    "eval_strategy": "no",
    "save_strategy": "steps",
    "num_machines": 1,
    "fsdp_reshard_after_forward": True,
}
_EARLIER: tuple[tuple[Release, dict[str, Any]], ...] = (
    ((1, 10), {"max_completion_length": 256}),
    ((1,), {"vllm_mode": "server"}),
    ((0, 26), {"max_prompt_length": 512}),
    ((0, 22), {"gradient_checkpointing": False}),
    ((0, 21), {"optim": "adamw_torch"}),  # fused from transformers 4.55, which TRL 0.21 asks for
    ((0, 19), {"beta": 0.04, "bf16": False}),
)
_OF_TRAINERS: dict[str, dict[str, Any]] = {
    "rloo": {"num_generations": 2, "beta": 0.05},
    "ppo": {
        "response_length": 53,
        "temperature": 0.7,
        "local_rollout_forward_batch_size": 64,
        BY_HAND: False,
    },
    "asyncgrpo": {"use_vllm": True, "vllm_mode": "server", "max_completion_length": 2048},
}
_PPO_NAMES = {"max_completion_length": "response_length"}
PPO_KEYS = {
    "num_ppo_epochs",
    "local_rollout_forward_batch_size",
    "sft_model_path",
    "vf_coef",
    "cliprange_value",
}
_OTHER_NAMES = {
    "model_name_or_path": "sft_model_path model model_id model_name model_path base_model "
    "model.name model.path",
    "per_device_train_batch_size": "per_device_batch_size per_gpu_train_batch_size micro_batch_size",
    "max_completion_length": "max_new_tokens max_response_length",
    "use_vllm": "fast_inference",
    "vllm_gpu_memory_utilization": "gpu_memory_utilization",
    "vllm_tensor_parallel_size": "tensor_parallel_size",
    "vllm_max_model_length": "vllm_max_model_len max_model_len",
    "dtype": "torch_dtype",
    "use_peft": "use_lora",
    "lora_r": "lora_rank peft_config.r lora.r lora.rank lora_config.r",
    "lora_target_modules": "target_modules",
    "gradient_checkpointing": "activation_checkpointing enable_gradient_checkpointing "
    "use_gradient_checkpointing",
    "use_liger_kernel": "use_liger_loss",
    "eval_strategy": "evaluation_strategy",
    "num_processes": "num_gpus",
    "num_machines": "nnodes num_nodes",
    "accelerate_config": "config_file",
    "deepspeed": "deepspeed_config_file",
    "zero_stage": "zero_optimization.stage",
    "offload_optimizer_device": "offload_optimizer.device",
    "offload_param_device": "offload_param.device",
    "fsdp_version": "fsdp_config.version",
    "fsdp_offload_params": "fsdp_config.cpu_offload fsdp_config.offload_params",
    "fsdp_sharding_strategy": "fsdp_config.sharding_strategy",
    "fsdp_reshard_after_forward": "reshard_after_forward",
}
# What a release before the one given calls an option. Its `use_liger_kernel` leaves the loss as it is.
_EARLIER_NAMES: dict[str, tuple[Release, str]] = {
    "dtype": ((0, 23), "torch_dtype"),
    "use_liger_kernel": ((0, 25), "use_liger_loss"),
}
NAMES = {name: name for name in DEFAULTS} | {
    other: name for name, others in _OTHER_NAMES.items() for other in others.split()
}
# In sections such as these, a familiar name is about something else.
_FOREIGN = (
    "vllm_server",
    "reward",
    "judge",
    "eval",
    "dataset",
    "generation_kwargs",
    "quantization",
    "wandb",
    "ref_",
    "teacher",
)
_NOTED = (
    "lengths.max_response",
    *(f"rollout.{name}" for name in ("samples", "utilization", "sleep", "colocated")),
    *(f"trainer.{name}" for name in ("micro_batch", "batch_size", "lora_rank", "reference", "optimizer")),
    "trainer.gradient_checkpointing",
)
_ZERO = {f"zero{stage}": {"distributed_type": "DEEPSPEED", "zero_stage": stage} for stage in (1, 2, 3)}
_FSDP = {f"fsdp{version}": {"distributed_type": "FSDP", "fsdp_version": version} for version in (1, 2)}
_STRATEGIES: dict[str, dict[str, Any]] = {**_ZERO, **_FSDP, "multi_gpu": {"distributed_type": "MULTI_GPU"}}
# The files that TRL ships (`accelerate_configs`), which `--accelerate_config` takes by name.
PRESETS = {name: values | {"num_processes": 8} for name, values in _STRATEGIES.items()} | {
    "single_gpu": {"distributed_type": "NO", "num_processes": 1}
}


@dataclass(frozen=True)
class TrlConfig(Config):
    keys: dict[str, str]  # by TRL's name, the key under which the user gave an option
    filed: frozenset[str]  # the keys that come from an accelerate or DeepSpeed file
    unread_script: bool = False  # Python of the user's own, which may do more than its flags show
    trainer: str = "grpo"  # as in its class's name, in lower case

    def key(self, name: str) -> str:
        """The user's key for one of TRL's options, else TRL's own."""
        if self.trainer == "ppo" and name in _PPO_NAMES:
            return _PPO_NAMES[name]
        until, earlier = _EARLIER_NAMES.get(name, ((), name))
        return self.keys.get(name, earlier if self.release < until else name)

    @property
    def model_key(self) -> str:
        return self.key("model_name_or_path")

    @property
    def epochs(self) -> tuple[str, int]:
        """The option for the passes over each batch, and its default."""
        return ("num_ppo_epochs", 4) if self.trainer == "ppo" else ("num_iterations", 1)

    def has(self, name: str) -> bool:
        return name in self.keys


def name_of(key: str) -> str | None:
    """TRL's name for a key, which may lie in a section of the user's own, such as `training.beta`."""
    *sections, last = key.split(".")
    if any(section.startswith(_FOREIGN) and section != "quantization_config" for section in sections):
        return None
    if last == "bnb_4bit_use_double_quant":
        return "use_bnb_nested_quant"
    if "quantization_config" in sections and not last.startswith("load_in_"):
        return None
    if last == "activation_checkpointing" and any(
        part.startswith(("fsdp", "deepspeed")) for part in sections
    ):
        return None  # FSDP's and DeepSpeed's own, which are not the trainer's
    return NAMES.get(".".join([*sections[-1:], last])) or NAMES.get(last)


def keys_by_name(keys: Iterable[str]) -> dict[str, str]:
    """The last key given wins, except that `model_init_kwargs` wins over the rest, as in `trl grpo`,
    and `activation_checkpointing` over its earlier name, as in transformers 5.23."""
    ordered = sorted(keys, key=lambda key: key.startswith("model_init_kwargs.") or "activation_check" in key)
    return {name: key for key in ordered if (name := name_of(key))}


def _is_idle(setting: Setting) -> bool:
    """Null, or DeepSpeed's `auto`, which takes the trainer's value."""
    return is_unset(setting.value) or (setting.value == "auto" and "dtype" not in setting.key)


def defaults_of(release: Release) -> dict[str, Any]:
    """`GRPOConfig`'s and its companions', also under their earlier names."""
    defaults = dict(DEFAULTS)
    for until, earlier in _EARLIER:
        defaults |= earlier if release < until else {}
    return defaults | {earlier: defaults[name] for name, (_, earlier) in _EARLIER_NAMES.items()}


def config_of(source: Source, version: str | None) -> TrlConfig:
    """A source's settings, over those of the launch files that they name."""
    release = release_of(version)
    stated = merged(setting for setting in source.settings if setting.key not in source.groups)
    own = {k: s for k, s in stated.items() if not _is_idle(s)}
    given = own
    notes: list[str] = []
    unread: list[str] = []
    if "max_completion_length" in stated.keys() - own.keys():
        unread.append(
            "max_completion_length=null: completions without a cap are forecast at the default cap."
        )
    for name in ("accelerate_config", "deepspeed"):
        if key := keys_by_name(given).get(name):
            found = merged(_launch_settings(name, given[key], source, notes, unread))
            kept = {k: s for k, s in found.items() if not _is_idle(s) and k != "activation_checkpointing"}
            given = kept | given
    trainer = _trainer_of(source, own)
    defaults = defaults_of(release) | _OF_TRAINERS.get(trainer, {})
    # `TrlParser` exports a configuration's `env` section.
    exported = {key[4:]: str(setting.value) for key, setting in own.items() if key.startswith("env.")}
    options = Options(given, defaults, f"TRL {version}", _NOTED, {**source.environment, **exported})
    options.unmodelled += unread
    if notes:
        options.assumed["launch_files"] = " ".join(notes)
    unread_script = source.entry.endswith(".py") and not source.from_code
    keys = keys_by_name(key for key in given if release >= (0, 25) or not key.endswith("use_liger_kernel"))
    return TrlConfig(options, release, keys, frozenset(given.keys() - own), unread_script, trainer)


def _trainer_of(source: Source, given: Mapping[str, Setting]) -> str:
    """The class that the code builds, else the one that the options or the file's name tell."""
    if TRAINER in given:
        return str(given[TRAINER].value).lower()
    if source.from_code:
        return "grpo"
    named = (source.entry or source.name).rpartition("/")[2].lower()
    if ("rloo" in named and "grpo" not in named) or given.keys() & {"rloo_k", "reward_clip_range"}:
        return "rloo"
    return "ppo" if given.keys() & PPO_KEYS else "grpo"


def _launch_settings(
    name: str, setting: Setting, source: Source, notes: list[str], unread: list[str]
) -> list[Setting]:
    """The settings of the file that the option `name` points to. A missing file is judged by its name."""
    text = str(setting.value).strip("'\"")
    if name == "accelerate_config" and text in PRESETS:
        return flatten(PRESETS[text], setting.place)
    if not setting.unknown and (found := named_text(text, source)):
        return flatten(mapping_in(*found), found[0])
    stem = text.rpartition("/")[2].lower()
    zero, fsdp = re.search(r"(?:zero|stage|(?<![a-z])z)[-_]?([123])", stem), re.search(r"fsdp[-_]?(2?)", stem)
    guess = f"zero{zero[1]}" if zero else f"fsdp{fsdp[1] or 1}" if fsdp else None
    if guess is None:
        unread.append(
            f"{canonical(setting.key, text)}: the file is not here, so its strategy and offloads are ignored."
        )
        return []
    notes.append(f"{text:.80} is not here; by its name it is taken as {guess}, without offload.")
    if not re.fullmatch(r"(?:deepspeed_)?(?:zero[123]|fsdp[12])\.yaml", stem):  # as in TRL's examples
        unread.append(
            f"{canonical(setting.key, text)}: the file is not here, so its other settings are ignored."
        )
    return flatten(_STRATEGIES[guess], setting.place)
