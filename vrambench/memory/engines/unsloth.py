"""vLLM as Unsloth starts it: sized by Unsloth's own estimate, and serving the weights that are trained.

From `load_vllm` and `approximate_vllm_memory_usage` in `unsloth_zoo/vllm_utils.py`, 2025.2 to 2026.10.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vrambench.catalog.versions import Release, release_of
from vrambench.memory.constants import bare_context_mib
from vrambench.memory.engines.base import ENGINES, EngineMemory
from vrambench.memory.engines.vllm import Vllm, graph_count, profiled_copies
from vrambench.memory.levers import Lever, ladder, switch
from vrambench.memory.terms import EXACT, MIB, Terms
from vrambench.memory.tokens import longest_sequence
from vrambench.memory.weights import engine_quantization
from vrambench.spec import Job, Rollout

AUTOMATIC_SEQUENCES = 256
RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # of vLLM's adapter slots
OFFLOADS_FROM_TOKENS = 512  # of `max_seq_length`; from 2026.2 checkpoints stay on the GPU below it
_LEAST_CONTEXT = 256
_OF_THE_ENGINE = (
    *("utilization", "keeps_utilization", "max_model_len", "max_lora_rank"),
    *("enforce_eager", "kv_cache_dtype"),
)
_UTILIZATIONS = tuple(step / 20 for step in range(4, 19))
# By the GiB that the estimate leaves for the KV cache.
_CACHE_GIB = (2, 4, 8, 12, 16, 24, 40, 48, 80)
_EARLY_SEQUENCES = (128, 160, 192, 224, 256, 288, 320, 226, 368, 400)
_SEQUENCES = (8, 16, 32, 48, 64, 80, 96, 112, 128, 256)
_BATCHED_TOKENS = (2048, 2048, 4096, 4096, 6144, 6144, 8192, 8192, 8192, 8192)
_FEW_SEQUENCES: Release = (2025, 11, 6)
# Standby's utilization, by the GiB that the card has at least.
_CARD_GIB = (90, 40, 25, 20, 14, 10, 0)
_STANDBY_2025 = (0.925, 0.925, 0.9, 0.875, 0.85, 0.8, 0.75)
_STANDBY_OLD_VLLM = (0.9, 0.875, 0.85, 0.825, 0.8, 0.75, 0.7)
_STANDBY = (0.925, 0.925, 0.9, 0.825, 0.8, 0.775, 0.75)


class EngineLimits(NamedTuple):
    """What Unsloth passes to vLLM, and prints."""

    utilization: float
    context: int
    sequences: int
    batched_tokens: int
    cache_gib: float  # its own estimate


def before_ampere(job: Job) -> bool:
    """Whether the card lacks bfloat16."""
    return bool({"V100", "T4"}.intersection(job.device.name.replace("-", " ").split()))


def standby_utilization(job: Job) -> float:
    """Standby puts a share of its own in the place of the user's: from 2025.9 a higher one, later any."""
    rollout, release = job.rollout, release_of(job.versions.of("unsloth"))
    if not rollout.sleep or rollout.keeps_utilization or release < (2025, 9):
        return rollout.utilization
    if release < (2025, 10):
        return max(rollout.utilization, 0.9)
    new_vllm = release_of(job.versions.vllm) >= (0, 11)
    shares = _STANDBY_2025 if release < (2026, 2) else _STANDBY if new_vllm else _STANDBY_OLD_VLLM
    target = next(
        share for gib, share in zip(_CARD_GIB, shares, strict=True) if job.device.usable_mib >= gib * 1024
    )
    target *= 0.95 if new_vllm and release >= _FEW_SEQUENCES else 1
    lowers = release >= (2026, 1) or (release < _FEW_SEQUENCES and rollout.utilization <= 0.9)
    return target if lowers else max(rollout.utilization, target)


def slot_rank(job: Job) -> int:
    """The rank of the engine's adapter slot, whatever the adapter's own."""
    asked = job.rollout.max_lora_rank or job.at("trainer.lora_rank") or 1
    return next((rank for rank in RANKS if rank >= asked), asked)


