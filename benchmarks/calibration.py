"""How fast do a user's own runs teach the forecast a new GPU and software stack?

Run as `python -m benchmarks.calibration`.

The constants begin fitted to the A100 runs alone. Each draw takes some MI250X runs at random, crashes among
them, calibrates on those, and is scored on every MI250X setting of which it drew no run.
Then tune's policy is replayed on the MI250X panel, from A100 runs alone, without those of the case's model.
"""

import argparse
import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, quantiles

from benchmarks.accuracy import REPLAY_COLUMNS, replay_cells
from benchmarks.markdown import table
from vrambench.bench.replay.curves import load_rules, replay_panels
from vrambench.bench.replay.panels import panel_cases
from vrambench.dataset.load import load_dataset
from vrambench.dataset.model import Dataset
from vrambench.fitting.calibration import calibrate
from vrambench.fitting.equations import settings_of
from vrambench.fitting.fit import fit_constants
from vrambench.memory.constants import Constants
from vrambench.memory.forecast import forecast_once
from vrambench.spec import Run, State

COUNTS = (0, 1, 3, 10)
DRAWS = 50


@dataclass(frozen=True)
class Score:
    """One draw, on the settings that it did not draw. Errors and coverage are of those that never crashed."""

    error_mib: float
    coverage: float
    usable_called_safe: float
    crashes: int
    crashes_called_safe: int
    newly_called_safe: int  # of those, the ones that were not called safe before the calibration


def starting_point() -> tuple[Constants, list[Run]]:
    """Constants that saw A100 runs alone, and the MI250X runs that have an outcome."""
    runs = [run for run in load_dataset().runs if run.state is not State.UNRESOLVED]
    start = fit_constants(run for run in runs if run.job.device.vendor == "nvidia")
    return start, [run for run in runs if run.job.device.name == "MI250X"]


def score_draw(start: Constants, runs: Sequence[Run], count: int, seed: int) -> Score:
    """Calibrate on `count` of the runs, and score on the other settings."""
    drawn = random.Random(f"{count}/{seed}").sample(runs, count)
    constants, seen = calibrate(drawn, start), {run.job for run in drawn}
    scored = [
        (each, forecast_once(each.job, constants)) for each in settings_of(runs) if each.job not in seen
    ]
    peaks = [(each.peak_mib, result) for each, result in scored if each.peak_mib and not each.failed]
    wrong = [each.job for each, result in scored if each.failed and result.safe]
    return Score(
        error_mib=mean(abs(result.peak_mib - peak) for peak, result in peaks),
        coverage=mean(result.interval_mib[0] <= peak <= result.interval_mib[1] for peak, result in peaks),
        usable_called_safe=mean(result.safe for peak, result in peaks if peak <= result.job.limit_mib),
        crashes=sum(each.failed for each, _ in scored),
        crashes_called_safe=len(wrong),
        newly_called_safe=sum(not forecast_once(job, start).safe for job in wrong),
    )


def _tuning_from_a100() -> str:
    """The replay's hardest case: no run of this vendor, and none of this model."""
    dataset = load_dataset()
    a100 = Dataset(tuple(each for each in dataset.configurations if each.job.device.vendor == "nvidia"))
    panel = {"mi250x": panel_cases("mi250x", dataset)}
    summary = replay_panels(panel, a100, load_rules(["tune"]), (1, 2, 3))["summary"]
    rows = ((row["budget_target_attempts_per_case"], *replay_cells(row)) for row in summary)
    return table(f"Budget | {REPLAY_COLUMNS}", rows)


def _row(count: int, scores: Sequence[Score]) -> tuple[object, ...]:
    errors = [score.error_mib for score in scores]
    tenths = quantiles(errors, method="inclusive", n=10) if len(errors) > 1 else None
    wrong, crashes = sum(each.crashes_called_safe for each in scores), sum(each.crashes for each in scores)
    return (
        count,
        f"{mean(errors):,.0f}",
        f"{tenths[0]:,.0f} to {tenths[-1]:,.0f}" if tenths else "",
        f"{mean(score.coverage for score in scores):.0%}",
        f"{mean(score.usable_called_safe for score in scores):.0%}",
        f"{wrong} of {crashes:,}",
        sum(score.newly_called_safe for score in scores),
    )


def blocks(draws: int = DRAWS) -> dict[str, str]:
    """The manual's tables, by name."""
    start, runs = starting_point()
    rows = (
        _row(count, [score_draw(start, runs, count, seed) for seed in range(draws if count else 1)])
        for count in COUNTS
    )
    header = (
        f"MI250X runs | Error over {draws} draws, MiB | In 80% of draws | Interval coverage "
        "| Usable settings called safe | Crashes called safe | Not so before"
    )
    return {"calibration": table(header, rows), "tuning": _tuning_from_a100()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=DRAWS)
    print(*blocks(parser.parse_args().draws).values(), sep="\n\n")
