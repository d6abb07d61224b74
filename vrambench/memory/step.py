"""The trainer's side of a step: what it holds between stages, and during each of its passes."""

from dataclasses import dataclass

from vrambench.catalog.behaviour import verl_behaviour
from vrambench.memory.networks import Network, actor_network, critic_network, footprint, reference_network
from vrambench.memory.passes import forward_terms, update_moments
from vrambench.memory.terms import CACHE, EXACT, MIB, Terms, as_cache, nominal_mib
from vrambench.memory.tokens import fullest_batch
from vrambench.spec import Critic, Job, Stage, Trainer

_STATE = "optimizer_state"


@dataclass(frozen=True, slots=True)
class Step:
    """Lists of moments, and the terms that the engine's moments have to add."""

    loading: list[Terms]
    passes: list[tuple[Stage, Terms]]
    saving: list[Terms]
    at_start: Terms  # resident before the first update
    before: Terms  # resident as the last step begins
    after: Terms  # resident after an update
    reloaded: Terms  # the actor's offloaded shards, back for the weight sync
    kept: Terms  # freed by the trainer, and still not available to vLLM when it wakes
    generating_weights: Terms  # for generating with the trainer's own model


@dataclass(frozen=True, slots=True)
class _Holdings:
    """One network's long-lived memory."""

    weights: Terms  # always on the GPU
    state: Terms  # likewise, once the optimizer has stepped
    loaded: Terms  # brought back for each pass


def _holdings(trainer: Trainer, part: Trainer | Critic, network: Network, prefix: str) -> _Holdings:
    size = footprint(network)
    if trainer.cpu_offload:
        return _Holdings([], [], [])
    shards: Terms = [(f"{prefix}weights", size.weights_mib, EXACT)]
    state: Terms = [] if part.optimizer_offload else [(f"{prefix}{_STATE}", size.optimizer_mib, EXACT)]
    if part.param_offload:
        return _Holdings([], state, shards)
    return _Holdings([*shards, ("allocator_holes", size.holes_mib, "holes")], state, [])


def training_step(job: Job, trainer: Trainer) -> Step:
    """Everything that does not depend on the rollout engine."""
    actor = actor_network(job, trainer)
    critic = critic_network(actor, trainer.critic) if trainer.critic else None
    own = _holdings(trainer, trainer, actor, "")
    other = _Holdings([], [], [])
    if trainer.critic and critic:
        other = _holdings(trainer, trainer.critic, critic, "critic_")
    reference = reference_network(actor) if trainer.reference and not actor.lora_rank else None

    at_start = [*own.weights, *other.weights, *_reference_terms(job, trainer, reference)]
    if critic or reference:
        at_start.append(("second_model", 1, "second_model"))
    after = [*at_start, *own.state, *other.state]
    before = at_start if job.schedule.steps == 1 else after
    # With several mini-batches, the optimizer steps within the first update already.
    mini_batch = min(trainer.mini_batch_size or trainer.batch_size, trainer.batch_size)
    warm = job.schedule.steps != 1 or mini_batch < trainer.batch_size
    loaded = [*own.loaded, *((CACHE, mib, "reload_cache") for _, mib, _ in own.loaded)]

    forward = _forward_passes(job, trainer, actor, reference)
    passes = [
        (stage, [*before, *(loaded if reference is None or stage is Stage.OLD_LOGPROB else []), *terms])
        for stage, terms in forward
    ]
    transients = [terms for _, terms in forward]
    if trainer.critic and critic:
        part = trainer.critic
        sizes = _sizes(
            part.forward_micro_batch, part.forward_token_budget, (part.micro_batch, part.token_budget)
        )
        batch = fullest_batch(job, trainer.batch_size, *sizes, part.sequence_parallel)
        passes.append(
            (Stage.CRITIC_VALUES, [*before, *other.loaded, *forward_terms(job, trainer, critic, batch)])
        )
        batch = fullest_batch(job, mini_batch, part.micro_batch, part.token_budget, part.sequence_parallel)
        resident = [*at_start, *other.loaded, *(own.state if job.schedule.steps != 1 else [])]
        for terms in update_moments(job, trainer, part, critic, batch, warm=warm):
            passes.append((Stage.CRITIC_UPDATE, [*resident, *terms]))
            transients.append(terms)

    batch = fullest_batch(
        job, mini_batch, trainer.micro_batch, trainer.token_budget, trainer.sequence_parallel
    )
    resident = [*at_start, *other.state, *loaded]
    updates = update_moments(job, trainer, trainer, actor, batch, warm=warm)
    passes += [(Stage.ACTOR_UPDATE, [*resident, *terms]) for terms in updates]
    transients += updates
    high_water = max((_without_state(terms) for terms in transients), key=nominal_mib)
    if not trainer.param_offload:
        # Only offloading empties the cache between passes, so the update inherits the largest one so far.
        passes.append((Stage.ACTOR_UPDATE, [*after, *as_cache(high_water)]))

    size = footprint(actor)
    root = size.root_parameters * actor.master_bytes / MIB
    saving = [[*after, *own.loaded, ("sync_gather", root if actor.sharded else 0, EXACT)]]
    if not trainer.param_offload:
        saving.append([*after, *as_cache(high_water)])
    stays_on_host = actor.strategy == "fsdp2" and not verl_behaviour(job.versions.verl).stages_fsdp2_for_sync
    return Step(
        loading=_loading(at_start, [actor, *([critic] if critic else [])], [own, other]),
        passes=passes,
        saving=saving if job.schedule.checkpoint else [],
        at_start=at_start,
        before=before,
        after=after,
        reloaded=[] if stays_on_host else own.loaded,
        kept=[
            (
                "trainer_cache",
                nominal_mib(
                    term
                    for term in high_water
                    if term[0] != "unsharded_gradients"
                    and term[2] != "unsharded_gradients"
                    and term[2] != "gathered_weights"
                ),
                "cache_kept",
            ),
            ("trainer_cache", nominal_mib(own.loaded), "shards_kept"),
        ],
        generating_weights=[
            *own.loaded,
            ("gathered_weights", size.layer_mib * actor.shape.layers + size.root_mib, EXACT),
        ],
    )


