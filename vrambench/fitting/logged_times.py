"""The times that a user's training logs printed, and what they teach."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vrambench.dataset.times import STEP, TRAINER_PASSES, TimedRun, as_it_was_timed, logged_seconds
from vrambench.fitting.learning import as_logged
from vrambench.fitting.times import forecast_seconds, learn_times
from vrambench.memory.constants import Constants, shipped
from vrambench.spec import Run, Stage
from vrambench.spec.forecast import duration
from vrambench.timing.step import counted_steps

_TIMING, _LENGTHS = "timing.", "lengths."  # before the keys of a field record, among a run's details
_WILD = 5  # times the forecast, or its share; the field records stay within a factor of three


def with_times(run: Run, timing: Mapping[str, float], lengths: Mapping[str, float]) -> Run:
    """A log's run with its medians. Its id stays, so a profile knows a log that it took without them."""
    if not logged_seconds(timing):
        return run
    figures = {_TIMING + key: value for key, value in timing.items()}
    figures |= {_LENGTHS + key: value for key, value in lengths.items()}
    return replace(run, details=run.details | {key: f"{value:.6g}" for key, value in figures.items()})


def learn_logged_times(runs: Iterable[Run], start: Constants) -> Constants:
    """`start`, with the times of those runs that are logs."""
    return learn_times(filter(None, (timed_log(run)[0] for run in runs)), start)


def timed_log(run: Run) -> tuple[TimedRun | None, list[str]]:
    """The times that can be learnt from, and sentences on those that cannot."""
    timing, job = _figures(run, _TIMING), as_logged(run)
    if not timing:
        return None, []
    if (job_timed := as_it_was_timed(job, timing, _figures(run, _LENGTHS))) is None:
        return None, ["teaches no times, since its lengths or its card's speed are unknown. Give --gpu."]
    # Tools run within the rollout, and a step that is one update of several shows only a part of the work.
    turns = job.rollout.multi_turn
    seconds = logged_seconds(
        timing, TRAINER_PASSES if turns else Stage, whole=not turns and counted_steps(job) == 1
    )
    timed = TimedRun(run.run_id, "logs", job_timed, seconds, "update_weights_s" not in timing)
    wild = {
        name: forecast
        for name, forecast in forecast_seconds(timed, shipped()).items()
        if not 1 / _WILD < seconds[name] / forecast < _WILD
    }
    notes = [
        f"takes {duration(seconds[name])} for its {name}, against a forecast of {duration(forecast)}, "
        "so that time is not used. Tools, slow rewards or a shared card do that, and so does a wrong --gpu "
        "or --model."
        for name, forecast in wild.items()
    ]
    dropped = {*wild, STEP} if wild else set()
    timed = replace(timed, seconds={name: value for name, value in seconds.items() if name not in dropped})
    return timed if forecast_seconds(timed, shipped()) else None, notes


def times_row(run: Run, constants: Constants) -> dict[str, Any] | None:
    """By timer: what a log measured, and the forecasts without and with these constants."""
    if (timed := timed_log(run)[0]) is None:
        return None
    before, after = (forecast_seconds(timed, each) for each in (shipped(), constants))
    return {"measured": {name: timed.seconds[name] for name in after}, "before": before, "after": after}


def _figures(run: Run, prefix: str) -> dict[str, float]:
    found = {}
    for key, text in run.details.items():
        with suppress(ValueError):
            if key.startswith(prefix) and 0 < float(text) < math.inf:
                found[key.removeprefix(prefix)] = float(text)
    return found
