"""What every rollout engine answers, with the answers of a serving engine as the defaults."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from vrambench.memory.behaviour import UNMEASURED, ExtrapolationError, behaviour_of
from vrambench.memory.handover import handover_levers
from vrambench.memory.levers import Lever, halvings, ladder, switch, wider
from vrambench.memory.terms import CACHE, EXACT, Moment, Terms
from vrambench.memory.tokens import longest_sequence, mean_lengths
from vrambench.memory.vision import prefill_encoding
from vrambench.registry import Registry
from vrambench.spec import Job, Stage

_UTILIZATIONS = tuple(step / 20 for step in range(1, 19))
_FEWEST_SEQUENCES = 32
_RAMP_SEQUENCES = 256  # the largest measured batch; above it the sampler's cache per sequence is constant
_SAMPLER_COPIES = 3.5  # in fp32: the logits, their half-precision original, probabilities and noise


@dataclass(frozen=True, slots=True)
class CacheRoom:
    """The KV cache that an engine's budget leaves, and what one sequence of the greatest length needs."""

    room_mib: float
    needed_mib: float
    tokens: int
    budget_mib: float
    shares_budget: bool = False  # all else on the GPU counts against it
    room_tokens: int = 0
    states: int = 0  # if more is needed for recurrent states than for that sequence, how many
    of_free_memory: bool = False  # the budget is a share of what is free, and any cache at all lets it start


@dataclass(frozen=True, slots=True)
class EngineMemory:
    """The engine's part of one GPU. A term named `engine_...` is shown under the engine's own name."""

    awake: Terms
    generating: Terms  # beside that
    asleep: Terms = field(default_factory=list)
    weights: Terms | None = None  # woken first for the weight sync; None if it wakes only whole
    warm_up: Terms = field(default_factory=list)
    validating: Terms = field(default_factory=list)
    must_be_free_mib: float | None = None  # at start-up, if it checks
    cache: CacheRoom | None = None
    unmaps_pool: bool = True  # it sleeps by unmapping its weights and cache, not by freeing them

    def start(self, resident: Terms) -> list[Moment]:
        """Its admission check and its warm-up, beside what the GPU holds already."""
        started = Moment(Stage.INITIALIZING, [*resident, *self.awake, *self.warm_up])
        if self.must_be_free_mib is None:
            return [started]
        asked = [*resident, ("engine_reservation", self.must_be_free_mib, EXACT)]
        return [Moment(Stage.INITIALIZING, asked, only_asked=True), started]


