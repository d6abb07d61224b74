"""What other people's logs add to the constants: how far they reach, how wide the errors are there, and how
much the allocator's cache grows. They show PyTorch's counters and not NVML's, so they move no peak."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from vrambench.dataset.field import ALLOCATED, RESERVED, FieldRecord
from vrambench.dataset.field_jobs import job_of
from vrambench.memory.constants import Constants, FieldFit
from vrambench.memory.evidence import describe_run, extend_coverage
from vrambench.memory.forecast import forecast_once
from vrambench.memory.step import segments_expand
from vrambench.spec import Job, Logged

_ERROR_SHARES = [step / 200 for step in range(4, 61)]
_GROWTHS = [step / 20 for step in range(21)]
_COVERED = 0.9
_ENOUGH_SOURCES = 9  # fewer cannot show that nine in ten are covered, so they only ever widen the prior

Pair = tuple[FieldRecord, Job]


def fit_to_field(records: Iterable[FieldRecord], start: Constants) -> Constants:
    """`start`, with what the stock runs on known cards show. Each source counts once, however many it has."""
    usable = (each for each in records if each.stock and each.card_known and "suspect" not in each.flags)
    pairs = [(record, job) for record in usable if (job := job_of(record)) and job.trainer]
    peaks = [(record, job) for record, job in pairs if ALLOCATED in record.measured]
    fit = FieldFit(
        coverage=extend_coverage({}, (job for record, job in peaks if record.ran)),
        runs=tuple(describe_run(job, record.url, record.outcome) for record, job in pairs if record.url),
    )
    if not peaks:
        return replace(start, logs=fit)

    def over_sources(trial: FieldFit, among: Sequence[Pair], score: Callable[..., float]) -> float:
        scores, constants = defaultdict(list), replace(start, logs=trial)
        for record, job in among:
            scores[record.source].append(score(record, forecast_once(job, constants, logged=True).logged))
        return fmean(map(fmean, scores.values()))

    def covers(share: float) -> bool:
        return over_sources(replace(fit, error_share=share), peaks, _is_covered) >= _COVERED

    least = fit.error_share if len({record.source for record, _ in peaks}) < _ENOUGH_SOURCES else 0
    shares = (share for share in _ERROR_SHARES if share >= least)
    fit = replace(fit, error_share=next(filter(covers, shares), _ERROR_SHARES[-1]))

    def growth(expandable: bool) -> float:
        among = [
            pair for pair in peaks if RESERVED in pair[0].measured and segments_expand(pair[1]) == expandable
        ]
        trials = (replace(fit, cache_growth=each, expandable_cache_growth=each) for each in _GROWTHS)
        best = min(trials, key=lambda trial: over_sources(trial, among, _cache_error)) if among else fit
        return best.cache_growth

    return replace(start, logs=replace(fit, cache_growth=growth(False), expandable_cache_growth=growth(True)))


def _is_covered(record: FieldRecord, logged: Logged) -> bool:
    low, high = logged.interval_gib[ALLOCATED]
    return low <= record.measured[ALLOCATED] <= high


def _cache_error(record: FieldRecord, logged: Logged) -> float:
    """Of what is reserved beyond the allocated peak, as a share of the reserved peak."""
    cached = (logged.max_memory_reserved_gib or 0) - (logged.max_memory_allocated_gib or 0)
    return abs(cached - record.measured[RESERVED] + record.measured[ALLOCATED]) / record.measured[RESERVED]
