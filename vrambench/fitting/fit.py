"""Runs to constants."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from vrambench.fitting.design import Setting, by_stack, observations_of, settings_of
from vrambench.fitting.solve import solve
from vrambench.memory.constants import Constants, Stack
from vrambench.memory.evidence import extend_coverage
from vrambench.memory.forecast import forecast_once
from vrambench.spec import Run

_FEWEST_ERRORS = 20  # for a 90th percentile to narrow the interval
_MOST_FOLDS = 8
_LEAST_SCALE = 0.5  # however well the runs agree, the next one may differ by some tens of MiB


def fit_constants(runs: Iterable[Run], name: str = "fitted") -> Constants:
    """The round priors, adjusted for each vendor and software. Each fit begins from the nearest before it."""
    settings = settings_of(runs)
    # A failure bounds the memory from below, and is no evidence that a forecast is high enough.
    fitted = Constants(name, {}, extend_coverage({}, (s.job for s in settings if s.peak_mib is not None)))
    groups = by_stack(settings, "vendor")
    for vendor, software in sorted(groups, key=lambda key: key[0] != "nvidia"):
        key = f"{vendor}: {software}" if vendor in fitted.stacks else vendor
        stack = _stack(groups[vendor, software], fitted)
        fitted.stacks[key] = replace(stack, software=software, hardware=vendor)
    return fitted


def _values(settings: Iterable[Setting], start: Stack) -> dict[str, float]:
    return solve([seen for setting in settings for seen in observations_of(setting)], start.factors)


def _stack(settings: Sequence[Setting], base: Constants) -> Stack:
    """The fit, and the scale at which its intervals hold 90% of the peaks of each model that is left out.

    Too few errors leave the scale as it was.
    """
    job = settings[0].job
    models = sorted({setting.job.model for setting in settings}, key=lambda model: model.parameters)
    start, errors = base.stack(job), []
    for held in (models[n::_MOST_FOLDS] for n in range(_MOST_FOLDS)):
        if 0 < len(held) < len(models):
            values = _values((each for each in settings if each.job.model not in held), start)
            constants = replace(base, stacks={job.device.name: Stack(values, 1.0)})
            errors += _errors((each for each in settings if each.job.model in held), constants)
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
