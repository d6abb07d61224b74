"""Ordinary training logs as runs, and what each teaches: how it differs from the forecast of its job."""

import json
from collections.abc import Iterable
from dataclasses import replace
from hashlib import sha256
from pathlib import PureWindowsPath

from vrambench.catalog import registry
from vrambench.catalog.workloads import profile_of
from vrambench.fitting.equations import lacked_cache_room, why_unmodelled
from vrambench.logs import Diagnosis, Outcome, Owner
from vrambench.memory.constants import Constants, Crash, Lesson
from vrambench.memory.forecast import forecast_once
from vrambench.memory.lessons import ALLOCATED, BEYOND_CAPACITY_MIB, counter_mib, options_of, stage_needs_mib
from vrambench.memory.timeline import timeline
from vrambench.memory.uncertainty import Z_90
from vrambench.spec import Forecast, Job, Logged, ModelShape, Run, State, codec

_STEPS = "logged_steps"  # among a run's details
# Stock runs among the field records miss their counter by up to 18%, and their KV cache by 6% of the card.
_WILD_SHARE, _WILD_HALF_WIDTHS, _ALWAYS_WILD_SHARE = 0.25, 1.5, 0.45
_WILD_CACHE_SHARE = 0.1  # of the card
_MOST_EXCESS = 0.6  # of the tensors; more can hide beside a large pool, and is no error of theirs
_NEAR_CRASH_SHARE = 0.1  # of the card, above the top of the interval


def run_of_log(job: Job, logged: Logged, steps: int | None, diagnosis: Diagnosis | None = None) -> Run:
    """A log's run, without its paths or its options' values. Its id is a hash of what is kept.

    Unless it ran out of GPU memory it is unresolved, since a log does not show the peak.
    """
    job = _anonymous(job)
    run = Run("", job, State.UNRESOLVED, details={_STEPS: str(steps)} if steps else {}, logged=logged)
    if diagnosis and diagnosis.outcome is Outcome.MEMORY_FAILURE:
        others = diagnosis.other_processes
        if others and others.owner is Owner.OUTSIDE and not job.already_used_mib:
            job = replace(job, already_used_mib=others.held_mib)
        kind, stage = diagnosis.kind, diagnosis.stage
        run = replace(run, job=job, state=State.MEMORY_FAILURE, failure_kind=kind, terminal_stage=stage)
    digest = sha256(json.dumps(codec.encode(run), sort_keys=True).encode()).hexdigest()
    return replace(run, run_id=f"log-{digest[:8]}")


def why_silent(logged: Logged, diagnosis: Diagnosis) -> str | None:
    """Why a log says nothing of GPU memory."""
    if logged.max_memory_allocated_gib or logged.kv_cache_gib or logged.kv_cache_tokens:
        return None
    if diagnosis.outcome is Outcome.MEMORY_FAILURE:
        return None
    return "it prints neither max_memory_allocated nor the KV cache, and did not run out of GPU memory"


def _anonymous(job: Job) -> Job:
    def unnamed(model: ModelShape) -> ModelShape:
        name = model.name if model.name in registry.entries() else PureWindowsPath(model.name).name
        return replace(model, name=name, unmodelled=("a part of the model",) * bool(model.unmodelled))

    changes = {name: options_of(getattr(job, name)) for name in ("unmodelled", "uncounted_savings")}
    paths = ["model", "trainer.critic.model", "trainer.reference_model"]
    paths += [f"residents.{index}.model" for index in range(len(job.residents or ()))]
    return job.changed(changes | {path: unnamed(model) for path in paths if (model := job.at(path))})


def as_logged(run: Run) -> Job:
    """The job as far as its log reaches, with the step in which it crashed."""
    steps = run.details.get(_STEPS, "")
    reached = int(steps) + (run.state is State.MEMORY_FAILURE) if steps.isdecimal() else None
    return run.job.changed({"schedule.steps": reached}) if reached else run.job


def learn(runs: Iterable[Run], start: Constants) -> Constants:
    """`start`, with the lessons of those runs that are logs."""
    start = replace(start, lessons=None)
    lessons = (lesson_of(run, start)[0] for run in runs if run.logged is not None)
    return replace(start, lessons=tuple(filter(None, lessons)) or None)


