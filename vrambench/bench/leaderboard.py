"""Methods ranked on each track, those that approve the fewest failures first."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from vrambench.bench.benchmark import Benchmark
from vrambench.bench.predictions import Submission
from vrambench.bench.scoring.answers import Answer, match, tracks_in
from vrambench.bench.scoring.labels import label_scores, ratio
from vrambench.bench.scoring.peaks import peak_scores
from vrambench.bench.scoring.resampling import confidence_intervals
from vrambench.bench.suite import Figures
from vrambench.bench.tasks import ALL, EVERY, tracks_of
from vrambench.errors import InputError

_LABELS = (
    *("queries", "approved_memory_failure", "approved_above_margin", "correct_three_state"),
    *("three_state_accuracy", "within_margin_recall", "rejected_within_margin"),
)
_PEAKS = (
    *("peaks", "mean_absolute_error_mib", "worst_underestimate_mib", "interval_coverage", "brier_score"),
    "failing_stage_accuracy",
)


@dataclass(frozen=True, slots=True)
class Entrant:
    """A method's predictions, for any whole tracks. The submission's name is the method's."""

    submission: Submission
    origin: Literal["reference", "file", "plugin"]


def rank(entrants: Iterable[Entrant], benchmark: Benchmark) -> dict[str, Any]:
    """A ranked list for each selected track, and one for the 400 published queries together."""
    present = [track for track in tracks_of(benchmark.selection) if benchmark.narrowed(track).tasks]
    boards: dict[str, list[dict[str, Any]]] = {
        name: [] for name in [ALL] * (benchmark.selection in (ALL, EVERY)) + present
    }
    for entrant in entrants:
        answers = _answers(entrant.submission, benchmark, present)
        for name, rows in boards.items():
            tracks = [track for track in tracks_of(name) if track in present]
            if tracks and all(track in answers for track in tracks):
                rows.append(_row(entrant, [each for track in tracks for each in answers[track]], benchmark))
    if benchmark.margin_mib is None:  # the published figures hold for the study's margin only
        for figures in benchmark.suite.figures:
            boards.get(figures.track, []).append(_published_row(figures))
    return {
        "format_version": 1,
        "margin_mib": benchmark.margin_mib,
        "tracks": {name: _ranked(rows) for name, rows in boards.items()},
    }


def _answers(submission: Submission, benchmark: Benchmark, tracks: list[str]) -> dict[str, list[Answer]]:
    """Answers for each track that the submission has begun, which must then be complete."""
    begun = tracks_in(submission, benchmark).intersection(tracks)
    if not begun:
        raise InputError(
            f"{submission.name} has no prediction for any query of --track {benchmark.selection}. "
            "`vrambench inputs` lists the queries."
        )
    return {track: match(submission, benchmark.narrowed(track)) for track in tracks if track in begun}


def _row(entrant: Entrant, answers: Sequence[Answer], benchmark: Benchmark) -> dict[str, Any]:
    labels, peaks = label_scores(answers, benchmark.dataset), peak_scores(answers)
    return {
        "method": entrant.submission.name,
        "origin": entrant.origin,
        "saw_targets": any(answer.prediction.saw_targets for answer in answers),
        **{name: labels[name] for name in _LABELS},
        "accuracy_interval": confidence_intervals(answers, ["three_state_accuracy"])["three_state_accuracy"],
        **{name: peaks[name] for name in _PEAKS},
        "fallbacks": sum(answer.prediction.fallback for answer in answers),
    }


def _published_row(figures: Figures) -> dict[str, Any]:
    labels = asdict(figures) | {
        "three_state_accuracy": ratio(figures.correct_three_state, figures.queries),
        "within_margin_recall": ratio(figures.approved_within_margin, figures.target_within_margin),
    }
    return {
        "method": figures.method,
        "origin": "published",
        "saw_targets": None,  # the study does not say
        **{name: labels[name] for name in _LABELS},
        **dict.fromkeys(("accuracy_interval", *_PEAKS, "fallbacks")),
    }


def _merit(row: dict[str, Any]) -> tuple[int, int, int]:
    return row["approved_memory_failure"], -row["correct_three_state"], row["approved_above_margin"]


def _ranked(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Methods of equal merit share a rank."""
    ordered = sorted(rows, key=lambda row: (_merit(row), row["method"]))
    merits = [_merit(row) for row in ordered]
    return [{"rank": merits.index(_merit(row)) + 1} | row for row in ordered]
