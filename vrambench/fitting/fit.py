"""Runs to constants."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from vrambench.fitting.design import Setting, observations_of, settings_of
from vrambench.fitting.solve import solve
from vrambench.memory.constants import Constants, Stack
from vrambench.memory.evidence import extend_coverage
from vrambench.memory.forecast import forecast_once
from vrambench.spec import Run, State

_FEWEST_ERRORS = 20  # for a 90th percentile
_MOST_FOLDS = 8


def fit_constants(runs: Iterable[Run], start: Constants | None = None, name: str = "fitted") -> Constants:
    """Adjust `start`, or the round priors, to some runs. Another vendor's constants begin from NVIDIA's."""
    settings = settings_of(runs)
    start = start or Constants()
    coverage = extend_coverage(start.coverage, (setting.job for setting in settings))
    fitted = Constants(name, dict(start.stacks), coverage)
    for vendor in ("nvidia", "amd"):
        if own := [setting for setting in settings if setting.job.device.vendor == vendor]:
            before = fitted.stack(own[0].job.device)
            counted = sum(len(setting.runs) for setting in own) + (
                before.runs if vendor in start.stacks else 0
            )
            scale = _interval_scale(own, before, fitted)
            fitted.stacks[vendor] = Stack(_values(own, before), scale, counted)
    return fitted


def _values(settings: Sequence[Setting], start: Stack) -> dict[str, float]:
    return solve([seen for setting in settings for seen in observations_of(setting)], start.factors)


def _interval_scale(settings: Sequence[Setting], start: Stack, fitted: Constants) -> float:
    """The scale at which 90% intervals hold 90% of the runs of a model that the fit did not see."""
    models = sorted({setting.job.model for setting in settings}, key=lambda model: model.parameters)
    errors: list[float] = []
    for fold in range(min(len(models), _MOST_FOLDS) if len(models) > 1 else 0):
        held = models[fold::_MOST_FOLDS]
        stack = Stack(_values([setting for setting in settings if setting.job.model not in held], start), 1.0)
        blind = replace(fitted, stacks={settings[0].job.device.vendor: stack})
        for setting in settings:
            if setting.job.model in held and setting.peak_mib is not None:
                result = forecast_once(setting.job, blind)
                if result.state is not State.MEMORY_FAILURE:
                    half_width = result.peak_mib - result.interval_mib[0]
                    errors.append(abs(setting.peak_mib - result.peak_mib) / half_width)
    if len(errors) < _FEWEST_ERRORS:
        return start.interval_scale
    return round(float(np.quantile(errors, 0.9)), 2)
