"""Generating a step's responses: a prefill, then one decode iteration after another until the longest ends.

An iteration follows the roofline of "How to Scale Your Model": it reads the weights once and every live
sequence's cache, and computes for each sequence. The host launches its kernels meanwhile.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.engines.base import engine_of
from vrambench.memory.roles import Role
from vrambench.memory.routing import excess_load
from vrambench.memory.terms import ELEMENT_BYTES, MIB
from vrambench.memory.vision import has_images
from vrambench.memory.weights import engine_quantization, loaded_bytes
from vrambench.spec import Job, ModelShape
from vrambench.spec.quantization import Quantization
from vrambench.timing.constants import TimeConstants
from vrambench.timing.hardware import Hardware
from vrambench.timing.lengths import BatchLengths
from vrambench.timing.work import ModelWork, expert_s, work_of

_LARGEST_GRAPH = 512  # sequences, in vLLM's `config/vllm.py` and SGLang's `server_args.py`
_SAMPLER_BYTES = 24  # for each logit: a few passes in fp32
_CACHE_COPIES = 3  # transformers' `DynamicCache` reads and writes all of itself to append, then attends
_EAGER_MODULES = 2  # transformers launches about twice an engine's kernels, having none fused


class Generation(NamedTuple):
    """Of one engine."""

    seconds: float
    concurrent: float  # sequences
    wanted: float  # those that would run at once if the cache held them
    sequence_mib: float = 0  # of one GPU's cache


class ServedModel(NamedTuple):
    """Bytes. The weights are those of the whole model, and the caches those on one GPU of a tensor group."""

    work: ModelWork
    dense: float  # what every iteration reads
    experts: float
    token: float
    window_token: float
    state: float

    def cache(self, context: float) -> float:
        """Of one sequence."""
        return self.token * context + self.window_token * min(context, self.work.window) + self.state


@lru_cache(maxsize=256)
def served_model(
    shape: ModelShape, element: int, stored: Quantization | None, cache_element: int, ways: int
) -> ServedModel:
    """bitsandbytes unpacks a whole weight for each product of a batch, so it saves no reading."""
    size, caches = loaded_bytes(shape, element, stored), shape.caches(ways)
    unpacked = 2 * loaded_bytes(shape, 2, None).layers if stored and stored.method == "bitsandbytes" else 0
    return ServedModel(
        work_of(shape),
        size.layers + unpacked + shape.embedding_parameters * element,
        size.experts,
        cache_element * sum(kind.layers * kind.token_elements for kind in caches if not kind.window),
        cache_element * sum(kind.layers * kind.token_elements for kind in caches if kind.window),
        element * sum(kind.layers * (kind.conv_elements + kind.state_elements) for kind in caches),
    )


def serves_adapters(job: Job) -> bool:
    """Whether the engine holds the adapters apart from their base."""
    trainer = job.trainer
    return bool(
        trainer and trainer.lora_rank and not trainer.lora_merge and behaviour_of(job).serves_adapters
    )


def _touched(shape: ModelShape, tokens: float) -> float:
    """The share of the experts that some of these tokens is routed to."""
    return float(1 - (1 - shape.experts_per_token / shape.experts) ** tokens) if shape.experts else 0.0


def prefill_s(
    job: Job, work: ModelWork, tokens: float, length: float, ways: int, gpu: Hardware, known: TimeConstants
) -> float:
    """Of so many tokens, in sequences of that length, on the GPUs of one tensor group."""
    shape = job.model
    flops = work.layer_flops + work.attention_flops(length / 2) + work.tower_flops * has_images(job)
    moved = 2 * (known.fused_traffic * work.elements + known.routing_traffic * work.routed_elements)
    reduced = gpu.ring_s(8 * shape.layers * shape.hidden_size * tokens, ways)
    return tokens * (flops / gpu.flops + moved / gpu.memory) / ways + reduced


def batched_generation(
    job: Job,
    sequences: float,
    gpus: int,
    lengths: BatchLengths,
    cache_mib: float,
    gpu: Hardware,
    known: TimeConstants,
) -> Generation:
    """An engine that batches continuously: a response that ends makes room for the next."""
    rollout, shape, element = job.rollout, job.model, ELEMENT_BYTES[job.rollout.dtype]
    ways, stages = rollout.tensor_parallel, rollout.pipeline_parallel
    cache_element = 1 if rollout.kv_cache_dtype == "fp8" else element
    model = served_model(shape, element, engine_quantization(job), cache_element, ways)
    work, layers, prompt, response = model.work, shape.layers, lengths.prompt, lengths.response
    copies = rollout.data_parallel if shape.experts else 1  # they exchange tokens at every layer

    own = max(1, math.ceil(sequences * ways * stages / gpus))
    wanted = min(own, rollout.requests or own, engine_of(job).most_sequences(job), rollout.max_batched_tokens)
    sequence_mib = max(1.0, model.cache(prompt + response)) / stages / MIB
    concurrent = max(1.0, min(wanted, cache_mib / sequence_mib))

    adapted = layers * serves_adapters(job)
    eager_s = layers * known.eager_layer_s + shape.expert_layers * known.eager_experts_s
    eager_s += adapted * known.eager_adapter_s + layers * known.eager_collective_s * (ways * copies > 1)
    graphs = max(rollout.graph_sizes) if rollout.graph_sizes else rollout.largest_graph or _LARGEST_GRAPH
    graphs *= not rollout.enforce_eager
    # Each layer reduces twice over its tensor group, and gathers and scatters over the data ranks.
    fixed_s = (layers + shape.expert_layers + adapted) * known.graph_layer_s
    fixed_s += gpu.ring_s(0, ways, 1, 2 * layers) + gpu.ring_s(0, copies, ways, 2 * shape.expert_layers)
    fixed_s += gpu.ring_s(0, stages, ways, stages)
    row = element * shape.hidden_size
    exchange_s = gpu.ring_s(2 * shape.expert_layers * row * copies, copies, ways)
    each_s = gpu.ring_s(4 * layers * row + element * shape.vocab_size, ways) + exchange_s
    each_s += _SAMPLER_BYTES * shape.vocab_size / gpu.memory
    compute_s = (work.layer_flops + work.head_flops) / ways / gpu.flops
    dense_s, experts_s = model.dense / ways / gpu.memory, model.experts / ways / copies / gpu.memory
    if rollout.expert_parallel:  # whole experts fall unevenly on the GPUs, where slices of them do not
        experts_s *= 1 + excess_load(shape.experts, shape.experts_per_token, ways * copies) / 4

    def iteration_s(live: float, context: float) -> float:
        batch = max(1.0, live / stages)  # each stage works on its own part of them
        read_s = dense_s + experts_s * _touched(shape, batch * copies)
        attend_s = max(model.cache(context) / gpu.memory, work.attention_flops(context) / ways / gpu.flops)
        busy_s = fixed_s + math.hypot(read_s, batch * compute_s) + batch * (attend_s + each_s)
        return math.hypot(busy_s, eager_s * (batch > graphs)) + live * known.sequence_s

    # While sequences wait, the engine stays full. Then the last ones drain, for as long as the longest takes.
    waiting = (own - concurrent) * response / concurrent
    seconds = waiting * iteration_s(concurrent, prompt + (response + lengths.spread**2 / response) / 2)
    for span in lengths.spans:
        seconds += span.iterations * iteration_s(max(1.0, concurrent * span.alive), prompt + span.generated)

    # A prompt's repeats are routed to several engines. A full cache preempts, and computes again.
    repeats = min(rollout.samples, 2) if rollout.prefix_caching else 1
    tokens = own * (prompt / repeats + (1 - concurrent / wanted) * (prompt + response / 2))
    chunk = rollout.prefill_chunk if (rollout.prefill_chunk or 0) > 0 else None
    chunks = tokens / (chunk or rollout.max_batched_tokens)
    busy_s = prefill_s(job, work, tokens, prompt, ways, gpu, known) + tokens * exchange_s
    seconds += math.hypot(busy_s + chunks * (fixed_s + dense_s + experts_s), chunks * eager_s) / stages
    return Generation(seconds, concurrent, wanted, sequence_mib)


def padded_generation(
    job: Job, actor: Role | None, sequences: float, lengths: BatchLengths, gpu: Hardware, known: TimeConstants
) -> Generation:
    """The trainer's own model generates: every sequence of a GPU takes every iteration, without graphs."""
    shape, own = job.model, max(1, math.ceil(sequences / job.gpus))
    element, stored = (actor.stream_bytes, actor.base) if actor else (2, shape.quantization)
    model = served_model(shape, element, stored, element, 1)
    work, prompt, iterations = model.work, lengths.longest_prompt, lengths.longest_response
    wrapped = shape.layers * (bool(actor and actor.lora_rank) + bool(stored))
    launch_s = _EAGER_MODULES * shape.layers * known.eager_layer_s + wrapped * known.eager_adapter_s
    touched = _touched(shape, own)
    launch_s += shape.expert_layers * shape.experts * touched * expert_s(job, known)
    read_s = (model.dense + model.experts * touched) / gpu.memory
    each = _CACHE_COPIES * model.cache(prompt + iterations / 2) + _SAMPLER_BYTES * shape.vocab_size
    busy_s = math.hypot(read_s, own * (work.layer_flops + work.head_flops) / gpu.flops)
    seconds = iterations * math.hypot(busy_s + own * each / gpu.memory, launch_s)
    return Generation(seconds + prefill_s(job, work, own * prompt, prompt, 1, gpu, known), own, own)
