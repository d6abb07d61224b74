"""The small job that stands in for a real one on the CPU."""

from vrambench.catalog.versions import installed_version
from vrambench.spec import Device, Job, Lengths, ModelShape, Rollout, Trainer, Versions

TINY_MODEL = ModelShape(
    name="tiny-random-llama",
    model_type="llama",
    hidden_size=64,
    intermediate_size=128,
    layers=2,
    heads=4,
    kv_heads=2,
    head_dim=16,
    vocab_size=512,
    tied_embeddings=True,
    max_positions=1024,
)
_PROMPTS = 2
_SAMPLES = 2
_PROMPT_TOKENS = 256  # room for a chat template and a short question
_RESPONSE_TOKENS = 16
_LORA_RANK = 8


def rehearsal_job(job: Job, host: Device, *, keep_model: bool) -> Job:
    """TRL's GRPO without vLLM, on four short sequences a step. Of the job it keeps what decides which
    stages run: whether there are adapters and a reference."""
    trainer = job.trainer or Trainer()
    lengths = job.lengths
    return Job(
        framework="trl",
        model=job.model if keep_model else TINY_MODEL,
        device=host,
        gpus=1,
        lengths=Lengths(min(lengths.max_prompt, _PROMPT_TOKENS), min(lengths.max_response, _RESPONSE_TOKENS)),
        versions=Versions(trl=installed_version("trl")),
        rollout=Rollout(engine="transformers", samples=_SAMPLES, sleep=False),
        trainer=Trainer(
            batch_size=_PROMPTS,
            micro_batch=_PROMPTS * _SAMPLES,
            reference=trainer.reference,
            lora_rank=min(trainer.lora_rank, _LORA_RANK),
            strategy="ddp",
            compute_dtype="fp32",
            gradient_checkpointing=False,
        ),
        margin_mib=min(job.margin_mib, host.capacity_mib // 2),
    )
