"""Short ways to read a job, and the changes that a plan asks for."""

from pathlib import Path

from vrambench.frameworks.request import JobRequest, read_job

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"
QWEN = "Qwen/Qwen2.5-3B-Instruct"
A, ACTOR, FSDP = "actor_rollout_ref.", "actor_rollout_ref.actor.", "actor_rollout_ref.actor.fsdp_config."
MODEL, REF, ROLLOUT = A + "model.", A + "ref.", A + "rollout."

GRPO = (
    "algorithm.adv_estimator=grpo",
    f"{MODEL}path={QWEN}",
    "data.train_batch_size=64",
    "data.max_prompt_length=256",
    "data.max_response_length=768",
    f"{ACTOR}ppo_mini_batch_size=32",
    f"{ACTOR}use_kl_loss=True",
    f"{MODEL}use_remove_padding=True",
    f"{ROLLOUT}name=vllm",
    f"{ROLLOUT}n=4",
    "trainer.n_gpus_per_node=4",
)
FIXED = (
    *GRPO,
    f"{ACTOR}ppo_micro_batch_size_per_gpu=4",
    f"{ROLLOUT}log_prob_micro_batch_size_per_gpu=8",
    f"{REF}log_prob_micro_batch_size_per_gpu=8",
)
GLOBAL = (
    *GRPO,
    f"{ACTOR}ppo_micro_batch_size=16",
    f"{ROLLOUT}log_prob_micro_batch_size=32",
    f"{REF}log_prob_micro_batch_size=32",
)
DYNAMIC = (*GRPO, f"{ACTOR}use_dynamic_bsz=True", f"{ACTOR}ppo_max_token_len_per_gpu=8192")
PPO = (
    *FIXED,
    "algorithm.adv_estimator=gae",
    f"critic.model.path={QWEN}",
    "critic.ppo_micro_batch_size_per_gpu=4",
)

ENGINE_CHANGES = [
    {"rollout.utilization": 0.35},
    {"rollout.max_model_len": 2048},
    {"rollout.tensor_parallel": 4},
    {"lengths.max_response": 384},
    {"gpus": 8},
    {"gpus": 16, "nodes": 2},
    {"trainer.gradient_checkpointing": False},
    {"trainer.fused_head": True},
    {"trainer.master_dtype": "bf16"},
    {"trainer.optimizer": "adamw_8bit"},
    {"trainer.lora_rank": 64},
    {"trainer.strategy": "fsdp2"},
    {"trainer.strategy": "fsdp2", "trainer.cpu_offload": True},
]
VERL_CHANGES = [
    *ENGINE_CHANGES,
    {"trainer.param_offload": True},
    {"trainer.optimizer_offload": True},
    {"trainer.activation_offload": True},
    {"trainer.chunked_entropy": True},
    {"trainer.entropy_checkpointing": True},
    {"trainer.sequence_parallel": 2},
    {"trainer.shard_group_size": 2},
    {"rollout.max_num_seqs": 64},
    {"rollout.max_batched_tokens": 4096},
    {"rollout.enforce_eager": True},
    {"rollout.enforce_eager": False},
    {"rollout.sleep": False},
    {"rollout.bucket_mib": 512},
    {"rollout.layered_summon": True, "rollout.load_format": "safetensors"},
]


def script(*settings):
    return "python3 -m verl.trainer.main_ppo \\\n" + " \\\n".join(f"  {item}" for item in settings) + "\n"


def read(text=None, *overrides, **flags):
    flags = {
        "gpu": "H100",
        "verl_version": "0.9.1",
        "trl_version": "1.20.0",
        "vllm_version": "0.24.0",
    } | flags
    return read_job(JobRequest(text=text, overrides=overrides, **flags))


def job_of(text=None, *overrides, **flags):
    return read(text, *overrides, **flags).job


def said(reading):
    return " ".join(reading.assumed.values())


def verl_changes(job):
    """With the batch sizes that this job has."""
    trainer = job.trainer
    if trainer.token_budget:
        own = [{f"trainer.{stem}token_budget": 2048} for stem in ("", "logprob_", "reference_")]
    else:
        own = [{f"trainer.{stem}micro_batch": 2} for stem in ("", "logprob_", "reference_")]
    if critic := trainer.critic:
        size = ("token_budget", 4096) if critic.token_budget else ("micro_batch", 2)
        pairs = [
            size,
            ("param_offload", True),
            ("optimizer_offload", True),
            ("gradient_checkpointing", False),
        ]
        own += [{f"trainer.critic.{name}": value} for name, value in pairs]
    return own + VERL_CHANGES
