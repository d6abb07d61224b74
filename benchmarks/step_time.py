"""How well times are forecast, with each source, or each of the study's models, left out in turn.

python -m benchmarks.step_time    # about a minute
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import combinations
from statistics import fmean, median
from time import process_time
from timeit import timeit

from benchmarks.markdown import table
from vrambench.dataset.times import STEP, STUDY, TimedRun, timed_runs
from vrambench.fitting.times import fit_times, forecast_seconds, learn_times
from vrambench.memory.constants import Constants, shipped
from vrambench.memory.forecast import at_caps
from vrambench.spec import Job
from vrambench.timing import step_time
from vrambench.timing.stages import cache_room_mib

_TIMERS = ("rollout", "actor_update", STEP)
_APART = 1.2
_MOST_LOGS = 12  # of a source, to calibrate on in turn

Fits = dict[str, Constants]


def _by(runs: Iterable[TimedRun], key: Callable[[TimedRun], object]) -> dict:
    found = defaultdict(list)
    for run in runs:
        found[key(run)].append(run)
    return found


def _error(run: TimedRun, constants: Constants, timer: str) -> float:
    return abs(forecast_seconds(run, constants)[timer] / run.seconds[timer] - 1)


def _covered(run: TimedRun, constants: Constants, job: Job | None = None) -> bool:
    low, high = step_time(job or run.job, constants).interval_s
    return low <= run.seconds[STEP] <= high


def _share(values: list[float], average: Callable[[list[float]], float] = median) -> str:
    return f"{average(values):.0%} ({len(values):,})" if values else "-"


def _rows(
    runs: list[TimedRun], columns: list[tuple[Callable[[list[TimedRun]], list[float]], Callable]]
) -> Iterator[list[str]]:
    """Each source, then the study and the field pooled, then all the sources counting alike."""
    sources = _by(runs, lambda run: run.source)
    scores = {name: [score(own) for score, _ in columns] for name, own in sorted(sources.items())}
    pools = {name: [name] for name in scores}
    pools["**The study**"] = [name for name in scores if name.startswith(STUDY)]
    pools["**The field**"] = [name for name in scores if not name.startswith(STUDY)]
    for title, names in pools.items():
        cells = [
            _share([value for name in names for value in scores[name][index]], average)
            for index, (_, average) in enumerate(columns)
        ]
        if set(cells) != {"-"}:
            yield [title, *cells]
    yield [
        "**Sources alike**",
        *(
            _share([average(own[index]) for own in scores.values() if own[index]], average)
            for index, (_, average) in enumerate(columns)
        ),
    ]


def _rankings(runs: list[TimedRun], fits: Fits, *, same_model: bool) -> list[float]:
    """Whether the faster of two settings is named, where their median steps differ by a fifth or more."""
    settings = [
        (job, median(run.seconds[STEP] for run in own), forecast_seconds(own[0], fits[own[0].group])[STEP])
        for job, own in _by((run for run in runs if STEP in run.seconds), lambda run: run.job).items()
    ]
    return [
        float((a - b) * (forecast_a - forecast_b) > 0)
        for (job_a, a, forecast_a), (job_b, b, forecast_b) in combinations(settings, 2)
        if max(a / b, b / a) >= _APART and (job_a.model == job_b.model or not same_model)
    ]


def _calibrated(runs: list[TimedRun], start: Constants) -> Iterator[tuple[TimedRun, Constants]]:
    """Each run, with the constants that one log of another setting on its card gives."""
    runs = [run for run in runs if STEP in run.seconds]
    logs = [own[0] for own in _by(runs, lambda run: run.job).values()]
    for log in logs[:: math.ceil(len(logs) / _MOST_LOGS) or 1]:
        others = [run for run in runs if run.job != log.job and run.job.device.name == log.job.device.name]
        constants = learn_times([log], start) if others else start
        yield from ((run, constants) for run in others)


def blocks() -> dict[str, str]:
    runs = list(timed_runs())
    fits = {
        group: fit_times((run for run in runs if run.group != group), shipped())
        for group in _by(runs, lambda run: run.group)
    }

    def errors(timer: str) -> Callable[[list[TimedRun]], list[float]]:
        return lambda own: [_error(run, fits[run.group], timer) for run in own if timer in run.seconds]

    def coverage(change: Callable[[Job], Job]) -> Callable[[list[TimedRun]], list[float]]:
        return lambda own: [_covered(r, fits[r.group], change(r.job)) for r in own if STEP in r.seconds]

    columns = [(errors(timer), median) for timer in _TIMERS]
    columns += [(coverage(lambda job: job), fmean), (coverage(at_caps), fmean)]
    header = "Left out | Rollout | Update | Step | Covered | Covered, lengths unknown"
    found = {"time": table(header, _rows(runs, columns))}

    columns = [(lambda own, s=same: _rankings(own, fits, same_model=s), fmean) for same in (False, True)]
    found["time-ranking"] = table("Source | Any two | Two of one model", _rows(runs, columns))

    starts = {
        source: fits.get(source) or fit_times((run for run in runs if run.source != source), shipped())
        for source in _by(runs, lambda run: run.source)
    }
    pairs = {s: list(_calibrated(own, starts[s])) for s, own in _by(runs, lambda run: run.source).items()}
    columns = [
        (lambda own: [_error(run, starts[run.source], STEP) for run, _ in pairs[own[0].source]], median),
        (lambda own: [_error(run, fit, STEP) for run, fit in pairs[own[0].source]], median),
        (lambda own: [_covered(run, fit) for run, fit in pairs[own[0].source]], fmean),
    ]
    header = "Source | Error before | Error after | Covered after"
    return found | {"time-calibrated": table(header, _rows(runs, columns))}


def speed() -> str:
    jobs = {run.job: cache_room_mib(run.job) for run in timed_runs()}
    seconds = timeit(
        lambda: [step_time(job, None, mib) for job, mib in jobs.items()], timer=process_time, number=5
    )
    return f"`step_time` takes {seconds / 5 / len(jobs) * 1e6:.0f} microseconds, given the KV cache."


if __name__ == "__main__":
    print(*blocks().values(), speed(), sep="\n\n")
