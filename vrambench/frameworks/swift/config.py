"""ms-swift's options: their defaults by release, and their earlier names."""

from dataclasses import dataclass, replace
from typing import Any

from vrambench.catalog.versions import Release, release_of
from vrambench.config.options import Config, Options
from vrambench.config.settings import Setting, Source, merged
from vrambench.config.values import is_unset
from vrambench.frameworks.swift import ray
from vrambench.frameworks.trl.residents import SERVER

MEGATRON = "megatron"  # no option of its own: whether the command is `megatron rlhf`
PER_NODE, NODES = "nproc_per_node", "nnodes"  # torchrun's, which `swift` takes from variables in upper case
COLOCATES: Release = (3, 5)  # before, vLLM took GPUs of the trainer's node by `num_infer_workers`

# From `arguments/`, `rlhf_trainers/args_mixin.py` and `trainers/arguments.py`. None: the option is unset.
_COMMON: dict[str, Any] = {
    **dict.fromkeys(("model", "ref_model", "teacher_model", "rlhf_type", "torch_dtype", "bf16", "fp16")),
    **dict.fromkeys(("max_length", "max_pixels", "generation_batch_size", "steps_per_generation")),
    **dict.fromkeys(("vllm_mode", "vllm_max_model_len", "vllm_max_num_seqs", "multi_turn_scheduler")),
    **dict.fromkeys(("max_turns", "move_model_batches", "eval_strategy", PER_NODE)),
    **dict.fromkeys(("vllm_enforce_eager", "vllm_enable_lora", "offload_model", "offload_optimizer"), False),
    **dict.fromkeys(("freeze_vit", "freeze_aligner", "vllm_enable_prefix_caching"), True),
    **dict.fromkeys(("log_entropy", "async_generate"), False),
    "top_entropy_quantile": 1.0,
    "beta": 0.04,
    "temperature": 0.9,
    "num_generations": 8,
    "max_completion_length": 512,
    "lora_rank": 8,
    "target_modules": "all-linear",
    "vllm_gpu_memory_utilization": 0.9,
    "vllm_tensor_parallel_size": 1,
    "sleep_level": 0,
    "split_dataset_ratio": 0.0,
    "save_strategy": "steps",
    NODES: 1,
    MEGATRON: False,
}
_TRANSFORMERS = _COMMON | {
    **dict.fromkeys(("gradient_accumulation_steps", "quant_method", "quant_bits", "deepspeed", "fsdp")),
    **dict.fromkeys(("use_vllm", "padding_free", "use_liger_kernel"), False),
    **dict.fromkeys(("gradient_checkpointing", "bnb_4bit_use_double_quant"), True),
    **dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 1),
    "tuner_type": "lora",
    "sequence_parallel_size": 1,
    "max_steps": -1,
    "attn_impl": None,
}
# From `megatron/arguments/megatron_args.py`.
_MEGATRON = _COMMON | {
    **{f"{kind}_parallel_size": 1 for kind in ("tensor_model", "pipeline_model", "context")},
    **{f"{kind}_parallel_size": 1 for kind in ("expert_model", "expert_tensor")},
    **dict.fromkeys(("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers", "train_iters")),
    **dict.fromkeys(("virtual_pipeline_model_parallel_size", "recompute_method", "recompute_num_layers")),
    **dict.fromkeys(("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"), False),
    **dict.fromkeys(("sequence_parallel", "optimizer_cpu_offload", "use_precision_aware_optimizer"), False),
    **dict.fromkeys(("use_vllm", "padding_free", "use_distributed_optimizer"), True),
    **dict.fromkeys(("main_grads_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"), "fp32"),
    "tuner_type": "full",
    "micro_batch_size": 1,
    "global_batch_size": 16,
    "mtp_num_layers": None,
    "fp8_format": None,
    "recompute_granularity": "selective",
    "recompute_modules": "core_attn",
    "optimizer_offload_fraction": 1.0,
    "router_replay_mode": "disabled",
}
OPTIONS = frozenset(_TRANSFORMERS | _MEGATRON)
_EARLIER: tuple[tuple[Release, dict[str, Any]], ...] = (
    ((3, 12), {"vllm_mode": "colocate"}),
    ((3, 6), {"split_dataset_ratio": 0.01}),
)
# The release that brought an option, and the last that has one.
ADDED: dict[str, Release] = {
    **dict.fromkeys(("padding_free", "steps_per_generation", "generation_batch_size"), COLOCATES),
    **dict.fromkeys(("vllm_mode", "vllm_tensor_parallel_size"), COLOCATES),
    "vllm_enable_lora": (3, 10),
    MEGATRON: (3, 11),
    "fsdp": (3, 12),
    "tuner_type": (4,),
}
REMOVED = {
    **dict.fromkeys(("num_infer_workers", "vllm_device"), "3.5.3"),
    **dict.fromkeys(("gc_collect_after_offload", "tensor_parallel_size"), "3.9.3"),
    "use_liger": "3.2.2",
    "mini_batch_size": "3.3.1",
    "train_type": "4.0.4",
}
# The first that is given wins.
_NAMES = {
    "max_completion_length": ("response_length", "max_new_tokens", "max_completion_length"),
    "vllm_tensor_parallel_size": ("vllm_tensor_parallel_size", "tensor_parallel_size"),
}
_NOTED = (
    "lengths.max_response",
    *(f"rollout.{name}" for name in ("engine", "samples", "utilization", "sleep")),
    *(f"trainer.{name}" for name in ("micro_batch", "lora_rank", "reference", "gradient_checkpointing")),
)


