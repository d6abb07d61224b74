"""From a job to OpenRLHF's flags."""

from typing import Any

from vrambench.config.hydra_syntax import format_value
from vrambench.frameworks.base import Values, Written
from vrambench.frameworks.openrlhf.config import BY_SPELLING, ROLE_SECTIONS, OpenRlhfConfig, has_flag
from vrambench.frameworks.openrlhf.reader import ALGORITHMS
from vrambench.memory.processes import roles_here
from vrambench.spec import Job, Trainer

# One option sets them together with another field, or vLLM chooses them.
DERIVED = (
    *("rollout.max_model_len", "rollout.max_num_seqs", "rollout.max_batched_tokens", "rollout.requests"),
    *("trainer.reference_micro_batch", "trainer.reference_token_budget"),
)


def format_override(key: str, value: Any, config: OpenRlhfConfig) -> str | None:
    """One override; None if the release has no such flag."""
    name = BY_SPELLING.get(key)
    return None if name and not has_flag(name, config.release) else f"{key}={format_value(value)}"


def options_for(job: Job, config: OpenRlhfConfig) -> Written:
    """For each field of the job, the flags that set it."""
    rollout, lengths, trainer = job.rollout, job.lengths, job.trainer
    caps = {"prompt_max_len": lengths.max_prompt, "generate_max_len": lengths.max_response}
    if not has_flag("prompt_max_len", config.release):
        caps = {"data.max_len": sum(caps.values()), "rollout.max_new_tokens": lengths.max_response}
    elif rollout.max_model_len not in (None, sum(caps.values())):
        caps["data.max_len"] = rollout.max_model_len or 0
    gpus = job.gpus if rollout.colocated else rollout.pool_gpus or 0
    engines = {"vllm.num_engines": gpus // rollout.tensor_parallel}
    cluster: Values = dict(engines)
    for role in roles_here(job, trainer) if trainer else ("actor",):
        cluster |= _sizes(role, job.gpus, job.nodes)
    placement = _placement(job) | cluster
    written: Written = {
        **dict.fromkeys(("gpus", "nodes"), cluster),
        **dict.fromkeys(("rollout.colocated", "rollout.overlapped", "trainer.apart"), placement),
        **dict.fromkeys(("lengths.max_prompt", "lengths.max_response"), caps),
        "rollout.pool_gpus": engines,
        "rollout.tensor_parallel": {"vllm.tensor_parallel_size": rollout.tensor_parallel} | engines,
        "rollout.samples": {"rollout.n_samples_per_prompt": rollout.samples},
        "rollout.temperature": {"rollout.temperature": rollout.temperature},
        "rollout.utilization": {"vllm.gpu_memory_utilization": rollout.utilization},
        "rollout.enforce_eager": {"vllm.enforce_eager": rollout.enforce_eager},
        "rollout.sleep": {"vllm.enable_sleep": rollout.sleep},
        "rollout.prefix_caching": {"vllm.enable_prefix_caching": rollout.prefix_caching},
        "rollout.image_limit": {"data.max_images_per_prompt": rollout.image_limit or 0},
        "rollout.multi_turn": {"train.agent_func_path": "agent.py" if rollout.multi_turn else None},
        "schedule.validation": {"eval.steps": 1, "eval.dataset": "data"} if job.schedule.validation else {},
    }
    if trainer:
        written |= {f"trainer.{name}": part for name, part in _trainer(job, trainer, config).items()}
    if trainer and rollout.requests and rollout.requests * gpus > 2 * _sequences(job, trainer):
        prompts = rollout.requests * engines["vllm.num_engines"] // rollout.samples
        written["rollout.requests"] = {"rollout.vllm_generate_batch_size": prompts}
    for each in job.residents or ():
        written["residents.0.model"] = {"reward.model_name_or_path": each.model.name}
        written["residents.0.placement"] = {"reward.offload": each.placement == "host"}
    if trainer and not job.residents and not rollout.multi_turn:
        written["residents"] = {"reward.remote_url": "reward.py"}
    return {path: {config.key(name): value for name, value in part.items()} for path, part in written.items()}


def _sequences(job: Job, trainer: Trainer) -> int:
    """A step's, each counted once for every GPU of its engine."""
    return trainer.batch_size * job.rollout.samples * job.rollout.tensor_parallel


def _sizes(role: str, gpus: int, nodes: int) -> Values:
    section = ROLE_SECTIONS[role]
    return {f"{section}.num_nodes": nodes, f"{section}.num_gpus_per_node": gpus // nodes}


def _placement(job: Job) -> Values:
    """Everything but the engines shares the actor's GPUs only in asynchronous training."""
    here = roles_here(job, job.trainer) if job.trainer else ()
    pools = job.at("trainer.apart") or ()
    joined = "critic" in here or "reward" in here
    values: Values = {
        "train.colocate_all": job.rollout.colocated or joined,
        "train.colocate_actor_ref": "reference" in here,
        "train.colocate_critic_reward": any(
            "critic" in pool.roles and (len(pool.roles) > 1 or job.rollout.colocated) for pool in pools
        ),
        "train.async_enable": job.rollout.overlapped,
    }
    for pool in pools:
        for role in pool.roles:
            values |= _sizes(role, pool.gpus, pool.nodes)
    return values


def _trainer(job: Job, trainer: Trainer, config: OpenRlhfConfig) -> Written:
    estimator = {ours: own for own, ours in ALGORITHMS.items()}.get(trainer.algorithm, trainer.algorithm)
    stage = {"ds.zero_stage": 0 if trainer.shard_group_size == 1 else trainer.strategy.removeprefix("zero")}
    sequences = (trainer.mini_batch_size or trainer.batch_size) * job.rollout.samples
    batch = {"rollout.batch_size": trainer.batch_size, "train.batch_size": sequences}
    dynamic: Values = {"train.dynamic_batch_enable": bool(trainer.token_budget)}
    dtype: Values = {"ds.param_dtype": trainer.compute_dtype}
    if has_flag("bf16", config.release):
        dtype = {
            "bf16": trainer.compute_dtype == "bf16",
            "flash_attn": has_flag("flash_attn", config.release),
        }
    written: Written = {
        **dict.fromkeys(("strategy", "shard_group_size"), stage),
        **dict.fromkeys(("batch_size", "mini_batch_size"), batch),
        "compute_dtype": {key: value for key, value in dtype.items() if value or key == "bf16"},
        "algorithm": {"algo.advantage.estimator": estimator},
        "micro_batch": {"train.micro_batch_size": trainer.micro_batch},
        "token_budget": dynamic | {"train.max_tokens_per_gpu": trainer.token_budget or 1},
        "logprob_micro_batch": {"rollout.micro_batch_size": trainer.logprob_micro_batch or 1},
        "logprob_token_budget": {"rollout.max_tokens_per_gpu": trainer.logprob_token_budget},
        "reference": {"algo.kl.init_coef": 0.01 if trainer.reference else 0},
        "reference_param_offload": {"ref.offload": trainer.reference_param_offload},
        "lora_rank": {"ds.lora.rank": trainer.lora_rank},
        "lora_targets": {"ds.lora.target_modules": list(trainer.lora_targets or ["all-linear"])},
        "sequence_parallel": {"ds.ring_attn_size": trainer.sequence_parallel},
        "optimizer_offload": {"ds.adam_offload": trainer.optimizer_offload},
        "gradient_checkpointing": {"actor.gradient_checkpointing_enable": trainer.gradient_checkpointing},
        "remove_padding": {"ds.packing_samples": trainer.remove_padding},
        "entropy_in_update": {"actor.entropy_coef": 0.001 if trainer.entropy_in_update else None},
        "frozen_tower": {"actor.freeze_visual_encoder": trainer.frozen_tower},
        "epochs": {"train.max_epochs": trainer.epochs or 1},
        "sleeps": {"ds.enable_sleep": trainer.sleeps},
    }
    if trainer.critic:
        written["critic.model"] = {"critic.model_name_or_path": (trainer.critic.model or job.model).name}
    return written
