"""Timed runs to the constants of `timing`: least squares on logarithms, pulled towards where they began."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from vrambench.catalog.devices import speed_of
from vrambench.dataset.times import STEP, STUDY, TimedRun
from vrambench.memory.constants import Constants, TimeFit
from vrambench.memory.uncertainty import Z_90
from vrambench.spec import Job
from vrambench.timing.constants import ANY_GPU, PRIOR_SPREAD, SHARES, TimeConstants, fit_for, values_of
from vrambench.timing.stages import cache_room_mib, timed_stages
from vrambench.timing.step import traits_of

Vector = NDArray[np.float64]

_NOISE = 0.15  # of a stage's logarithm; beyond it an error counts linearly, since runs have outliers
_OWN_NOISE = 0.05  # likewise for a user's logs, which are of the very machines that will be asked about
_OWN_SPREAD = 0.4  # of a constant's logarithm, from one machine to the next
_CALIBRATED_SPREAD = 0.25  # of a step's logarithm, after one log: `benchmarks/step_time.py` tests it
# Fewer sources cannot show that nine in ten are covered, so they leave a median error of at least a quarter.
_ENOUGH_SOURCES, _LEAST_SPREAD = 20, 0.35
_MOST_TANGENTS, _NUDGE, _SETTLED = 8, 1e-4, 0.03
_NAMES = TimeConstants._fields
_BOUNDS = [(None, 0 if name in SHARES else None) for name in _NAMES]
_cache_mib = lru_cache(maxsize=1024)(cache_room_mib)


class _Pull(NamedTuple):
    """Where the constants' logarithms are expected, and how far they and a timer's may stray."""

    to: Vector
    spread: float
    noise: float

    def cost(self, logs: Vector, errors: Vector, weights: Vector) -> float:
        misfit = weights @ (np.hypot(1, errors / self.noise) - 1)
        return float(misfit + np.sum(((logs - self.to) / self.spread) ** 2) / 2)


def fit_times(runs: Iterable[TimedRun], start: Constants | None = None) -> Constants:
    """`start`, with time constants fitted to these runs alone. Any that it has are only a first guess."""
    start, runs = start or Constants(), list(runs)
    # A whole step holds rewards and data loading, and does not say which constant is off. It only tests them.
    if not (staged := [each for each in _settings(runs) if STEP not in each.seconds]):
        return replace(start, time=None)
    pull = _Pull(_logs(TimeConstants()), PRIOR_SPREAD, _NOISE)
    found, tangent = _solve(staged, pull, _logs(values_of(fit_for(start, ANY_GPU))))
    spread = _held_out_spread(runs, tangent, pull)
    fits = {ANY_GPU: _fit(found, spread, runs)}
    # Only the study varied one setting at a time, so only there can a card's own constants be told apart.
    for gpu, own in _by_gpu(run for run in runs if run.source.startswith(STUDY)).items():
        fits[gpu] = _fit(_solve(_settings(own), _Pull(found, _OWN_SPREAD, _NOISE), found)[0], spread, own)
    return replace(start, time=fits)


def learn_times(runs: Iterable[TimedRun], start: Constants) -> Constants:
    """`start`, with the constants of each card among a user's runs drawn to those runs."""
    fits = dict(start.time or {})
    for gpu, own in _by_gpu(runs).items():
        before = _logs(values_of(fit_for(start, gpu)))
        found = _solve(_settings(own), _Pull(before, _OWN_SPREAD, _OWN_NOISE), before)[0]
        errors = [error for run in own if (error := _step_error(run, _constants(found))) is not None]
        fits[gpu] = _fit(found, math.hypot(_CALIBRATED_SPREAD, max(map(abs, errors), default=0) / Z_90), own)
    return replace(start, time=fits or None)


def forecast_seconds(run: TimedRun, constants: Constants) -> dict[str, float]:
    """What these constants give for each of a run's timers."""
    return _seconds(run, values_of(fit_for(constants, run.job.device.name)), _cache_mib(run.job))


def _seconds(run: TimedRun, known: TimeConstants, cache_mib: float) -> dict[str, float]:
    speed = speed_of(run.job.device)
    return run.as_timed(timed_stages(run.job, speed, cache_mib, known).stages) if speed else {}


def _by_gpu(runs: Iterable[TimedRun]) -> dict[str, list[TimedRun]]:
    found = defaultdict(list)
    for run in runs:
        found[run.job.device.name].append(run)
    return found


def _settings(runs: Iterable[TimedRun]) -> list[TimedRun]:
    """Each job once, with the medians of its repeats. The whole step counts only where no stage was timed."""
    repeats: dict[tuple[str, Job], list[TimedRun]] = defaultdict(list)
    for run in runs:
        repeats[run.source, run.job].append(run)
    settings = []
    for same in repeats.values():
        names = [name for name in same[0].seconds if name != STEP] or [STEP]
        seconds = {name: median(run.seconds[name] for run in same if name in run.seconds) for name in names}
        settings.append(replace(same[0], seconds=seconds))
    return settings


