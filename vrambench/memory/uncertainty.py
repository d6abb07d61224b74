"""A forecast's 90% interval and its probability of failure."""

from collections.abc import Sequence
from typing import NamedTuple

from vrambench.catalog.workloads import profile_of
from vrambench.memory.constants import Stack
from vrambench.memory.engine import Engine
from vrambench.memory.evidence import Doubt
from vrambench.memory.loads import Load
from vrambench.memory.spread import Z_90, probability_above, spread_mib
from vrambench.memory.terms import CACHE, amounts_mib
from vrambench.spec import Job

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
    loads: Sequence[Load],
    peak_mib: float,
    engine: Engine | None,
    stack: Stack,
    doubts: Sequence[Doubt],
) -> Uncertainty:
    """The moments err together, so the riskiest one gives the probability."""
    capacity, scale = job.device.capacity_mib, stack.interval_scale
    lengths_vary = profile_of(job.lengths) is not None and not job.lengths.forced_response
    least_mib = peak_mib * (_NEAR_BEYOND_THE_EVIDENCE if doubts else _NEAR)
    low = high = risk = 0.0
    for moment, need, peak, counts in loads:
        if peak < least_mib:
            continue
        amounts = amounts_mib(moment.terms, stack.factors)
        need_spread = spread = spread_mib(amounts, lengths_vary, scale, doubts)
        if amounts.pop(CACHE, 0):
            need_spread = spread_mib(amounts, lengths_vary, scale, doubts)
        risk = max(risk, probability_above(need, need_spread, capacity))
        need_top = need + Z_90 * need_spread
        if counts or need_top > capacity:
            high = max(high, need_top, min(peak + Z_90 * spread, capacity))
        if counts:
            low = max(low, peak - Z_90 * spread)
    if engine:
        # The weights' share of vLLM's budget is exact; what its profile takes is not.
        room_spread = 200 + 0.01 * abs(engine.budget_mib - engine.cache_room_mib)
        risk = max(risk, probability_above(engine.context_cache_mib, room_spread, engine.cache_room_mib))
        if job.trainer and peak_mib + job.rollout.bucket_mib > capacity:
            risk = max(risk, _SPIKE_PROBABILITY)
    return Uncertainty(low, high, risk)
