"""Bytes that one token takes in a transformer's layers."""

from functools import lru_cache
from typing import NamedTuple

from vrambench.memory.roles import Role
from vrambench.spec import ModelShape


class TokenBytes(NamedTuple):
    """Per token."""

    boundary: float  # a layer's input, which is all that gradient checkpointing saves
    layer_saved: float  # what one layer saves for its backward pass
    layer_backward: float  # the gradients in flight beside that
    layer_forward: float  # the most that a layer holds when no gradient is recorded
    head_input: float  # the last norm, its output and their gradients


def scan_bytes(shape: ModelShape) -> int:
    """What a recurrent layer saves for its backward pass; about half is alive at once without gradients.

    This is transformers' own chunked scan, in fp32, as autograd's hooks count it: copies of each head's
    values and keys, matrices within a chunk, and a state for each chunk. The optional kernels save less.
    """
    size, chunk = shape.state_size, max(1, shape.scan_chunk)
    values, heads = shape.delta_value_size, shape.delta_value_heads
    delta = 36 * values + heads * (37 * size + 110 * chunk) + 4 * values * size // chunk
    values, heads = shape.mamba_size, shape.mamba_heads
    return max(delta, 45 * values + heads * (15 * size + 13 * chunk) + 8 * values * size // chunk)


@lru_cache(maxsize=1024)
def token_bytes(role: Role) -> TokenBytes:
    """Counted from transformers' layers, with a fused attention kernel. Of unlike MLPs, the widest counts."""
    shape, element, stream = role.shape, role.compute_bytes, role.stream_bytes
    if role.base:  # bitsandbytes' modules answer in their input's dtype, whatever the autocast
        element = max(element, stream)
    hidden, inner = shape.hidden_size, shape.active_intermediate_size
    # A norm saves its input in fp32, and the normalised value too if its own weight is trained.
    norm = 4 if role.lora_rank else 4 + stream
    # Under autocast each of the five projections that follow a norm saves a cast of its own.
    # PEFT's fp32 adapters make it so for a half-precision base too, and their gradients pass through fp32.
    upcast = role.autocast and role.lora_rank > 0
    projected = (5 if upcast or stream != element else 2) * element * hidden
    # Queries, keys, values and the output. Latent attention is taken to save as much.
    attention = (2 * element + norm * shape.qk_norm) * (shape.query_size + shape.key_size)
    scan = scan_bytes(shape)
    routed = 3 * element * hidden * max(group.mlp.experts_per_token for group in shape.layer_groups)
    adapters = element * role.lora_rank * len(shape.linears)
    mixer, mlp = max(attention, scan), 4 * element * inner + routed
    size = TokenBytes(
        boundary=stream * hidden,
        layer_saved=2 * norm * hidden
        + projected
        + (max(mixer, mlp) if shape.mlp_layers else mixer + mlp)
        + adapters,
        layer_backward=3 * element * inner + 12 * hidden
        if upcast
        else 2 * element * inner + 2 * stream * hidden,
        layer_forward=max((5 if role.lora_rank else 3) * element * inner + routed, scan // 2)
        + 4 * stream * hidden,
        head_input=(norm + 2 * stream) * hidden,
    )
    return _with_unlike_layers(size, role, element, attention) if shape.layer_kinds else size


def _with_unlike_layers(size: TokenBytes, role: Role, element: int, counted_attention: float) -> TokenBytes:
    """Gemma 4 (`modeling_gemma4.py`): more norms, wider heads, and what all the layers read.

    Its norms work in fp32 throughout. Flash attention takes no heads of 512, so SDPA is given keys and values
    repeated for every head.
    """
    shape, stream = role.shape, role.stream_bytes
    norm, hidden, inputs = 4 if role.lora_rank else 8, shape.hidden_size, shape.layer_input_size
    widths = [group.mixer.shape for group in shape.layer_groups]
    attention = max((4 * element + norm) * own.query_size + (norm + 4) * own.key_size for own in widths)
    norms = (shape.family.norms + bool(inputs) + 4 * bool(shape.experts)) * norm
    norms -= 2 * (4 if role.lora_rank else 4 + stream)
    # Every layer's input is made before the first, and the last keys and values of each kind are kept.
    every_input = shape.layers * inputs
    shared = sum(element * kind.token_elements for kind in shape.caches())
    held = every_input * (stream + norm) + shared
    return size._replace(
        layer_saved=size.layer_saved + attention - counted_attention + norms * hidden + 3 * element * inputs,
        # A layer's slice of the inputs gets a gradient as large as all of them, which is added to the sum.
        layer_backward=size.layer_backward + held + 2 * stream * every_input,
        layer_forward=size.layer_forward + held,
        head_input=size.head_input + held,
    )