def lesson_of(run: Run, start: Constants) -> tuple[Lesson | None, list[str]]:
    """What a log teaches `start`, which has no lessons yet, and sentences on what it does not."""
    job, logged = as_logged(run), run.logged or Logged()
    result, line = forecast_once(job, start, logged=True), timeline(job)
    lesson, notes = Lesson(job, logged, general=True), []
    pool, tensors = counter_mib(job, line, start) if job.trainer else (0, 0)
    wild = []
    one_engine = not any(each.serving for each in job.residents or ())  # else the cache may be another's
    if (cache := line.cache) and one_engine and (logged.kv_cache_gib or logged.kv_cache_tokens):
        token_mib = (
            cache.room_mib / cache.room_tokens if cache.room_tokens else cache.needed_mib / cache.tokens
        )
        printed = 1024 * (logged.kv_cache_gib or 0) or (logged.kv_cache_tokens or 0) * token_mib
        lesson = replace(lesson, cache_excess_mib=printed - cache.room_mib)
        if abs(printed - cache.room_mib) > _WILD_CACHE_SHARE * job.device.capacity_mib:
            wild.append(_against("KV cache", printed, max(0.0, cache.room_mib)))
    if logged.max_memory_allocated_gib and tensors:
        printed = 1024 * logged.max_memory_allocated_gib
        expected = pool + tensors + ((lesson.cache_excess_mib or 0) if pool else 0)
        half = 1024 * result.logged.interval_gib[ALLOCATED][1] - pool - tensors
        lesson = replace(lesson, excess=(printed - expected) / tensors, spread=half / Z_90 / tensors)
        usual = max(_WILD_SHARE * expected, _WILD_HALF_WIDTHS * half)
        if abs(printed - expected) > min(usual, _ALWAYS_WILD_SHARE * expected):
            wild.append(_against("allocated peak", printed, expected))
    if wild:
        lesson = Lesson(job, Logged(), general=False)
        notes.append(
            f"disagrees wildly with its forecast ({'; '.join(wild)}), so its figures are not used. A fork "
            "or a shared card does that, and so does a wrong --gpu, --model or version."
        )
    elif (lesson.excess, lesson.cache_excess_mib) != (None, None) and (why := _why_only_its_own(run, lesson)):
        lesson = replace(lesson, general=False)
        notes.append(f"corrects its own job alone: {why}.")
    if run.state is State.MEMORY_FAILURE and not lacked_cache_room(run):
        crash = _crash(run, result, start, sound=not wild and not why_unmodelled(run))
        lesson = replace(lesson, crash=crash)
        if not crash.general and crash.need_mib <= job.device.capacity_mib:
            notes.append(
                f"ran out of memory in {crash.stage.value}, which was forecast to need only "
                f"{crash.need_mib / 1024:.1f} GiB. That job, and larger ones with its model, are now "
                "forecast to fail, and no other changes. If the cause was not the job, --forget it."
            )
    if (lesson.excess, lesson.cache_excess_mib) == (None, None):
        return replace(lesson, general=False) if lesson.crash else None, notes
    return lesson, notes


def _against(figure: str, printed_mib: float, forecast_mib: float) -> str:
    return f"its {figure} is {printed_mib / 1024:.1f} GiB, against {forecast_mib / 1024:.1f}"


def _why_only_its_own(run: Run, lesson: Lesson) -> str | None:
    if lesson.excess is not None and profile_of(run.job.lengths) is None:
        return "its real lengths are unknown"
    if abs(lesson.excess or 0) > _MOST_EXCESS:
        return "the difference is too large to lie in the trainer's tensors"
    return None


def _crash(run: Run, result: Forecast, start: Constants, *, sound: bool) -> Crash:
    """Stages blur at their edges, so the fullest is blamed where it alone explains the crash."""
    capacity, needs = run.job.device.capacity_mib, stage_needs_mib(result.job, timeline(result.job), start)
    reach = max(0.0, result.interval_mib[1] - result.peak_mib) + _NEAR_CRASH_SHARE * capacity
    fullest = max(needs, key=needs.__getitem__)
    named = run.terminal_stage if run.terminal_stage and run.terminal_stage in needs else fullest
    near = [stage for stage in (named, fullest) if needs[stage] + reach > capacity + BEYOND_CAPACITY_MIB]
    if needs[fullest] > capacity:
        return Crash(fullest, needs[fullest], general=False)
    stage = next(iter(near), named)
    return Crash(stage, needs[stage], general=sound and bool(near))
