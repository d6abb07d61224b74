"""ms-swift's PPO, which is TRL's trainer with models of its own making (`rlhf_trainers/ppo_trainer.py`)."""

from dataclasses import replace

from vrambench.config.options import Options
from vrambench.config.values import count, word
from vrambench.frameworks.base import Written
from vrambench.frameworks.trl.ppo import in_one_loop
from vrambench.spec import Job

_FORWARD = "local_rollout_forward_batch_size"
_GRPOS = (
    *("rollout.engine", "rollout.samples"),
    *(f"trainer.{name}" for name in ("reference", "fused_head", "entropy_in_update", "remove_padding")),
    *(f"trainer.{name}" for name in ("gradient_checkpointing", "lora_merge", "sequence_parallel")),
)


def is_ppo(options: Options) -> bool:
    """Whether these are its options."""
    return options.value("rlhf_type", word, "") == "ppo"


def as_ppo(job: Job, options: Options) -> Job:
    """The value model is a copy of the reward model, tuned as the policy is (`pipelines/train/rlhf.py`)."""
    if (trainer := job.trainer) is None:
        return job
    if trainer.megatron:
        raise options.error("rlhf_type", "is 'ppo', which `megatron rlhf` does not have.")
    if not (job.residents or options.has("reward_model")):
        raise options.error("reward_model", "is not given, and PPO makes its value model from it.")
    for key, left_out in {
        "num_mini_batches": options.value("num_mini_batches", count, 1) > 1,
        "sequence_parallel_size": trainer.sequence_parallel > 1,
        "padding_free": trainer.remove_padding,
        "fsdp": trainer.strategy.startswith("fsdp"),
        "quant_method": trainer.base_format,
    }.items():
        if left_out:
            options.leave_out(key, "PPO is counted without it.")
    options.assumed["option.gradient_checkpointing"] = "ms-swift's PPO never turns gradient checkpointing on."
    options.spelling["trainer.logprob_micro_batch"] = _FORWARD
    for path in ("rollout.samples", "rollout.engine", "trainer.reference", "trainer.gradient_checkpointing"):
        options.assumed.pop(path, None)
    plain = replace(
        trainer,
        algorithm="ppo",
        epochs=options.value("num_ppo_epochs", count, 4),
        gradient_checkpointing=False,
        remove_padding=False,
        sequence_parallel=1,
        fused_head=False,
        entropy_in_update=False,
    )
    at_once = min(trainer.batch_size // job.gpus, options.value(_FORWARD, count, 64))
    value = job.residents[0].model if job.residents else job.model
    return in_one_loop(job, plain, value, at_once, value_rank=trainer.lora_rank)


def options_for(job: Job, written: Written) -> Written:
    """Of GRPO's options those that PPO has, and its own."""
    return {path: part for path, part in written.items() if path not in _GRPOS} | {
        "trainer.algorithm": {"rlhf_type": "ppo"},
        "trainer.logprob_micro_batch": {_FORWARD: job.at("trainer.logprob_micro_batch")},
    }
