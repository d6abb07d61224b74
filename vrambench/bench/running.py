"""A selection of tracks, opened; and a rule run over its tasks, one at a time."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from traceback import extract_tb
from typing import Any

from vrambench.bench.benchmark import Benchmark, open_benchmark
from vrambench.bench.field.tasks import FieldBenchmark, FieldTask, open_field
from vrambench.bench.predictions import checked
from vrambench.bench.predictor import Prediction, TaskView
from vrambench.bench.rules import load_rule
from vrambench.bench.tasks import is_field_track
from vrambench.dataset.load import Source
from vrambench.errors import InputError, VrambenchError, first_few

AnyBenchmark = Benchmark | FieldBenchmark


def open_tracks(source: Source, track: str, margin_mib: int | None) -> AnyBenchmark:
    """A selection of tracks, on the study's runs or on the field records."""
    return (open_field if is_field_track(track) else open_benchmark)(source, track, margin_mib)


def run_rule(rule: str | type[Any], benchmark: AnyBenchmark) -> list[Prediction]:
    """A rule's predictions for the selected queries, in the order of their ids."""
    name = rule if isinstance(rule, str) else rule.__name__
    predictions = []
    # What an estimator prints must not end up in the predictions or the JSON on standard output.
    with redirect_stdout(sys.stderr):
        kind = load_rule(rule, track=benchmark.selection) if isinstance(rule, str) else rule
        for task in benchmark.views():
            predictions += _answers(kind, name, task)
    if getattr(kind, "saw_targets", False):
        predictions = [replace(prediction, saw_targets=True) for prediction in predictions]
    return sorted(predictions, key=lambda prediction: prediction.query_id)


def _answers(kind: type[Any], name: str, task: TaskView | FieldTask) -> list[Prediction]:
    place = f"the rule {name}, on {task.task_id}"
    try:
        given = list(kind().predict(task))
        if strangers := [each for each in given if not isinstance(each, Prediction)]:
            raise InputError(f"predict() must give Prediction objects, not {strangers[0]!r:.60}.")
        answers = [checked(each) for each in given]
    except VrambenchError as error:
        raise InputError(f"{place}: {error}") from error
    except Exception as error:
        frame = extract_tb(error.__traceback__)[-1]
        raise InputError(
            f"{place}: {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
        ) from error
    asked, answered = {query.query_id for query in task.queries}, {each.query_id for each in answers}
    if asked != answered or len(answers) != len(asked):
        raise InputError(
            f"{place}: {len(answers)} predictions for {len(asked)} queries; each query needs exactly one."
            + (f" Missing or unknown: {first_few(sorted(asked ^ answered))}." if asked != answered else "")
        )
    return answers
