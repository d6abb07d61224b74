"""The selected tasks with their measurements, and what a method may see of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from vrambench.bench.predictor import Query, TaskView
from vrambench.bench.suite import Suite, published_figures, read_suite, suite_of
from vrambench.bench.tasks import (
    ALL,
    PUBLISHED_TRACKS,
    QueryIds,
    Task,
    is_field_track,
    selection_named,
    tracks_of,
)
from vrambench.bench.tracks import published_tasks
from vrambench.dataset.load import Source, load_dataset, locate
from vrambench.dataset.model import Configuration, Dataset, with_margin
from vrambench.dataset.published import Published, read_benchmark, read_published
from vrambench.errors import InputError, first_few
from vrambench.files.locations import bundled
from vrambench.spec import Run, State


@dataclass(frozen=True)
class Benchmark:
    """`tasks` are those of the selection; `margin_mib` is set if the labels were recomputed for it."""

    dataset: Dataset
    suite: Suite
    selection: str
    margin_mib: int | None = None

    @property
    def tasks(self) -> tuple[Task, ...]:
        return _selected(self.suite, self.selection)

    @cached_property
    def query_tracks(self) -> dict[str, str]:
        """The track of every query, selected or not, by its id in lower case."""
        return {each.query_id.lower(): task.track for task in self.suite.tasks for each in task.queries}

    def questions(self) -> Iterator[tuple[Task, QueryIds]]:
        """Every selected query, with its task."""
        return ((task, question) for task in self.tasks for question in task.queries)

    def view(self, task: Task) -> TaskView:
        """What a method may see of a task: its sources in full, and of its targets only the jobs."""
        by_id = self.dataset.by_id
        queries = (
            Query(each.query_id, by_id[each.target].job, by_id.get(each.matched_source or ""))
            for each in task.queries
        )
        return TaskView(task.task_id, task.track, tuple(by_id[key] for key in task.sources), tuple(queries))

    def views(self) -> Iterator[TaskView]:
        """What a method may see of each selected task."""
        return map(self.view, self.tasks)

    def narrowed(self, selection: str) -> "Benchmark":
        """The same data under a selection of fewer tracks."""
        return replace(self, selection=selection)


def open_suite(source: Source, selection: str | None = None) -> tuple[Dataset, Suite]:
    """A source's measurements and definition. A release without `tasks/` of its own has the bundled ones.

    With a selection, configurations that it does not need may be left out.
    """
    path = locate(source)
    if published := Published.find(path):
        if selection in (ALL, *PUBLISHED_TRACKS):
            return _published_tracks(published)
        dataset = read_published(published)
        return dataset, suite_of(published, dataset)
    suite = read_suite(path / "tasks" if (path / "tasks").is_dir() else bundled("tasks"))
    return load_dataset(
        source, only=configurations_of(_selected(suite, selection)) if selection else None
    ), suite


def _published_tracks(published: Published) -> tuple[Dataset, Suite]:
    """These need no panel. The bundled harder tasks come along so that their query ids are recognised."""
    dataset = read_benchmark(published)
    harder = [task for task in read_suite(bundled("tasks")).tasks if task.track not in PUBLISHED_TRACKS]
    tasks = sorted(published_tasks(published, dataset) + harder, key=lambda task: task.task_id)
    return dataset, Suite(tuple(tasks), figures=published_figures(published))


def open_benchmark(source: Source = None, track: str = ALL, margin_mib: int | None = None) -> Benchmark:
    """A track of the benchmark, by default the 400 published queries on the bundled measurements."""
    selection = selection_named(track)
    if is_field_track(selection):
        raise InputError(
            f"{selection} is a field track, which only inputs, baseline, evaluate and leaderboard take."
        )
    dataset, suite = open_suite(source, selection)
    if margin_mib is not None:
        dataset = with_margin(dataset, margin_mib)
    benchmark = Benchmark(dataset, suite, selection, margin_mib)
    place = source or "the bundled release"
    if not benchmark.tasks:
        raise InputError(f"{place} has no queries for the track {selection}: it lacks the runs behind it.")
    labelled = {each.id for each in dataset.configurations if each.state is not State.UNRESOLVED}
    if lacking := sorted(configurations_of(benchmark.tasks) - labelled):
        raise InputError(
            f"{place} has no label for {len(lacking)} configurations that the tasks need: "
            f"{first_few(lacking)}. Give a whole release, or leave out --data."
        )
    return benchmark


def _selected(suite: Suite, selection: str) -> tuple[Task, ...]:
    return tuple(task for task in suite.tasks if task.track in tracks_of(selection) and task.queries)


def configurations_of(tasks: Iterable[Task]) -> set[str]:
    """The ids of the tasks' sources and targets."""
    return {key for task in tasks for key in (*task.sources, *(each.target for each in task.queries))}


def export_inputs(benchmark: Benchmark) -> list[dict[str, Any]]:
    """One object for each task: its sources with their measurements, and its targets with settings alone."""
    by_id = benchmark.dataset.by_id
    return [
        {
            "task_id": task.task_id,
            "track": task.track,
            "source": [_source(by_id[key]) for key in task.sources],
            "targets": [
                {
                    "query_id": question.query_id,
                    "matched_source_configuration_id": question.matched_source,
                    "settings": _settings(by_id[question.target]),
                    "job": by_id[question.target].job.to_dict(),
                }
                for question in task.queries
            ],
        }
        for task in benchmark.tasks
    ]


def _settings(configuration: Configuration) -> dict[str, str]:
    return {"configuration_id": configuration.id, "case_id": configuration.case_id} | configuration.settings


def _source(source: Configuration) -> dict[str, Any]:
    # Text, as in the published outcomes.csv, so that one reader serves every track.
    measurements = source.published or {
        "configuration_id": source.id,
        "observed_state": source.state.value,
        "eligible_processes": str(source.eligible_runs),
        "max_completed_run_peak_mib": "" if source.peak_mib is None else str(source.peak_mib),
        "recorded_attempts": str(source.recorded_attempts),
    }
    return {
        "settings": _settings(source),
        "measurements": measurements,
        "job": source.job.to_dict(),
        "runs": [_run(run) for run in source.runs],
    }


def _run(run: Run) -> dict[str, Any]:
    names = ("run_id", "seed", "state", "observed_peak_mib", "stage_peaks_mib", "failure_kind")
    return {name: getattr(run, name) for name in (*names, "terminal_stage", "elapsed_seconds")}
