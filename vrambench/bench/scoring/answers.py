"""Each selected query with its prediction and its truth."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from vrambench.bench.benchmark import Benchmark
from vrambench.bench.predictions import Submission
from vrambench.bench.predictor import Prediction
from vrambench.bench.tasks import Task, is_field_query
from vrambench.dataset.model import Configuration
from vrambench.errors import InputError, first_few
from vrambench.spec import State

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Answer:
    """One scored query."""

    query_id: str
    task: Task
    target: Configuration
    prediction: Prediction

    @property
    def correct(self) -> bool:
        return self.prediction.state is self.target.state

    @property
    def approved(self) -> bool:
        return self.prediction.state is State.WITHIN_MARGIN

    @property
    def needed_mib(self) -> float | None:
        """What the target needed. A failed run's peak is only where it died."""
        return self.target.peak_mib if self.target.completed else None

    @property
    def error_mib(self) -> float | None:
        """Predicted minus observed."""
        predicted, needed = self.prediction.peak_mib, self.needed_mib
        return None if predicted is None or needed is None else predicted - needed

    @property
    def covered(self) -> bool | None:
        """Whether the interval holds the observed peak."""
        interval, needed = self.prediction.interval_mib, self.needed_mib
        return None if interval is None or needed is None else interval[0] <= needed <= interval[1]

    @property
    def brier(self) -> float | None:
        """The squared error of the failure probability."""
        probability = self.prediction.failure_probability
        return None if probability is None else (probability - (not self.target.completed)) ** 2


def grouped(answers: Iterable[T], key: Callable[[T], str]) -> dict[str, list[T]]:
    """The answers under each key, in the order of the keys."""
    groups = defaultdict(list)
    for answer in answers:
        groups[key(answer)].append(answer)
    return dict(sorted(groups.items()))


def tracks_in(submission: Submission, tracks: Mapping[str, str]) -> set[str]:
    """The tracks, selected or not, that a submission has any prediction for. `tracks` is by query id."""
    return {tracks[key] for each in submission.predictions if (key := each.query_id.lower()) in tracks}


def match(submission: Submission, benchmark: Benchmark) -> list[Answer]:
    """One answer for each selected query. Predictions for other tracks are passed over."""
    questions, by_id = list(benchmark.questions()), benchmark.dataset.by_id
    asked = [each.query_id for _, each in questions]
    given = one_each(submission, asked, benchmark.query_tracks, benchmark.selection)
    return [
        Answer(each.query_id, task, by_id[each.target], prediction)
        for (task, each), prediction in zip(questions, given, strict=True)
    ]


def one_each(
    submission: Submission, asked: Sequence[str], tracks: Mapping[str, str], selection: str
) -> list[Prediction]:
    """The prediction for each id that is asked. `tracks` has the track of every query of that data set."""
    first: dict[str, int] = {}
    repeated, unknown, on_field = [], [], is_field_query(asked[0]) if asked else False
    for index, prediction in enumerate(submission.predictions):
        key = prediction.query_id.lower()
        if key in tracks:
            if first.setdefault(key, index) != index:
                repeated.append(f"{key} ({_place(submission, first[key])} and {_place(submission, index)})")
        elif is_field_query(key) == on_field:
            unknown.append(f"{prediction.query_id!r:.60} ({_place(submission, index)})")
    missing = sorted(key for key in asked if key.lower() not in first)
    if not (repeated or unknown or missing):
        return [submission.predictions[first[key.lower()]] for key in asked]
    lines = [f"{submission.name} needs exactly one prediction for each query of --track {selection}."]
    for kind, ids in (("repeated", repeated), ("unknown", unknown), ("missing", missing)):
        if ids:
            lines.append(f"{len(ids)} {kind} query id{'s' * (len(ids) > 1)}: {first_few(ids)}.")
    present = tracks_in(submission, tracks)
    if present and not present >= {tracks[key.lower()] for key in asked}:
        lines.append(
            f"It has predictions for {', '.join(sorted(present))}; to score one, name it with --track."
        )
    elif not present and not unknown:
        lines.append("Its queries are of other tracks; name theirs with --track.")
    else:
        hint = " Give one that you cannot answer a row with its id alone." * (on_field and bool(missing))
        lines.append(f"`vrambench inputs` lists the queries.{hint}")
    raise InputError("\n  ".join(lines))


def _place(submission: Submission, index: int) -> str:
    return f"line {submission.lines[index]}" if submission.lines else f"row {index + 1}"
