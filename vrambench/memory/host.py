"""Host RAM of the fullest node. Offloading moves the crash there."""

from vrambench.catalog.behaviour import verl_behaviour
from vrambench.memory.networks import actor_network, critic_network, footprint, reference_network
from vrambench.memory.residents import reference_on_host
from vrambench.memory.terms import ELEMENT_BYTES, MIB
from vrambench.memory.tokens import fullest_batch
from vrambench.spec import Job, Trainer

# Round figures for Python, PyTorch and their libraries: verl has a worker and an engine process for each GPU.
_PER_GPU_MIB = {"verl": 8000, "trl": 5000}
_DRIVER_MIB = {"verl": 8000, "trl": 1000}
_PINNED_ROUNDING = 1.4  # PyTorch's pinned allocator rounds each tensor up to a power of two


def host_mib(job: Job) -> float:
    """The larger of loading and training."""
    ranks, trainer = job.gpus // job.nodes, job.trainer
    processes = _DRIVER_MIB[job.framework] + ranks * _PER_GPU_MIB[job.framework]
    if trainer is None:
        return processes
    whole = job.model.parameters * ELEMENT_BYTES[trainer.master_dtype] / MIB
    # verl loads an untied model on one rank of each shard group; everything else is loaded by every rank.
    one_rank = job.framework == "verl" and not job.model.tied_embeddings
    groups = max(1, ranks // (trainer.shard_group_size or job.gpus))
    loading = whole * (groups if one_rank else ranks)
    offloaded = ranks * _offloaded_mib(job, trainer)
    return processes + offloaded + max(loading, ranks * _working_mib(job, trainer, whole))


def _offloaded_mib(job: Job, trainer: Trainer) -> float:
    actor = actor_network(job, trainer)
    parts = [(trainer, actor)] + (
        [(trainer.critic, critic_network(actor, trainer.critic))] if trainer.critic else []
    )
    total = 0.0
    for part, network in parts:
        size = footprint(network)
        if part.cpu_offload:
            total += (size.weights_mib + size.gradients_mib) * _PINNED_ROUNDING + size.optimizer_mib
        elif part.optimizer_offload and network.strategy.startswith("zero"):
            # The scratch is the fp32 gradient that DeepSpeed steps with.
            total += size.optimizer_mib + size.step_scratch_mib * _PINNED_ROUNDING
        else:
            total += (
                size.weights_mib * part.param_offload + size.optimizer_mib * part.optimizer_offload
            ) * _PINNED_ROUNDING
    if trainer.reference and not trainer.lora_rank and reference_on_host(job, trainer):
        total += footprint(reference_network(job, trainer)).weights_mib * _PINNED_ROUNDING
    return total


def _working_mib(job: Job, trainer: Trainer, whole_mib: float) -> float:
    """What one rank adds while it trains."""
    rollout, shape = job.rollout, job.model
    total = 0.0
    if trainer.activation_offload:
        prompts = trainer.mini_batch_size or trainer.batch_size
        batch = fullest_batch(
            job, prompts, trainer.micro_batch, trainer.token_budget, trainer.sequence_parallel
        )
        total += batch.tokens * shape.layers * shape.hidden_size * 2 / MIB * _PINNED_ROUNDING
    if job.framework != "verl" or not rollout.colocated:
        return total
    verl = verl_behaviour(job.versions.verl)
    adapters_only = bool(trainer.lora_rank) and not trainer.lora_merge
    level = rollout.sleep_level or (2 if verl.deep_sleep and not adapters_only else 1)
    if rollout.sleep and level == 1:
        total += (
            shape.parameters * ELEMENT_BYTES[rollout.dtype] / rollout.tensor_parallel / MIB * _PINNED_ROUNDING
        )
    # The LoRA sync's fallback, and the first sync after dummy loading, copy the whole model on every rank.
    falls_back = verl.layered_summon_falls_back and rollout.layered_summon and trainer.strategy == "fsdp"
    if adapters_only and (falls_back or rollout.load_format.startswith("dummy")):
        total += whole_mib
    return total
