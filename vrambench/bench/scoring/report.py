"""The score document, and the line that it keeps for each query."""

from collections.abc import Callable, Sequence
from typing import Any

from vrambench.bench.benchmark import Benchmark
from vrambench.bench.predictions import prediction_row
from vrambench.bench.scoring.answers import Answer, grouped
from vrambench.bench.scoring.labels import label_scores, track_scores
from vrambench.bench.scoring.peaks import peak_scores
from vrambench.bench.scoring.resampling import LEVEL, RESAMPLES, confidence_intervals, paired_differences
from vrambench.dataset.model import job_summary


def _track(answer: Answer) -> str:
    return answer.task.track


def _by_scope(score: Callable[[Sequence[Answer]], Any], answers: Sequence[Answer]) -> dict[str, Any]:
    per_track = {track: score(part) for track, part in grouped(answers, _track).items()}
    return {"overall": score(answers), "per_track": per_track}


def score(answers: Sequence[Answer], benchmark: Benchmark) -> dict[str, Any]:
    """The study's report, unchanged up to `per_task`, and after it what vrambench adds."""
    dataset = benchmark.dataset
    tasks = grouped(answers, lambda answer: answer.task.task_id)
    return {
        "protocol_version": "1.1",
        "selected_track": benchmark.selection,
        "rate_with_zero_denominator": None,
        "cost_scope": "Source counts are of the measurements supplied, each once within a block.",
        "cost_warning": "Blocks share sources, so their counts do not add up. A method may have used fewer.",
        "evaluation_warning": "The targets are public and the queries overlap: this is not a blind test.",
        "overall": label_scores(answers, dataset),
        "per_track": {track: track_scores(part, dataset) for track, part in grouped(answers, _track).items()},
        "per_task": {task: label_scores(part, dataset) for task, part in tasks.items()},
        "format_version": 1,
        "margin_mib": benchmark.margin_mib,
        "saw_targets": any(answer.prediction.saw_targets for answer in answers),
        "fallbacks": _by_scope(lambda part: sum(answer.prediction.fallback for answer in part), answers),
        "peaks": _by_scope(peak_scores, answers),
        "confidence_intervals": {
            "level": LEVEL,
            "resamples": RESAMPLES,
            **_by_scope(confidence_intervals, answers),
        },
    }


def comparison(ours: Sequence[Answer], theirs: Sequence[Answer], other_name: str) -> dict[str, Any]:
    """Two methods on the same queries, overall and by track."""
    other_tracks = grouped(theirs, _track)
    return {
        "other": other_name,
        "other_saw_targets": any(answer.prediction.saw_targets for answer in theirs),
        "overall": paired_differences(ours, theirs),
        "per_track": {
            track: paired_differences(part, other_tracks[track])
            for track, part in grouped(ours, _track).items()
        },
    }


def query_rows(answers: Sequence[Answer]) -> list[dict[str, Any]]:
    """One flat row for each query, in the order of their ids: prediction, truth and settings."""
    return [
        prediction_row(answer.prediction)
        | {
            "query_id": answer.query_id,
            "observed_state": answer.target.state.value,
            "correct": answer.correct,
            "approved_memory_failure": answer.approved and not answer.target.completed,
            "observed_peak_mib": answer.needed_mib,
            "error_mib": answer.error_mib,
            "observed_failing_stage": answer.target.failing_stage,
            "track": answer.task.track,
            "task_id": answer.task.task_id,
            "target_configuration_id": answer.target.id,
            "case_id": answer.target.case_id,
            "study": answer.target.study,
            "level": answer.target.level,
        }
        | job_summary(answer.target.job)
        for answer in sorted(answers, key=lambda answer: answer.query_id)
    ]
