"""From a job to TRL's options, in the spelling that a configuration already uses."""

from typing import Any

from vrambench.config.hydra_syntax import format_value
from vrambench.config.values import DTYPE_NAMES
from vrambench.errors import InputError
from vrambench.frameworks.base import Values, Written, framework_named
from vrambench.frameworks.trl import ppo
from vrambench.frameworks.trl.config import TOOL_IMAGES, TRAINER, TrlConfig
from vrambench.frameworks.trl.reader import rank_implies_lora
from vrambench.spec import Job, Trainer

# TRL works these out from other options, so they follow a change and cannot be set.
DERIVED = ("rollout.max_num_seqs", "rollout.max_batched_tokens", *ppo.DERIVED)
_ACCELERATE = (
    "accelerate_config",
    "offload_optimizer_device",
    "offload_param_device",
    "fsdp_reshard_after_forward",
    "fsdp_offload_params",
)
_CHOOSE_STRATEGY = ("deepspeed", "use_deepspeed", "zero_stage", "fsdp", "use_fsdp", "fsdp_version")
_PRESETS = {"ddp": "multi_gpu", "fsdp": "fsdp1"}


def launch_config(job: Job) -> dict[str, Any]:
    """The job as arguments of `GRPOConfig` and `ModelConfig`, flat, as `trl grpo --config` takes them."""
    if job.trainer is None:
        raise InputError("TRL has no job that only generates; use verl for that.")
    values = framework_named("trl").values_of(job)
    elsewhere = {*launch_shape(job), *_ACCELERATE}
    own = {key: value for key, value in values.items() if value is not None and key not in elsewhere}
    return own | _strategy_arguments(job.trainer)


def launch_shape(job: Job) -> dict[str, Any]:
    """What `launch_config` cannot hold, because the launcher and the data decide it."""
    return {"num_processes": job.gpus, "num_machines": job.nodes, "max_prompt_length": job.lengths.max_prompt}


def trainer_arguments(job: Job) -> dict[str, Any]:
    """What only Python can say: a trainer other than GRPO's, and its tools."""
    own: Values = {"tools": True} if job.rollout.multi_turn else {}
    if job.rollout.turn_images:
        own[TOOL_IMAGES] = True
    if job.trainer and job.trainer.algorithm in ("rloo", "ppo"):
        own[TRAINER] = job.trainer.algorithm
    return own | ({"response_length": job.lengths.max_response} if own.get(TRAINER) == "ppo" else {})


def _strategy_arguments(trainer: Trainer) -> Values:
    """Sharding as `TrainingArguments` takes it, with no accelerate file."""
    if trainer.strategy.startswith("fsdp"):
        version = 2 if trainer.strategy == "fsdp2" else 1
        options = {"reshard_after_forward": _reshard(trainer), "cpu_offload": trainer.cpu_offload}
        return {"fsdp": True, "fsdp_config": {"version": version} | options}
    if trainer.strategy == "ddp":
        return {}
    if not trainer.strategy.startswith("zero"):
        raise InputError(f"TRL has no {trainer.strategy} strategy; it trains with DDP, DeepSpeed or FSDP.")
    offloads = {"offload_optimizer": trainer.optimizer_offload, "offload_param": trainer.cpu_offload}
    zero = {"stage": int(trainer.strategy[-1])} | {
        name: {"device": "cpu"} for name, on in offloads.items() if on
    }
    automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    return {"deepspeed": {"zero_optimization": zero, "bf16": {"enabled": "auto"}} | automatic}


def _reshard(trainer: Trainer) -> bool | str:
    if trainer.strategy == "fsdp2":
        return trainer.reshard_after_forward
    return "full_shard" if trainer.reshard_after_forward else "shard_grad_op"


def format_override(key: str, value: Any, config: TrlConfig) -> str | None:
    """One override; None if the release has no such option."""
    since = {"vllm_enable_sleep_mode": (0, 23), "vllm_max_model_length": (0, 26)}.get(key, ())
    return f"{key}={format_value(value)}" if config.release >= since else None


