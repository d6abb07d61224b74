"""From a job to ms-swift's options, in the spelling that a configuration already uses."""

import json
import shlex
from typing import Any

from vrambench.config.hydra_syntax import format_value, parse_value
from vrambench.config.values import DTYPE_NAMES, word
from vrambench.frameworks.base import Values, Written
from vrambench.frameworks.swift import ppo, ray
from vrambench.frameworks.swift.config import ADDED, NODES, PER_NODE, SwiftConfig
from vrambench.frameworks.swift.megatron import megatron_options
from vrambench.frameworks.swift.passed_on import sharding_options
from vrambench.frameworks.swift.reader import ENGINE
from vrambench.frameworks.trl.ppo import DERIVED as OF_PPO
from vrambench.frameworks.trl.residents import SERVER
from vrambench.spec import Job, Trainer

# These follow from other options, so they move with a change and are not held in place.
DERIVED = (
    *OF_PPO,
    "trainer.critic.lora_rank",
    *(f"rollout.{name}" for name in ("max_num_seqs", "dtype", "pool_gpus")),
    *(f"trainer.{name}" for name in ("compute_dtype", "reference", "reference_micro_batch")),
    *(f"residents.{index}.{name}" for index in range(8) for name in ("placement", "micro_batch", "dtype")),
)


def format_override(key: str, value: Any, config: SwiftConfig) -> str | None:
    """One override; None if the release has no such option."""
    if config.release < ADDED.get(key, ()):
        return None
    return f"{ray.in_section(key) if config.on_ray else key}={format_value(value)}"


def as_argument(override: str) -> str:
    """An override as its command takes it. The processes are variables; the server has its own command."""
    key, _, text = override.partition("=")
    if key in (PER_NODE, NODES):
        return f"(set {key.upper()}={text})"
    if key.startswith(("train.", "rollout.")):  # Ray's launch takes its options from the file alone
        return f"(in the file, {key}: {text})"
    try:
        value = parse_value(text)
    except ValueError:
        value = text
    name, dot, entry = key.removeprefix(SERVER).partition(".")
    value = {entry: value} if dot and value is not None else value
    if value is None:
        return f"(remove --{name})"
    words = [
        each if isinstance(each, str) else json.dumps(each)
        for each in (value if isinstance(value, list) else [value])
    ]
    if key.startswith(SERVER) or len(words) != 1:
        return f"(give {'swift rollout ' * key.startswith(SERVER)}{shlex.join([f'--{name}', *words])})"
    return f"--{name}={words[0]}"