@dataclass(frozen=True)
class SwiftConfig(Config):
    accumulated: int = 0  # the sequences of an optimizer step, once the GPUs are known

    @property
    def megatron(self) -> bool:
        return "micro_batch_size" in self.options.defaults

    @property
    def on_ray(self) -> bool:
        return ray.TRAIN_GPUS in self.options.defaults

    def key(self, name: str) -> str:
        """The user's name for an option, else the release's."""
        if name == "tuner_type":
            own = name if self.release >= ADDED[name] else "train_type"
            return self.options.latest("train_type", name) or own
        return next((each for each in _NAMES.get(name, ()) if self.options.has(each)), name)


def config_of(source: Source, version: str | None) -> SwiftConfig:
    """A source's settings over the defaults of a version."""
    release, stated = release_of(version), merged(map(_renamed, source.settings))
    given = {key: each for key, each in stated.items() if not is_unset(each.value) and each.value != []}
    # A file's `ENV` section sets the variables that are not set already.
    environment = {key[4:]: str(given.pop(key).value) for key in list(given) if key.startswith("ENV.")}
    environment |= source.environment
    for key in (PER_NODE, NODES):
        if key not in given and (value := environment.get(key.upper())):
            given = {key: Setting(key, value, f"the variable {key.upper()}")} | given
    on_megatron = given.keys() & {MEGATRON, "micro_batch_size", "global_batch_size", ray.TRAIN_GPUS}
    defaults = dict(_MEGATRON if on_megatron else _TRANSFORMERS)
    if ray.TRAIN_GPUS in given:
        given, defaults = merged(ray.without_sections(given)), defaults | ray.DEFAULTS
    for until, earlier in _EARLIER:
        defaults |= earlier if release < until else {}
    defaults["train_type"] = defaults["tuner_type"]
    options = Options(given, defaults, f"ms-swift {version}", _NOTED, environment)
    return SwiftConfig(options, release)


def _renamed(setting: Setting) -> Setting:
    """The server's arguments had no `vllm_` before 3.7. A run's `args.json` has its processes."""
    key = {"local_world_size": PER_NODE}.get(setting.key, setting.key).replace(f"{SERVER}vllm_", SERVER)
    return setting if key == setting.key else replace(setting, key=key)
