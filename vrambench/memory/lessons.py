"""What a user's own training logs change in a forecast.

A log shows PyTorch's counter, of one rank or as a mean over ranks, and no context or communicator. So it
corrects `logged` either way, but it can only raise the peak and only lower the room for the KV cache.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from vrambench.catalog.workloads import profile_of
from vrambench.memory.constants import Constants, Lesson, software_of
from vrambench.memory.evidence import extend_coverage
from vrambench.memory.logged import allocated_mib, allocated_moments
from vrambench.memory.terms import EXACT, Moment, Terms, amounts_mib
from vrambench.memory.timeline import Timeline, timeline
from vrambench.memory.usage import usages_of
from vrambench.spec import Job, Logged, Stage

ALLOCATED, KV_CACHE = "max_memory_allocated_gib", "kv_cache_gib"
BEYOND_CAPACITY_MIB = 200  # a crash needed at least the GPU; this keeps its verdict clear of rounding
_EXCESS = "logged_excess"
_POOL = ("engine_weights", "discarded_head", "kv_cache")
_ALIKE = 0.005  # forecasts this near are of one job, however it was written down
_REPEAT = 0.02  # how far the counter may differ when a logged job runs again
# Judgements, which benchmarks/learning.py tests: half of the variance of a counter's error is common to a
# stack's jobs, and the shipped spread weighs as much as four logs.
_COMMON, _PRIOR_LOGS, _LEAST_WIDTH = 0.5, 4, 0.5


def counter_mib(job: Job, line: Timeline, constants: Constants) -> tuple[float, float]:
    """The counter's two parts: the engine's pool, and the tensors beside it."""
    amounts = allocated_mib(job, line, constants.stack(job).factors)
    pool = sum(amounts.get(name, 0) for name in _POOL)
    return pool, sum(amounts.values()) - pool


def stage_needs_mib(job: Job, line: Timeline, constants: Constants) -> dict[Stage, float]:
    """What each stage cannot do without."""
    needs: dict[Stage, float] = {}
    for usage in usages_of(line.moments, constants.stack(job).factors, job.device.capacity_mib):
        needs[usage.moment.stage] = max(usage.need_mib, needs.get(usage.moment.stage, 0))
    return needs


def with_lessons(job: Job, line: Timeline, constants: Constants) -> Timeline:
    """The timeline, raised by what logs showed beyond their forecasts. Other versions are raised too."""
    if not constants.lessons:
        return line
    kin = [each for each in constants.lessons if _libraries(each.job) == _libraries(job)]
    general = _general(job, kin)
    # The same model is raised in full, or a job just larger than a logged one would be forecast lower.
    own = [each.excess or 0 for each in general if _setup(each.job) == _setup(job)]
    share, cache_mib = max([0, _shift(general), *own]), _cache_excess_mib(job, general)
    factors, crashes = constants.stack(job).factors, _crash_excess_mib(job, line, kin, constants)

    def raised(moment: Moment) -> Moment:
        counted = allocated_moments(job, replace(line, moments=[moment])) if job.trainer else ()
        held: Terms = [term for each in counted for term in each.terms if term[0] not in _POOL]
        extra = share * sum(mib * factors[constant] for _, mib, constant in held)
        extra += max(0.0, cache_mib) * any(term[0] == "kv_cache" for term in moment.terms)
        extra = max(extra, crashes.get(moment.stage, 0))
        return moment._replace(terms=[(_EXCESS, extra, EXACT), *moment.terms]) if extra else moment

    engine = line.engine
    if engine and engine.cache and cache_mib < 0:
        engine = replace(engine, cache=replace(engine.cache, room_mib=engine.cache.room_mib + cache_mib))
    return replace(line, moments=[raised(moment) for moment in line.moments], engine=engine)


def tensor_doubt(job: Job, constants: Constants) -> float:
    """What the logs leave of the spread of the trainer's tensors, as a factor."""
    return _width(job, _general(job, _of_stack(job, constants))) if constants.lessons else 1.0