def options_for(job: Job, config: SwiftConfig) -> Written:
    """For each field of the job, the options that set it."""
    lengths, schedule, trainer = job.lengths, job.schedule, job.trainer
    cluster: Values = {PER_NODE: job.gpus // job.nodes, NODES: job.nodes}
    if config.on_ray:
        cluster = {
            ray.TRAIN_GPUS: job.gpus,
            ray.ROLLOUT_GPUS: job.rollout.pool_gpus or job.gpus,
            NODES: job.nodes,
        }
        cluster["colocate_groups"] = [["train", "rollout"]] if job.rollout.colocated else None
    cluster |= _batch(job, trainer, config) if trainer else {}
    steps = {"train_iters": schedule.steps} if config.megatron else {"max_steps": schedule.steps or -1}
    written: Written = {
        "gpus": cluster,
        "nodes": cluster,
        "lengths.max_prompt": {"max_length": lengths.max_prompt},
        "lengths.max_response": {"max_completion_length": lengths.max_response},
        "schedule.steps": steps,
        "schedule.validation": {"split_dataset_ratio": 0.01, "eval_strategy": "steps"}
        if schedule.validation
        else {"eval_strategy": "no"},
        "schedule.checkpoint": {"save_strategy": "steps" if schedule.checkpoint else "no"},
    }
    written |= {f"rollout.{name}": values for name, values in _rollout(job).items()}
    if trainer:
        own = _trainer(trainer, config)
        own |= dict.fromkeys(("micro_batch", "batch_size", "mini_batch_size"), _batch(job, trainer, config))
        written |= {f"trainer.{name}": values for name, values in own.items()}
        written |= megatron_options(trainer, trainer.megatron) if trainer.megatron else {}
        written = ppo.options_for(job, written) if trainer.critic else written
    return {path: {config.key(name): value for name, value in part.items()} for path, part in written.items()}


def _rollout(job: Job) -> Written:
    rollout = job.rollout
    written: Written = {
        "engine": {"use_vllm": rollout.engine == "vllm"},
        "samples": {"num_generations": rollout.samples},
        "temperature": {"temperature": rollout.temperature},
        "multi_turn": {"multi_turn_scheduler": "own"} if rollout.multi_turn else {},
    }
    if rollout.engine != "vllm":
        return written
    prefix = "vllm_" if rollout.colocated else f"{SERVER}vllm_"
    stated = {"image": rollout.image_limit, "video": rollout.video_limit}
    limits = {kind: limit for kind, limit in stated.items() if limit is not None}
    written |= {
        "colocated": {"vllm_mode": "colocate" if rollout.colocated else "server"},
        "utilization": {prefix + "gpu_memory_utilization": rollout.utilization},
        "tensor_parallel": {prefix + "tensor_parallel_size": rollout.tensor_parallel},
        "max_model_len": {prefix + "max_model_len": rollout.max_model_len},
        "enforce_eager": {prefix + "enforce_eager": rollout.enforce_eager},
        "prefix_caching": {prefix + "enable_prefix_caching": rollout.prefix_caching},
        "sync_groups": {"move_model_batches": rollout.sync_groups if rollout.sync_groups > 1 else None},
        "routing_replay": {"router_replay_mode": "R3"} if rollout.routing_replay else {},
        **{f"{kind}_limit": {prefix + "limit_mm_per_prompt": limits} for kind in limits},
    }
    if not rollout.colocated:
        return written | {"overlapped": {"async_generate": rollout.overlapped}}
    return written | {
        "max_num_seqs": {"vllm_max_num_seqs": rollout.max_num_seqs},
        "max_batched_tokens": {ENGINE + "max_num_batched_tokens": rollout.max_batched_tokens},
        "kv_cache_dtype": {ENGINE + "kv_cache_dtype": rollout.kv_cache_dtype},
        "sleep": {"sleep_level": (rollout.sleep_level or 1) if rollout.sleep else 0},
        "offloads_model": {"offload_model": rollout.offloads_model},
        "offloads_optimizer": {"offload_optimizer": rollout.offloads_optimizer},
    }


def _batch(job: Job, trainer: Trainer, config: SwiftConfig) -> Values:
    """The steps are those that keep both batches, whatever the micro-batch and the GPUs."""
    generated = trainer.batch_size * job.rollout.samples
    accumulated = (trainer.mini_batch_size or trainer.batch_size) * job.rollout.samples
    if accumulated == generated:  # an optimizer step may span several generations
        accumulated = max(accumulated, config.accumulated)
    if config.megatron:
        step = accumulated
        values: Values = {"micro_batch_size": trainer.micro_batch, "global_batch_size": accumulated}
    else:
        step = trainer.micro_batch * job.gpus
        values = {"per_device_train_batch_size": trainer.micro_batch}
        values["gradient_accumulation_steps"] = max(1, accumulated // step)
    if config.options.has("generation_batch_size"):
        values["generation_batch_size"] = generated
    if config.options.has("steps_per_generation") or (generated != accumulated and len(values) == 2):
        values["steps_per_generation"] = max(1, generated // step)
    return values


def _trainer(trainer: Trainer, config: SwiftConfig) -> Written:
    rank = trainer.lora_rank
    written: Written = {
        "lora_rank": {"tuner_type": "lora", "lora_rank": rank} if rank else {"tuner_type": "full"},
        "lora_targets": {
            "target_modules": list(trainer.lora_targets) if trainer.lora_targets else "all-linear"
        },
        "lora_merge": {"vllm_enable_lora": not trainer.lora_merge} if config.release >= (3, 10) else {},
        "reference": {"beta": 0.04 if trainer.reference else 0.0},
        "master_dtype": {"torch_dtype": DTYPE_NAMES[trainer.master_dtype]},
        "compute_dtype": {"bf16": trainer.compute_dtype == "bf16", "fp16": trainer.compute_dtype == "fp16"},
        "algorithm": {"rlhf_type": "grpo"} if trainer.algorithm == "grpo" else {},
        "epochs": {"num_iterations": trainer.epochs or 1},
        "remove_padding": {"padding_free": trainer.remove_padding},
        "entropy_in_update": {"log_entropy": trainer.entropy_in_update},
        "frozen_tower": dict.fromkeys(("freeze_vit", "freeze_aligner"), trainer.frozen_tower),
    }
    if config.megatron:
        return written
    if trainer.remove_padding and not config.options.value("attn_impl", word, "").startswith("flash"):
        written["remove_padding"]["attn_impl"] = "flash_attn"
    optimizer = "adamw_torch" if trainer.fused_optimizer is False else "adamw_torch_fused"
    if trainer.optimizer == "adamw_8bit" or trainer.paged_optimizer:
        bits = 8 if trainer.optimizer == "adamw_8bit" else 32
        optimizer = f"{'paged_' * trainer.paged_optimizer}adamw_{bits}bit"
    base: Values = {"quant_method": None}
    if form := trainer.base_format:
        base = {
            "quant_method": "bnb",
            "quant_bits": int(form[0]),
            "bnb_4bit_use_double_quant": form != "4bit",
        }
    return written | {
        **dict.fromkeys(("strategy", "optimizer_offload", "cpu_offload"), sharding_options(trainer, config)),
        "optimizer": {"optim": optimizer},
        "base_format": base,
        "gradient_checkpointing": {"gradient_checkpointing": trainer.gradient_checkpointing},
        "sequence_parallel": {"sequence_parallel_size": trainer.sequence_parallel},
        "fused_head": {"use_liger_kernel": trainer.fused_head},
    }
