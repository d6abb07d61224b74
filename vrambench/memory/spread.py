"""How far a moment's true memory may lie from its forecast."""

import math
from collections.abc import Mapping, Sequence

from vrambench.memory.evidence import Doubt
from vrambench.memory.terms import CACHE

# Errors follow a logistic distribution, whose tails are heavier than a normal one's.
_LOGISTIC = math.pi / math.sqrt(3)
Z_90 = math.log(19) / _LOGISTIC

_BASE_MIB = 100
# Which terms make a moment uncertain, as shares of their size. A stack's `interval_scale` sets the level.
_SHARES = {
    "cuda_graphs": 0.10,
    "allocator_holes": 0.05,
    "prefill_activations": 0.15,
    "sampler": 0.25,
    "sync_copies": 0.03,
    "sync_gather": 0.05,
    "gathered_weights": 0.10,
    "gradients": 0.05,
    "unsharded_gradients": 0.05,
    "optimizer_state": 0.04,
    "trainer_cache": 0.08,
    CACHE: 0.12,
}
_BY_LENGTH = ("logits", "saved_activations", "layer_activations")
_KNOWN_LENGTH_SHARE, _TYPICAL_LENGTH_SHARE = 0.03, 0.10
_BUDGETED = ("kv_cache", "vllm_weights", "vllm_reservation", "driver", "other_processes")


def base_spread_mib(amounts: Mapping[str, float], lengths_vary: bool) -> float:
    """The standard deviation inside the evidence, up to a stack's scale."""
    variance, by_length = float(_BASE_MIB**2), 0.0
    for name, mib in amounts.items():
        if name in _SHARES:
            variance += (mib * _SHARES[name]) ** 2
        elif name in _BY_LENGTH:
            by_length += mib
    return math.sqrt(
        variance + (by_length * (_TYPICAL_LENGTH_SHARE if lengths_vary else _KNOWN_LENGTH_SHARE)) ** 2
    )


def spread_mib(
    amounts: Mapping[str, float], lengths_vary: bool, scale: float, doubts: Sequence[Doubt]
) -> float:
    """The standard deviation of a moment, widened for each way in which the job leaves the evidence."""
    variance = (scale * base_spread_mib(amounts, lengths_vary)) ** 2
    if doubts:
        modelled = sum(mib for name, mib in amounts.items() if name not in _BUDGETED)
        variance += sum(doubt.mib**2 + (doubt.share * modelled) ** 2 for doubt in doubts)
    return math.sqrt(variance)


def probability_above(mean_mib: float, spread: float, level_mib: float) -> float:
    """The chance that the true memory exceeds a level."""
    return 0.5 + 0.5 * math.tanh(_LOGISTIC * (mean_mib - level_mib) / spread / 2)
