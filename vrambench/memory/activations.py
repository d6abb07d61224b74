"""Bytes that one token takes in a transformer's layers and in its output head."""

from functools import lru_cache
from typing import NamedTuple

from vrambench.catalog.behaviour import trl_tiles_logits, verl_behaviour
from vrambench.memory.networks import Network
from vrambench.memory.tokens import Batch
from vrambench.spec import Job, Trainer

_FUSED_CHUNK_TOKENS = 512  # verl/utils/experimental/torch_functional.py
_FUSED_BYTES_PER_LOGIT = 18  # the chunk's logits, their fp32 copy, probabilities and gradient
_ENTROPY_CHUNK_TOKENS = 2048  # verl/utils/torch_functional.py
_TILE_TOKENS, _TILE_VOCABULARY = 4096, 32768  # trl/kernels/chunked_logprob.py
# These models scale or soft-cap their logits out of place.
_RESCALED_COPIES = {"cohere": 2, "gemma2": 3, "granite": 2, "granitemoe": 2}


class TokenBytes(NamedTuple):
    """Per token."""

    boundary: float  # a layer's input, which is all that gradient checkpointing saves
    layer_saved: float  # what one layer saves for its backward pass
    layer_backward: float  # the gradients in flight beside that
    layer_forward: float  # the most that a layer holds when no gradient is recorded
    head_input: float  # the last norm, its output and their gradients


@lru_cache(maxsize=1024)
def token_bytes(network: Network) -> TokenBytes:
    """Counted from the layers of transformers' Llama family, with a fused attention kernel."""
    shape, element, stream = network.shape, network.compute_bytes, network.stream_bytes
    hidden, inner = shape.hidden_size, shape.active_intermediate_size
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    # A norm saves its input in fp32, and the normalised value too if its own weight is trained.
    norm = 4 if network.lora_rank else 4 + stream
    # Under autocast each of the five projections that follow a norm saves a cast of its own.
    # PEFT's fp32 adapters make it so for a half-precision base too, and their gradients pass through fp32.
    upcast = network.strategy == "ddp" and network.lora_rank > 0
    projected = (5 if upcast or stream != element else 2) * element * hidden
    attention = 2 * element * (queries + keys) + (norm * (queries + keys) if shape.qk_norm else 0)
    routed = 3 * element * hidden * shape.experts_per_token
    adapters = element * network.lora_rank * len(shape.linears)
    return TokenBytes(
        boundary=stream * hidden,
        layer_saved=2 * norm * hidden + projected + attention + 4 * element * inner + routed + adapters,
        layer_backward=3 * element * inner + 12 * hidden
        if upcast
        else 2 * element * inner + 2 * stream * hidden,
        layer_forward=(5 if network.lora_rank else 3) * element * inner + routed + 4 * stream * hidden,
        head_input=(norm + 2 * stream) * hidden,
    )


def head_bytes(
    job: Job, trainer: Trainer, network: Network, batch: Batch, *, training: bool, entropy: bool
) -> float:
    """The logits, and what is computed from them, for a whole micro-batch."""
    if network.value_head:
        return 0.0
    vocabulary, element = network.shape.vocab_size, network.compute_bytes
    if job.framework == "trl":
        return _trl_head_bytes(job, trainer, network, batch, training)
    if trainer.fused_head:
        return min(batch.tokens, _FUSED_CHUNK_TOKENS) * vocabulary * _FUSED_BYTES_PER_LOGIT

    # Flash-attn's cross-entropy writes the gradient over the logits, so one copy is the least.
    scaling = verl_behaviour(job.versions.verl).scales_logits
    in_place = scaling == "in_place" and trainer.remove_padding
    copies = 1 if in_place or (scaling == "unless_one" and job.rollout.temperature == 1) else 2
    copies = max(copies, _RESCALED_COPIES.get(network.shape.model_type, 1))
    chunk = 0.0
    if entropy and training:
        # The logits must survive, beside a gradient from each of their two uses and the sum of those.
        copies = 6 if trainer.chunked_entropy and not trainer.entropy_checkpointing else 4
    if training and not trainer.flash_attention:
        # `logprobs_from_logits_v2` saves every row's log-softmax, which autocast computes in fp32.
        copies += 4 // element
    if training and in_place:
        # Autograd's `CopySlices` holds the gradient, a result, a clone and the quotient.
        copies = max(copies, 4)
    if not trainer.remove_padding:
        # The real rows are copied out again, and this path's entropy is neither compiled nor chunked.
        copies += 6 if entropy else 1
    elif entropy and not training and trainer.chunked_entropy:
        chunk = min(batch.tokens, _ENTROPY_CHUNK_TOKENS) * vocabulary * 12
    elif entropy:
        copies = max(copies, 2)
    return batch.tokens * vocabulary * element * copies + chunk


def mask_bytes(trainer: Trainer, batch: Batch) -> float:
    """Without flash-attn, packed sequences are kept apart by a square mask, and its additive form in bf16."""
    return 0.0 if trainer.flash_attention or not trainer.remove_padding else 3 * batch.tokens**2


def _trl_head_bytes(job: Job, trainer: Trainer, network: Network, batch: Batch, training: bool) -> float:
    shape = network.shape
    if trainer.fused_head or trl_tiles_logits(job.versions.trl):
        # The tile, and the casts of two slices of the head.
        rows = min(batch.response_tokens, _TILE_TOKENS) + 2 * shape.hidden_size
        return rows * _TILE_VOCABULARY * network.compute_bytes
    # Accelerate returns the completion's logits in fp32; the temperature and log-softmax each copy them.
    logits = batch.response_tokens * shape.vocab_size * (16 if training else 10)
    return logits + shape.embedding_parameters * network.compute_bytes
