"""vLLM: what it holds awake and asleep, what generating adds, and whether its cache has room.

From `v1/worker/gpu_worker.py`, `v1/worker/utils.py` and `config/vllm.py`.
"""

from collections.abc import Iterator

from vrambench.catalog.versions import release_of
from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.constants import prior_mib
from vrambench.memory.engines.base import ENGINES, CacheRoom, EngineMemory, RolloutEngine, generating_terms
from vrambench.memory.engines.paging import pages_of
from vrambench.memory.levers import Lever, divisors
from vrambench.memory.routing import engine_share, vllm_buffers_mib
from vrambench.memory.terms import CACHE, ELEMENT_BYTES, EXACT, MIB, Terms
from vrambench.memory.tokens import sequences_per_engine
from vrambench.memory.vision import profile_encoding
from vrambench.memory.weights import engine_weights_mib
from vrambench.spec import Job, Rollout

_LARGEST_GRAPH = 512
_GRAPH_WIDTH = 4096  # the hidden size at which `graph_buffers` is stated
_TRITON_COPIES = 3.7  # those, and the kernel's buffer
_GRAPH_ESTIMATE_MIB = 0.57  # for each layer of each size, as vLLM's own estimates come out
_EXTENSIBLE_MARGIN_MIB = 512


class Vllm(RolloutEngine):
    title = "vLLM"
    extrapolation_error = None

    def levers(self, job: Job) -> Iterator[Lever]:
        """A server can spread a model's experts over more GPUs than its attention."""
        yield from super().levers(job)
        tower = job.model.tower
        if (
            tower
            and (tower.long_videos or tower.video_tokens > tower.image_tokens)
            and job.rollout.video_limit != 0
        ):
            effect = "the profile needs less, but prompts with a video are refused"
            yield Lever("no videos", ({"rollout.video_limit": 0},), 1, effect, changes_training=True)
        rollout, experts = job.rollout, job.model.experts
        if experts and behaviour_of(job).engine_in_own_process:
            steps = tuple(
                {"rollout.data_parallel": copies, "rollout.expert_parallel": True}
                for copies in divisors(job.gpus // rollout.tensor_parallel)
                if copies > rollout.data_parallel and experts % (copies * rollout.tensor_parallel) == 0
            )
            yield Lever("experts in the rollout", steps, 3, "fewer engines, and more traffic in generation")

    def most_sequences(self, job: Job) -> int:
        passed = behaviour_of(job).passes_max_num_seqs
        return job.rollout.max_num_seqs if passed else _default_max_num_seqs(job)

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
        weights = engine_weights_mib(job) + shape.lora_parameters(served) * element * engine_share(job) / MIB
        held: Terms = [("engine_weights", weights, EXACT)]
        if shape.tied_embeddings and (release >= (0, 26) or not shape.family.vllm_reuses_embedding):
            held.append(
                ("discarded_head", shape.embedding_parameters * element / ways / MIB, "discarded_head")
            )
        captured = graph_count(rollout) * shape.layers / rollout.pipeline_parallel
        graphs: Terms = [
            ("cuda_graphs", captured, "graph_overhead"),
            ("cuda_graphs", captured * shape.hidden_size / _GRAPH_WIDTH, "graph_buffers"),
        ]
        outside: Terms = [*graphs, ("engine_workspace", 1, "engine_workspace")]
        if _spread(job):
            outside.append(("engine_workspace", 1, "tensor_parallel_buffers"))

        per_token = element * (3 * shape.active_intermediate_size / ways + 4 * shape.hidden_size) / MIB
        logits = shape.vocab_size * 4 / MIB
        profiled = rollout.max_batched_tokens * per_token
        warm_up = min(rollout.max_num_seqs, rollout.max_batched_tokens) * logits
        copies = profiled_copies(job)
        growth, communicators = _non_torch_mib(job)
        kept = communicators + vllm_buffers_mib(job)
        budget = rollout.utilization * job.device.usable_mib
        shares_budget = bundled or (release < (0, 9, 1) and _is_v1(job))
        if rollout.kv_cache_bytes is not None:
            room = rollout.kv_cache_bytes / MIB
            cache: Terms = [("kv_cache", room, EXACT), ("engine_workspace", kept - communicators, EXACT)]
        else:
            # The profile's peak is the forward pass or the sampler, whichever is larger.
            hidden = rollout.max_batched_tokens * shape.hidden_size * element / MIB
            context = rollout.max_model_len or shape.max_positions
            images = profile_encoding(job, context if release >= (0, 11) else rollout.max_batched_tokens)
            taken = max(profiled, hidden + copies * warm_up, images.peak) + images.kept
            free, spare = job.device.capacity_mib - prior_mib(beside) - weights, budget - weights
            if extensible:
                spare = min(spare, free - _EXTENSIBLE_MARGIN_MIB)
            elif bundled:  # the cache alone takes its share, of what is free
                spare = rollout.utilization * (free - taken) + taken
            elif shares_budget:
                spare = free - (job.device.usable_mib - budget)
            room = spare - taken - growth - kept
            cache = [
                ("engine_workspace", growth + kept, EXACT),
                ("kv_cache", room + profiled, EXACT),
                ("kv_cache", -profiled, "profiled_activations"),
            ]
            # Before 0.11 the source fits the profile's video to the batched tokens. A public start-up failed
            # as if it had the whole context's, so the room is judged by that.
            room -= max(0.0, sum(profile_encoding(job, context)) - taken)
            # The V2 model runner reports no graph memory.
            if extensible or ((0, 21) <= release < (0, 25) and not shape.family.vllm_v2_runner):
                room -= captured * _GRAPH_ESTIMATE_MIB
                cache += [("kv_cache", -mib, constant) for _, mib, constant in graphs]

        tokens = rollout.max_model_len or shape.max_positions
        pages = pages_of(job, tokens)
        needed = max(pages.sequence_mib, pages.states_mib)
        room_tokens = pages.logged_tokens(room, tokens, release)
        states = rollout.max_num_seqs if pages.states_mib > pages.sequence_mib else 0
        # `wake_up` takes tags from 0.8.3. The bundled copies allocate their cache only as they generate.
        in_parts = bundled or (framework.wakes_weights_first and not (0, 7) <= release < (0, 8, 3))
        sequences = sequences_per_engine(job, ways)
        return EngineMemory(
            awake=[*outside, *held, *(cache if room >= needed else [("kv_cache", needed, EXACT)])],
            generating=generating_terms(job, sequences, per_token, logits),
            # What vLLM allocated outside its pool is paid from its budget, and stays while it sleeps.
            asleep=[
                *outside,
                ("engine_workspace", 1, "engine_residue"),
                ("engine_workspace", kept, EXACT),
            ],
            weights=held if in_parts else None,
            warm_up=[
                ("sampler", warm_up, "sampler_warm_up"),
                (CACHE, warm_up, "warm_up_cache"),
                ("sampler", max(0.0, copies - _TRITON_COPIES) * warm_up * _is_v1(job), EXACT),
            ],
            # Validation asks for one greedy response to each prompt.
            validating=generating_terms(job, sequences / rollout.samples, per_token, logits),
            must_be_free_mib=budget if release >= (0, 9, 1) and not extensible else None,
            cache=CacheRoom(room, needed, tokens, budget, shares_budget, room_tokens, states),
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


def profiled_copies(job: Job) -> float:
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
    return kernels, 0 if not _spread(job) else 400 if release < (0, 12) else 1900


def _spread(job: Job) -> bool:
    """Whether a layer's work is shared among GPUs. A dense model's data ranks exchange nothing."""
    return job.rollout.tensor_parallel > 1 or (job.rollout.data_parallel > 1 and job.model.experts > 0)


def graph_count(rollout: Rollout) -> int:
    """How many batch sizes are captured (`config/vllm.py`): 1, 2, 4, by 8 up to 256, then by 16."""
    if rollout.enforce_eager:
        return 0
    if rollout.graph_sizes is not None:
        return len(rollout.graph_sizes)
    top = min(2 * rollout.max_num_seqs, _LARGEST_GRAPH, rollout.max_batched_tokens)
    return min(top.bit_length(), 3) + min(top, 255) // 8 + len(range(256, top + 1, 16))


ENGINES.register("vllm", Vllm())
