"""Each selected query with its prediction and its truth."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from vrambench.bench.benchmark import Benchmark
from vrambench.bench.predictions import Submission
from vrambench.bench.predictor import Prediction
from vrambench.bench.tasks import Task
from vrambench.dataset.model import Configuration
from vrambench.errors import InputError, first_few
from vrambench.spec import State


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


def grouped(answers: Iterable[Answer], key: Callable[[Answer], str]) -> dict[str, list[Answer]]:
    """The answers under each key, in the order of the keys."""
    groups = defaultdict(list)
    for answer in answers:
        groups[key(answer)].append(answer)
    return dict(sorted(groups.items()))


def tracks_in(submission: Submission, benchmark: Benchmark) -> set[str]:
    """The tracks, selected or not, that a submission has any prediction for."""
    given = {prediction.query_id.lower() for prediction in submission.predictions}
    tasks = benchmark.suite.tasks
    return {task.track for task in tasks if any(each.query_id.lower() in given for each in task.queries)}


def match(submission: Submission, benchmark: Benchmark) -> list[Answer]:
    """One answer for each selected query. Predictions for other tracks are passed over."""
    known = {each.query_id.lower() for task in benchmark.suite.tasks for each in task.queries}
    first: dict[str, int] = {}
    repeated, unknown = [], []
    for index, prediction in enumerate(submission.predictions):
        key = prediction.query_id.lower()
        if key not in known:
            unknown.append(f"{prediction.query_id!r:.60} ({_place(submission, index)})")
        elif first.setdefault(key, index) != index:
            repeated.append(f"{key} ({_place(submission, first[key])} and {_place(submission, index)})")
    questions = list(benchmark.questions())
    missing = sorted(each.query_id for _, each in questions if each.query_id.lower() not in first)
    if repeated or unknown or missing:
        raise InputError(_mismatch(submission, benchmark, repeated, unknown, missing))
    by_id = benchmark.dataset.by_id
    return [
        Answer(each.query_id, task, by_id[each.target], submission.predictions[first[each.query_id.lower()]])
        for task, each in questions
    ]


def _place(submission: Submission, index: int) -> str:
    return f"line {submission.lines[index]}" if submission.lines else f"row {index + 1}"


def _mismatch(
    submission: Submission, benchmark: Benchmark, repeated: list[str], unknown: list[str], missing: list[str]
) -> str:
    lines = [
        f"{submission.name} needs exactly one prediction for each query of --track {benchmark.selection}."
    ]
    for kind, ids in (("repeated", repeated), ("unknown", unknown), ("missing", missing)):
        if ids:
            lines.append(f"{len(ids)} {kind} query id{'s' * (len(ids) > 1)}: {first_few(ids)}.")
    present = tracks_in(submission, benchmark)
    if present and not present >= {task.track for task in benchmark.tasks}:
        lines.append(
            f"It has predictions for {', '.join(sorted(present))}; to score one, name it with --track."
        )
    else:
        lines.append("`vrambench inputs` lists the queries.")
    return "\n  ".join(lines)
