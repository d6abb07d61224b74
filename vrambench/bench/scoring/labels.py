"""The study's score of labels (its protocol 1.1), under its key names and in its order."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean, mean
from typing import Any

from vrambench.bench.scoring.answers import Answer, grouped
from vrambench.dataset.model import Dataset
from vrambench.spec import PREDICTABLE

_WITHIN, _ABOVE, _FAILURE = PREDICTABLE


def ratio(part: float, whole: float) -> float | None:
    """A share, unknown if there is nothing to take it of."""
    return part / whole if whole else None


def average(values: Iterable[float]) -> float | None:
    """A mean, unknown if there are no values."""
    listed = list(values)
    return fmean(listed) if listed else None


def label_scores(answers: Sequence[Answer], dataset: Dataset) -> dict[str, Any]:
    """Counts are of queries, so a target that is asked about twice counts twice."""
    confusion = Counter((answer.prediction.state, answer.target.state) for answer in answers)
    truly = Counter(answer.target.state for answer in answers)
    approved = {state: confusion[_WITHIN, state] for state in PREDICTABLE}
    approvals, correct = sum(approved.values()), sum(confusion[state, state] for state in PREDICTABLE)
    rejected = truly[_WITHIN] - approved[_WITHIN]
    tasks = {answer.task.task_id: answer.task for answer in answers}
    sources = [dataset.by_id[key] for key in {key for task in tasks.values() for key in task.sources}]
    return {
        "queries": len(answers),
        "distinct_target_configurations": len({answer.target.id for answer in answers}),
        "correct_three_state": correct,
        "three_state_accuracy": ratio(correct, len(answers)),
        "approved": approvals,
        "approved_within_margin": approved[_WITHIN],
        "within_margin_recall": ratio(approved[_WITHIN], truly[_WITHIN]),
        "within_margin_approval_precision": ratio(approved[_WITHIN], approvals),
        "approved_memory_failure": approved[_FAILURE],
        "approved_above_margin": approved[_ABOVE],
        "rejected_within_margin": rejected,
        **{f"target_{state}": truly[state] for state in PREDICTABLE},
        "memory_failure_among_approved": ratio(approved[_FAILURE], approvals),
        "above_margin_among_approved": ratio(approved[_ABOVE], approvals),
        "approval_rate_on_memory_failure_targets": ratio(approved[_FAILURE], truly[_FAILURE]),
        "approval_rate_on_above_margin_targets": ratio(approved[_ABOVE], truly[_ABOVE]),
        "rejection_rate_on_within_margin_targets": ratio(rejected, truly[_WITHIN]),
        "confusion_matrix_predicted_rows_observed_columns": {
            predicted.value: {observed.value: confusion[predicted, observed] for observed in PREDICTABLE}
            for predicted in PREDICTABLE
        },
        "distinct_source_configurations": len(sources),
        "eligible_source_processes": sum(source.eligible_runs for source in sources),
        "recorded_source_attempts": sum(source.recorded_attempts for source in sources),
    }


def track_scores(answers: Sequence[Answer], dataset: Dataset) -> dict[str, Any]:
    """A track's block, which also weighs its tasks equally."""
    tasks = grouped(answers, lambda answer: answer.task.task_id).values()
    return label_scores(answers, dataset) | {
        "tasks": len(tasks),
        # statistics.mean rounds once, which the published last digits depend on.
        "macro_task_three_state_accuracy": mean(sum(a.correct for a in task) / len(task) for task in tasks),
    }
