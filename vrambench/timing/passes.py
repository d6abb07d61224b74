"""The trainer's passes over a step's tokens.

Each micro-batch keeps three things busy at once: the GPU, the host that launches its kernels, and the links
that fetch its weights. They overlap, though not wholly, so their times add as squares.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.layers import token_bytes
from vrambench.memory.roles import Role
from vrambench.memory.routing import excess_load
from vrambench.memory.terms import MIB
from vrambench.memory.trainers import TrainerBackend
from vrambench.memory.vision import has_images
from vrambench.spec import Job, Trainer
from vrambench.spec.parallel import Megatron
from vrambench.timing.constants import TimeConstants
from vrambench.timing.hardware import Hardware
from vrambench.timing.lengths import BatchLengths
from vrambench.timing.work import IDLE_TOKENS, ModelWork, expert_s, work_of

_DATA_PARALLEL = Megatron()
_ATTENTION_BACKWARD = 2.5  # forward passes; FlashAttention computes the scores again
_LOGIT_BYTES, _ENTROPY_BYTES = 8, 12  # moved for each logit
_ADAPTERS_OFF = 0.25  # of an adapter's launches, where it is switched off for the reference
_BALANCED = 0.15  # of the ranks' differences, what sorting or a token budget leaves
_ACCUMULATED_BYTES = 10  # a gradient is written, and added to the sum so far
# Parameters that a fused Adam steps on the host, at 28 bytes each: in one process, and on a whole node.
_HOST_ADAM_PER_S, _NODE_ADAM_PER_S = 1e9, 3e9
_UNFUSED = 2  # PyTorch's own reads and writes its states for every operation
# Under FSDP2's offload policy it does so on the host, with a worker's one or two threads. A judgement.
_THREAD_BYTES_PER_S, _UNFUSED_ADAM_BYTES = 12e9, 80
# The share of a layer's forward pass that Megatron's selective recomputation repeats.
_MODULE_SHARES = {"mlp": 0.65, "moe": 0.65, "core_attn": 0.2, "shared_experts": 0.1, "mla_up_proj": 0.1}
_SMALL_MODULE_SHARE = 0.02  # norms and activation functions


class Network(NamedTuple):
    """A role as its backend lays it out. Sizes are bytes on one GPU."""

    role: Role
    work: ModelWork
    dims: Megatron
    weights: float
    gradients: float
    optimizer: float
    gathered: float  # for each micro-batch; 0 unless the weights are sharded
    computed: float  # the weights that a micro-batch reads
    trained: float  # elements whose gradients it computes
    reduces_each_batch: bool
    host_stepped: float  # the elements that this rank steps on the host
    adapted: float  # modules
    layer_share: float  # of the layers, on the fullest pipeline stage
    last_share: float  # on the one with the head
    recomputed: float  # the share of the layers' forward pass that the backward pass repeats
    saved: float  # for each token


@lru_cache(maxsize=1024)
def network_of(backend: TrainerBackend, role: Role) -> Network:
    """What its passes need of a role."""
    shape, dims, size = role.shape, role.megatron or _DATA_PARALLEL, backend.footprint(role)
    work, shares = work_of(shape), dims.shares(shape.layers)
    stages = [sum(shares[stage :: dims.pipeline]) / shape.layers for stage in range(dims.pipeline)]
    parameters, trained = float(role.parameters), float(role.trainable)
    if role.megatron:
        experts = shape.expert_parameters / dims.expert / (dims.expert_tensor or dims.tensor)
        parameters = max(stages) * ((parameters - shape.expert_parameters) / dims.tensor + experts)
        trained *= parameters / role.parameters
    sharded = backend.sharded or dims.sharded
    on_host = dims.cpu_optimizer_share or (not backend.on_gpu_in_update(role).optimizer_mib)
    recomputed = sum(_MODULE_SHARES.get(name, _SMALL_MODULE_SHARE) for name in dims.recompute_modules)
    if role.gradient_checkpointing:
        recomputed = min(1.0, dims.recompute_layers / max(shares)) if dims.recompute_block else 1.0
    per_token = token_bytes(role)
    return Network(
        role=role,
        work=work,
        dims=dims,
        weights=size.weights_mib * MIB,
        gradients=size.gradients_mib * MIB,
        optimizer=size.optimizer_mib * MIB,
        gathered=sharded * parameters * role.compute_bytes,
        # Casts of a wider copy, and a quantised base, are written out before they are read.
        computed=parameters * role.compute_bytes * (3 if role.base or role.stream_bytes > 2 else 1),
        trained=trained,
        reduces_each_batch=sharded or size.gradients_mib * MIB < 1.5 * trained,
        host_stepped=on_host * role.trainable / role.group,
        adapted=work.linears * role.adapters / (shape.lora_parameters(role.lora_rank) or 1),
        layer_share=max(stages),
        last_share=stages[-1],
        recomputed=min(1.0, recomputed),
        saved=shape.layers * (per_token.boundary if role.gradient_checkpointing else per_token.layer_saved),
    )


class Pass(NamedTuple):
    """One network's way through a step's sequences."""

    micro_batch: int
    token_budget: int | None
    sequence_parallel: int = 1
    packed: bool = True
    updates: int = 0  # of the optimizer, over all epochs; 0: no gradients
    entropy: bool = False
    adapters_off: bool = False
    on_host: bool = False  # its weights wait there between passes, or are fetched for each use


def pass_s(
    job: Job,
    trainer: Trainer,
    net: Network,
    how: Pass,
    lengths: BatchLengths,
    gpu: Hardware,
    known: TimeConstants,
) -> float:
    """The seconds of a whole pass, on the slowest GPU."""
    role, dims, behaviour = net.role, net.dims, behaviour_of(job)
    split, training = how.sequence_parallel, how.updates > 0
    replicas = max(1, job.gpus // (dims.tensor * dims.pipeline * split))
    sequences, rounds = trainer.batch_size * job.rollout.samples, how.updates or 1
    mini_batch = sequences * (trainer.epochs or 1) / rounds if training else sequences
    own, caps = math.ceil(mini_batch / replicas), job.lengths.max_prompt + job.lengths.max_response
    budget = how.token_budget or trainer.dynamic_batching * how.micro_batch * caps / split

    # Ranks wait for each other wherever they exchange weights or gradients.
    if budget:
        batches = min(own, math.ceil(own * lengths.sequence / (budget * split)))
        batches = (
            min(own, math.ceil(batches / dims.pipeline) * dims.pipeline) if dims.virtual > 1 else batches
        )
    else:
        batches = math.ceil(own / how.micro_batch)
    together = own / batches if net.gathered or dims.expert > 1 else own
    together /= split if budget else 1  # sharing sequences among ranks is not counted on to even them out
    uneven = lengths.spread * math.sqrt(2 * math.log(replicas * split) / max(1.0, together))
    length = lengths.sequence + uneven * (_BALANCED if budget or behaviour.sorts_by_length else 1)
    attended = lengths.weighted
    if how.packed and not behaviour.always_pads:
        # A sequence is never cut between replicas, so more of them do not shorten the longest.
        tokens = max(own * length, lengths.longest_of(mini_batch)) / batches
        attended = attended if trainer.flash_attention else 2 * tokens
    else:
        attended = caps if behaviour.pads_to_caps else max(length, lengths.longest_of(own))
        tokens = attended * own / batches

    batch_s = _micro_batch_s(job, trainer, net, how, tokens / split, attended, lengths, gpu, known)
    seconds = rounds * (batches + (dims.pipeline - 1) / dims.virtual) * batch_s
    if training:
        seconds += rounds * _optimizer_step_s(job, net, gpu)
    if training and role.cpu_offload and net.gathered:
        # FSDP2's `foreach_reduce` waits for each later micro-batch's gradients, and adds them on the host.
        seconds += rounds * (batches - 1) * net.gradients * (1 / gpu.stream + 3 / _THREAD_BYTES_PER_S)
    moved = net.weights * (role.param_offload if role.trained else how.on_host and not net.gathered)
    if (
        training
        and role.optimizer_offload
        and not role.cpu_offload
        and (role.megatron or not net.host_stepped)
    ):
        moved += net.optimizer * (1.5 if role.megatron else 1)  # Megatron's master weights go too
    if training and trainer.sleeps:
        whole = bool(behaviour.processes and behaviour.processes.sleeps_whole)
        moved += net.optimizer * (1.5 if role.megatron else not net.host_stepped) + whole * net.weights
    padding = behaviour.pads_to_caps * sequences * caps
    return seconds + 2 * moved / gpu.host + known.dispatch_s + padding * known.padded_token_s


def _micro_batch_s(
    job: Job,
    trainer: Trainer,
    net: Network,
    how: Pass,
    tokens: float,
    attended: float,
    lengths: BatchLengths,
    gpu: Hardware,
    known: TimeConstants,
) -> float:
    """Of `tokens` on the fullest pipeline stage, forward and, in training, backward."""
    role, work, dims, shape = net.role, net.work, net.dims, net.role.shape
    split, training, tensor = how.sequence_parallel, how.updates > 0, dims.tensor
    again = training * net.recomputed
    # Frozen weights need no gradient of their own, which is half of a backward pass.
    backward = training * (1 if role.lora_rank else 2)
    sweeps = 1 + again + training

    flops = (1 + again + backward) * work.layer_flops * (1 + IDLE_TOKENS / tokens)
    flops += (1 + again + training * _ATTENTION_BACKWARD) * work.attention_flops(attended / 2)
    if role.lora_rank and not how.adapters_off:
        flops += (1 + again + 2 * training) * 2 * role.adapters
    if work.tower_flops and has_images(job):
        trained = 0 if role.frozen_tower else again + backward
        flops += (1 + trained) * work.tower_flops * lengths.prompt / lengths.sequence
    traffic = known.fused_traffic if role.megatron else known.layer_traffic
    if tensor > 1 and not dims.split_sequence:  # every rank repeats the norms and the residual stream
        traffic *= (1 + tensor) / 2
    busiest = 1 + excess_load(shape.experts, shape.experts_per_token, dims.expert) / 2
    moved = traffic * work.elements + known.routing_traffic * work.routed_elements * busiest
    moved *= role.stream_bytes * (1 + again + 2 * training)
    layers_s = tokens * (flops / gpu.flops + moved / gpu.memory) / tensor

    # Collectives within a layer hold up its work.
    row, layers = tokens * role.compute_bytes, shape.layers
    if tensor > 1:
        layers_s += sweeps * gpu.ring_s(4 * layers * row * shape.hidden_size, tensor, 1, 4 * layers)
    if split > 1 and role.megatron:  # keys and values go round a ring
        size = 2 * layers * row * split * shape.key_size / min(tensor, shape.kv_heads)
        layers_s += (sweeps + training) * gpu.ring_s(size, split, tensor, layers * split)
    elif split > 1:  # Ulysses trades tokens for heads, and back; it repeats keys for the ranks that lack one
        size = 2 * layers * row * (shape.query_size + shape.head_dim * max(shape.kv_heads, split))
        layers_s += sweeps * gpu.exchange_s(size, split, 1, 4 * layers)
    if shape.experts and role.megatron:
        size, sliced = 2 * row * work.routed_elements * busiest / tensor, dims.expert_tensor or tensor
        calls = 2 * shape.expert_layers
        layers_s += sweeps * gpu.exchange_s(size, dims.expert, sliced, calls)
        layers_s += sweeps * gpu.ring_s(size * sliced, sliced, 1, calls)

    head_s = 0.0
    if not role.value_head:
        # A fused head keeps no logits, and computes them again for the backward pass.
        flops = work.head_flops * (1 + backward + training * trainer.fused_head)
        entropy = how.entropy * (1 + training * trainer.entropy_checkpointing + trainer.chunked_entropy / 4)
        moved = shape.vocab_size * (_LOGIT_BYTES + _ENTROPY_BYTES * entropy) * (1 + training)
        head_s = tokens * (flops / gpu.flops + moved / gpu.memory) / tensor
    busy_s = max(
        layers_s * net.layer_share, layers_s * (net.last_share + dims.draft_layers / layers) + head_s
    )
    busy_s += (sweeps * net.computed + training * _ACCUMULATED_BYTES * net.trained) / gpu.memory
    if dims.pipeline > 1:
        sent = (1 + training) * dims.virtual * row * shape.hidden_size / tensor
        busy_s += sent / (gpu.link if job.gpus <= gpu.node else gpu.network)

    # Splitting a layer over GPUs leaves each of them all its launches, and adds the collectives'.
    launch_s = layers * known.layer_launch_s * (1 + (tensor > 1) / 4 + (split > 1) / 4)
    modules = (
        net.adapted * (_ADAPTERS_OFF if how.adapters_off else 1) * (1 if net.gathered else _ADAPTERS_OFF)
    )
    launch_s += (modules + _ADAPTERS_OFF * work.linears * bool(role.base)) * known.adapter_launch_s
    experts_s = (
        shape.experts / dims.expert * (known.expert_launch_s if role.megatron else expert_s(job, known))
    )
    launch_s += shape.expert_layers * (known.layer_launch_s + experts_s)
    launch_s *= net.layer_share * (1 + again + training * known.backward_launches)

    fetch_s, group = 0.0, min(role.group, job.gpus) // (tensor * dims.pipeline)
    if net.gathered:
        gathers = 1 + training * role.reshards
        fetch_s = gathers * gpu.ring_s(net.gathered, group, tensor, layers)
        if role.cpu_offload or how.on_host:
            fetch_s += (gathers * net.weights + training * net.gradients) / gpu.stream
    elif net.host_stepped and net.reduces_each_batch:
        fetch_s = training * net.gradients / gpu.stream
    if training and net.reduces_each_batch and not behaviour_of(job).defers_gradient_sync:
        fetch_s += _reduction_s(job, net, gpu)
    if training and trainer.activation_offload:
        fetch_s += 2 * tokens * net.saved * net.layer_share / tensor / gpu.stream
    return math.hypot(busy_s, launch_s, fetch_s)


def _reduction_s(job: Job, net: Network, gpu: Hardware) -> float:
    """Gradients in fp32 are scattered within a shard group, and the shards summed over the groups."""
    dims, group = net.dims, min(net.role.group, job.gpus)
    within = gpu.ring_s(4 * net.trained, group // (dims.tensor * dims.pipeline), dims.tensor, 1)
    return within + gpu.ring_s(8 * net.trained / group, job.gpus // group, group, 1)


def _optimizer_step_s(job: Job, net: Network, gpu: Hardware) -> float:
    role, seconds = net.role, 0.0
    if not net.reduces_each_batch or behaviour_of(job).defers_gradient_sync:
        seconds += _reduction_s(job, net, gpu)
    if not net.gathered:  # whole weights take every rank's updates, in half the gradients' width
        seconds += _reduction_s(job, net, gpu) / 2
    if role.cpu_offload:
        seconds += net.host_stepped * _UNFUSED_ADAM_BYTES / _THREAD_BYTES_PER_S
    elif net.host_stepped:
        # Gradients go down and the new weights come back.
        each_s = max(1 / _HOST_ADAM_PER_S, gpu.node / _NODE_ADAM_PER_S)
        seconds += net.host_stepped * (each_s + 6 / gpu.stream)
    if not net.host_stepped or role.megatron:
        seconds += (
            3 * (net.optimizer + net.gradients) * (1 if role.fused_optimizer else _UNFUSED) / gpu.memory
        )
    return seconds