def sizing(job: Job) -> EngineLimits:
    """The utilization is a share of what is free, and a context that the estimate cannot hold is cut."""
    rollout, shape, total = job.rollout, job.model, job.device.usable_mib * MIB
    release, context = release_of(job.versions.of("unsloth")), rollout.max_model_len or shape.max_positions
    hidden, inner, late = shape.hidden_size, shape.intermediate_size, release >= (2026, 10)
    keys = shape.key_size if late else max(1, hidden // shape.heads) * shape.kv_heads
    free = total - (bare_context_mib(job.device) + job.already_used_mib) * MIB
    training = 2.5 * (2 * context * (hidden + 2 * keys + 2 * inner + 2) + inner * hidden)
    budget = max(0.0, min(standby_utilization(job) * free, total - training))

    stored = engine_quantization(job)
    element = 2 if stored is None else 1.25 if stored.bits >= 8 else 0.625
    matrices = shape.layers * hidden * (2 * hidden + 2 * keys + 3 * inner)
    whole = shape.non_layer_parameters + (shape.tower.parameters if late and shape.tower else 0)
    left = budget - element * (shape.all_layer_parameters if late else matrices) - 2 * whole
    left -= 2 * shape.layers * slot_rank(job) * (9 * hidden + 2 * keys + 3 * inner)
    left = max(0.0, left - (0.15 * 1024 * MIB if release >= (2026, 2) else 0))
    fp8 = rollout.kv_cache_dtype == "fp8"
    per_token = shape.kv_elements_per_token() if late else 2 * keys * shape.layers
    held = int(0.95 * left / (max(1, per_token) * (1.25 if fp8 else 2))) // 256 * 256
    context = min(context, held or _LEAST_CONTEXT)

    row = bisect_left(_CACHE_GIB, left / MIB / 1024)
    if release >= _FEW_SEQUENCES:
        sequences, tokens = _SEQUENCES[row], _BATCHED_TOKENS[row]
    else:
        sequences, tokens = _EARLY_SEQUENCES[row], 2048 if release >= (2025, 9) else context
    if shape.tower:
        tokens = max(8192, context)
        sequences = sequences if late and release_of(job.versions.vllm) >= (0, 11) else 1
    sequences = int(sequences * (1.05 if fp8 else 1))
    if rollout.max_num_seqs != AUTOMATIC_SEQUENCES and release > (2026, 10, 1):
        sequences = rollout.max_num_seqs
    return EngineLimits(budget / total, context, sequences, max(tokens, sequences), left / MIB / 1024)


class SharedVllm(Vllm):
    """The weights are counted with the trainer. They stay in standby, which frees the KV cache alone."""

    def problems(self, job: Job) -> Iterator[str]:
        yield from super().problems(job)
        if job.trainer is None:
            yield "Unsloth has no job that only generates; use verl for that."

    def most_sequences(self, job: Job) -> int:
        return sizing(job).sequences

    def levers(self, job: Job) -> Iterator[Lever]:
        rollout, longest = job.rollout, longest_sequence(job.lengths)
        longest = max(longest, OFFLOADS_FROM_TOKENS)
        too_long = (rollout.max_model_len or job.model.max_positions) > longest
        effect = "no cost while no sequence exceeds the length caps"
        yield switch("context length", too_long, {"rollout.max_model_len": longest}, 0, effect)
        rank = job.at("trainer.lora_rank") or 0
        least = next((each for each in RANKS[1:] if each >= rank), rank)
        effect = "no cost: vLLM's adapter slot shrinks to the adapter's rank"
        yield switch("adapter slot", least < slot_rank(job), {"rollout.max_lora_rank": least}, 0.1, effect)
        now = standby_utilization(job)
        lower = [value for value in reversed(_UTILIZATIONS) if value < now - 0.001]
        yield self._utilizations(job, "lower", lower, 0.3, "a smaller KV cache; generation may be slower")
        yield from self.spending_levers(job)
        effect = "standby: vLLM gives up its KV cache for each update"
        yield switch("sleep", not rollout.sleep, {"rollout.sleep": True}, 1, effect)
        effect = "no CUDA graphs; generation is slower"
        yield switch("eager", not rollout.enforce_eager, {"rollout.enforce_eager": True}, 4, effect)
        effect = "transformers generates in vLLM's place; much slower"
        plain = {f"rollout.{name}": getattr(Rollout(), name) for name in _OF_THE_ENGINE}
        plain |= {"rollout.engine": "transformers", "rollout.sleep": False}
        yield switch("no engine", True, plain, 12, effect)

    def spending_levers(self, job: Job) -> Iterator[Lever]:
        """Standby has chosen its share already."""
        higher = [value for value in _UTILIZATIONS if value > job.rollout.utilization + 0.001]
        chosen = standby_utilization(job) != job.rollout.utilization
        effect = "a larger KV cache; generation may be faster"
        yield self._utilizations(job, "higher", [] if chosen else higher, 0.1, effect)

    def _utilizations(self, job: Job, way: str, values: list[float], effort: float, effect: str) -> Lever:
        """Those that standby leaves alone, and at which Unsloth cuts no response shorter than now."""
        overruled = standby_utilization(job.changed({"rollout.utilization": 0.01})) != 0.01
        keep = {"rollout.keeps_utilization": True} if overruled else {}
        needed = min(sizing(job).context, longest_sequence(job.lengths))
        lever = ladder(f"{way} utilization", "rollout.utilization", values, effort, effect)
        steps = (step | keep for step in lever.steps)
        return replace(lever, steps=tuple(s for s in steps if sizing(job.changed(s)).context >= needed))

    def memory(self, job: Job, beside: Terms) -> EngineMemory:
        size, shape, vllm = sizing(job), job.model, release_of(job.versions.vllm)
        # vLLM falls back to V0 for Unsloth's arguments, and on old cards for as long as it had V0.
        v1 = vllm >= ((0, 10, 2) if before_ampere(job) else (0, 9, 1))
        started = job.changed(
            {
                "rollout.max_model_len": size.context,
                "rollout.max_num_seqs": size.sequences,
                "rollout.max_batched_tokens": size.batched_tokens,
                "rollout.v1_engine": v1,
            }
        )
        # V0 captures up to the sequences, and V1 up to twice that: from 0.11.1, with and without adapters.
        sizes = graph_count(replace(started.rollout, max_num_seqs=math.ceil(size.sequences / (2 - v1))))
        slots = shape.lora_parameters(slot_rank(job)) * 2 / MIB
        # bitsandbytes unpacks the gate and up projections as one, in the profile and in the graphs' pool.
        stored = engine_quantization(job)
        unpacked = 4 * shape.intermediate_size * shape.hidden_size / MIB if stored and stored.bits < 8 else 0
        sampled = profiled_copies(started) * size.sequences * shape.vocab_size * 4 / MIB
        paid = slots + max(0.0, unpacked - sampled)
        changes = {
            "rollout.utilization": size.utilization - paid / job.device.usable_mib,
            "rollout.graph_sizes": (1,) * sizes * (2 if vllm >= (0, 11, 1) else 1),
        }
        own = super().memory(started.changed(changes), beside)
        added: Terms = [("engine_weights", slots, EXACT), ("cuda_graphs", unpacked * bool(sizes), EXACT)]
        # Only standby's memory pool holds on to the head that a tied model discards.
        head = [term for term in own.awake if term[0] == "discarded_head" and job.rollout.sleep]
        awake = [term for term in own.awake if term[0] not in ("engine_weights", "discarded_head")]
        assert own.cache
        return replace(
            own,
            awake=[*awake, *added, *head],
            asleep=[*(term for term in own.asleep if term[2] != "engine_residue"), *added, *head],
            weights=None,
            must_be_free_mib=None,  # a share of what is free is always free
            cache=replace(own.cache, budget_mib=size.utilization * job.device.usable_mib),
        )


ENGINES.register("unsloth", SharedVllm())
