"""The benchmark's definition: tasks, the decision design and published figures, as stored in `tasks/`."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from vrambench.bench.replay.design import Design, published_design
from vrambench.bench.rules import RULES
from vrambench.bench.tasks import TRACKS, Task
from vrambench.bench.tracks import harder_tasks, published_tasks
from vrambench.dataset.cells import number, whole
from vrambench.dataset.model import Dataset
from vrambench.dataset.published import Published
from vrambench.dataset.run_table import at
from vrambench.errors import InputError, first_few
from vrambench.files.atomic import json_text
from vrambench.files.schema import check, read_json
from vrambench.files.tables import read_table
from vrambench.spec import codec

T = TypeVar("T")

_FORMAT_VERSION = 1
_DESIGN, _FIGURES = "decision_replay.json", "published_figures.json"
_COUNTS = (
    "queries",
    "approved",
    "approved_within_margin",
    "approved_above_margin",
    "approved_memory_failure",
    "rejected_within_margin",
    "target_within_margin",
)


@dataclass(frozen=True, slots=True)
class Figures:
    """One method on one track, under the score's key names."""

    method: str
    track: str
    queries: int
    correct_three_state: int
    approved: int
    approved_within_margin: int
    approved_above_margin: int
    approved_memory_failure: int
    rejected_within_margin: int
    target_within_margin: int


def published_figures(published: Published) -> tuple[Figures, ...]:
    """The rows of published/estimator_scores.csv, without the rules that are computed here."""
    path = published.root / "published" / "estimator_scores.csv"
    if not path.is_file():
        return ()
    columns = ("method", "track", "three_state_accuracy", *_COUNTS)
    figures = []
    for place, row in read_table(path, columns).require(*columns).records():
        with at(place):
            counts = {name: whole(row[name], name) or 0 for name in _COUNTS}
            # The accuracy is given to four decimals, which is enough to recover the count.
            correct = round((number(row["three_state_accuracy"], "the accuracy") or 0) * counts["queries"])
        if row["method"] not in RULES:
            figures.append(Figures(row["method"], row["track"], correct_three_state=correct, **counts))
    return tuple(figures)


@dataclass(frozen=True)
class Suite:
    """Tasks are in the order of their ids."""

    tasks: tuple[Task, ...]
    design: Design | None = None
    figures: tuple[Figures, ...] = ()

    def __post_init__(self) -> None:
        queries = (question.query_id.lower() for task in self.tasks for question in task.queries)
        for kind, ids in (("query", queries), ("task", (task.task_id for task in self.tasks))):
            if repeated := [name for name, count in Counter(ids).items() if count > 1]:
                raise InputError(f"the benchmark's {kind} ids must differ, and {first_few(repeated)} repeat.")


def suite_of(published: Published, dataset: Dataset) -> Suite:
    """The definition that a published folder gives."""
    tasks = sorted(published_tasks(published, dataset) + harder_tasks(dataset), key=lambda task: task.task_id)
    return Suite(tuple(tasks), published_design(published), published_figures(published))


def suite_files(suite: Suite) -> dict[str, bytes]:
    """The definition as files, by name: one for each track, and one each for the design and the figures."""
    parts: dict[str, tuple[str, Any]] = {
        f"{track}.json": ("tasks", [task for task in suite.tasks if task.track == track]) for track in TRACKS
    }
    parts |= {_DESIGN: ("design", suite.design), _FIGURES: ("figures", suite.figures)}
    return {
        name: json_text({"format_version": _FORMAT_VERSION, key: codec.encode(value)}).encode()
        for name, (key, value) in parts.items()
        if value
    }


def read_suite(folder: Path) -> Suite:
    """The definition that `suite_files` made."""
    tasks = [
        task for track in TRACKS for task in _read(folder / f"{track}.json", "tasks", tuple[Task, ...]) or ()
    ]
    return Suite(
        tuple(sorted(tasks, key=lambda task: task.task_id)),
        _read(folder / _DESIGN, "design", Design),
        _read(folder / _FIGURES, "figures", tuple[Figures, ...]) or (),
    )


def _read(path: Path, key: str, kind: type[T]) -> T | None:
    if not path.is_file():
        return None
    document = read_json(path)
    # Decoding checks the types, and is much quicker than the schema; that only words the refusal.
    if not isinstance(document, dict) or document.get("format_version") != _FORMAT_VERSION:
        check(document, "tasks", str(path))
    return codec.decode(kind, document.get(key), f"{path}: {key}")
