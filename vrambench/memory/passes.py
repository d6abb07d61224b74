"""What a forward pass or an update adds to the memory that a trainer holds anyway."""

from typing import NamedTuple

from vrambench.catalog.behaviour import verl_behaviour
from vrambench.memory.activations import head_bytes, mask_bytes, token_bytes
from vrambench.memory.networks import Footprint, Network, footprint
from vrambench.memory.terms import CACHE, EXACT, MIB, Term, Terms, as_cache
from vrambench.memory.tokens import Batch
from vrambench.spec import Critic, Job, Trainer

_LAYERS_NOT_OFFLOADED = 2  # verl/utils/activation_offload.py works one layer behind the computation
_ZERO_BUCKET_ELEMENTS = 5e8  # DeepSpeed's `reduce_bucket_size`


class _InFlight(NamedTuple):
    """MiB of whole gradients, between their computation and their reduction, as the backward pass goes on."""

    at_head: float
    in_layers: float
    at_embedding: float


def forward_terms(
    job: Job, trainer: Trainer, network: Network, batch: Batch, *, entropy: bool = False
) -> Terms:
    """A pass without gradients: a layer or the head, whichever takes more."""
    size = footprint(network)
    head = head_bytes(job, trainer, network, batch, training=False, entropy=entropy) / MIB
    layer = (batch.tokens * token_bytes(network).layer_forward + mask_bytes(trainer, batch)) / MIB
    # FSDP2 gathers into a buffer and copies out of it, so the root exists twice as the pass begins.
    copied_out = max(0.0, size.root_mib - max(head, layer)) if network.strategy == "fsdp2" else 0
    return [
        _gathered(network, size, 2),
        ("gathered_weights", copied_out, EXACT),
        ("logits", head, "forward_activations"),
        ("layer_activations", max(0.0, layer - head), "forward_activations"),
    ]


def update_moments(
    job: Job, trainer: Trainer, part: Trainer | Critic, network: Network, batch: Batch, *, warm: bool
) -> list[Terms]:
    """The backward pass at the head, in the last layer and at the embedding; then the optimizer's step.

    `warm`: the optimizer's state exists before the update begins.
    """
    size, per_token = footprint(network), token_bytes(network)
    # DeepSpeed steps offloaded state on the host, and from stage 2 sends the gradients there as they come
    # (`stage_1_and_2.py`). verl brings it back for the update.
    steps_on_host = part.cpu_offload or (part.optimizer_offload and network.strategy.startswith("zero"))
    checkpointing, on_gpu = part.gradient_checkpointing, not steps_on_host
    tokens = batch.tokens / MIB
    layers = (
        min(network.shape.layers, _LAYERS_NOT_OFFLOADED)
        if trainer.activation_offload
        else network.shape.layers
    )
    saved = tokens * layers * (per_token.boundary if checkpointing else per_token.layer_saved)
    layer = tokens * (per_token.layer_saved * checkpointing + per_token.layer_backward)
    layer += mask_bytes(trainer, batch) / MIB
    head = head_bytes(job, trainer, network, batch, training=True, entropy=trainer.entropy_in_update) / MIB
    in_flight = _gradients_in_flight(network, size)
    cast_at_head, cast_in_layers = _autocast_mib(network, size, checkpointing)

    gradients = ("gradients", size.gradients_mib * (on_gpu or network.strategy == "zero1"), EXACT)
    state = ("optimizer_state", size.optimizer_mib * on_gpu, EXACT)
    whole = _whole_gradients(job, network, size, batch)
    held = [state, *whole] if warm else whole
    backward: Terms = [*held, ("saved_activations", saved, EXACT)]
    if network.strategy.startswith("zero"):
        backward.append(("gradients", _ZERO_BUCKET_ELEMENTS * network.compute_bytes / MIB, EXACT))
    if batch.count > 1:
        backward.append(gradients)
    if size.holes_mib and not part.param_offload:
        # Checkpoints are small enough to settle in the holes that wrapping left.
        backward.append(("allocator_holes", -min(size.holes_mib, saved), "holes"))
    gathered = _gathered(network, size, 2)
    return [
        [
            *backward,
            _gathered(network, size, 2 if network.strategy == "fsdp" else 1),
            ("gathered_weights", cast_at_head, EXACT),
            ("logits", head, EXACT),
            ("layer_activations", tokens * per_token.head_input, EXACT),
            ("gradients", in_flight.at_head, EXACT),
            # The layers' blocks are too small for the logits, and stay cached beside them.
            (CACHE, min(layer, head), "update_cache"),
        ],
        [
            *backward,
            gathered,
            ("gathered_weights", cast_in_layers, EXACT),
            ("layer_activations", layer, "update_layers"),
            ("gradients", in_flight.in_layers, EXACT),
        ],
        [*held, gradients, _gathered(network, size, 0), ("gradients", in_flight.at_embedding, EXACT)],
        [
            state,
            gradients,
            ("optimizer_step", size.step_scratch_mib * on_gpu, EXACT),
            *as_cache([*whole, gathered]),
        ],
    ]


def _gathered(network: Network, size: Footprint, layers: int) -> Term:
    """The root stays gathered for a whole pass. FSDP1 also keeps the shard that it cast for gathering it."""
    cast_shard = size.root_mib / network.group if network.strategy == "fsdp" and network.group > 1 else 0
    count = layers if network.reshards or not layers else network.shape.layers
    return "gathered_weights", size.root_mib + cast_shard + count * size.layer_mib, "gathered_weights"


def _whole_gradients(job: Job, network: Network, size: Footprint, batch: Batch) -> Terms:
    """Until the last micro-batch, deferred synchronisation keeps every gradient unsharded."""
    deferred = job.framework == "verl" and verl_behaviour(job.versions.verl).defers_gradient_sync
    if not (deferred and batch.count > 1 and network.group > 1):
        return []
    return [("unsharded_gradients", size.trainable * 4 / MIB, "unsharded_gradients")]


def _autocast_mib(network: Network, size: Footprint, checkpointing: bool) -> tuple[float, float]:
    """Half-precision casts of the layers' weights, at the head and in the last layer.

    Autocast caches those of trained weights until the forward pass ends; autograd saves the others.
    """
    if network.stream_bytes == network.compute_bytes:
        return 0.0, 0.0
    to_mib = network.compute_bytes / MIB
    every_layer = (size.parameters - size.root_parameters) * to_mib
    if not checkpointing:
        return every_layer, every_layer
    return (
        size.trainable * to_mib if network.lora_rank else every_layer,
        network.shape.layer_parameters * to_mib,
    )


def _gradients_in_flight(network: Network, size: Footprint) -> _InFlight:
    if network.lora_rank:
        return _InFlight(0, 0, 0)
    shape = network.shape
    element = network.stream_bytes / MIB
    head = 0 if network.value_head else shape.embedding_parameters * element
    if not network.sharded:
        # A tied weight gets one gradient from the head and one from the embedding, and they are summed.
        tied = shape.tied_embeddings
        return _InFlight(head, head * tied + shape.layer_parameters * element / 3, 3 * head if tied else head)
    # The previous layer's gradient is still being reduced, in fp32, when a third of this one's exists.
    reducing = shape.layer_parameters * 4 / MIB
    root = (3 if shape.tied_embeddings else 2) * size.root_parameters * element
    return _InFlight(head, head + reducing + shape.layer_parameters * element / 3, root + reducing)