def logged_with_lessons(job: Job, line: Timeline, constants: Constants, plain: Logged) -> Logged:
    """`plain` is the forecast of `line`, before any lesson. A job that was logged gets its log's figures."""
    lessons = _of_stack(job, constants)
    general, own = _general(job, lessons), _own_log(job, lessons, constants)
    if not (general or own):
        return plain
    logged, intervals = plain, dict(plain.interval_gib)
    cache_mib = _cache_excess_mib(job, [own] if own and own.cache_excess_mib is not None else general)
    if cache_mib and (cache := line.cache):
        room = max(0.0, cache.room_mib + cache_mib)
        tokens = cache.room_tokens / cache.room_mib if cache.room_tokens else cache.tokens / cache.needed_mib
        logged = replace(logged, kv_cache_gib=room / 1024, kv_cache_tokens=round(room * tokens))
        intervals[KV_CACHE] = tuple(max(0.0, end + cache_mib / 1024) for end in intervals[KV_CACHE])
    if (before := plain.max_memory_allocated_gib) is not None:
        pool, tensors = counter_mib(job, line, constants)
        share = own.excess if own and own.excess is not None else _shift(general)
        allocated = before + (share * tensors + (cache_mib if pool else 0)) / 1024
        half = (intervals[ALLOCATED][1] - before) * _width(job, general)
        low, high = max(0.0, allocated - half), allocated + half
        reserved = (plain.max_memory_reserved_gib or 0) + (allocated - before)
        if own and (printed := own.logged.max_memory_allocated_gib) and _may_have_its_lengths(job, own):
            # Other data, or more steps than were logged, may take the job as high as it was forecast.
            exact = all(job.at(path) == own.job.at(path) for path in ("trainer", "lengths", "schedule.steps"))
            low, high = printed * (1 - _REPEAT), max(printed * (1 + _REPEAT), 0 if exact else high)
            allocated, reserved = (
                printed,
                own.logged.max_memory_reserved_gib or reserved + printed - allocated,
            )
        intervals[ALLOCATED] = low, high
        logged = replace(
            logged, max_memory_allocated_gib=allocated, max_memory_reserved_gib=max(allocated, reserved)
        )
    return replace(logged, interval_gib=intervals)


def _libraries(job: Job) -> tuple[str, str, str]:
    return job.device.name, job.framework, job.rollout.engine


def _setup(job: Job) -> tuple[str, int, int]:
    return job.model.model_type, job.model.parameters, job.gpus


def _caps(job: Job) -> tuple[int, int]:
    return job.lengths.max_prompt, job.lengths.max_response


def _of_stack(job: Job, constants: Constants) -> list[Lesson]:
    return [
        each
        for each in constants.lessons or ()
        if each.job.device.name == job.device.name and software_of(each.job) == software_of(job)
    ]


def options_of(parts: Iterable[str]) -> tuple[str, ...]:
    """The options that sentences like `option=value: why` are about. A value may be a path or a secret."""
    return tuple(dict.fromkeys(part.partition(": ")[0].partition("=")[0] for part in parts))


def _left_out(job: Job) -> set[str]:
    model = [job.model.model_type] if job.model.unmodelled else []
    return {*options_of([*job.unmodelled, *job.uncounted_savings]), *model}


def _general(job: Job, lessons: Sequence[Lesson]) -> list[Lesson]:
    """A log of a job with a part that is not modelled says nothing of jobs without that part."""
    return [each for each in lessons if each.general and _left_out(each.job) <= _left_out(job)]


def _distinct(lessons: Sequence[Lesson]) -> list[tuple[float, float]]:
    """The excess and its spread for each job. Its repeats are one test of the forecast, at their highest."""
    found: dict[Job, tuple[float, float]] = {}
    for each in lessons:
        if each.excess is not None:
            planned = each.job.changed({"lengths.profile": None, "schedule.steps": None})
            found[planned] = max((each.excess, each.spread), found.get(planned, (-math.inf, 0)))
    return list(found.values())


def _shift(lessons: Sequence[Lesson]) -> float:
    """The part of the logs' excess that another job is expected to share."""
    found = _distinct(lessons)
    return sum(excess for excess, _ in found) / (len(found) + (1 - _COMMON) / _COMMON)