def _logs(known: TimeConstants) -> Vector:
    return np.array([math.log(value) for value in known])


def _constants(logs: Vector) -> TimeConstants:
    return TimeConstants._make(np.exp(logs).tolist())


def _fit(logs: Vector, spread: float, runs: Sequence[TimedRun]) -> TimeFit:
    values = {name: float(f"{value:.3g}") for name, value in _constants(logs)._asdict().items()}
    traits = sorted({trait for run in runs for trait in traits_of(run.job)})
    return TimeFit(values, round(spread, 2), len(runs), tuple(traits))


class _Tangent(NamedTuple):
    """The errors of some settings' timers, as a linear function of the constants. All are logarithms."""

    at: Vector
    errors: Vector
    slopes: Vector
    weights: Vector
    groups: list[str]

    def best(self, pull: _Pull, without: str | None = None) -> Vector:
        """The constants that minimise `pull.cost`, were the errors linear. One group may be left out."""
        weights = self.weights * np.array([group != without for group in self.groups])

        def cost(logs: Vector) -> tuple[float, Vector]:
            errors = self.errors + self.slopes @ (logs - self.at)
            slope = weights * errors / np.hypot(pull.noise, errors) / pull.noise
            return pull.cost(logs, errors, weights), slope @ self.slopes + (logs - pull.to) / pull.spread**2

        found: Vector = minimize(cost, self.at, jac=True, method="L-BFGS-B", bounds=_BOUNDS, tol=1e-10).x
        return found


def _solve(settings: Sequence[TimedRun], pull: _Pull, guess: Vector) -> tuple[Vector, _Tangent]:
    """Gauss-Newton. In logarithms the model is nearly linear, so a few tangents are enough."""
    caches = [_cache_mib(each.job) for each in settings]
    sizes = Counter((each.source, each.job.device.name) for each in settings)

    def errors_of(index: int, known: TimeConstants) -> list[float]:
        each = settings[index]
        return [math.log(s / each.seconds[name]) for name, s in _seconds(each, known, caches[index]).items()]

    def errors_at(logs: Vector) -> list[list[float]]:
        known = _constants(logs)
        return [errors_of(index, known) for index in range(len(settings))]

    logs, errors = guess, errors_at(guess)
    owners = [each for each, own in zip(settings, errors, strict=True) for _ in own]
    # One cluster's runs share their errors, so many of them count as the square root of their number.
    weights = np.array([sizes[each.source, each.job.device.name] ** -0.5 for each in owners])
    rows = np.cumsum([0, *map(len, errors)])
    moves = np.ones((len(settings), len(_NAMES)), dtype=bool)  # most constants have no part in a given job
    for _ in range(_MOST_TANGENTS):
        flat, slopes = np.concatenate(errors), np.zeros((len(owners), len(_NAMES)))
        for column, nudge in enumerate(np.eye(len(_NAMES)) * _NUDGE):
            known = _constants(logs + nudge)
            for index in np.flatnonzero(moves[:, column]):
                change = np.subtract(errors_of(int(index), known), errors[index])
                slopes[rows[index] : rows[index + 1], column] = change / _NUDGE
                moves[index, column] = change.any()
        tangent = _Tangent(logs, flat, slopes, weights, [each.group for each in owners])
        step, cost = tangent.best(pull) - logs, pull.cost(logs, flat, weights)
        while (
            pull.cost(logs + step, np.concatenate(errors := errors_at(logs + step)), weights) > cost + _NUDGE
        ):
            step /= 2
        logs = logs + step
        if np.abs(step).max() < _SETTLED:
            break
    return logs, tangent


def _step_error(run: TimedRun, known: TimeConstants) -> float | None:
    forecast = _seconds(run, known, _cache_mib(run.job)).get(STEP)
    return math.log(forecast / run.seconds[STEP]) if forecast else None


def _held_out_spread(runs: Sequence[TimedRun], tangent: _Tangent, pull: _Pull) -> float:
    """The spread whose interval holds 90% of the steps of a group left out. Sources count alike."""
    errors: dict[str, list[float]] = defaultdict(list)
    for group in dict.fromkeys(run.group for run in runs if STEP in run.seconds):
        known = _constants(tangent.best(pull, without=group))
        for run in runs:
            if run.group == group and (error := _step_error(run, known)) is not None:
                errors[run.source].append(abs(error))
    weighed = sorted((error, 1 / len(own) / len(errors)) for own in errors.values() for error in own)
    covered = np.cumsum([weight for _, weight in weighed])
    spread = weighed[int(np.searchsorted(covered, 0.9))][0] / Z_90 if weighed else TimeFit().spread
    return spread if len(errors) >= _ENOUGH_SOURCES else max(spread, _LEAST_SPREAD)
