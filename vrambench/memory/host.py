"""Host RAM of the fullest node. Offloading moves the crash there."""

from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.handover import offloaded_for_rollout
from vrambench.memory.processes import other_pools, processes_host_mib
from vrambench.memory.residents import residents_host_mib
from vrambench.memory.routing import replayed_host_mib
from vrambench.memory.states import ModelStates, model_states
from vrambench.memory.terms import ELEMENT_BYTES, MIB, PINNED_ROUNDING
from vrambench.memory.tokens import fullest_batch
from vrambench.memory.weights import engine_weights_mib
from vrambench.spec import Job, Trainer

_NODE_GPUS = 8


def host_mib(job: Job, states: ModelStates | None = None) -> float:
    """The larger of loading and training. `states` spares working them out again."""
    ranks, trainer, behaviour = job.gpus // job.nodes, job.trainer, behaviour_of(job)
    processes = behaviour.host_mib_per_node + ranks * behaviour.host_mib_per_gpu
    if trainer is None:
        return processes
    states = states or model_states(job, trainer)
    if behaviour.processes:
        own = processes_host_mib(job, trainer, states) + _working_mib(job, trainer, states, 0)
        # Ray packs the other pools into the same node while they fit.
        pools = other_pools(job).values()
        beside = job.gpus + sum(pool.gpus for pool in pools) <= _NODE_GPUS
        others = sum(host_mib(pool) - behaviour.host_mib_per_node for pool in pools if beside)
        return processes + ranks * own + others + replayed_host_mib(job)
    offloaded = sum(states.backend.host_mib(each.role) for each in (states.actor, states.critic) if each)
    if states.reference and states.reference_on_host:
        offloaded += states.backend.footprint(states.reference).weights_mib * PINNED_ROUNDING
    offloaded += residents_host_mib(job, trainer)
    whole = job.model.parameters * ELEMENT_BYTES[trainer.master_dtype] / MIB
    whole *= states.backend.loads_whole_model
    groups = max(1, ranks // (trainer.shard_group_size or job.gpus))
    once = behaviour.loads_tied_once if job.model.tied_embeddings else behaviour.loads_untied_once
    loading = whole * (groups if once else ranks)
    working = ranks * _working_mib(job, trainer, states, whole) + replayed_host_mib(job)
    return processes + ranks * offloaded + max(loading, working)


def _working_mib(job: Job, trainer: Trainer, states: ModelStates, whole_mib: float) -> float:
    """What one rank adds while it trains."""
    rollout, shape, behaviour = job.rollout, job.model, behaviour_of(job)
    pinned = -MIB * sum(mib for name, mib, _ in offloaded_for_rollout(job, states) if name != "gradients")
    if trainer.activation_offload:
        prompts, size = (
            trainer.mini_batch_size or trainer.batch_size,
            (trainer.micro_batch, trainer.token_budget),
        )
        tokens = fullest_batch(job, prompts, *size, trainer.sequence_parallel).tokens
        pinned += tokens * shape.layers * shape.hidden_size * 2
    adapters_only = behaviour.serves_adapters and bool(trainer.lora_rank) and not trainer.lora_merge
    level = rollout.sleep_level or (2 if behaviour.deep_sleep and not adapters_only else 1)
    if rollout.colocated and rollout.sleep and level == 1:
        pinned += engine_weights_mib(job) * MIB
    # The first sync after dummy loading copies the whole model on every rank.
    copies = rollout.load_format.startswith("dummy") or states.backend.copies_adapted_model(job)
    return pinned / MIB * PINNED_ROUNDING + (
        whole_mib if rollout.colocated and adapters_only and copies else 0
    )
