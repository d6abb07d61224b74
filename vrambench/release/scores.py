"""The labels and baseline scores that a release's tables give.

Only rules that fit nothing are recorded. They are fixed for good, so any later version computes the same.
"""

from collections.abc import Iterator
from typing import Any

from vrambench.bench.benchmark import Benchmark, configurations_of
from vrambench.bench.predictions import Submission
from vrambench.bench.running import run_rule
from vrambench.bench.scoring.answers import Answer, grouped, match
from vrambench.bench.scoring.labels import label_scores
from vrambench.bench.suite import Suite
from vrambench.bench.tasks import EVERY, PUBLISHED_TRACKS
from vrambench.dataset.model import Configuration, Dataset
from vrambench.errors import InputError, first_few
from vrambench.release.checks import ReleaseCheck, judged, skipped
from vrambench.spec import State

FIXED_RULES = ("source_label", "always_approve", "always_reject")
SCORE_KEYS = (
    *("queries", "correct_three_state", "three_state_accuracy", "approved", "approved_within_margin"),
    *("approved_above_margin", "approved_memory_failure", "rejected_within_margin"),
)


def baseline_scores(dataset: Dataset, suite: Suite) -> dict[str, Any]:
    """Each fixed rule's score: `overall` on the published tracks, and `per_track` on every one."""
    labelled = {each.id for each in dataset.labelled}
    if lacking := sorted(configurations_of(suite.tasks) - labelled):
        raise InputError(f"the tasks need configurations that have no label here: {first_few(lacking)}.")
    benchmark = Benchmark(dataset, suite, EVERY)
    scores = {}
    for rule in FIXED_RULES:
        answers = match(Submission(rule, tuple(run_rule(rule, benchmark))), benchmark)
        tracks = grouped(answers, lambda answer: answer.task.track)
        scores[rule] = {
            "overall": _block([each for each in answers if each.task.track in PUBLISHED_TRACKS], dataset),
            "per_track": {track: _block(part, dataset) for track, part in tracks.items()},
        }
    return scores


def _block(answers: list[Answer], dataset: Dataset) -> dict[str, Any]:
    scores = label_scores(answers, dataset)
    return {key: scores[key] for key in SCORE_KEYS}


def label_checks(dataset: Dataset) -> Iterator[ReleaseCheck]:
    """Each completed run's state from its peak, and each configuration's label from its runs."""
    with_runs = [each for each in dataset.configurations if each.runs]
    if with_runs:
        yield judged(
            "labels",
            (problem for each in with_runs for problem in _label_problems(each)),
            f"the labels of {len(with_runs):,} configurations follow from their {len(dataset.runs):,} runs",
        )
    if without := sum(not each.runs for each in dataset.labelled):
        yield skipped("labels without runs", f"no table here has the runs of {without:,} labels")


def _label_problems(stated: Configuration) -> Iterator[str]:
    for run in stated.runs:
        peak_mib, limit_mib = run.observed_peak_mib, run.job.limit_mib
        if run.completed and peak_mib and (peak_mib > limit_mib) != (run.state is State.ABOVE_MARGIN):
            yield f"{run.run_id} is {run.state} at {peak_mib:,.0f} MiB, with a limit of {limit_mib:,}"
    computed = stated.with_runs(stated.runs)
    for name in ("state", "peak_mib", "eligible_runs"):
        if (old := getattr(stated, name)) != (new := getattr(computed, name)):
            yield f"{stated.id} has {name} {old}, and its runs give {new}"
