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
_TRITON_COPIES = 3.7  # those, and the kernel's buffer
_GRAPH_ESTIMATE_MIB = 0.57  # for each layer of each size, as vLLM's own estimates come out
_EXTENSIBLE_MARGIN_MIB = 512


class Vllm(RolloutEngine):
    title = "vLLM"
    extrapolation_error = None

    def memory(self, job: Job, beside: Terms) -> EngineMemory:
        if not behaviour_of(job).passes_max_num_seqs:
            job = job.changed({"rollout.max_num_seqs": _default_max_num_seqs(job)})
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
        copies = _profiled_copies(job)
        growth, communicators = _non_torch_mib(job)
        budget = rollout.utilization * job.device.usable_mib
        shares_budget = bundled or (release < (0, 9, 1) and _is_v1(job))
        if rollout.kv_cache_bytes is not None:
            room = rollout.kv_cache_bytes / MIB
            cache: Terms = [("kv_cache", room, EXACT)]
        else:
            # The profile's peak is the forward pass or the sampler, whichever is larger.
            hidden = rollout.max_batched_tokens * shape.hidden_size * element / MIB
            taken = max(profiled, hidden + copies * warm_up)
            free, spare = job.device.capacity_mib - prior_mib(beside) - weights, budget - weights
            if extensible:
                spare = min(spare, free - _EXTENSIBLE_MARGIN_MIB)
            elif bundled:  # the cache alone takes its share, of what is free
                spare = rollout.utilization * (free - taken) + taken
            elif shares_budget:
                spare = free - (job.device.usable_mib - budget)
            room = spare - taken - growth - communicators
            cache = [
                ("engine_workspace", growth + communicators, EXACT),
                ("kv_cache", room + profiled, EXACT),
                ("kv_cache", -profiled, "profiled_activations"),
            ]
            # The V2 model runner reports no graph memory.
            if extensible or ((0, 21) <= release < (0, 25) and not shape.family.vllm_v2_runner):
                room -= captured * _GRAPH_ESTIMATE_MIB
                cache += [("kv_cache", -mib, constant) for _, mib, constant in graphs]

        tokens = rollout.max_model_len or shape.max_positions
        cache_bytes = shape.kv_elements_per_token(ways) * (1 if rollout.kv_cache_dtype == "fp8" else element)
        needed = math.ceil(tokens / _BLOCK_TOKENS) * _BLOCK_TOKENS * cache_bytes / MIB
        room_tokens = max(0, int(room * MIB / cache_bytes) // _BLOCK_TOKENS * _BLOCK_TOKENS)
        # `wake_up` takes tags from 0.8.3. The bundled copies allocate their cache only as they generate.
        in_parts = bundled or (framework.wakes_weights_first and not (0, 7) <= release < (0, 8, 3))
        sequences = sequences_per_engine(job, ways)
        return EngineMemory(
            awake=[*outside, *held, *(cache if room >= needed else [("kv_cache", needed, EXACT)])],
            generating=_generating(job, sequences, per_token, logits),
            # What vLLM allocated outside its pool is paid from its budget, and stays while it sleeps.
            asleep=[
                *outside,
                ("engine_workspace", 1, "engine_residue"),
                ("engine_workspace", communicators, EXACT),
            ],
            weights=held if in_parts else None,
            warm_up=[
                ("sampler", warm_up, "sampler_warm_up"),
                (CACHE, warm_up, "warm_up_cache"),
                ("sampler", max(0.0, copies - _TRITON_COPIES) * warm_up * _is_v1(job), EXACT),
            ],
            # Validation asks for one greedy response to each prompt.
            validating=_generating(job, sequences / rollout.samples, per_token, logits),
            must_be_free_mib=budget if release >= (0, 9, 1) and not extensible else None,
            cache=CacheRoom(room, needed, tokens, budget, shares_budget, room_tokens),
            unmaps_pool=not bundled,
        )


def _is_v1(job: Job) -> bool:
    """The V1 engine became the default in 0.8, and under ROCm in 0.9. Up to 0.9.0 it counts the whole GPU."""
    since = (0, 9, 1) if job.device.vendor == "amd" else (0, 8)
    return release_of(job.versions.vllm) >= since if job.rollout.v1_engine is None else job.rollout.v1_engine


def _default_max_num_seqs(job: Job) -> int:
    """From `engine/arg_utils.py`. The V1 engine took 1,024 on every card at first, then on large ones."""
    release, device = release_of(job.versions.vllm), job.device
    large = device.usable_mib >= 70 << 10 and (release < (0, 9, 1) or "A100" not in device.name)
    return 1024 if _is_v1(job) and (large or release < (0, 8, 3)) else 256


def _profiled_copies(job: Job) -> float:
    """Copies of the fp32 logits as the profile samples with top-k and top-p.

    Triton's kernel came in 0.17. Before it the logits are sorted, which adds the sorted ones, their int64
    indices and the sort's own copies. Up to 0.10.1 the V1 engine used FlashInfer's kernel where that was
    installed, as it is taken to be: that leaves the larger cache, and so the higher peak.
    """
    release = release_of(job.versions.vllm)
    return _TRITON_COPIES if release >= (0, 17) else 2.5 if release < (0, 10, 2) and _is_v1(job) else 9.6


def _non_torch_mib(job: Job) -> tuple[float, float]:
    """What grows outside PyTorch as vLLM profiles, and is paid from its budget: kernels, and communicators.

    No source gives these. They are what start-up logs on NVIDIA print for 0.8, 0.11 and 0.19; a release in
    between gets the later figure.
    """
    release = release_of(job.versions.vllm)
    kernels = 50 if not _is_v1(job) else 135 if release < (0, 18) else 255
    return kernels, 0 if job.rollout.tensor_parallel == 1 else 400 if release < (0, 12) else 1900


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
