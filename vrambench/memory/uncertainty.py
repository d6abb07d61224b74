"""A forecast's 90% interval and its probability of failure."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vrambench.catalog.workloads import profile_of
from vrambench.memory.behaviour import ExtrapolationError
from vrambench.memory.constants import Stack
from vrambench.memory.engines import CacheRoom
from vrambench.memory.routing import excess_load
from vrambench.memory.terms import CACHE, amounts_mib
from vrambench.memory.usage import Usage
from vrambench.spec import Job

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
_BY_LENGTH = ("logits", "saved_activations", "layer_activations", "routed_activations")
_KNOWN_LENGTH_SHARE, _TYPICAL_LENGTH_SHARE = 0.03, 0.10
_BUDGETED = (
    "kv_cache",
    "reward_kv_cache",
    "engine_weights",
    "engine_reservation",
    "driver",
    "other_processes",
    "logged_excess",
)

# Moments below these shares of the peak cannot move the interval.
_NEAR, _NEAR_BEYOND_THE_EVIDENCE = 0.8, 0.6

# In 3 of 839 completed A100 runs the peak was one transfer bucket higher than in their repeats.
_SPIKE_PROBABILITY = 0.004


class Uncertainty(NamedTuple):
    """Each moment has a spread of its own, so one below the peak may still set the top of the interval."""

    low_mib: float
    high_mib: float
    failure_probability: float


def uncertainty_of(
    job: Job,
    usages: Sequence[Usage],
    peak_mib: float,
    cache: CacheRoom | None,
    stack: Stack,
    beyond: Sequence[ExtrapolationError],
    doubt: float = 1.0,
) -> Uncertainty:
    """The moments err together, so the riskiest one gives the probability.

    `doubt` scales the errors that a user's logs have tested: those of the lengths and of the shares `beyond`.
    """
    capacity, scale = job.device.capacity_mib, stack.interval_scale
    varying = lengths_vary(job)
    least_mib = peak_mib * (_NEAR_BEYOND_THE_EVIDENCE if beyond else _NEAR)
    excess = excess_load(
        job.model.experts, job.model.experts_per_token, job.at("trainer.megatron.expert") or 1
    )
    low = high = risk = 0.0
    for moment, need, peak, counts in usages:
        if peak < least_mib and not excess:
            continue
        amounts = amounts_mib(moment.terms, stack.factors)
        need_spread = spread = spread_mib(amounts, varying, scale, beyond, doubt)
        if amounts.pop(CACHE, 0):
            need_spread = spread_mib(amounts, varying, scale, beyond, doubt)
        # Uneven routing only ever adds to the fullest GPU, so it widens the interval upwards alone.
        uneven = excess * amounts.get("routed_activations", 0)
        risk = max(risk, probability_above(need + uneven / 2, need_spread + uneven / 2 / Z_90, capacity))
        need_top = need + uneven + Z_90 * need_spread
        if counts or need_top > capacity:
            high = max(high, need_top, min(peak + Z_90 * spread, capacity))
        if counts:
            low = max(low, peak - Z_90 * spread)
    if cache:
        risk = max(risk, probability_above(cache.needed_mib, room_spread_mib(cache), cache.room_mib))
        if job.trainer and peak_mib + job.rollout.bucket_mib > capacity:
            risk = max(risk, _SPIKE_PROBABILITY)
    return Uncertainty(low, high, risk)


def lengths_vary(job: Job) -> bool:
    """Whether the fullest micro-batch is drawn from a distribution, and is not simply the worst."""
    return profile_of(job.lengths) is not None and not job.lengths.forced_response


def room_spread_mib(cache: CacheRoom) -> float:
    """The weights' share of the engine's budget is exact; what its profile takes is not."""
    return 200 + 0.01 * abs(cache.budget_mib - cache.room_mib)


def base_spread_mib(amounts: Mapping[str, float], varying: bool, doubt: float = 1.0) -> float:
    """The standard deviation inside the evidence, up to a stack's scale."""
    variance, by_length = float(_BASE_MIB**2), 0.0
    for name, mib in amounts.items():
        if name in _SHARES:
            variance += (mib * _SHARES[name]) ** 2
        elif name in _BY_LENGTH:
            by_length += mib * doubt
    return math.sqrt(
        variance + (by_length * (_TYPICAL_LENGTH_SHARE if varying else _KNOWN_LENGTH_SHARE)) ** 2
    )


def spread_mib(
    amounts: Mapping[str, float],
    varying: bool,
    scale: float,
    beyond: Sequence[ExtrapolationError],
    doubt: float = 1.0,
) -> float:
    """The standard deviation of a moment, widened for each way in which the job leaves the evidence."""
    variance = (scale * base_spread_mib(amounts, varying, doubt)) ** 2
    if beyond:
        modelled = doubt * sum(mib for name, mib in amounts.items() if name not in _BUDGETED)
        variance += sum(each.mib**2 + (each.share * modelled) ** 2 for each in beyond)
    return math.sqrt(variance)


def probability_above(mean_mib: float, spread: float, level_mib: float) -> float:
    """The chance that the true memory exceeds a level."""
    return 0.5 + 0.5 * math.tanh(_LOGISTIC * (mean_mib - level_mib) / spread / 2)
