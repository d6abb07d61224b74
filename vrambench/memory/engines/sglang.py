"""SGLang: a pool sized from the memory that is free at launch, and what its memory saver leaves behind.

From `srt/model_executor/{model_runner,model_runner_kv_cache_mixin,cuda_graph_runner}.py` and
`srt/server_args.py`, in the releases from 0.4.4 to 0.5.12 that verl asks for.
"""

from collections.abc import Iterator

from vrambench.catalog.versions import Release, release_of
from vrambench.memory.behaviour import ExtrapolationError, behaviour_of
from vrambench.memory.constants import prior_mib
from vrambench.memory.engines.base import ENGINES, CacheRoom, EngineMemory, RolloutEngine, generating_terms
from vrambench.memory.levers import Lever, halvings, ladder, switch
from vrambench.memory.routing import engine_share
from vrambench.memory.terms import ELEMENT_BYTES, EXACT, MIB, Terms
from vrambench.memory.tokens import longest_sequence, sequences_per_engine
from vrambench.memory.weights import attention_bytes, engine_weights_mib
from vrambench.spec import Job

_GRAPH_WIDTH = 4096  # the hidden size at which `graph_buffers` is stated
_ADAPTER_SLOTS = 8  # max_loras_per_batch
_UNCHUNKED_TOKENS = 16384  # max_prefill_tokens
_AITER_SHARE, _AITER_CONTEXT = 0.85, 8192
_WORKSPACE_MIB = 512  # FlashInfer's for Qwen; others get 384
_DETERMINISTIC_MIB = 2048  # the same under deterministic inference
_PREFILL_GRAPH_MIB = 8  # what SGLang itself sets aside for each size
_STATE_SHARE = 0.9 / 1.9  # mamba_full_memory_ratio
_WINDOW_SHARE = 0.8  # swa_full_tokens_ratio, for the models whose windows get a pool of their own
_WINDOWS_APART = ("gpt_oss", "llama4", "gemma4", "mimo_v2")
_SMALLEST_CHUNK, _SMALLEST_GRAPH = 2048, 32
# No source gives these two. They are round figures from public start-up logs.
_LATE_CONTEXT_MIB = 500  # of `contexts`, what is not yet there when SGLang reads the free memory
_LOADING_MIB = 100  # what loading takes beside the weights: rotary tables and the allocator's rounding

_DECODE_SIZES = (1, 2, 4, 8, 12, *range(16, 257, 8), *range(272, 512, 16), *range(512, 4097, 32))
_SPECULATING_SIZES = (*range(1, 9), *range(10, 33, 2), *range(40, 65, 4), *range(72, 257, 8))
_SPECULATING_SIZES += (*range(272, 4097, 16),)
_PREFILL_SIZES = (*range(4, 33, 4), *range(48, 257, 16), *range(288, 513, 32), *range(576, 1025, 64))
_PREFILL_SIZES += (*range(1280, 4097, 256), *range(4608, (1 << 17) + 1, 512))
# From each release on: for cards below so many GiB, the prefill chunk, and the largest graph below and from
# tensor parallelism 4. The last row is for any larger card.
_BY_CARD: dict[Release, tuple[tuple[float, int, int, int], ...]] = {
    (0, 5, 3): (
        (20, 2048, 8, 8),
        (35, 2048, 24, 80),
        (60, 4096, 32, 160),
        (160, 8192, 256, 512),
        (0, 16384, 512, 512),
    ),
    (0, 5): ((35, 2048, 8, 80), (90, 8192, 160, 160), (160, 8192, 256, 256), (0, 16384, 512, 512)),
    (0, 4, 6): ((24.4, 2048, 8, 80), (96, 8192, 160, 160), (0, 8192, 256, 256)),
    (): ((24.4, 2048, 8, 80), (0, 8192, 160, 160)),
}


