"""vLLM: what it holds awake and asleep, what generating adds, and whether its cache has room."""

import math
from dataclasses import dataclass

from vrambench.catalog.behaviour import VllmBehaviour, vllm_behaviour_of
from vrambench.memory.constants import prior_mib
from vrambench.memory.terms import CACHE, ELEMENT_BYTES, EXACT, MIB, Terms
from vrambench.memory.tokens import longest_sequence, mean_lengths, sequences_per_engine
from vrambench.spec import Job, Rollout

_BLOCK_TOKENS = 16
_LARGEST_GRAPH = 512
_GRAPH_WIDTH = 4096  # the hidden size at which `graph_buffers` is stated
_RAMP_SEQUENCES = (
    256  # the largest measured batch; the sampler's cache per sequence is held constant above it
)
_SAMPLER_COPIES = 3.5  # in fp32: the logits, their half-precision original, probabilities and noise
_NON_TORCH_MIB = 100  # growth outside PyTorch during profiling, which vLLM takes from its budget
_EXTENSIBLE_MARGIN_MIB = 512


@dataclass(frozen=True, slots=True)
class Engine:
    """The engine's part of one GPU."""

    behaviour: VllmBehaviour
    budget_mib: float
    awake: Terms
    asleep: Terms
    weights: Terms  # woken first, for the weight sync
    warm_up: Terms
    generating: Terms
    validating: Terms
    cache_room_mib: float
    context_tokens: int
    context_cache_mib: float  # what one sequence of that length needs


def graph_count(rollout: Rollout) -> int:
    """How many batch sizes are captured (`config/vllm.py`): 1, 2, 4, by 8 up to 256, then by 16."""
    if rollout.enforce_eager:
        return 0
    if rollout.graph_sizes is not None:
        return len(rollout.graph_sizes)
    top = min(2 * rollout.max_num_seqs, _LARGEST_GRAPH, rollout.max_batched_tokens)
    return min(top.bit_length(), 3) + min(top, 255) // 8 + len(range(256, top + 1, 16))


def build_engine(job: Job, beside: Terms) -> Engine:
    """The engine of a job. `beside` is what the GPU holds already when it starts."""
    rollout, shape, trainer = job.rollout, job.model, job.trainer
    ways, element = rollout.tensor_parallel, ELEMENT_BYTES[rollout.dtype]
    behaviour = vllm_behaviour_of(job)

    # An unmerged adapter has a slot of its own, on every linear module.
    served = trainer.lora_rank if trainer and job.framework == "verl" and not trainer.lora_merge else 0
    weights = (shape.parameters + shape.lora_parameters(served)) * element / ways / MIB
    per_token = element * (3 * shape.active_intermediate_size / ways + 4 * shape.hidden_size) / MIB
    logits = shape.vocab_size * 4 / MIB
    profiled = rollout.max_batched_tokens * per_token
    warm_up = min(rollout.max_num_seqs, rollout.max_batched_tokens) * logits

    captured = graph_count(rollout) * shape.layers
    graphs: Terms = [
        ("cuda_graphs", captured, "graph_overhead"),
        ("cuda_graphs", captured * shape.hidden_size / _GRAPH_WIDTH, "graph_buffers"),
    ]
    outside: Terms = [*graphs, ("vllm_workspace", 1, "engine_workspace")]
    if ways > 1:
        outside.append(("vllm_workspace", 1, "tensor_parallel_buffers"))
    held: Terms = [("vllm_weights", weights, EXACT)]
    if shape.tied_embeddings and behaviour.builds_tied_head:
        held.append(("discarded_head", shape.embedding_parameters * element / ways / MIB, "discarded_head"))

    budget = rollout.utilization * job.device.usable_mib
    if rollout.kv_cache_bytes is not None:
        room = rollout.kv_cache_bytes / MIB
        cache: Terms = [("kv_cache", room, EXACT)]
    else:
        # The profile's peak is the forward pass or the sampler, whichever is larger.
        taken = max(profiled, _SAMPLER_COPIES * warm_up)
        free = job.device.capacity_mib - prior_mib(beside) - weights
        spare = budget - weights
        if behaviour.extensible_cache:
            spare = min(spare, free - _EXTENSIBLE_MARGIN_MIB)
        elif behaviour.budget == "device":
            spare = free - (job.device.usable_mib - budget)
        elif behaviour.budget == "free":
            spare = rollout.utilization * (free - taken) + taken
        room = spare - taken - _NON_TORCH_MIB - (captured if behaviour.graphs_in_budget else 0)
        cache = [
            ("kv_cache", spare - (taken - profiled), EXACT),
            ("kv_cache", -profiled, "profiled_activations"),
        ]
        if behaviour.graphs_in_budget:
            cache += [("kv_cache", -mib, constant) for _, mib, constant in graphs]

    tokens = rollout.max_model_len or shape.max_positions
    needed = math.ceil(tokens / _BLOCK_TOKENS) * _BLOCK_TOKENS * _cache_mib_per_token(job, ways)
    return Engine(
        behaviour=behaviour,
        budget_mib=budget,
        awake=[*outside, *held, *(cache if room >= needed else [("kv_cache", needed, EXACT)])],
        # What vLLM allocated outside its pool is paid from its budget, and stays while it sleeps.
        asleep=[*outside, ("vllm_workspace", 1, "engine_residue")],
        weights=held,
        warm_up=[("sampler", warm_up, "sampler_warm_up")],
        generating=_generating(job, sequences_per_engine(job), per_token, logits),
        # Validation asks for one greedy response to each prompt.
        validating=_generating(job, sequences_per_engine(job) / rollout.samples, per_token, logits),
        cache_room_mib=room,
        context_tokens=tokens,
        context_cache_mib=needed,
    )


