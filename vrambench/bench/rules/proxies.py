"""The study's eight rough sizes of a job, which the learned rules take as features."""

from typing import NamedTuple

from vrambench.spec import Job, Trainer

_GIB = 2**30


class Proxies(NamedTuple):
    """Each in GiB per device."""

    actor_shards: float
    adapter_optimizer: float
    generation_budget: float
    generation_replica: float
    largest_unit: float
    checkpoint_boundaries: float
    vocabulary_output: float
    resident_shards: float


def proxies(job: Job) -> Proxies:
    """The proxies as the study defines them, for LoRA; they have no term for full fine-tuning or a critic."""
    model, rollout, trainer = job.model, job.rollout, job.trainer or Trainer()
    adapters = model.lora_parameters(trainer.lora_rank, trainer.lora_targets)
    elements = model.parameters + adapters
    caps = job.lengths.max_prompt + job.lengths.max_response
    length = min(rollout.max_model_len or caps, caps)
    sequences = trainer.batch_size * rollout.samples / job.gpus
    logprob_batch = max(
        trainer.logprob_micro_batch or trainer.micro_batch, trainer.reference_micro_batch or 0
    )
    update_tokens = min(trainer.micro_batch, sequences) * length
    logprob_tokens = min(logprob_batch, sequences) * length
    shards = 4 * elements / job.gpus
    sizes_bytes = (
        shards,
        0 if trainer.optimizer_offload else 8 * adapters / job.gpus,
        rollout.utilization * job.device.capacity_mib * 2**20,
        2 * elements / rollout.tensor_parallel,
        4 * max(model.layer_parameters, model.non_layer_parameters, model.largest_tensor_parameters),
        2 * update_tokens * (model.layers + 1) * model.hidden_size,
        2 * max(update_tokens, logprob_tokens) * model.vocab_size,
        0 if trainer.param_offload else shards,
    )
    return Proxies(*(size / _GIB for size in sizes_bytes))