class RolloutEngine(ABC):
    """How a library generates."""

    title: str
    extrapolation_error: ExtrapolationError | None = UNMEASURED  # None: the constants were made for it
    shares_weights = False  # it generates on the trainer's own weights, so it neither sleeps nor is synced

    @abstractmethod
    def memory(self, job: Job, beside: Terms) -> EngineMemory:
        """`beside` is what the GPU holds already when the engine starts."""

    def most_sequences(self, job: Job) -> int:
        """How many it runs at once, if its cache holds them."""
        return job.rollout.max_num_seqs

    def problems(self, job: Job) -> Iterator[str]:
        """Why no machine could start this engine."""
        utilization, ways, model = job.rollout.utilization, job.rollout.tensor_parallel, job.model
        if not 0 < utilization <= 1:
            yield f"gpu_memory_utilization is {utilization:g}; it is a share, above 0 and at most 1."
        if job.gpus % ways:
            yield (
                f"tensor parallelism {ways} does not divide the number of GPUs, {job.gpus}. "
                "Lower the rollout's tensor parallel size, or give more GPUs with --gpus."
            )
        elif job.gpus % (ways * (stages := job.rollout.pipeline_parallel)):
            yield f"{stages} pipeline stages of {ways} GPU(s) do not divide the number of GPUs, {job.gpus}."
        if model.heads % ways:
            heads = f"{model.heads} attention heads of {model.name}"
            yield f"tensor parallelism {ways} does not divide the {heads}."
        if model.kv_heads % ways and ways % model.kv_heads:
            yield (
                f"tensor parallelism {ways} is neither a divisor nor a multiple of the {model.kv_heads} "
                f"key-value heads of {model.name}."
            )

    def levers(self, job: Job) -> Iterator[Lever]:
        """The engine's settings that a plan may move to make a job fit."""
        rollout, longest = job.rollout, longest_sequence(job.lengths)
        too_long = (rollout.max_model_len or job.model.max_positions) > longest
        effect = "no cost while no sequence exceeds the length caps"
        yield switch("context length", too_long, {"rollout.max_model_len": longest}, 0, effect)
        if rollout.kv_cache_bytes is None:
            lower = [value for value in reversed(_UTILIZATIONS) if value < rollout.utilization - 0.001]
            effect = "a smaller KV cache; generation may be slower"
            yield ladder("lower utilization", "rollout.utilization", lower, 0.3, effect)
        yield from self.spending_levers(job)
        fewer = halvings(rollout.max_num_seqs, _FEWEST_SEQUENCES)
        effect = "fewer sequences at once; generation may be slower"
        yield ladder("sequences at once", "rollout.max_num_seqs", fewer, 2, effect)
        ways, effect = wider(job, rollout.tensor_parallel), "fewer engines, and more traffic in generation"
        yield ladder("tensor parallelism", "rollout.tensor_parallel", ways, 2.5, effect)
        effect = "no CUDA graphs; generation is slower"
        yield switch("eager", not rollout.enforce_eager, {"rollout.enforce_eager": True}, 4, effect)
        effect = f"{self.title} sleeps and wakes at every step"
        yield switch("sleep", job.trainer and not rollout.sleep, {"rollout.sleep": True}, 1, effect)
        yield from handover_levers(job)

    def spending_levers(self, job: Job) -> Iterator[Lever]:
        """Those that turn spare memory into speed."""
        if job.rollout.kv_cache_bytes is None:
            higher = [value for value in _UTILIZATIONS if value > job.rollout.utilization + 0.001]
            effect = "a larger KV cache; generation may be faster"
            yield ladder("higher utilization", "rollout.utilization", higher, 0.1, effect)


def generating_terms(job: Job, sequences: float, mib_per_token: float, logits_mib: float) -> Terms:
    """What prefills and the sampler add in an engine that batches continuously."""
    rollout = job.rollout
    running = min(sequences, rollout.max_num_seqs)
    # Prefix caching spares the repeats of a prompt, but they are routed to several engines.
    prefilled = min(
        running * mean_lengths(job.lengths)[0] / min(rollout.samples, 2), rollout.max_batched_tokens
    )
    if rollout.multi_turn:  # a later turn prefills its observation, and whatever the cache has dropped
        prefilled = min(running * sum(mean_lengths(job.lengths)), rollout.max_batched_tokens)
    # As the batch grows, each step's logits are a little too large for the blocks that the last one freed.
    ramp = min(running, _RAMP_SEQUENCES) / _RAMP_SEQUENCES
    return [
        ("prefill_activations", prefilled * mib_per_token, "prefill_activations"),
        ("sampler", max(0.0, _SAMPLER_COPIES * running * logits_mib - prefilled * mib_per_token), EXACT),
        (CACHE, running * logits_mib * ramp, "sampler_cache"),
        *prefill_encoding(job, prefilled).beside(prefilled * mib_per_token),
    ]


ENGINES: Registry[RolloutEngine] = Registry("engine", "vrambench.memory.engines")


def engine_of(job: Job) -> RolloutEngine:
    """The job's engine, as its framework runs it."""
    return ENGINES[behaviour_of(job).engine_variant or job.rollout.engine]


def serving_engine(job: Job) -> RolloutEngine | None:
    """The engine, if it runs on the job's GPUs with weights and a cache of its own."""
    engine = engine_of(job)
    return engine if job.rollout.colocated and not engine.shares_weights else None
