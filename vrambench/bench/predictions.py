"""The predictions file: read as people save it, written as JSON Lines, a JSON array or CSV."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

from vrambench.bench.predictor import Prediction
from vrambench.bench.tasks import is_field_query
from vrambench.dataset import cells
from vrambench.dataset.outcomes import stage_named
from vrambench.errors import InputError, first_few, suggest
from vrambench.files.atomic import json_text, write_text
from vrambench.files.tables import csv_text, read_table, snake_case
from vrambench.spec import PREDICTABLE, Stage, State

_REQUIRED = ("query_id", "predicted_state")
_STAGE_COLUMNS = {f"peak_{stage}_mib": stage for stage in Stage}
_COLUMNS = (
    *_REQUIRED,
    *("predicted_peak_mib", "interval_low_mib", "interval_high_mib", "failure_probability", "limiting_stage"),
    *_STAGE_COLUMNS,
    *("predicted_step_s", "interval_low_s", "interval_high_s", "fallback", "saw_targets"),
)
_OPTIONAL = {*_COLUMNS[2:], "interval_mib", "interval_s"}
_MOST_PROBLEMS = 2000  # each takes a search for the nearest spelling


@dataclass(frozen=True, slots=True)
class Submission:
    """Predictions in the order given, with the line of each if they come from a file."""

    name: str
    predictions: tuple[Prediction, ...]
    lines: tuple[int, ...] = ()


def read_predictions(source: str | PathLike[str]) -> Submission:
    """The predictions of a file, or of standard input for `-`. Other columns are ignored."""
    table = read_table(source, _REQUIRED)
    if not table.rows:
        raise InputError(f"{table.name} holds no predictions.")
    if not all(is_field_query(row.get("query_id", "")) for _, row in table.records()):
        table.require(*_REQUIRED)
    columns = {name: _column(name) for name in table.columns}
    predictions, problems = [], []
    for line, (_, row) in zip(table.lines, table.records(), strict=True):
        try:
            predictions.append(_prediction({columns[name]: cell for name, cell in row.items() if cell}))
        except InputError as error:
            problems.append(f"line {line}: {error}")
        if len(problems) == _MOST_PROBLEMS:
            break
    if problems:
        count = f"{'at least ' * (len(problems) == _MOST_PROBLEMS)}{len(problems) - 5}"
        more = [f"and {count} more lines."] if len(problems) > 5 else []
        raise InputError(f"{table.name}, " + "\n  ".join(problems[:5] + more))
    return Submission(table.name, tuple(predictions), tuple(table.lines))


def checked(given: Prediction | Mapping[str, Any]) -> Prediction:
    """A program's prediction, or a row of the file as a mapping, held to the same rules as a file's."""
    row = prediction_row(given) if isinstance(given, Prediction) else given
    return _prediction({_column(key): str(value).strip() for key, value in row.items() if value is not None})


def prediction_row(prediction: Prediction) -> dict[str, Any]:
    """A prediction under the file's column names, without what it does not give."""
    low, high = prediction.interval_mib or (None, None)
    low_s, high_s = prediction.interval_s or (None, None)
    unsaid = prediction.state is State.UNRESOLVED and is_field_query(str(prediction.query_id))
    row = {
        "query_id": prediction.query_id,
        "predicted_state": None if unsaid else prediction.state,
        "predicted_peak_mib": prediction.peak_mib,
        "interval_low_mib": low,
        "interval_high_mib": high,
        "failure_probability": prediction.failure_probability,
        "limiting_stage": prediction.limiting_stage,
        **{f"peak_{stage}_mib": peak for stage, peak in prediction.stage_peaks_mib.items()},
        "predicted_step_s": prediction.step_s,
        "interval_low_s": low_s,
        "interval_high_s": high_s,
        "fallback": prediction.fallback or None,
        "saw_targets": prediction.saw_targets or None,
    }
    return {name: value for name, value in row.items() if value is not None}


