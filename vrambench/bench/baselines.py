"""The reference results in `baselines/`: how they are made, read back, and checked to be current."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vrambench.bench.benchmark import Benchmark, configurations_of, open_benchmark
from vrambench.bench.field.scores import field_score, match_field
from vrambench.bench.field.tasks import FieldBenchmark, records_at
from vrambench.bench.leaderboard import Entrant, rank
from vrambench.bench.predictions import (
    Submission,
    checked,
    prediction_row,
    predictions_text,
    read_predictions,
)
from vrambench.bench.predictor import Prediction
from vrambench.bench.rules import RULES, rules_of
from vrambench.bench.running import AnyBenchmark, open_tracks, run_rule
from vrambench.bench.scoring.answers import match
from vrambench.bench.scoring.report import score
from vrambench.bench.tasks import ALL_FIELD, EVERY, TIME_TRACK
from vrambench.dataset.field import load_field
from vrambench.dataset.load import Source
from vrambench.files.atomic import json_text
from vrambench.files.locations import bundled
from vrambench.files.text import read_text

# Solvers stop at slightly different points on different processors and library builds.
_TOLERANCE_MIB = 10.0
_TOLERANCE_S = 0.5
_TOLERANCE = 0.01


def benchmarks_for(source: Source, track: str, margin_mib: int | None) -> list[AnyBenchmark]:
    """What a leaderboard covers. For `every`, that is the field tracks too, where the data has them."""
    first = open_tracks(source, track, margin_mib)
    if first.selection != EVERY or margin_mib is not None:
        return [first]
    others = (FieldBenchmark(records_at(source), selection) for selection in (ALL_FIELD, TIME_TRACK))
    return [first, *(each for each in others if each.tasks)]


def references(benchmark: AnyBenchmark, source: Source) -> list[Entrant] | None:
    """The reference rules' stored predictions, if they are for this data and these labels."""
    if isinstance(benchmark, Benchmark):
        return (
            stored() if benchmark.margin_mib is None and (source is None or is_bundled(benchmark)) else None
        )
    if benchmark.records != load_field():
        return None
    whole = benchmark.narrowed(_stored_with(benchmark))
    entrants = stored(_folder(benchmark), rules_of(benchmark.selection))
    # They no longer hold once a record has been added.
    asked = {query.query_id for task in whole.tasks for query in task.queries}
    return entrants if {each.query_id for each in entrants[0].submission.predictions} == asked else None


def computed(benchmark: AnyBenchmark) -> list[Entrant]:
    """The reference rules, run now. Their figures are rounded as they are stored."""
    return [
        Entrant(Submission(rule, tuple(map(_rounded, run_rule(rule, benchmark)))), "reference")
        for rule in rules_of(benchmark.selection)
    ]


def stored(folder: str = "", rules: Iterable[str] = RULES) -> list[Entrant]:
    """The reference rules' bundled predictions."""
    paths = {rule: bundled("baselines", folder + _predictions_file(rule)) for rule in rules}
    return [Entrant(replace(read_predictions(path), name=rule), "reference") for rule, path in paths.items()]


def is_bundled(benchmark: Benchmark) -> bool:
    """Whether the selected tasks and their measurements are those that the stored predictions are for."""
    ours = open_benchmark(None, benchmark.selection)
    theirs = benchmark.dataset.by_id
    used = configurations_of(benchmark.tasks)
    return set(benchmark.tasks) <= set(ours.tasks) and all(theirs[k] == ours.dataset.by_id[k] for k in used)


def baseline_files(entrants: Sequence[Entrant], benchmark: AnyBenchmark) -> dict[str, str]:
    """Each rule's predictions and scores, and the leaderboard, by path."""
    files = {}
    for submission in (entrant.submission for entrant in entrants):
        if isinstance(benchmark, Benchmark):
            report: dict[str, Any] = score(match(submission, benchmark), benchmark) | {"per_task": {}}
        else:
            report = field_score(match_field(submission, benchmark), benchmark)
            report["per_track"] = {
                name: part | {"per_source": {}} for name, part in report["per_track"].items()
            }
        files[_predictions_file(submission.name)] = predictions_text(submission.predictions)
        files[f"scores/{submission.name}.json"] = json_text(report)
    files["leaderboard.json"] = json_text(rank(entrants, benchmark))
    return {_folder(benchmark) + name: text for name, text in files.items()}


def stale(files: Mapping[str, str], folder: Path) -> list[str]:
    """For each file that a folder lacks or has with other results, a sentence on its first difference."""
    problems = []
    for name, text in files.items():
        if not (folder / name).is_file():
            problems.append(f"{name} is missing")
            continue
        try:
            old = _parsed(read_text(folder / name), name)
        except ValueError:
            problems.append(f"{name} is not valid JSON")
            continue
        if difference := next(_differences(old, _parsed(text, name), ""), None):
            problems.append(f"{name}{difference}")
    return problems


def _stored_with(benchmark: FieldBenchmark) -> str:
    """The selection whose stored predictions hold this one's."""
    return TIME_TRACK if benchmark.selection == TIME_TRACK else ALL_FIELD


def _folder(benchmark: AnyBenchmark) -> str:
    return "" if isinstance(benchmark, Benchmark) else f"{_stored_with(benchmark)}/"


def _predictions_file(rule: str) -> str:
    return f"predictions/{rule}.jsonl"


def _rounded(prediction: Prediction) -> Prediction:
    row = prediction_row(prediction)
    figures = {
        k: round(v, 1 if k.endswith(("_mib", "_s")) else 4) for k, v in row.items() if isinstance(v, float)
    }
    return checked(row | figures)


def _parsed(text: str, name: str) -> Any:
    return [json.loads(line) for line in text.splitlines()] if name.endswith(".jsonl") else json.loads(text)


def _differences(old: Any, new: Any, place: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key), new.get(key), f"{place}/{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(pair[0], pair[1], f"{place}/{index}")
    elif isinstance(old, float) and isinstance(new, float):
        if place.endswith("_s"):
            close = math.isclose(old, new, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE_S)
        else:
            close = math.isclose(old, new, abs_tol=_TOLERANCE_MIB if "_mib" in place else _TOLERANCE)
        if not close:
            yield f", at {place}: stored {old}, computed {new}"
    elif old != new:
        yield f", at {place or '/'}: stored {old!r:.60}, computed {new!r:.60}"
