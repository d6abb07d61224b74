"""Constants adjusted to a user's few runs, with an interval that does not pretend that they are many."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from vrambench.fitting.equations import (
    Observation,
    Repeats,
    by_stack,
    crash_bound,
    equations_of,
    settings_of,
    why_unmodelled,
)
from vrambench.fitting.realised import as_it_ran, has_known_lengths
from vrambench.fitting.solve import solve
from vrambench.memory.constants import Constants, Stack
from vrambench.memory.evidence import coverage_of, extend_coverage
from vrambench.memory.forecast import forecast_once
from vrambench.spec import Forecast, Job, Run, State

MOST_FOLDS = 8
MANY_SETTINGS = 20  # for the 90th percentile of their errors to set the interval alone
_FEW_SETTINGS = 3  # with fewer, a surprise may lie in any term, however uncertain the measured job was
_USUAL_HALF_WIDTH_MIB = 400  # at a scale of 1
LEAST_SCALE = 0.5  # however well the runs agree, the next one may differ by some tens of MiB
_FIRM_NOISES_MIB = (30, 3)  # a crash that the fit would outvote is given this much weight in turn
_UNEXPECTED = 0.01  # a failure probability
_EVERYWHERE = "contexts"  # the constant that every moment has


def calibrate(runs: Iterable[Run], start: Constants, name: str = "calibrated") -> Constants:
    """`start`, with a stack for each GPU and software of the runs, fitted to its own runs alone.

    Each job that ran out of memory is then forecast to do so.
    """
    usable = [run for run in runs if run.logged is None and why_unmodelled(run) is None]
    stacks, lessons, start = dict(start.stacks), start.lessons, replace(start, lessons=None)
    for (gpu, software), own in by_stack(settings_of(map(as_it_ran, usable)), "name").items():
        jobs = {each.job for each in own}
        crashes = [run for run in usable if run.state is State.MEMORY_FAILURE and as_it_ran(run).job in jobs]
        values = _values(own, [*crashes, *map(as_it_ran, crashes)], start)
        completed = [each.job for each in own if each.peak_mib is not None]
        coverage = extend_coverage(coverage_of(own[0].job, start, start.stack(own[0].job)), completed)
        fitted = with_values(replace(start, coverage=coverage), gpu, values)
        drops = (
            forecast_once(job, start).peak_mib - forecast_once(job, fitted).peak_mib for job in completed
        )
        scale, count = _scale(own, start, fitted), sum(len(each.runs) for each in own)
        stacks[f"{gpu}: {software}"] = Stack(
            values, scale, count, software, gpu, coverage.get(gpu), round(max([0, *drops]))
        )
    return replace(start, name=name, stacks=stacks, lessons=lessons)


def calibrated_without_each(settings: Sequence[Repeats], start: Constants) -> list[tuple[Repeats, Constants]]:
    """One stack's settings, each with constants whose peaks did not see it. A single setting has none."""
    pairs = []
    for held, kept in _folds(settings):
        if kept:
            crashes = [run for setting in kept for run in setting.runs if not run.completed]
            constants = with_values(start, kept[0].job.device.name, _values(kept, crashes, start))
            pairs += [(setting, constants) for setting in held]
    return pairs


def _folds(settings: Sequence[Repeats]) -> list[tuple[list[Repeats], list[Repeats]]]:
    """Pairs of settings to leave out and to keep: one at a time, or in eight groups if they are many.

    Repeats that differ only in their lengths, or in what others held of the GPU, stay together.
    """
    groups: dict[Job, int] = {}
    folds = [(groups.setdefault(_planned(each.job), len(groups)) % MOST_FOLDS, each) for each in settings]
    return [
        ([each for own, each in folds if own == fold], [each for own, each in folds if own != fold])
        for fold in range(min(len(groups), MOST_FOLDS))
    ]


def _planned(job: Job) -> Job:
    return replace(job, lengths=replace(job.lengths, profile=None), already_used_mib=0)


def _equations(settings: Iterable[Repeats]) -> list[Observation]:
    return [equation for setting in settings for equation in equations_of(setting)]


def with_values(base: Constants, gpu: str, values: dict[str, float], scale: float = 1.0) -> Constants:
    """`base` with these constants for every job on a GPU."""
    return replace(base, stacks={gpu: Stack(values, scale)})


