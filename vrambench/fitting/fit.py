"""Runs to constants."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from vrambench.fitting.design import Setting, observations_of, settings_of
from vrambench.fitting.solve import solve
from vrambench.memory.constants import Constants, Stack
from vrambench.memory.evidence import extend_coverage
from vrambench.memory.forecast import forecast_once
from vrambench.spec import Job, Run

_FEWEST_ERRORS = 20  # for a 90th percentile to narrow the interval
_MOST_FOLDS = 8
_LEAST_SCALE = 0.5  # however well the runs agree, the next one may differ by some tens of MiB


def fit_constants(runs: Iterable[Run], name: str = "fitted") -> Constants:
    """The round priors, adjusted to some runs. AMD's constants begin from NVIDIA's."""
    settings = settings_of(runs)
    fitted = Constants(name, {}, extend_coverage({}, _completed(settings)))
    for vendor in ("nvidia", "amd"):
        if own := [setting for setting in settings if setting.job.device.vendor == vendor]:
            models = sorted({setting.job.model for setting in own}, key=lambda model: model.parameters)
            folds = [
                [each for each in own if each.job.model in models[n::_MOST_FOLDS]] for n in range(_MOST_FOLDS)
            ]
            fitted.stacks[vendor] = _stack(own, [fold for fold in folds if 0 < len(fold) < len(own)], fitted)
    return fitted


def _completed(settings: Iterable[Setting]) -> list[Job]:
    """A failure bounds the memory from below, and is no evidence that a forecast is high enough."""
    return [setting.job for setting in settings if setting.peak_mib is not None]


def _values(settings: Iterable[Setting], start: Stack) -> dict[str, float]:
    return solve([seen for setting in settings for seen in observations_of(setting)], start.factors)


def _stack(settings: Sequence[Setting], folds: Sequence[Sequence[Setting]], base: Constants) -> Stack:
    """The fit, and the scale at which its intervals hold 90% of the peaks of each fold that is left out.

    Too few errors leave the scale as it was.
    """
    device = settings[0].job.device
    start, errors = base.stack(device), []
    for fold in folds:
        held = set(map(id, fold))
        values = _values((setting for setting in settings if id(setting) not in held), start)
        errors += _errors(fold, replace(base, stacks={device.name: Stack(values, 1.0)}))
    scale = start.interval_scale
    if len(errors) >= _FEWEST_ERRORS:
        scale = float(np.quantile(errors, 0.9))
    return Stack(
        _values(settings, start),
        round(max(scale, _LEAST_SCALE), 2),
        sum(len(setting.runs) for setting in settings),
    )


def _errors(settings: Iterable[Setting], constants: Constants) -> list[float]:
    """Each peak's error, in half-widths of its interval."""
    errors = []
    for setting in settings:
        if setting.peak_mib is not None:
            result = forecast_once(setting.job, constants)
            peak = min(result.peak_mib, setting.job.device.capacity_mib)
            errors.append(abs(setting.peak_mib - peak) / (result.peak_mib - result.interval_mib[0]))
    return errors