def _sizes(
    micro_batch: int | None, budget: int | None, fallback: tuple[int, int | None]
) -> tuple[int, int | None]:
    """A pass's micro-batch and token budget; those of the pass it follows if it sets neither."""
    return fallback if micro_batch is None and budget is None else (micro_batch or 1, budget)


def _forward_passes(
    job: Job, trainer: Trainer, actor: Network, reference: Network | None
) -> list[tuple[Stage, Terms]]:
    old = _sizes(
        trainer.logprob_micro_batch, trainer.logprob_token_budget, (trainer.micro_batch, trainer.token_budget)
    )
    batch = fullest_batch(job, trainer.batch_size, *old, trainer.sequence_parallel)
    passes = [(Stage.OLD_LOGPROB, forward_terms(job, trainer, actor, batch))]
    if trainer.reference:
        sizes = _sizes(trainer.reference_micro_batch, trainer.reference_token_budget, old)
        if sizes != old:
            batch = fullest_batch(job, trainer.batch_size, *sizes, trainer.sequence_parallel)
        passes.append((Stage.REFERENCE_LOGPROB, forward_terms(job, trainer, reference or actor, batch)))
    return passes


def _reference_terms(job: Job, trainer: Trainer, reference: Network | None) -> Terms:
    """verl keeps a separate reference on the host whatever its options say; TRL keeps it on the GPU."""
    if reference is None or job.framework == "verl" or trainer.cpu_offload:
        return []
    return [("reference_weights", footprint(reference).weights_mib, EXACT)]


def _without_state(terms: Terms) -> Terms:
    return [term for term in terms if term[0] != _STATE]


def _loading(resident: Terms, networks: list[Network], holdings: list[_Holdings]) -> list[Terms]:
    """Wrapping a unit holds it whole twice: as the module's tensors, and flattened."""
    moments = []
    for network, held in zip(networks, holdings, strict=False):
        size = footprint(network)
        unit = max(size.root_parameters, network.shape.layer_parameters) * network.master_bytes / MIB
        holes = ("allocator_holes", size.holes_mib if held.loaded else 0, "holes")
        copies = {"fsdp": 2, "fsdp2": 1}.get(network.strategy, 0)
        moments.append([*resident, *held.loaded, holes, ("loading", copies * unit, EXACT)])
    return moments