def _cache_mib_per_token(job: Job, ways: int) -> float:
    element = 1 if job.rollout.kv_cache_dtype == "fp8" else ELEMENT_BYTES[job.rollout.dtype]
    return job.model.kv_elements_per_token(ways) * element / MIB


def _generating(job: Job, sequences: float, mib_per_token: float, logits_mib: float) -> Terms:
    rollout = job.rollout
    running = min(sequences, rollout.max_num_seqs)
    # Prefix caching spares the repeats of a prompt, but they are routed to several engines.
    prefilled = min(
        running * mean_lengths(job.lengths)[0] / min(rollout.samples, 2), rollout.max_batched_tokens
    )
    # As the batch grows, each step's logits are a little too large for the blocks that the last one freed.
    ramp = min(running, _RAMP_SEQUENCES) / _RAMP_SEQUENCES
    return [
        ("prefill_activations", prefilled * mib_per_token, "prefill_activations"),
        ("sampler", max(0.0, _SAMPLER_COPIES * running * logits_mib - prefilled * mib_per_token), EXACT),
        (CACHE, running * logits_mib * ramp, "sampler_cache"),
    ]


def generation_without_vllm(job: Job, stream_bytes: int) -> Terms:
    """transformers' `generate` on the trainer's own weights: a padded batch, prefilled at once."""
    shape, sequences = job.model, sequences_per_engine(job)
    prompt = job.lengths.max_prompt if job.lengths.profile is None else 2 * mean_lengths(job.lengths)[0]
    prompt = min(prompt, job.lengths.max_prompt)
    tokens = longest_sequence(job.lengths) - job.lengths.max_prompt + prompt
    per_token = 3 * 2 * shape.active_intermediate_size + 4 * stream_bytes * shape.hidden_size
    return [
        ("kv_cache", sequences * tokens * shape.kv_elements_per_token() * stream_bytes / MIB, EXACT),
        ("prefill_activations", sequences * prompt * per_token / MIB, EXACT),
        ("sampler", sequences * shape.vocab_size * 4 / MIB, "sampler_warm_up"),
    ]
