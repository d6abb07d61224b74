"""A data set's runs to constants; the shipped ones are those of the bundled release."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from vrambench.dataset.field import load_field
from vrambench.dataset.load import load_dataset
from vrambench.dataset.times import timed_runs
from vrambench.errors import InputError
from vrambench.files.locations import bundled
from vrambench.files.schema import read_json
from vrambench.fitting.calibration import LEAST_SCALE, MANY_SETTINGS, MOST_FOLDS, half_width_mib, with_values
from vrambench.fitting.equations import (
    Repeats,
    by_stack,
    lacked_cache_room,
    observations_of,
    settings_of,
    why_unmodelled,
)
from vrambench.fitting.field import fit_to_field
from vrambench.fitting.solve import solve
from vrambench.fitting.times import fit_times
from vrambench.memory.constants import PRIORS, SHIPPED_FILE, Constants, Stack, TimeFit
from vrambench.memory.evidence import extend_coverage
from vrambench.memory.forecast import forecast_once
from vrambench.spec import Run

# Solvers stop at slightly different points on different processors and library builds.
_TOLERANCE = 0.02  # of a constant's prior spread
_SCALE_TOLERANCE = 0.02
_TIME_TOLERANCE = 0.05  # of a time constant's value


def fit_constants(runs: Iterable[Run], name: str = "fitted") -> Constants:
    """The round priors, adjusted for each vendor and software. Each fit begins from the nearest before it."""
    settings = settings_of(run for run in runs if lacked_cache_room(run) or not why_unmodelled(run))
    # A failure bounds the memory from below, and is no evidence that a forecast is high enough.
    fitted = Constants(name, {}, extend_coverage({}, (s.job for s in settings if s.peak_mib is not None)))
    groups = by_stack(settings, "vendor")
    for vendor, software in sorted(groups, key=lambda key: key[0] != "nvidia"):
        key = f"{vendor}: {software}" if vendor in fitted.stacks else vendor
        stack = _stack(groups[vendor, software], fitted)
        fitted.stacks[key] = replace(stack, software=software, hardware=vendor)
    return fitted


def _values(settings: Iterable[Repeats], start: Stack) -> dict[str, float]:
    return solve([seen for setting in settings for seen in observations_of(setting)], start.factors)


def _stack(settings: Sequence[Repeats], base: Constants) -> Stack:
    """The fit, and the scale at which its intervals hold 90% of the peaks of each model that is left out.

    Too few errors leave the scale as it was.
    """
    job = settings[0].job
    models = sorted({setting.job.model for setting in settings}, key=lambda model: model.parameters)
    start, errors = base.stack(job), []
    for held in (models[n::MOST_FOLDS] for n in range(MOST_FOLDS)):
        if 0 < len(held) < len(models):
            values = _values((each for each in settings if each.job.model not in held), start)
            constants = with_values(base, job.device.name, values)
            for each in settings:
                if each.job.model in held and each.peak_mib is not None:
                    result = forecast_once(each.job, constants)
                    error_mib = each.peak_mib - min(result.peak_mib, each.job.device.capacity_mib)
                    errors.append(abs(error_mib) / half_width_mib(result))
    scale = float(np.quantile(errors, 0.9)) if len(errors) >= MANY_SETTINGS else start.interval_scale
    runs = sum(len(setting.runs) for setting in settings)
    return Stack(_values(settings, start), round(max(scale, LEAST_SCALE), 2), runs)


def refit() -> Constants:
    """The constants that the bundled release and the field records give today."""
    return fit_times(timed_runs(), fit_to_field(load_field(), fit_constants(load_dataset().runs, "shipped")))


def checkout_file() -> Path:
    """The shipped constants' file, which may be written only in a checkout."""
    if not bundled("pyproject.toml").is_file():
        raise InputError(
            "this vrambench is installed, and its own constants are not to be written over. "
            "Give --output FILE, or run this in a checkout."
        )
    return bundled(*SHIPPED_FILE)


def differences(path: Path, fitted: Constants) -> Iterator[str]:
    """Each way in which the constants in a file are not these."""
    document = read_json(path)
    if not isinstance(document, dict) or not {"name", "stacks", "coverage"} <= document.keys():
        raise InputError(f"{path} holds no constants; `vrambench calibrate --shipped --output` writes them.")
    stored = Constants.from_dict(document, str(path))
    if (stored.name, stored.coverage) != (fitted.name, fitted.coverage):
        yield "the name or the coverage differs"
    if stored.logs != fitted.logs:
        yield "what was fitted to the field records differs"
    yield from _time_differences(stored.time or {}, fitted.time or {})
    for vendor in sorted(stored.stacks.keys() | fitted.stacks.keys()):
        old, new = stored.stacks.get(vendor), fitted.stacks.get(vendor)
        if (
            not old
            or not new
            or (old.runs, old.software, {*old.values}) != (new.runs, new.software, {*new.values})
        ):
            yield f"{vendor}: other runs were fitted, or other constants"
            continue
        if not math.isclose(old.interval_scale, new.interval_scale, rel_tol=_SCALE_TOLERANCE):
            yield f"{vendor}.interval_scale: stored {old.interval_scale}, fitted {new.interval_scale}"
        for name, value in new.values.items():
            if abs(old.values[name] - value) > _TOLERANCE * PRIORS[name].spread:
                yield f"{vendor}.{name}: stored {old.values[name]}, fitted {value}"


def _time_differences(stored: dict[str, TimeFit], fitted: dict[str, TimeFit]) -> Iterator[str]:
    for gpu in sorted(stored.keys() | fitted.keys()):
        old, new = stored.get(gpu, TimeFit()), fitted.get(gpu, TimeFit())
        if (old.runs, old.traits, {*old.values}) != (new.runs, new.traits, {*new.values}):
            yield f"time.{gpu}: other runs were fitted, or other constants"
            continue
        for name, value in (new.values | {"spread": new.spread}).items():
            if not math.isclose(was := old.values.get(name, old.spread), value, rel_tol=_TIME_TOLERANCE):
                yield f"time.{gpu}.{name}: stored {was}, fitted {value}"
