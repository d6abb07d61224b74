"""What a trainer holds between its passes."""

from dataclasses import dataclass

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
    at_start: Terms  # before the first update
    after_update: Terms


def residents_of(job: Job, trainer: Trainer) -> Residents:
    """The trainer's networks, as the job lays them out."""
    actor = _learner(trainer, trainer, actor_network(job, trainer), "")
    at_start, states = [*actor.weights], [*actor.state]
    critic = reference = None
    if trainer.critic:
        critic = _learner(trainer, trainer.critic, critic_network(actor.network, trainer.critic), "critic_")
        at_start += critic.weights
        states += critic.state
    if trainer.reference and not trainer.lora_rank:
        reference = reference_network(actor.network)
        # verl keeps a separate reference on the host, whatever its options say.
        if job.framework == "trl" and not trainer.cpu_offload:
            at_start.append(("reference_weights", footprint(reference).weights_mib, EXACT))
    if critic or reference:
        at_start.append(("second_model", 1, "second_model"))
    return Residents(actor, critic, reference, at_start, [*at_start, *states])


def _learner(trainer: Trainer, settings: Trainer | Critic, network: Network, prefix: str) -> Learner:
    if trainer.cpu_offload:
        return Learner(network, settings, [], [], [])
    size = footprint(network)
    shards: Terms = [(f"{prefix}weights", size.weights_mib, EXACT)]
    state: Terms = (
        [] if settings.optimizer_offload else [(f"{prefix}optimizer_state", size.optimizer_mib, EXACT)]
    )
    if settings.param_offload:
        return Learner(network, settings, [], state, shards)
    return Learner(network, settings, [*shards, ("allocator_holes", size.holes_mib, "holes")], state, [])
