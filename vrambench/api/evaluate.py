"""`vrambench.evaluate` and `vrambench.load_dataset`."""

import json
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from vrambench.bench.field.scores import field_comparison, field_rows, field_score, match_field
from vrambench.bench.field.tasks import FieldBenchmark
from vrambench.bench.predictions import Submission, checked, read_predictions
from vrambench.bench.predictor import Prediction, Predictor
from vrambench.bench.running import AnyBenchmark, open_tracks, run_rule
from vrambench.bench.scoring.answers import match
from vrambench.bench.scoring.report import comparison, query_rows, score
from vrambench.dataset import load
from vrambench.dataset.model import Dataset
from vrambench.dataset.run_table import at
from vrambench.errors import InputError
from vrambench.files.atomic import write_json, write_text
from vrambench.files.tables import csv_text

SAVED = ("queries.jsonl", "queries.csv", "scores.json")  # in `output_dir`

Predictions = str | PathLike[str] | type[Predictor] | Iterable[Prediction | Mapping[str, Any]]


def evaluate(
    predictions: Predictions,
    *,
    track: str = "all",
    data: str | PathLike[str] | None = None,
    margin_mib: int | None = None,
    against: Predictions | None = None,
    output_dir: str | PathLike[str] | None = None,
) -> dict[str, Any]:
    """Score predictions against the measurements, and return what `vrambench evaluate --json` prints.

    `predictions` is a file, `Prediction` objects, rows with `query_id` and `predicted_state`, or an
    estimator class, which is then run. `track` is by default the 400 published queries. `data` is a release
    or the published folder, in place of the bundled one. `margin_mib` relabels the targets from their peaks.
    `against` adds a paired `comparison` with other predictions. `output_dir` gets `scores.json`, and a line
    for each query in `queries.jsonl` and `queries.csv`. Raises `InputError` on bad predictions. The field
    tracks have a score of their own shape; see docs/benchmark.md.
    """
    benchmark = open_tracks(data, track, margin_mib)
    ours = _submission(predictions, benchmark)
    other = None if against is None else _submission(against, benchmark)
    if isinstance(benchmark, FieldBenchmark):
        given = match_field(ours, benchmark)
        report, rows = field_score(given, benchmark), field_rows(given) if output_dir is not None else []
        if other:
            report["comparison"] = field_comparison(given, match_field(other, benchmark), other.name)
    else:
        answers = match(ours, benchmark)
        report, rows = score(answers, benchmark), query_rows(answers) if output_dir is not None else []
        if other:
            report["comparison"] = comparison(answers, match(other, benchmark), other.name)
    if output_dir is not None:
        _save(Path(output_dir), report, rows)
    return report


def _submission(predictions: Predictions, benchmark: AnyBenchmark) -> Submission:
    if isinstance(predictions, str | PathLike):
        return read_predictions(predictions)
    if isinstance(predictions, type):
        return Submission(predictions.__name__, tuple(run_rule(predictions, benchmark)))
    rows = []
    for number, row in enumerate(predictions, 1):
        with at(f"the predictions, row {number}"):
            if not isinstance(row, Prediction | Mapping):
                raise InputError(
                    f"expected a Prediction or a mapping with query_id and predicted_state, not {row!r:.60}. "
                    'For a data frame, pass its .to_dict("records").'
                )
            rows.append(checked(row))
    return Submission("the list of predictions", tuple(rows))


def _save(folder: Path, report: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    lines, table, scores = (folder / name for name in SAVED)
    write_text(lines, "".join(json.dumps(row) + "\n" for row in rows))
    write_text(table, csv_text(dict.fromkeys(name for row in rows for name in row), rows))
    write_json(scores, report)


def load_dataset(source: str | PathLike[str] | None = None) -> Dataset:
    """Measured GPU runs, as `.runs` and as the labelled `.configurations` that they belong to.

    `source` is a release folder, the published RLVRAMBench folder or a run table. Without it, the bundled
    release is read, which needs no network. Raises `InputError` if the source is damaged or not one of those.
    """
    return load.load_dataset(source)
