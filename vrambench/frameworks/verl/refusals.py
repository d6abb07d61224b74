"""Settings at which verl itself stops, whatever the memory."""

from collections.abc import Iterator

from vrambench.frameworks.fields import explicit
from vrambench.frameworks.values import flag
from vrambench.frameworks.verl.config import Config
from vrambench.frameworks.verl.defaults import ENGINE_WORKERS
from vrambench.spec import Job, Trainer


def refusals(job: Job, config: Config) -> dict[str, str]:
    """By the path of the field at fault, why verl would not run the job."""
    job = explicit(job)
    found = dict(_engine(job, config))
    if job.trainer:
        found |= _trainer(job, job.trainer)
        found |= _passes(job, job.trainer, config)
    return found


def _engine(job: Job, config: Config) -> Iterator[tuple[str, str]]:
    rollout, length = job.rollout, job.rollout.max_model_len or 0
    if length > job.model.max_positions:
        yield (
            "rollout.max_model_len",
            f"max_model_len is above the model's {job.model.max_positions:,} positions",
        )
    chunked = config.options.get(config.engine_key("enable_chunked_prefill"), flag)
    if config.release < (0, 7) and chunked and rollout.max_batched_tokens < length:
        yield "rollout.max_batched_tokens", "max_num_batched_tokens is below max_model_len"


def _trainer(job: Job, trainer: Trainer) -> Iterator[tuple[str, str]]:
    if trainer.sequence_parallel > 1 and not trainer.remove_padding:
        yield "trainer.remove_padding", "sequence parallelism needs use_remove_padding=True"
    adapters = trainer.lora_rank > 0 and not trainer.lora_merge
    if adapters and job.rollout.layered_summon and job.rollout.load_format == "dummy":
        yield "rollout.layered_summon", "layered_summon needs load_format=safetensors"
    if trainer.token_budget is None and (trainer.mini_batch_size or 0) > trainer.batch_size:
        yield "trainer.mini_batch_size", "ppo_mini_batch_size is above train_batch_size"
    if trainer.token_budget is None and trainer.batch_size * job.rollout.samples % job.gpus:
        yield "trainer.batch_size", "the GPUs do not divide train_batch_size times rollout.n"


def _passes(job: Job, trainer: Trainer, config: Config) -> Iterator[tuple[str, str]]:
    """`prepare_micro_batches` wants whole micro-batches, and a budget that holds the longest sequence."""
    batch, ways = trainer.batch_size, trainer.sequence_parallel
    mini_batch = min(trainer.mini_batch_size or batch, batch)
    # The older workers let the last micro-batch of a forward pass be short.
    forward = batch if config.release >= ENGINE_WORKERS else 0
    passes = [
        ("trainer.", trainer.micro_batch, trainer.token_budget, mini_batch, ways),
        ("trainer.logprob_", trainer.logprob_micro_batch, trainer.logprob_token_budget, forward, ways),
        ("trainer.reference_", trainer.reference_micro_batch, trainer.reference_token_budget, forward, ways),
    ]
    if critic := trainer.critic:
        ways = critic.sequence_parallel
        passes += [
            ("trainer.critic.", critic.micro_batch, critic.token_budget, mini_batch, ways),
            (
                "trainer.critic.forward_",
                critic.forward_micro_batch,
                critic.forward_token_budget,
                forward,
                ways,
            ),
        ]
    longest = job.lengths.max_prompt + job.lengths.max_response
    for stem, micro_batch, budget, prompts, ways in passes:
        share = prompts * job.rollout.samples // max(1, job.gpus // ways)
        if budget is not None and budget * ways < longest:
            yield stem + "token_budget", f"a budget of {budget:,} tokens holds no sequence of {longest:,}"
        elif budget is None and micro_batch and share % micro_batch:
            yield (
                stem + "micro_batch",
                f"micro-batches of {micro_batch} do not divide a GPU's {share} sequences",
            )
    if config.release >= ENGINE_WORKERS and (trainer.token_budget is None) != (
        trainer.logprob_token_budget is None
    ):
        yield "trainer.logprob_token_budget", "use_dynamic_bsz and log_prob_use_dynamic_bsz differ"
