"""What a trainer holds between its passes."""

from dataclasses import dataclass

from vrambench.catalog.behaviour import verl_behaviour
from vrambench.memory.networks import Network, actor_network, critic_network, footprint, reference_network
from vrambench.memory.terms import CACHE, EXACT, Terms
from vrambench.spec import Critic, Job, Trainer


@dataclass(frozen=True, slots=True)
class Learner:
    """A trained network, its settings, and its long-lived memory."""

    network: Network
    settings: Trainer | Critic
    weights: Terms  # always on the GPU
    state: Terms  # likewise, once the optimizer has stepped
    offloaded: Terms  # on the host, and brought back for each pass

    @property
    def reloaded(self) -> Terms:
        """The offloaded shards once they are back."""
        return [*self.offloaded, *((CACHE, mib, "reload_cache") for _, mib, _ in self.offloaded)]


@dataclass(frozen=True, slots=True)
class Residents:
    """The networks of a job, and all that stays on the GPU while none of them works."""

    actor: Learner
    critic: Learner | None
    reference: Network | None  # a separate one
    at_start: Terms  # before the first step
    gathered_reference: Terms  # from the reference's first pass on
    after_update: Terms


def residents_of(job: Job, trainer: Trainer) -> Residents:
    """The trainer's networks, as the job lays them out."""
    actor = _learner(trainer, actor_network(job, trainer), "")
    at_start, states = [*actor.weights], [*actor.state]
    critic = reference = None
    if trainer.critic:
        critic = _learner(trainer.critic, critic_network(actor.network, trainer.critic), "critic_")
        at_start += critic.weights
        states += critic.state
    gathered: Terms = []
    if trainer.reference and not trainer.lora_rank:
        reference = reference_network(job, trainer)
        if not reference_on_host(job, trainer):
            at_start.append(("reference_weights", footprint(reference).weights_mib, EXACT))
        gathered = root_left_gathered(job, trainer, reference, "reference_root")
    return Residents(actor, critic, reference, at_start, gathered, [*at_start, *gathered, *states])


def reference_on_host(job: Job, trainer: Trainer) -> bool:
    """Whether a separate reference's shards are offloaded."""
    if job.framework == "trl":
        return trainer.cpu_offload
    return verl_behaviour(job.versions.verl).reference_on_host or trainer.reference_param_offload


def root_left_gathered(job: Job, trainer: Trainer, network: Network, name: str) -> Terms:
    """FSDP1 frees its root only in a backward pass, unless it is told to.

    verl from 0.8 tells it only if `fsdp_size` is above 1 (`EngineEvalModeCtx`), and before that with several
    GPUs. FSDP2 does so by itself from torch 2.8, which came after verl 0.5.
    """
    if network.strategy not in ("fsdp", "fsdp2"):
        return []
    if job.framework == "verl":
        verl = verl_behaviour(job.versions.verl)
        told = job.gpus > 1 if verl.reshards_root else (trainer.shard_group_size or 0) > 1
        freed = told if network.strategy == "fsdp" else verl.frees_fsdp2_root
    else:
        freed = network.strategy == "fsdp2"
    return [] if freed else [(name, footprint(network).root_mib, EXACT)]


def _learner(settings: Trainer | Critic, network: Network, prefix: str) -> Learner:
    if settings.cpu_offload:
        return Learner(network, settings, [], [], [])
    size = footprint(network)
    shards: Terms = [(f"{prefix}weights", size.weights_mib, EXACT)]
    state: Terms = (
        [] if settings.optimizer_offload else [(f"{prefix}optimizer_state", size.optimizer_mib, EXACT)]
    )
    if settings.param_offload:
        return Learner(network, settings, [], state, shards)
    return Learner(network, settings, [*shards, ("allocator_holes", size.holes_mib, "holes")], state, [])
