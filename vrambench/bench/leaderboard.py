"""Methods ranked on each track. Those that saw the targets, and trivial ones, are set apart."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from vrambench.bench.benchmark import Benchmark
from vrambench.bench.field.scores import FieldAnswer, match_field, track_block
from vrambench.bench.field.tasks import FieldBenchmark
from vrambench.bench.predictions import Submission
from vrambench.bench.predictor import Prediction
from vrambench.bench.rules import TRIVIAL_RULES
from vrambench.bench.running import AnyBenchmark
from vrambench.bench.scoring.answers import Answer, match, tracks_in
from vrambench.bench.scoring.labels import label_scores, ratio
from vrambench.bench.scoring.peaks import peak_scores
from vrambench.bench.scoring.resampling import confidence_intervals
from vrambench.bench.suite import Figures
from vrambench.bench.tasks import ALL, EVERY, tracks_of
from vrambench.errors import InputError
from vrambench.spec import State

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


def rank(entrants: Iterable[Entrant], benchmark: AnyBenchmark) -> dict[str, Any]:
    """A list for each selected track, and one for the 400 published queries together.

    The ranked rows come first. The others have no `rank`, and say why under `set_apart`.
    """
    if isinstance(benchmark, FieldBenchmark):
        return {"format_version": 1, "margin_mib": None, "tracks": _field_boards(entrants, benchmark)}
    present = [track for track in tracks_of(benchmark.selection) if benchmark.narrowed(track).tasks]
    boards: dict[str, list[dict[str, Any]]] = {
        name: [] for name in [ALL] * (benchmark.selection in (ALL, EVERY)) + present
    }
    parts = {track: benchmark.narrowed(track) for track in present}
    for entrant in entrants:
        submission = entrant.submission
        answers = {track: match(submission, parts[track]) for track in _begun(submission, benchmark, present)}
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
        "tracks": {name: _ranked(rows, _merit) for name, rows in boards.items()},
    }


def entrants_by_benchmark(
    entrants: Sequence[Entrant], benchmarks: Sequence[AnyBenchmark]
) -> list[tuple[AnyBenchmark, list[Entrant]]]:
    """Each benchmark with the entrants that answer it. The first refuses one that answers none."""
    pairs: list[tuple[AnyBenchmark, list[Entrant]]] = [(benchmark, []) for benchmark in benchmarks]
    for entrant in entrants:
        begun = [
            own
            for benchmark, own in pairs
            if tracks_in(entrant.submission, benchmark.query_tracks) & set(tracks_of(benchmark.selection))
        ]
        for own in begun or [pairs[0][1]]:
            own.append(entrant)
    return pairs


def _field_boards(entrants: Iterable[Entrant], benchmark: FieldBenchmark) -> dict[str, list[dict[str, Any]]]:
    parts = {task.track: benchmark.narrowed(task.track) for task in benchmark.tasks}
    boards: dict[str, list[dict[str, Any]]] = {track: [] for track in parts}
    for entrant in entrants:
        for track in _begun(entrant.submission, benchmark, list(parts)):
            boards[track].append(_field_row(entrant, match_field(entrant.submission, parts[track])))
    return {track: _ranked(rows, _field_merit) for track, rows in boards.items()}


def _begun(submission: Submission, benchmark: AnyBenchmark, tracks: list[str]) -> list[str]:
    """The tracks that a submission has begun, and must then complete."""
    begun = tracks_in(submission, benchmark.query_tracks)
    if begun.isdisjoint(tracks):
        raise InputError(
            f"{submission.name} has no prediction for any query of --track {benchmark.selection}. "
            "`vrambench inputs` lists the queries."
        )
    return [track for track in tracks if track in begun]


def _head(entrant: Entrant, predictions: Sequence[Prediction], trivial: bool) -> dict[str, Any]:
    saw_targets = any(each.saw_targets for each in predictions)
    trivial |= entrant.origin != "file" and entrant.submission.name in TRIVIAL_RULES
    return {
        "method": entrant.submission.name,
        "origin": entrant.origin,
        "saw_targets": saw_targets,
        "set_apart": "saw_targets" if saw_targets else "trivial" if trivial else None,
    }


def _indiscriminate(labels: dict[str, Any]) -> bool:
    """Whether a method approved everything or nothing, on a track where that is wrong."""
    return (
        labels["approved"] in (0, labels["queries"]) and labels["approved"] != labels["target_within_margin"]
    )


def _field_row(entrant: Entrant, answers: Sequence[FieldAnswer]) -> dict[str, Any]:
    block, given = track_block(answers), [answer for answer in answers if answer.answered]
    said = {each.said(State.MEMORY_FAILURE) if "failed" in block else each.figure for each in given}
    constant = len(said) < 2 and block["hits"] < block["queries"]
    # A row has every key of the other tracks' rows, so that one reader serves all.
    common = dict.fromkeys((*_LABELS, "accuracy_interval", *_PEAKS))
    head = _head(entrant, [answer.prediction for answer in answers], constant)
    return head | common | {"fallbacks": block["misses"]} | block


def _row(entrant: Entrant, answers: Sequence[Answer], benchmark: Benchmark) -> dict[str, Any]:
    labels, peaks = label_scores(answers, benchmark.dataset), peak_scores(answers)
    varied = len({answer.prediction.peak_mib for answer in answers} - {None}) > 1
    return {
        **_head(entrant, [answer.prediction for answer in answers], _indiscriminate(labels) and not varied),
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
        "set_apart": "trivial" if _indiscriminate(labels) else None,
        **{name: labels[name] for name in _LABELS},
        **dict.fromkeys(("accuracy_interval", *_PEAKS, "fallbacks")),
    }


def _merit(row: dict[str, Any]) -> tuple[float, ...]:
    return row["approved_memory_failure"], -row["correct_three_state"], row["approved_above_margin"]


def _field_merit(row: dict[str, Any]) -> tuple[float, ...]:
    return -round(row["score"], 9), row.get("median_error_over_sources", row["approved_memory_failure"])


def _ranked(
    rows: list[dict[str, Any]], merit: Callable[[dict[str, Any]], tuple[float, ...]]
) -> list[dict[str, Any]]:
    """Methods of equal merit share a rank."""
    ordered = sorted(rows, key=lambda row: (row["set_apart"] or "", merit(row), row["method"]))
    merits = [merit(row) for row in ordered if not row["set_apart"]]
    return [{"rank": None if row["set_apart"] else merits.index(merit(row)) + 1} | row for row in ordered]