class Sglang(RolloutEngine):
    title = "SGLang"
    # Public logs end at start-up. None shows it generating beside a trainer, or what it keeps asleep.
    extrapolation_error = ExtrapolationError(900, 0.04)

    def most_sequences(self, job: Job) -> int:
        return _asked_requests(job)

    def memory(self, job: Job, beside: Terms) -> EngineMemory:
        rollout, shape, trainer, framework = job.rollout, job.model, job.trainer, behaviour_of(job)
        ways, element = rollout.tensor_parallel, ELEMENT_BYTES[rollout.dtype]
        served = trainer.lora_rank if trainer and framework.serves_adapters and not trainer.lora_merge else 0
        adapters = _ADAPTER_SLOTS * shape.lora_parameters(served, trainer.lora_targets if trainer else None)
        weights = engine_weights_mib(job) + adapters * element * engine_share(job) / MIB
        weights += _absorbed_mib(job) + _LOADING_MIB
        held: Terms = [("engine_weights", weights, EXACT)]

        held += _draft_weights(job)

        share = _static_share(job)
        budget = share * free_mib(job, beside)
        cache, state_mib, states = _pool(job, budget, weights)
        # The pool is a share of what is free, so each MiB beside it costs it that share of a MiB.
        fitted = [("kv_cache", -share * mib, constant) for _, mib, constant in beside if constant]
        fitted = fitted if cache.room_tokens != rollout.kv_cache_tokens else []
        pool = max(cache.room_mib, cache.needed_mib) + state_mib - prior_mib(fitted)
        if rollout.draft_tokens:  # the draft layer's cache holds as many tokens, outside the share
            pool += max(cache.room_mib, 0) / max(1, shape.layers - shape.recurrent_layers)

        # verl never passes a context length, so each request gets a row for all the model's positions.
        requests = min(max(cache.room_tokens * 512 // shape.max_positions, 2048), 4096, _asked_requests(job))
        if state_mib:
            requests = max(1, min(requests, states // _states_per_request(job)))
        table = (requests + 1) * (shape.max_positions + 4) * 4 / MIB

        # The experts' buffers have a row for each route, as wide as the slice of an expert that a GPU has.
        chunk, routes = prefill_tokens(job), shape.experts_per_token
        slices = 1 if rollout.expert_parallel and routes else ways * rollout.data_parallel
        width = 3 * shape.active_intermediate_size / slices + (4 + routes) * shape.hidden_size
        per_token = element * width / MIB
        light = rollout.attention_backend in ("fa3", "fa4", "triton")
        workspace = 0 if light else _DETERMINISTIC_MIB if rollout.deterministic else _WORKSPACE_MIB
        recorded = 4 * chunk * rollout.routing_replay * shape.layers * routes / MIB
        kept: Terms = [
            *_decode_graphs(job, requests),
            *([] if served else _prefill_graphs(job, chunk, per_token)),
            (
                "engine_workspace",
                _communicators_mib(job) + workspace + recorded + _dispatch_mib(job),
                EXACT,
            ),
            ("engine_workspace", 1, "engine_workspace"),
        ]
        # With data-parallel attention, each GPU's MLP and sampler see the sequences of all its ranks.
        ranks = rollout.data_parallel
        limited = job.changed({"rollout.max_num_seqs": requests * ranks, "rollout.max_batched_tokens": chunk})
        sequences, logits = sequences_per_engine(job, ways * ranks), shape.vocab_size * 4 / MIB
        logits *= rollout.draft_tokens or 1
        return EngineMemory(
            awake=[*kept, *held, ("kv_cache", pool + table, EXACT), *fitted],
            generating=generating_terms(limited, sequences, per_token, logits),
            # The saver unmaps the pool and the weights alone, and under an adapter verl keeps the weights.
            asleep=[*kept, ("engine_workspace", 1, "engine_residue"), *(held if served else [])],
            weights=None if not framework.wakes_weights_first else [] if served else held,
            validating=generating_terms(limited, sequences / rollout.samples, per_token, logits),
            cache=cache,
        )

    def problems(self, job: Job) -> Iterator[str]:
        yield from super().problems(job)
        rollout = job.rollout
        counts = {"cuda_graph_max_bs": rollout.largest_graph, "max_total_tokens": rollout.kv_cache_tokens}
        for name, value in counts.items():
            if value is not None and value < 1:
                yield f"SGLang's {name} is {value}; it must be 1 or more."

    def levers(self, job: Job) -> Iterator[Lever]:
        """It reserves nothing for `max_model_len`, and without graphs for decoding still has the others."""
        yield from (lever for lever in super().levers(job) if lever.name != "context length")
        rollout, (chunk, largest) = job.rollout, _defaults(job)
        smaller = halvings(prefill_tokens(job), _SMALLEST_CHUNK)
        effect = "prompts are read in smaller pieces; generation may be slower"
        yield ladder("prefill chunk", "rollout.prefill_chunk", smaller, 2, effect)
        captured = bool(_prefill_graphs(job, chunk, 0))
        effect = "no CUDA graphs for prefills; generation may be slower"
        yield switch("prefill graphs", captured, {"rollout.prefill_graphs": False}, 1.5, effect)
        if not rollout.enforce_eager and rollout.graph_sizes is None:
            smaller = halvings(min(rollout.largest_graph or largest, rollout.max_num_seqs), _SMALLEST_GRAPH)
            effect = "larger batches decode without CUDA graphs; generation may be slower"
            yield ladder("largest graph", "rollout.largest_graph", smaller, 3, effect)


def free_mib(job: Job, beside: Terms) -> float:
    """What SGLang finds free before it loads the weights."""
    return job.device.capacity_mib - prior_mib(beside) + _LATE_CONTEXT_MIB - _communicators_mib(job)


def prefill_tokens(job: Job) -> int:
    """The most prompt tokens in one pass."""
    chunk = job.rollout.prefill_chunk or _defaults(job)[0]
    return chunk if chunk > 0 else max(_UNCHUNKED_TOKENS, job.lengths.max_prompt)


def default_share(job: Job) -> float:
    """The `mem_fraction_static` that SGLang chooses by itself: all but a reserve, as in 0.5.12."""
    rollout, total = job.rollout, job.device.capacity_mib
    graph, ranks = rollout.largest_graph or _defaults(job)[1], rollout.data_parallel
    reserve = 512 + 1.5 * max(prefill_tokens(job), _SMALLEST_CHUNK) + 2 * graph
    reserve += 128 * rollout.tensor_parallel * ranks * rollout.pipeline_parallel
    reserve += (ranks > 1) * graph * ranks * (4.5 if graph > 300 else 3)
    reserve += sum(mib for _, mib, _ in _prefill_graphs(job, prefill_tokens(job), 0))
    reserve = max(reserve, 10240 * (total > 60 << 10)) + 4096 * bool(rollout.draft_tokens)
    return round(max(0.05, 1 - reserve / total), 3)


def _release(job: Job) -> Release:
    return release_of(job.versions.of("sglang"))


def _defaults(job: Job) -> tuple[int, int]:
    """The prefill chunk and the largest graph."""
    rows = next(rows for since, rows in _BY_CARD.items() if _release(job) >= since)
    _, chunk, narrow, wide = next((row for row in rows if job.device.capacity_mib < row[0] * 1024), rows[-1])
    return chunk, narrow if job.rollout.tensor_parallel * job.rollout.data_parallel < 4 else wide


def _static_share(job: Job) -> float:
    """`mem_fraction_static`, which SGLang lowers in some cases even where it is given."""
    if job.model.tower and _release(job) < (0, 5):
        return job.rollout.utilization * (0.95 if _release(job) < (0, 4, 5) else 0.9)
    long_context = job.model.max_positions > _AITER_CONTEXT
    cut = job.rollout.attention_backend == "aiter" and long_context and _release(job) >= (0, 5)
    return job.rollout.utilization * (_AITER_SHARE if cut else 1)


def _absorbed_mib(job: Job) -> float:
    """The latent's up projection is kept a second time, laid out for decoding (`models/deepseek_v2.py`)."""
    shape = job.model
    up = shape.kv_lora_rank * shape.heads * (shape.head_dim - shape.rope_head_dim + shape.value_head_dim)
    return up * attention_bytes(job) / job.rollout.tensor_parallel / MIB


def _draft_weights(job: Job) -> Terms:
    """One more layer, loaded once the pool is sized (`speculative/eagle_worker.py`, `models/mimo_mtp.py`).

    It builds an embedding and a head before it takes the model's. They are freed inside the memory saver's
    pool, so they are counted as staying.
    """
    shape, element = job.model, ELEMENT_BYTES[job.rollout.dtype] / job.rollout.tensor_parallel / MIB
    layer = ("engine_weights", (shape.layer_parameters + 2 * shape.hidden_size**2) * element, EXACT)
    discarded = ("discarded_head", 2 * shape.embedding_parameters * element, EXACT)
    return [layer, discarded] if job.rollout.draft_tokens else []


def _asked_requests(job: Job) -> int:
    """`max_running_requests` for one data rank."""
    rollout = job.rollout
    return (
        max(1, rollout.max_num_seqs // rollout.data_parallel)
        if behaviour_of(job).passes_max_num_seqs
        else 4096
    )


def _states_per_request(job: Job) -> int:
    """The radix cache keeps earlier states of a request. For Mamba-2 it is off until 0.5.7."""
    radix = job.rollout.prefix_caching and not (job.model.mamba_layers and _release(job) < (0, 5, 7))
    return 3 if radix else 1


def _pool(job: Job, budget: float, weights: float) -> tuple[CacheRoom, float, int]:
    """The KV cache; and the MiB and number of the recurrent states, which are taken out of the pool first."""
    rollout, shape, room = job.rollout, job.model, budget - weights
    element, kinds = ELEMENT_BYTES[rollout.dtype], shape.caches(rollout.tensor_parallel)
    state = (
        sum(kind.layers * (kind.conv_elements * element + kind.state_elements * 4) for kind in kinds) / MIB
    )
    states, verified = 0, _asked_requests(job) * rollout.draft_tokens * state  # a state for each draft token
    room -= verified
    if state and room > 0:
        least = _states_per_request(job)
        states = max(least, int(room * _STATE_SHARE / state)) if least > 1 else _asked_requests(job)
    room -= states * state
    apart = _release(job) >= (0, 5, 8) and shape.model_type.startswith(_WINDOWS_APART)
    elements = sum(
        kind.layers * kind.token_elements * (_WINDOW_SHARE if apart and kind.window else 1) for kind in kinds
    )
    token = max(1, elements) * (1 if rollout.kv_cache_dtype == "fp8" else element) / MIB
    tokens, longest = max(0, int(room / token)), longest_sequence(job.lengths)
    if rollout.kv_cache_tokens and rollout.kv_cache_tokens < tokens:
        tokens, room = rollout.kv_cache_tokens, rollout.kv_cache_tokens * token
    cache = CacheRoom(room, longest * token, longest, budget, room_tokens=tokens, of_free_memory=True)
    return cache, states * state + verified, states


def _communicators_mib(job: Job) -> float:
    """What start-up logs print: NCCL takes far more on the large cards, which have their own links."""
    ways = job.rollout.tensor_parallel * job.rollout.data_parallel
    return 0 if ways == 1 else 500 + 180 * min(ways, 8) if job.device.capacity_mib > 60 << 10 else 200


def _dispatch_mib(job: Job) -> float:
    """DeepEP's low-latency mode has a row for each expert and token (`LowLatencyLayout`, in 1.2.1).

    It keeps two buffers to send and two to receive. The graphs keep the experts' inputs, MLP and outputs.
    """
    shape = job.model
    width = (4 + 2) * shape.hidden_size + 3 * shape.expert_intermediate_size
    return 2 * width * shape.experts * job.rollout.dispatch_tokens / MIB


def _decode_graphs(job: Job, requests: int) -> Terms:
    """One graph for each batch size. Before 0.5 each kept its own logits, and not a view of one buffer."""
    rollout, shape, old = job.rollout, job.model, _release(job) < (0, 5)
    if rollout.enforce_eager:
        return []
    drafts = rollout.draft_tokens
    wanted = rollout.graph_sizes or (_SPECULATING_SIZES if drafts else _DECODE_SIZES)
    top = min(requests, max(wanted) if rollout.graph_sizes else rollout.largest_graph or _defaults(job)[1])
    sizes = {size for size in wanted if size < top and not (size == 12 and old)} | {top}
    # Verifying drafts and extending the draft layer each have logits for every draft token.
    logits = (sum(sizes) if old else top) * (2 * drafts or 1) * shape.vocab_size * 4
    indices = top * shape.max_positions * (8 if rollout.attention_backend == "triton" else 4)
    # What SGLang itself sets aside for data-parallel attention.
    gathered = (rollout.data_parallel > 1) * top * rollout.data_parallel * (4.5 if top > 300 else 3)
    captured = len(sizes) * (shape.layers + drafts)
    return [
        ("cuda_graphs", captured, "graph_overhead"),
        ("cuda_graphs", captured * shape.hidden_size / _GRAPH_WIDTH, "graph_buffers"),
        ("cuda_graphs", (logits + indices) / MIB + gathered, EXACT),
    ]


def _prefill_graphs(job: Job, chunk: int, mib_per_token: float) -> Terms:
    """Piecewise graphs, whatever `disable_cuda_graph` says. Their pool keeps a prefill's activations."""
    rollout = job.rollout
    off = (rollout.prefill_chunk or 0) < 0 or rollout.data_parallel > 1 or job.device.vendor == "amd"
    if _release(job) < (0, 5, 10) or not rollout.prefill_graphs or off or job.model.tower:
        return []
    top = 2048 if job.model.kv_lora_rank else chunk
    sizes = sum(size <= top for size in _PREFILL_SIZES)
    overhead = 1536 if job.model.kv_lora_rank else sizes * _PREFILL_GRAPH_MIB
    return [("cuda_graphs", overhead + top * mib_per_token, EXACT)]


ENGINES.register("sglang", Sglang())
