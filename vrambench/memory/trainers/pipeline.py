"""What one GPU holds of a network that Megatron has cut up: its parameters, and the bytes of one token.

From megatron-core 0.21's `parallel_state.py` and `schedules.py`, with Transformer Engine's layers.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from vrambench.spec import ModelShape
from vrambench.spec.layers import Attention, LatentAttention, LayerGroup, StateSpace
from vrambench.spec.parallel import Megatron

_VOCABULARY_UNIT = 128  # `make_vocab_size_divisible_by`, for each tensor-parallel rank
_RECURRENT_COPIES = 3  # of a Gated DeltaNet's projections: as they come, convolved, and normalised


class LayerShare(NamedTuple):
    """Of one layer, on one GPU: elements, then bytes for each token of a micro-batch."""

    dense: float
    experts: float
    adapter_width: float  # for each unit of LoRA's rank
    saved: float  # for the backward pass, without recomputation
    kept: float  # the same under selective recomputation
    routed: float  # the part of `saved` that grows if the router favours this GPU's experts
    routed_kept: float
    passing: float  # the most that is alive at once without gradients, and the gradients of that


class StageShare(NamedTuple):
    """One pipeline stage, on one of its GPUs."""

    layers: float
    dense: float  # elements
    experts: float
    adapter_width: float
    head: float  # elements of the output layer, if it lies here
    chunks: tuple[
        tuple[float, float], ...
    ]  # for each: the dense layers that lead an expert model, and the others


def vocabulary_share(shape: ModelShape, dims: Megatron) -> int:
    """The rows of the embedding on one GPU."""
    return math.ceil(shape.vocab_size / dims.tensor / _VOCABULARY_UNIT) * _VOCABULARY_UNIT


def stream_bytes(shape: ModelShape, dims: Megatron) -> float:
    """One token of the residual stream."""
    return 2 * shape.hidden_size / (dims.tensor if dims.split_sequence else 1)


def _mixer_bytes(shape: ModelShape, group: LayerGroup) -> tuple[float, float]:
    """What the mixer saves before it is cut, and how much of that latent attention can expand again."""
    if not group.mixer.linears:
        return 0, 0
    *inputs, output = group.mixer.linears
    projected = sum(linear.outputs for linear in inputs)
    if isinstance(group.mixer, LatentAttention):
        expanded = shape.heads * (2 * shape.head_dim + shape.value_head_dim)
        return 2 * (expanded + output.inputs + 2 * (shape.q_lora_rank + shape.kv_lora_rank)), 2 * expanded
    if isinstance(group.mixer, Attention):
        normed = shape.qk_norm * (shape.query_size + shape.key_size)
        return 2 * (projected + normed + output.inputs * (1 + shape.gated_attention)), 0
    if isinstance(group.mixer, StateSpace):  # Its fused scan saves the projection, and its output twice.
        return 2 * (projected + 2 * output.inputs), 0
    return 2 * _RECURRENT_COPIES * (projected + output.inputs), 0


def _layer(shape: ModelShape, dims: Megatron, group: LayerGroup) -> LayerShare:
    hidden, tensor, mlp, again = shape.hidden_size, dims.tensor, group.mlp, dims.recompute_modules
    stream, expert_tensor = stream_bytes(shape, dims), dims.expert_tensor or dims.tensor
    widths = 3 if shape.gated_mlp else 2  # the first projection's outputs, and the activation's
    mixer, expanded = (size / tensor for size in _mixer_bytes(shape, group))
    dense_mlp = 2 * widths * mlp.width / tensor
    matrices = sum(linear.inputs * linear.outputs for linear in (*group.mixer.linears, *mlp.linears))
    adapted = sum(linear.inputs + linear.outputs for linear in group.mixer.linears) + 2 * hidden
    router = experts = routed = activated = 0.0
    if mlp.experts_per_token:
        inner = shape.expert_intermediate_size / expert_tensor
        width = shape.expert_latent_size or hidden
        router, experts = shape.experts * hidden, shape.experts / dims.expert * widths * width * inner
        # Each token goes to its experts' GPUs, and is gathered among those that share an expert.
        arriving = mlp.experts_per_token * expert_tensor * stream / (2 * hidden)
        routed, activated = arriving * 2 * (width + widths * inner), arriving * 2 * inner
        adapted += 2 * hidden + widths * shape.expert_intermediate_size  # a GPU's experts share one adapter
    # Each norm saves its input and its output. Where layers are a mixer or an MLP alone, they have one.
    saved = (2 if shape.mlp_layers else 4) * stream + mixer + dense_mlp + routed
    whole_mlp = ("moe" if experts else "mlp") in again
    routed_kept = 0.0 if whole_mlp else routed - activated * ("moe_act" in again)
    dropped = dense_mlp * (whole_mlp or bool(experts and "shared_experts" in again))
    dropped += expanded * ("mla_up_proj" in again) + stream * (bool(experts) and "layernorm" in again)
    return LayerShare(
        dense=matrices / tensor + group.vectors + router,
        experts=experts,
        adapter_width=(adapted + widths * mlp.width) / tensor,
        saved=saved,
        kept=saved - dropped - routed + routed_kept,
        routed=routed,
        routed_kept=routed_kept,
        # The stream is gathered for a projection, and dispatched tokens are permuted into a second buffer.
        passing=2 * stream + 4 * hidden + max(mixer, dense_mlp + 2 * routed),
    )


@lru_cache(maxsize=4096)
def layer_shares(shape: ModelShape, dims: Megatron) -> tuple[LayerShare, LayerShare]:
    """A leading dense layer and the mean of the others, whose kinds alternate. The widest sets `passing`."""
    groups = shape.layer_groups
    rest = groups[1:] if _leading(shape) and len(groups) > 1 else groups
    layers, total = [_layer(shape, dims, group) for group in rest], sum(group.number for group in rest)
    mean = LayerShare(
        *(
            sum(g.number * size for g, size in zip(rest, sizes, strict=True)) / total
            for sizes in zip(*layers, strict=True)
        )
    )
    return _layer(shape, dims, groups[0]), mean._replace(passing=max(layer.passing for layer in layers))


def _leading(shape: ModelShape) -> int:
    first = shape.layer_groups[0]
    return first.number if shape.experts and shape.dense_layers and not first.mlp.experts_per_token else 0


@lru_cache(maxsize=4096)
def stage_shares(shape: ModelShape, dims: Megatron, value_head: bool = False) -> tuple[StageShare, ...]:
    """Every pipeline stage. A tied head is a second copy of the embedding, unless one stage holds both."""
    chunks, start, leading = [], 0.0, _leading(shape)
    for count in (max(0.0, share) for share in dims.shares(shape.layers)):
        first = min(count, max(0.0, leading - start))
        chunks.append((first, count - first))
        start += count
    dense, other = layer_shares(shape, dims)
    embedding = vocabulary_share(shape, dims) * shape.hidden_size
    # Whatever else the model has, such as a vision tower, lies whole beside the embedding.
    outer = shape.parameters - shape.all_layer_parameters - shape.non_layer_parameters
    if not shape.family.builds_draft_layers:  # those are counted below, where they are built
        outer += shape.outer_parameters or shape.hidden_size
    # A draft layer joins a hidden state to the next token's embedding, so the last stage needs that too.
    drafts = dims.draft_layers * (not value_head)
    chunks[-1] = chunks[-1][0], chunks[-1][1] + (added := drafts * (2 if shape.mlp_layers else 1))
    drafting = drafts * 2 * shape.hidden_size**2 / dims.tensor
    drafting += embedding * bool(drafts and dims.pipeline > 1 and not shape.tied_embeddings)
    stages = []
    for stage in range(dims.pipeline):
        own = tuple(chunks[stage :: dims.pipeline])
        first, others = sum(chunk[0] for chunk in own), sum(chunk[1] for chunk in own)
        last = stage == dims.pipeline - 1
        head = embedding * (last and not value_head)
        ends = (embedding + outer) * (stage == 0) + head * (dims.pipeline > 1 or not shape.tied_embeddings)
        width = first * dense.adapter_width + others * other.adapter_width
        elements = first * dense.dense + others * other.dense + ends + drafting * last
        layers = first + others - added * last
        stages.append(StageShare(layers, elements, others * other.experts, width, head, own))
    return tuple(stages)


def in_flight(sizes: list[float], stage: int, pipeline: int, micro_batches: int) -> float:
    """The most that a stage holds of forward passes whose backward is still to come; `sizes` is by chunk."""
    virtual = len(sizes)
    if virtual <= 1:
        return sum(sizes) * min(pipeline - stage, micro_batches)
    # The interleaved schedule takes `pipeline` micro-batches through a chunk before the next, and back.
    ahead = 2 * (pipeline - stage - 1) + (virtual - 1) * pipeline
    passes = min(math.ceil(micro_batches / pipeline) * pipeline * virtual, ahead + pipeline * virtual)
    held = most = 0.0
    for forward in range(passes):
        held += sizes[forward // pipeline % virtual]
        most = max(most, held)
        if forward >= ahead:
            held -= sizes[-1 - (forward - ahead) // pipeline % virtual]
    return most