def _values(settings: Sequence[Repeats], crashes: Sequence[Run], base: Constants) -> dict[str, float]:
    """The robust fit would take a surprising crash for an outlier, so it is held to each in the end."""
    job = settings[0].job
    start, bounds = base.stack(job), [_blamed(run, base) for run in crashes]

    def missed(values: dict[str, float]) -> list[Run]:
        return [run for run in bounds if not _is_foreseen(run, with_values(base, job.device.name, values))]

    equations = _equations(settings)
    values = solve(equations, start.factors)
    for noise_mib in _FIRM_NOISES_MIB:
        if firm := [crash_bound(run, noise_mib) for run in missed(values)]:
            equations += firm
            values = solve(equations, start.factors)
    step_mib = 50
    while missed(values):
        values[_EVERYWHERE] += step_mib
        step_mib *= 2
    return values


def _blamed(crash: Run, base: Constants) -> Run:
    """Stage marks blur at their edges, so a crash is pinned on its stage only if nothing else explains it."""
    result = forecast_once(crash.job, base)
    surprise = result.failure_probability < _UNEXPECTED and crash.terminal_stage in result.stages
    return crash if surprise else replace(crash, terminal_stage=None)


def _is_foreseen(crash: Run, constants: Constants) -> bool:
    result = forecast_once(crash.job, constants)
    if crash.terminal_stage is None:
        return result.state is State.MEMORY_FAILURE
    return result.stages[crash.terminal_stage].peak_mib > crash.job.device.capacity_mib


def _scale(settings: Sequence[Repeats], start: Constants, fitted: Constants) -> float:
    """Wide enough for each run when it is left out of the fit, and for the errors that few runs leave."""
    gpu, before = settings[0].job.device.name, start.stack(settings[0].job)
    completed = [setting.job for setting in settings if setting.peak_mib is not None]
    count = len(set(map(_planned, completed)))
    # Inside the evidence an interval is in proportion to the scale.
    inside = replace(fitted, coverage=extend_coverage(fitted.coverage, (each.job for each in settings)))
    widest_mib = _USUAL_HALF_WIDTH_MIB if count < _FEW_SETTINGS else math.inf
    errors = []
    for held, kept in _folds(settings):
        errors += _errors(held, with_values(inside, gpu, solve(_equations(kept), before.factors)), widest_mib)
    if min(count, len(errors)) >= MANY_SETTINGS:
        return round(max(float(np.quantile(errors, 0.9)), LEAST_SCALE), 2)
    # One run puts a GPU or a version inside the evidence. The square of the scale gains what keeps a
    # measured job's interval as wide as it was, and that fades as settings are added.
    known, unit = (with_values(fitted, gpu, before.values, scale) for scale in (before.interval_scale, 1))
    squares = [
        [half_width_mib(forecast_once(job, each)) ** 2 for each in (start, known, unit)] for job in completed
    ]
    gain = max([0, *((was - now) / one for was, now, one in squares)]) / max(count, 1)
    scales = [math.sqrt(before.interval_scale**2 + gain), *_errors(settings, inside, widest_mib)]
    if errors:
        # The rank at which a new error falls below with 90% chance; with fewer than nine, the largest.
        scales.append(sorted(errors)[min(math.ceil(0.9 * (len(errors) + 1)), len(errors)) - 1])
    return round(max(scales), 2)


def half_width_mib(result: Forecast) -> float:
    """The interval's lower half, which capacity does not cut short."""
    return max(result.peak_mib - result.interval_mib[0], 1.0)


def _errors(settings: Iterable[Repeats], constants: Constants, widest_mib: float) -> list[float]:
    """In half-widths of the interval. A bound has an error only when the forecast is on its wrong side."""
    errors = []
    for setting in settings:
        job, peak_mib = setting.job, setting.peak_mib
        result = forecast_once(job, constants)
        measured_mib = job.device.capacity_mib if setting.failed or peak_mib is None else peak_mib
        error_mib = measured_mib - min(result.peak_mib, job.device.capacity_mib)
        exact = not setting.failed and has_known_lengths(job)
        if exact or (error_mib > 0 and result.state is not State.MEMORY_FAILURE):
            errors.append(abs(error_mib) / min(half_width_mib(result), widest_mib))
    return errors
