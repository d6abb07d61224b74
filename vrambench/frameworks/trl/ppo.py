"""TRL's PPO trainer, from `experimental/ppo/ppo_trainer.py` of 1.12, the last release that has it.

It generates with transformers, once for each prompt, and trains a value model beside the policy in one
backward pass. It has a loop of its own, which never switches gradient checkpointing on.
"""

from dataclasses import replace

from vrambench.config.values import DTYPE_NAMES, count, dtype, flag, whole
from vrambench.frameworks.base import Written
from vrambench.frameworks.fields import model_at
from vrambench.frameworks.trl.config import BY_HAND, TrlConfig
from vrambench.memory.terms import ELEMENT_BYTES
from vrambench.spec import Job, ModelShape, Rollout, Trainer
from vrambench.spec.job import Critic

LAST_RELEASE = "1.12.0"
# They follow `local_rollout_forward_batch_size`, or the policy: the value model has no options of its own.
DERIVED = (
    *("rollout.requests", "residents.0.micro_batch"),
    *(f"trainer.critic.{name}" for name in ("optimizer", "optimizer_offload", "cpu_offload")),
)
_FORWARD, _EVALUATION = "local_rollout_forward_batch_size", "per_device_eval_batch_size"


def as_ppo(job: Job, config: TrlConfig) -> Job:
    """The job that was read with the options that PPO shares with GRPO."""
    options, trainer = config.options, job.trainer
    if trainer is None:
        return job
    sequences = trainer.batch_size // job.gpus
    at_once = min(sequences, options.take("trainer.logprob_micro_batch", _FORWARD, count))
    key = next(filter(options.has, ("value_model", "reward_model_path")), None)
    if key is None:
        raise options.error("value_model", "is not named. Give value_model=NAME and reward_model=NAME.")
    if key != "value_model":
        options.assumed["trainer.critic"] = (
            f"The value model is taken to be loaded from {key}, as in TRL's examples."
        )
    model = job.model if options.given[key].value == job.model.name else model_at(options, key)[0]
    options.assumed.pop("trainer.gradient_checkpointing", None)
    checkpointing = options.take("trainer.gradient_checkpointing", BY_HAND, flag)
    if options.value(config.key("gradient_checkpointing"), flag, False) and not checkpointing:
        options.assumed["option.gradient_checkpointing"] = (
            "PPOTrainer ignores gradient_checkpointing; call the policy's gradient_checkpointing_enable()."
        )
    job = in_one_loop(job, replace(trainer, gradient_checkpointing=checkpointing), model, at_once)
    _note_departures(job, config, sequences)
    return job


def in_one_loop(job: Job, trainer: Trainer, model: ModelShape, at_once: int, value_rank: int = 0) -> Job:
    """With a value model of this shape, and every model scoring `at_once` sequences as they are generated."""
    critic = Critic(
        None if model == job.model else model,
        lora_rank=value_rank,
        optimizer=trainer.optimizer,
        gradient_checkpointing=False,
        optimizer_offload=trainer.optimizer_offload,
        cpu_offload=trainer.cpu_offload,
    )
    trainer = replace(trainer, logprob_micro_batch=at_once, reference=True, critic=critic)
    rewards = tuple(replace(each, micro_batch=at_once, keeps_cache=False) for each in job.residents or ())
    rollout = Rollout(
        "transformers",
        max_num_seqs=at_once,
        requests=at_once,
        sleep=False,
        load_format="auto",
        temperature=job.rollout.temperature,
    )
    schedule = replace(job.schedule, steps=None)  # it counts episodes, whatever `max_steps` says
    return replace(job, trainer=trainer, rollout=rollout, schedule=schedule, residents=rewards or None)


def _note_departures(job: Job, config: TrlConfig, sequences: int) -> None:
    options, trainer = config.options, job.trainer
    assert trainer
    left_out = options.unmodelled.append
    if (
        ELEMENT_BYTES[options.value("value_dtype", dtype, trainer.master_dtype)]
        > ELEMENT_BYTES[trainer.master_dtype]
    ):
        options.leave_out("value_dtype", "the value model is counted in the policy's dtype.")
    if trainer.strategy.startswith("fsdp"):
        left_out(f"strategy={trainer.strategy}: PPO keeps its reference whole, and it is counted as sharded.")
    if trainer.base_format:
        left_out(
            f"base_format={trainer.base_format}: the value model is counted as quantised like the policy."
        )
    if trainer.lora_rank and options.has("ref_model"):
        options.leave_out("ref_model", "a separate reference beside adapters is not counted.")
    if not job.residents and not options.has("reward_model"):
        left_out("reward_model=unknown: PPO's reward model is not counted. Give reward_model=NAME.")
    if (
        options.value("num_sample_generations", whole, 10)
        and (size := options.value(_EVALUATION, count, 8)) > sequences
    ):
        left_out(f"{_EVALUATION}={size}: sample generations are counted at the training's smaller batch.")
    if config.release >= (1, 13):
        options.assumed["trainer.algorithm"] = (
            f"{options.owner} has no PPOTrainer; that of {LAST_RELEASE} is counted."
        )


def options_for(job: Job, written: Written) -> Written:
    """Of GRPO's options those that PPO has, and its own."""
    trainer = job.trainer
    assert trainer and trainer.critic
    lacking = ["rollout.engine", "rollout.samples", "trainer.reference", "trainer.fused_head"]
    lacking += ["trainer.entropy_in_update", "lengths.forced_response"]
    models = {"value_model": (trainer.critic.model or job.model).name}
    for each in (job.residents or ())[:1]:
        models |= {"reward_model": each.model.name, "reward_dtype": DTYPE_NAMES[each.dtype]}
    return {path: part for path, part in written.items() if path not in lacking} | {
        "trainer.logprob_micro_batch": {_FORWARD: trainer.logprob_micro_batch},
        "trainer.gradient_checkpointing": {BY_HAND: trainer.gradient_checkpointing},
        "trainer.critic": models,
    }