def predictions_text(predictions: Iterable[Prediction], suffix: str = ".jsonl") -> str:
    """The file's text: CSV for `.csv`, an array for `.json`, and otherwise JSON Lines."""
    rows = [prediction_row(prediction) for prediction in predictions]
    if suffix.lower() == ".csv":
        return csv_text([name for name in _COLUMNS if any(name in row for row in rows)], rows)
    return json_text(rows) if suffix.lower() == ".json" else "".join(json.dumps(row) + "\n" for row in rows)


def write_predictions(path: str | PathLike[str], predictions: Iterable[Prediction]) -> None:
    """Write predictions in the format that the file's name asks for."""
    write_text(path, predictions_text(predictions, Path(path).suffix))


def _column(name: str) -> str:
    """People put `predicted_` before the optional columns too."""
    plain = name.removeprefix("predicted_")
    if plain == "kv_cache_mib":  # on a field track, the peak's column holds whichever figure is asked for
        return "predicted_peak_mib"
    if plain == "step_s":
        return "predicted_step_s"
    return plain if plain in _OPTIONAL else name


@lru_cache(maxsize=256)
def _state(cell: str) -> State:
    name = snake_case(cell)
    if name not in PREDICTABLE:
        raise InputError(
            f"predicted_state is {cell!r:.40}.{suggest(name, PREDICTABLE)} "
            f"It must be one of {', '.join(PREDICTABLE)}."
        )
    return State(name)


@lru_cache(maxsize=256)
def _stage(cell: str) -> Stage | None:
    stage = stage_named(cell)
    if stage is None and not cells.is_blank(cell):
        raise InputError(f"limiting_stage is {cell!r:.40}; the stages are {first_few(Stage, len(Stage))}.")
    return stage


def _seconds(cell: str, name: str) -> float | None:
    seconds = cells.number(cell, name)
    if seconds is not None and seconds < 0:
        raise InputError(f"{name} is {seconds:g}; a time cannot be negative.")
    return seconds


def _interval(
    row: Mapping[str, str], unit: str, read: Callable[[str, str], float | None]
) -> tuple[float, float] | None:
    ends = [row.get(f"interval_low_{unit}", ""), row.get(f"interval_high_{unit}", "")]
    if not cells.is_blank(pair := row.get(f"interval_{unit}", "")):
        ends = re.split(r"\s*[,;]\s*", pair.strip("[]() "))
    values = [read(end, "the interval") for end in ends]
    known = [value for value in values if value is not None]
    if not known:
        return None
    if len(values) != 2 or len(known) != 2 or known[0] > known[1]:
        raise InputError(f"the interval is {ends!r:.60}; it needs a low and a high end, in that order.")
    return known[0], known[1]


def _prediction(row: Mapping[str, str]) -> Prediction:
    query_id = row.get("query_id", "").strip("'\"` ")
    if not query_id:
        raise InputError("query_id is blank.")
    probability = cells.number(row.get("failure_probability", ""), "failure_probability")
    if probability is not None and not 0 <= probability <= 1:
        raise InputError(f"failure_probability is {probability:g}; it must be from 0 to 1.")
    peaks = {stage: cells.mebibytes(row[name], name) for name, stage in _STAGE_COLUMNS.items() if name in row}
    state = row.get("predicted_state", "")
    return Prediction(
        query_id=query_id,
        state=State.UNRESOLVED if is_field_query(query_id) and cells.is_blank(state) else _state(state),
        peak_mib=cells.mebibytes(row.get("predicted_peak_mib", ""), "predicted_peak_mib"),
        interval_mib=_interval(row, "mib", cells.mebibytes),
        failure_probability=probability,
        stage_peaks_mib={stage: peak for stage, peak in peaks.items() if peak is not None},
        limiting_stage=_stage(row.get("limiting_stage", "")),
        fallback=bool(cells.flag(row.get("fallback", ""), "fallback")),
        saw_targets=bool(cells.flag(row.get("saw_targets", ""), "saw_targets")),
        step_s=_seconds(row.get("predicted_step_s", ""), "predicted_step_s"),
        interval_s=_interval(row, "s", _seconds),
    )
