"""What a forward pass or an update adds to the memory that a trainer holds anyway."""

from vrambench.catalog.behaviour import verl_behaviour
from vrambench.memory.activations import head_bytes, token_bytes
from vrambench.memory.networks import Footprint, Network, footprint
from vrambench.memory.terms import EXACT, MIB, Terms, as_cache
from vrambench.memory.tokens import Batch
from vrambench.spec import Critic, Job, Trainer

_LAYERS_NOT_OFFLOADED = 2  # verl/utils/activation_offload.py works one layer behind the computation


def _gathered_mib(network: Network, size: Footprint, layers: float) -> float:
    """The root stays gathered for a whole pass, beside the shard that was cast for gathering it."""
    if not network.reshards:
        layers = network.shape.layers
    cast_shard = size.root_mib / network.group if network.group > 1 else 0
    return size.root_mib + cast_shard + layers * size.layer_mib


def forward_terms(job: Job, trainer: Trainer, network: Network, batch: Batch) -> Terms:
    """A pass without gradients. The head does not fit the blocks that the layers freed, so both count."""
    size, per_token = footprint(network), token_bytes(network)
    head = head_bytes(job, trainer, network, batch, training=False) / MIB
    layer = batch.tokens * per_token.layer_forward / MIB
    return [
        ("gathered_weights", _gathered_mib(network, size, 2), "gathered_weights"),
        ("logits", head, "forward_activations"),
        ("layer_activations", max(0.0, layer - head), "forward_activations"),
        ("allocator_cache", min(layer, head), "forward_cache"),
    ]


def update_moments(
    job: Job, trainer: Trainer, part: Trainer | Critic, network: Network, batch: Batch, *, warm: bool
) -> list[Terms]:
    """The fullest moments of an update. `warm`: the optimizer's state exists before it begins."""
    size, per_token, layers = footprint(network), token_bytes(network), network.shape.layers
    offloaded = trainer.cpu_offload
    tokens = batch.tokens / MIB
    kept = min(layers, _LAYERS_NOT_OFFLOADED) if trainer.activation_offload else layers
    saved = tokens * kept * (per_token.boundary if part.gradient_checkpointing else per_token.layer_saved)
    recomputed = per_token.layer_saved if part.gradient_checkpointing else 0
    layer = tokens * (recomputed + per_token.layer_backward)
    head = head_bytes(job, trainer, network, batch, training=True) / MIB

    gradients: Terms = [] if offloaded else [("gradients", size.gradients_mib, EXACT)]
    state: Terms = [] if offloaded else [("optimizer_state", size.optimizer_mib, EXACT)]
    whole = _whole_gradients(job, network, size, batch)
    held = [*(state if warm else []), *whole]
    earlier = gradients if batch.count > 1 else []
    # Checkpoints are small enough to settle in the holes that wrapping left.
    in_holes = min(size.holes_mib, saved) if not part.param_offload else 0
    activations: Terms = [
        ("saved_activations", saved, EXACT),
        ("saved_activations", -in_holes, "holes_reused"),
    ]
    gathered = ("gathered_weights", _gathered_mib(network, size, 3), "gathered_weights")
    casts = ("gathered_weights", _autocast_mib(network, size, part.gradient_checkpointing), EXACT)
    in_flight = _gradients_in_flight(network, size)

    at_head: Terms = [
        ("logits", head, "update_logits"),
        ("layer_activations", tokens * per_token.head_input, EXACT),
        ("gradients", in_flight.head, EXACT),
    ]
    in_layers: Terms = [
        ("layer_activations", layer, "update_layers"),
        ("gradients", in_flight.head + in_flight.layers, EXACT),
    ]
    at_end: Terms = [("gradients", in_flight.root, EXACT)]
    stepping: Terms = [] if offloaded else [("optimizer_step", size.step_scratch_mib, EXACT)]
    return [
        [*held, *earlier, *activations, gathered, casts, *at_head],
        [*held, *earlier, *activations, gathered, *in_layers],
        [*held, *gradients, gathered, *at_end],
        [*state, *gradients, *stepping, *as_cache([*whole, gathered])],
    ]


def _whole_gradients(job: Job, network: Network, size: Footprint, batch: Batch) -> Terms:
    """Until the last micro-batch, deferred synchronisation keeps every gradient unsharded."""
    deferred = job.framework == "verl" and verl_behaviour(job.versions.verl).defers_gradient_sync
    if not (deferred and batch.count > 1 and network.group > 1):
        return []
    return [("unsharded_gradients", size.trainable * 4 / MIB, "unsharded_gradients")]


def _autocast_mib(network: Network, size: Footprint, checkpointing: bool) -> float:
    """Autocast caches the cast of each trained weight for the whole forward pass, and autograd the rest."""
    if network.stream_bytes == network.compute_bytes:
        return 0.0
    shape = network.shape
    cached = size.trainable if checkpointing else size.parameters
    if network.lora_rank and checkpointing:
        cached += shape.embedding_parameters
    elif not shape.tied_embeddings:
        cached -= shape.embedding_parameters
    return cached * network.compute_bytes / MIB


class _InFlight:
    """Gradients of whole weights, between their computation and their reduction to a shard."""

    __slots__ = ("head", "layers", "root")

    def __init__(self, head: float, layers: float, root: float) -> None:
        self.head, self.layers, self.root = head, layers, root


def _gradients_in_flight(network: Network, size: Footprint) -> _InFlight:
    if network.lora_rank:
        return _InFlight(0, 0, 0)
    shape = network.shape
    head = 0 if network.value_head else shape.embedding_parameters
    if not network.sharded:
        return _InFlight(head * network.master_bytes / MIB, 0, 2 * head * network.master_bytes / MIB)
    # Each is computed in the compute dtype, then copied to fp32 for the reduce-scatter.
    both = network.compute_bytes + 4
    return _InFlight(
        head=head * network.compute_bytes / MIB,
        layers=shape.layer_parameters * both / MIB,
        root=size.root_parameters * 4 / MIB,
    )
