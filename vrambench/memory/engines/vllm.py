"""vLLM: what it holds awake and asleep, what generating adds, and whether its cache has room.

From `v1/worker/gpu_worker.py`, `v1/worker/utils.py` and `config/vllm.py`.
"""

import math

from vrambench.catalog.versions import release_of
from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.constants import prior_mib
from vrambench.memory.engines.base import ENGINES, CacheRoom, EngineMemory, RolloutEngine
from vrambench.memory.terms import CACHE, ELEMENT_BYTES, EXACT, MIB, Terms
from vrambench.memory.tokens import mean_lengths, sequences_per_engine
from vrambench.spec import Job, Rollout

_BLOCK_TOKENS = 16
_LARGEST_GRAPH = 512
_GRAPH_WIDTH = 4096  # the hidden size at which `graph_buffers` is stated
_RAMP_SEQUENCES = 256  # the largest measured batch; above it the sampler's cache per sequence is constant
_SAMPLER_COPIES = 3.5  # in fp32: the logits, their half-precision original, probabilities and noise
_NON_TORCH_MIB = 100  # growth outside PyTorch during profiling, which vLLM takes from its budget
_EXTENSIBLE_MARGIN_MIB = 512


class Vllm(RolloutEngine):
    title = "vLLM"
    extrapolation_error = None

    def memory(self, job: Job, beside: Terms) -> EngineMemory:
        rollout, shape, trainer, framework = job.rollout, job.model, job.trainer, behaviour_of(job)
        ways, element = rollout.tensor_parallel, ELEMENT_BYTES[rollout.dtype]
        release = release_of(job.versions.vllm)
        # From 0.34 the cache is sized from what is free after graph capture, and nothing is checked before.
        extensible = release >= (0, 34) and framework.extends_cache and rollout.kv_cache_bytes is None
        bundled = framework.bundles_engine and release < (0, 7)

        # An unmerged adapter has a slot of its own, on every linear module.
        served = trainer.lora_rank if trainer and framework.serves_adapters and not trainer.lora_merge else 0
        weights = (shape.parameters + shape.lora_parameters(served)) * element / ways / MIB
        held: Terms = [("engine_weights", weights, EXACT)]
        if shape.tied_embeddings and (release >= (0, 26) or not shape.family.vllm_reuses_embedding):
            held.append(
                ("discarded_head", shape.embedding_parameters * element / ways / MIB, "discarded_head")
            )
        captured = graph_count(rollout) * shape.layers
        graphs: Terms = [
            ("cuda_graphs", captured, "graph_overhead"),
            ("cuda_graphs", captured * shape.hidden_size / _GRAPH_WIDTH, "graph_buffers"),
        ]
        outside: Terms = [*graphs, ("engine_workspace", 1, "engine_workspace")]
        if ways > 1:
            outside.append(("engine_workspace", 1, "tensor_parallel_buffers"))

        per_token = element * (3 * shape.active_intermediate_size / ways + 4 * shape.hidden_size) / MIB
        logits = shape.vocab_size * 4 / MIB
        profiled = rollout.max_batched_tokens * per_token
        warm_up = min(rollout.max_num_seqs, rollout.max_batched_tokens) * logits
        budget = rollout.utilization * job.device.usable_mib
        shares_budget = bundled or _counts_whole_gpu(job)
        if rollout.kv_cache_bytes is not None:
            room = rollout.kv_cache_bytes / MIB
            cache: Terms = [("kv_cache", room, EXACT)]
        else:
            # The profile's peak is the forward pass or the sampler, whichever is larger.
            taken = max(profiled, _SAMPLER_COPIES * warm_up)
            free, spare = job.device.capacity_mib - prior_mib(beside) - weights, budget - weights
            if extensible:
                spare = min(spare, free - _EXTENSIBLE_MARGIN_MIB)
            elif bundled:  # the cache alone takes its share, of what is free
                spare = rollout.utilization * (free - taken) + taken
            elif shares_budget:
                spare = free - (job.device.usable_mib - budget)
            room = spare - taken - _NON_TORCH_MIB
            cache = [
                ("kv_cache", spare - (taken - profiled), EXACT),
                ("kv_cache", -profiled, "profiled_activations"),
            ]
            # The V2 model runner reports no graph memory.
            if extensible or ((0, 21) <= release < (0, 25) and not shape.family.vllm_v2_runner):
                room -= captured
                cache += [("kv_cache", -mib, constant) for _, mib, constant in graphs]

        tokens = rollout.max_model_len or shape.max_positions
        cache_bytes = shape.kv_elements_per_token(ways) * (1 if rollout.kv_cache_dtype == "fp8" else element)
        needed = math.ceil(tokens / _BLOCK_TOKENS) * _BLOCK_TOKENS * cache_bytes / MIB
        # `wake_up` takes tags from 0.8.3. The bundled copies allocate their cache only as they generate.
        in_parts = bundled or (framework.wakes_weights_first and not (0, 7) <= release < (0, 8, 3))
        sequences = sequences_per_engine(job, ways)
        return EngineMemory(
            awake=[*outside, *held, *(cache if room >= needed else [("kv_cache", needed, EXACT)])],
            generating=_generating(job, sequences, per_token, logits),
            # What vLLM allocated outside its pool is paid from its budget, and stays while it sleeps.
            asleep=[*outside, ("engine_workspace", 1, "engine_residue")],
            weights=held if in_parts else None,
            warm_up=[("sampler", warm_up, "sampler_warm_up")],
            # Validation asks for one greedy response to each prompt.
            validating=_generating(job, sequences / rollout.samples, per_token, logits),
            must_be_free_mib=budget if release >= (0, 9, 1) and not extensible else None,
            cache=CacheRoom(room, needed, tokens, budget, shares_budget),
        )


def _counts_whole_gpu(job: Job) -> bool:
    """The V1 engine did up to 0.9.0. It became the default in 0.8, at first only under CUDA."""
    release, v1 = release_of(job.versions.vllm), job.rollout.v1_engine
    return release < (0, 9, 1) and (release >= (0, 8) and job.device.vendor != "amd" if v1 is None else v1)


def graph_count(rollout: Rollout) -> int:
    """How many batch sizes are captured (`config/vllm.py`): 1, 2, 4, by 8 up to 256, then by 16."""
    if rollout.enforce_eager:
        return 0
    if rollout.graph_sizes is not None:
        return len(rollout.graph_sizes)
    top = min(2 * rollout.max_num_seqs, _LARGEST_GRAPH, rollout.max_batched_tokens)
    return min(top.bit_length(), 3) + min(top, 255) // 8 + len(range(256, top + 1, 16))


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


ENGINES.register("vllm", Vllm())