def _width(job: Job, lessons: Sequence[Lesson]) -> float:
    """What is left of a spread: the job's own part, as the logs' scatter shows it, and doubt of the shift.

    For a job with a feature that no log had, many logs are worth no more than one; and none, if that
    feature is not modelled.
    """
    found = _distinct(lessons)
    if not found or set(options_of(job.unmodelled)).difference(*(each.job.unmodelled for each in lessons)):
        return 1.0

    def left(count: int) -> float:
        return (1 - _COMMON) * (1 + 1 / (count + (1 - _COMMON) / _COMMON))

    centre = fmean(excess for excess, _ in found)
    scatter = sum(((excess - centre) / spread) ** 2 for excess, spread in found) / (1 - _COMMON)
    variance = left(len(found)) * (_PRIOR_LOGS + scatter) / (_PRIOR_LOGS + len(found) - 1)
    if variance < left(1):
        seen = extend_coverage({}, (each.job for each in lessons))
        if extend_coverage(seen, [job])[job.device.name].traits != seen[job.device.name].traits:
            variance = left(1)
    return max(math.sqrt(variance), _LEAST_WIDTH)


def _cache_excess_mib(job: Job, lessons: Sequence[Lesson]) -> float:
    """From engines of the same width, since communicators decide it; from the same model's, if it has any."""
    printed = [
        each
        for each in lessons
        if each.cache_excess_mib is not None
        and each.job.rollout.tensor_parallel == job.rollout.tensor_parallel
        and job.rollout.kv_cache_bytes is None
    ]
    nearest = [each for each in printed if _setup(each.job) == _setup(job)] or printed
    return fmean([each.cache_excess_mib or 0 for each in nearest] or [0])


def _may_have_its_lengths(job: Job, lesson: Lesson) -> bool:
    return profile_of(job.lengths) in (None, profile_of(lesson.job.lengths))


def _own_log(job: Job, lessons: Sequence[Lesson], constants: Constants) -> Lesson | None:
    """A script and its log spell a job differently, so it is known by its forecast at the log's lengths."""

    def summary(each: Job) -> tuple[float, float, float]:
        moments, factors = allocated_moments(each, timeline(each)), constants.stack(each).factors
        totals = [sum(amounts_mib(moment.terms, factors).values()) for moment in moments]
        return max(totals), fmean(totals), each.rollout.utilization

    def is_own(lesson: Lesson) -> bool:
        if not job.trainer or (_setup(lesson.job), _caps(lesson.job)) != (_setup(job), _caps(job)):
            return False
        trial = replace(job, lengths=lesson.job.lengths, schedule=lesson.job.schedule)
        pairs = zip(summary(trial), summary(lesson.job), strict=True)
        return all(math.isclose(*pair, rel_tol=_ALIKE) for pair in pairs)

    def nearness(lesson: Lesson) -> tuple[bool, bool, float]:
        same = lesson.job.lengths == job.lengths, lesson.job.trainer == job.trainer
        return *same, lesson.logged.max_memory_allocated_gib or 0

    printed = (each for each in lessons if (each.excess, each.cache_excess_mib) != (None, None))
    return next(filter(is_own, sorted(printed, key=nearness, reverse=True)), None)


def _crash_excess_mib(
    job: Job, line: Timeline, lessons: Sequence[Lesson], constants: Constants
) -> dict[Stage, float]:
    """A job that needs no less than one that crashed, with that model on as many GPUs, crashes too.

    A crash that the forecast nearly foresaw also raises that stage of other jobs, in proportion.
    """
    crashes = [(each, each.crash) for each in lessons if each.crash]
    needs = stage_needs_mib(job, line, constants) if crashes else {}
    level_mib, excess = job.device.capacity_mib + BEYOND_CAPACITY_MIB, dict.fromkeys(needs, 0.0)
    for lesson, crash in crashes:
        if (need := needs.get(crash.stage)) is None:
            continue
        extra = crash.general * (level_mib - crash.need_mib) * min(1.0, need / crash.need_mib)
        if _setup(lesson.job) == _setup(job):
            compared = need
            if _caps(lesson.job) == _caps(job):  # it may have died before it printed its lengths
                trial = (
                    replace(job, lengths=lesson.job.lengths) if not profile_of(lesson.job.lengths) else job
                )
                trial = trial.changed({"schedule.steps": lesson.job.schedule.steps})
                compared = max(need, stage_needs_mib(trial, timeline(trial), constants).get(crash.stage, 0))
            if compared >= crash.need_mib * (1 - _ALIKE):
                extra = max(extra, level_mib - need)
        excess[crash.stage] = max(excess[crash.stage], extra)
    return excess
