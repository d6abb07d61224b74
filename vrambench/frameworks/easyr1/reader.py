"""From EasyR1's options to a job, and back."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vrambench.config.hydra_syntax import format_value
from vrambench.config.options import Options
from vrambench.config.values import count, dtype, flag, number, optional, whole, word
from vrambench.frameworks.base import Written
from vrambench.frameworks.cluster import NODES, PER_NODE, read_cluster
from vrambench.frameworks.easyr1.config import (
    ACTOR,
    ADDED,
    CRITIC,
    EXPERIENCE,
    LORA,
    REF,
    ROLLOUT,
    UPDATE,
    EasyConfig,
    config_of,
)
from vrambench.frameworks.fields import length_cap, lora_targets, model_at
from vrambench.frameworks.inputs import Inputs
from vrambench.frameworks.vllm import with_engine_choice
from vrambench.spec import Critic, Job, Lengths, Rollout, Schedule, Trainer

# The engine loads a LoRA's base from disk, and is then sent the adapters layer by layer.
DERIVED = ("rollout.load_format", "rollout.layered_summon")
_TOWER_PATTERN = re.compile(r"(?:\.\*)?(?:visual|vision\w*)\.\*")

Plain = dict[str, tuple[str, Callable[[Any], Any]]]  # by field: its option, and how to read that


def _is_kahan(value: Any) -> bool:
    if (name := word(value)) not in ("adamw", "adamw_bf16"):
        raise ValueError("adamw or adamw_bf16")
    return name == "adamw_bf16"


_ROLLOUT: Plain = {
    "samples": ("n", count),
    "utilization": ("gpu_memory_utilization", number),
    "tensor_parallel": ("tensor_parallel_size", count),
    "max_batched_tokens": ("max_num_batched_tokens", count),
    "enforce_eager": ("enforce_eager", flag),
    "dtype": ("dtype", dtype),
    "temperature": ("temperature", number),
}
_ROLE: Plain = {
    "micro_batch": (UPDATE, count),
    "gradient_checkpointing": ("model.enable_gradient_checkpointing", flag),
    "param_offload": ("offload.offload_params", flag),
    "optimizer_offload": ("offload.offload_optimizer", flag),
    "cpu_offload": ("fsdp.enable_cpu_offload", flag),
}
_ACTOR: Plain = _ROLE | {
    "mini_batch_size": ("global_batch_size", count),
    "logprob_micro_batch": (EXPERIENCE, count),
    "remove_padding": ("padding_free", flag),
    "dynamic_batching": ("dynamic_batching", flag),
    "reshard_after_forward": ("fsdp.enable_full_shard", flag),
    "compute_dtype": ("fsdp.mp_param_dtype", dtype),
}
_CRITIC: Plain = _ROLE | {"forward_micro_batch": (EXPERIENCE, count)}
_SECTIONS = {
    "rollout.": (ROLLOUT, _ROLLOUT),
    "trainer.": (ACTOR, _ACTOR),
    "trainer.critic.": (CRITIC, _CRITIC),
}


def read(inputs: Inputs) -> tuple[Job, EasyConfig]:
    """The job, and the configuration with its record of how it was read."""
    config = config_of(inputs.settings, inputs.versions.of("easyr1"))
    options, workload = config.options, inputs.workload
    gpus, nodes = read_cluster(options, inputs)
    prompt, response = (
        length_cap(options, f"lengths.max_{part}", f"data.max_{part}_length", workload)
        for part in ("prompt", "response")
    )
    forced = response if options.get(ROLLOUT + "ignore_eos", flag) else None
    context = options.take("rollout.max_model_len", ROLLOUT + "max_model_len", optional(whole))
    trainer = None if inputs.generation_only else _trainer(config, inputs, gpus)
    adapted = bool(trainer and trainer.lora_rank)
    images = options.take("rollout.image_limit", ROLLOUT + "limit_images", whole)
    rollout = Rollout(
        max_model_len=context or prompt + response,
        load_format="safetensors" if adapted else "dummy",
        layered_summon=adapted,
        image_limit=images if images > 0 and inputs.model.tower else None,
        **_plain(options, "rollout."),
    )
    job = inputs.job(
        gpus,
        nodes,
        lengths=Lengths(prompt, response, workload.name if workload else None, forced_response=forced),
        rollout=rollout,
        trainer=trainer,
        schedule=_schedule(options) if trainer else Schedule(),
    )
    return with_engine_choice(job, inputs.source.environment, inputs.source.stored), config


def _plain(options: Options, path: str) -> dict[str, Any]:
    section, fields = _SECTIONS[path]
    return {name: options.take(path + name, section + key, how) for name, (key, how) in fields.items()}


def _trainer(config: EasyConfig, inputs: Inputs, gpus: int) -> Trainer:
    options = config.options
    estimator = options.take("trainer.algorithm", "algorithm.adv_estimator", word)
    reference = not options.take("trainer.reference", "algorithm.disable_kl", flag)
    rank = max(0, options.take("trainer.lora_rank", LORA + "rank", whole))
    group = options.take("trainer.shard_group_size", ACTOR + "fsdp.fsdp_size", whole)
    on_host = options.take("trainer.reference_param_offload", REF + "fsdp.enable_cpu_offload", flag)
    frozen = options.take("trainer.frozen_tower", ACTOR + "model.freeze_vision_tower", flag)
    excluded = options.get(LORA + "exclude_modules", optional(str)) if rank else None
    if excluded and not _TOWER_PATTERN.fullmatch(excluded.strip()):
        options.note_saving(LORA + "exclude_modules", "these modules are counted with adapters.")
        excluded = None
    master = options.take("trainer.master_dtype", ACTOR + "fsdp.torch_dtype", optional(dtype))
    trainer = Trainer(
        algorithm="ppo" if estimator == "gae" else estimator,
        batch_size=options.take("trainer.batch_size", "data.rollout_batch_size", count),
        reference=reference,
        reference_param_offload=on_host,
        lora_rank=rank,
        lora_targets=lora_targets(options, LORA + "target_modules", inputs.model) if rank else None,
        shard_group_size=group if 0 < group < gpus else None,
        sequence_parallel=options.take("trainer.sequence_parallel", config.ulysses(ACTOR), count),
        master_dtype=master or "fp32",
        kahan_optimizer=options.take("trainer.kahan_optimizer", ACTOR + "optim.strategy", _is_kahan),
        frozen_tower=bool(inputs.model.tower and (frozen or excluded)),
        critic=_critic(config, inputs) if estimator == "gae" else None,
        epochs=epochs if (epochs := options.value(ACTOR + "ppo_epochs", count, 1)) > 1 else None,
        **_plain(options, "trainer."),
    )
    if trainer.sequence_parallel > 1 and not trainer.remove_padding:
        options.leave_out(config.ulysses(ACTOR), "without padding_free the sequences are not split.")
    return trainer


def _critic(config: EasyConfig, inputs: Inputs) -> Critic:
    options, key, stored = config.options, CRITIC + "model.model_path", inputs.source.stored
    ways = options.take("trainer.critic.sequence_parallel", config.ulysses(CRITIC), count)
    critic = Critic(sequence_parallel=ways, **_plain(options, "trainer.critic."))
    if not options.has(key):
        return replace(critic, model=stored.at("trainer.critic.model") if stored else None)
    same = options.has(config.model_key) and options.stated(key).endswith(
        options.stated(config.model_key).removeprefix(config.model_key)
    )
    return critic if same else replace(critic, model=model_at(options, key)[0])


def _schedule(options: Options) -> Schedule:
    """Whatever the frequencies, it validates and saves once more as training ends."""
    steps = options.peek("trainer.max_steps", optional(whole), None)
    return Schedule(steps if steps and steps > 0 else None, validation=True, checkpoint=True)


def options_for(job: Job, config: EasyConfig) -> Written:
    """For each field of the job, the options that set it."""
    lengths, rollout = job.lengths, job.rollout
    cluster = {PER_NODE: job.gpus // job.nodes, NODES: job.nodes}
    written: Written = {
        "gpus": cluster,
        "nodes": cluster,
        "lengths.max_prompt": {"data.max_prompt_length": lengths.max_prompt},
        "lengths.max_response": {"data.max_response_length": lengths.max_response},
        "lengths.forced_response": {ROLLOUT + "ignore_eos": bool(lengths.forced_response)},
        "rollout.max_model_len": {ROLLOUT + "max_model_len": rollout.max_model_len},
        "rollout.image_limit": {ROLLOUT + "limit_images": rollout.image_limit or 0},
        "schedule.steps": {"trainer.max_steps": job.schedule.steps},
    }
    for path, (section, fields) in _SECTIONS.items():
        if job.at(path[:-1]):
            written |= {
                path + name: {section + key: job.at(path + name)} for name, (key, _) in fields.items()
            }
    if trainer := job.trainer:
        written |= {f"trainer.{name}": values for name, values in _trained(trainer, config).items()}
    return written


def _trained(trainer: Trainer, config: EasyConfig) -> Written:
    written: Written = {
        "algorithm": {"algorithm.adv_estimator": "gae" if trainer.critic else trainer.algorithm},
        "batch_size": {"data.rollout_batch_size": trainer.batch_size},
        "mini_batch_size": {ACTOR + "global_batch_size": trainer.mini_batch_size or trainer.batch_size},
        "epochs": {ACTOR + "ppo_epochs": trainer.epochs or 1},
        "reference": {"algorithm.disable_kl": not trainer.reference},
        "reference_param_offload": {REF + "fsdp.enable_cpu_offload": trainer.reference_param_offload},
        "shard_group_size": {ACTOR + "fsdp.fsdp_size": trainer.shard_group_size or -1},
        "sequence_parallel": {config.ulysses(ACTOR): trainer.sequence_parallel},
        "master_dtype": {ACTOR + "fsdp.torch_dtype": trainer.master_dtype},
        "kahan_optimizer": {ACTOR + "optim.strategy": "adamw_bf16" if trainer.kahan_optimizer else "adamw"},
        "frozen_tower": {ACTOR + "model.freeze_vision_tower": trainer.frozen_tower},
    }
    if config.release < ADDED[ACTOR + "dynamic_batching"] and not trainer.dynamic_batching:
        written["dynamic_batching"] = {}
    if trainer.lora_rank or config.options.has(LORA + "rank"):
        written["lora_rank"] = {LORA + "rank": trainer.lora_rank}
        written["lora_targets"] = {LORA + "target_modules": ",".join(trainer.lora_targets or ["all-linear"])}
    if trainer.lora_rank and not trainer.frozen_tower:
        written["frozen_tower"][LORA + "exclude_modules"] = None
    if trainer.critic:
        shared = {"padding_free": trainer.remove_padding, "dynamic_batching": trainer.dynamic_batching}
        written["critic"] = {CRITIC + key: value for key, value in shared.items()} | {
            key.replace(ACTOR, CRITIC): value
            for name in ("mini_batch_size", "master_dtype", "kahan_optimizer", "shard_group_size")
            for key, value in written[name].items()
        }
        written["critic.sequence_parallel"] = {config.ulysses(CRITIC): trainer.critic.sequence_parallel}
    return written


def format_override(key: str, value: Any, config: EasyConfig) -> str | None:
    """One override; None if the release has no such option."""
    return f"{key}={format_value(value)}" if config.release >= ADDED.get(key, ()) else None
