"""How long a TRL run with random weights takes on an H100. The rates are assumptions; none was measured."""

from vrambench.spec import Job, Trainer

START_S = 14.0  # imports, CUDA, the weights, the sampler, and the exit
_FLOPS = 350e12  # about a third of the data sheet's dense bf16 rate
_DECODE_S_PER_LAYER = 0.002  # Python's time, whatever the layer's size


def estimate_run_s(job: Job) -> float:
    """For a run that completes. One that runs out of memory ends sooner."""
    model, lengths, trainer = job.model, job.lengths, job.trainer or Trainer()
    length = lengths.max_prompt + lengths.max_response
    linear = 2 * model.all_layer_parameters
    attention = 2 * model.layers * model.heads * model.head_dim * length  # causal, so half of the square
    forwards = 2 + trainer.gradient_checkpointing + trainer.reference  # the prefill and the loss, at least
    # A frozen weight needs no gradient of its own; fused attention computes its scores again.
    per_token = linear * (forwards + (1 if trainer.lora_rank else 2)) + attention * (forwards + 2.5)
    compute_s = per_token * length * trainer.batch_size * job.rollout.samples / _FLOPS
    decode_s = lengths.max_response * model.layers * _DECODE_S_PER_LAYER
    return START_S + (job.schedule.steps or 1) * (compute_s + decode_s)