def options_for(job: Job, config: TrlConfig) -> Written:
    """For each field of the job, the options that set it."""
    rollout, lengths, schedule = job.rollout, job.lengths, job.schedule
    cluster = {"num_processes": job.gpus, "num_machines": job.nodes}
    least = "min_tokens" if rollout.engine == "vllm" else "min_new_tokens"
    written: Written = {
        "gpus": cluster,
        "nodes": cluster,
        "lengths.max_prompt": {"max_prompt_length": lengths.max_prompt},
        "lengths.max_response": {"max_completion_length": lengths.max_response},
        "lengths.forced_response": {
            "generation_kwargs": {least: lengths.forced_response} if lengths.forced_response else None
        },
        "rollout.engine": {"use_vllm": rollout.engine == "vllm"},
        "rollout.samples": {"num_generations": rollout.samples},
        "rollout.temperature": {"temperature": rollout.temperature},
        "schedule.steps": {"max_steps": schedule.steps or -1},
        "schedule.validation": {"eval_strategy": "steps" if schedule.validation else "no"},
        "schedule.checkpoint": {"save_strategy": "steps" if schedule.checkpoint else "no"},
    }
    if rollout.engine == "vllm":
        written["rollout.colocated"] = {"vllm_mode": "colocate" if rollout.colocated else "server"}
    if rollout.engine == "vllm" and rollout.colocated:
        written |= {
            "rollout.utilization": {"vllm_gpu_memory_utilization": rollout.utilization},
            "rollout.tensor_parallel": {"vllm_tensor_parallel_size": rollout.tensor_parallel},
            "rollout.max_model_len": {"vllm_max_model_length": rollout.max_model_len},
            "rollout.sleep": {"vllm_enable_sleep_mode": rollout.sleep},
        }
    if trainer := job.trainer:
        batch = batch_options(job, trainer, config)
        own = _trainer(trainer, config) | _sharding(trainer, config)
        passes, usual = ("num_ppo_epochs", 4) if trainer.critic else config.epochs
        if (trainer.epochs or 1) != usual or config.options.has(passes):
            own["epochs"] = {passes: trainer.epochs or 1}
        own |= dict.fromkeys(("micro_batch", "batch_size", "mini_batch_size"), batch)
        written |= {f"trainer.{name}": values for name, values in own.items()}
        written |= {"gpus": cluster | batch, "nodes": cluster | batch}
    if trainer and trainer.critic:
        written = ppo.options_for(job, written)
    return {path: {config.key(name): value for name, value in part.items()} for path, part in written.items()}


def batch_options(job: Job, trainer: Trainer, config: TrlConfig) -> Values:
    """The steps are those that keep the batch, whatever the micro-batch and the GPUs."""
    samples, step = job.rollout.samples, trainer.micro_batch * job.gpus
    steps = max(1, trainer.batch_size * samples // step)
    accumulation = max(1, (trainer.mini_batch_size or trainer.batch_size) * samples // step)
    values: Values = {"per_device_train_batch_size": trainer.micro_batch}
    if config.has("gradient_accumulation_steps") or not config.has("num_prompts"):
        values["gradient_accumulation_steps"] = accumulation
    if config.has("num_prompts"):
        values["num_prompts"] = trainer.batch_size
    elif config.has("generation_batch_size"):
        values["generation_batch_size"] = trainer.batch_size * samples
    if config.has("steps_per_generation") or (steps != accumulation and len(values) == 2):
        values["steps_per_generation"] = steps
    return values


def _trainer(trainer: Trainer, config: TrlConfig) -> Written:
    lora: Values = {} if rank_implies_lora(config) else {"use_peft": trainer.lora_rank > 0}
    if trainer.lora_rank or not lora:
        lora["lora_r"] = trainer.lora_rank
    targets = list(trainer.lora_targets) if trainer.lora_targets else "all-linear"
    adamw = "adamw_torch" if trainer.fused_optimizer is False else "adamw_torch_fused"
    optimizer = {"optim": "adamw_8bit" if trainer.optimizer == "adamw_8bit" else adamw}
    if trainer.paged_optimizer:
        optimizer = {
            "optim": "paged_adamw_8bit" if trainer.optimizer == "adamw_8bit" else "paged_adamw_32bit"
        }
    chosen = {"load_in_4bit": "4bit", "use_bnb_nested_quant": "4bit_nested", "load_in_8bit": "8bit"}
    base = {name: (trainer.base_format or "").startswith(kind) for name, kind in chosen.items()}
    return {
        "lora_rank": lora,
        "base_format": {name: on for name, on in base.items() if on or config.has(name)},
        "paged_optimizer": optimizer,
        "lora_targets": {"lora_target_modules": targets if trainer.lora_rank else None},
        "reference": {"beta": 0.001 if trainer.reference else 0.0},
        "master_dtype": {"dtype": DTYPE_NAMES[trainer.master_dtype]},
        "compute_dtype": {"bf16": trainer.compute_dtype == "bf16", "fp16": trainer.compute_dtype == "fp16"},
        "optimizer": optimizer,
        "fused_optimizer": optimizer,
        "gradient_checkpointing": {"gradient_checkpointing": trainer.gradient_checkpointing},
        "fused_head": {"use_liger_kernel": trainer.fused_head},
        "entropy_in_update": {"entropy_coef": 0.001 if trainer.entropy_in_update else 0.0},
    }


def _sharding(trainer: Trainer, config: TrlConfig) -> Written:
    """A strategy is one of TRL's own accelerate files, in the place of whatever chose the present one."""
    strategy: Values = {"accelerate_config": _PRESETS.get(trainer.strategy, trainer.strategy)}
    stated = [name for name in _CHOOSE_STRATEGY if config.has(name) and config.key(name) not in config.filed]
    written = {"strategy": strategy | dict.fromkeys(stated)}
    if trainer.strategy.startswith("zero"):
        written["optimizer_offload"] = {
            "offload_optimizer_device": "cpu" if trainer.optimizer_offload else "none"
        }
        written["cpu_offload"] = {"offload_param_device": "cpu" if trainer.cpu_offload else "none"}
    elif trainer.strategy.startswith("fsdp"):
        written["reshard_after_forward"] = {"fsdp_reshard_after_forward": _reshard(trainer)}
        written["cpu_offload"] = {"fsdp_offload_params": trainer.cpu_offload}
    return written
