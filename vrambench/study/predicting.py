"""Predictions for a study's configurations, from rules and from files, with the models behind them."""

import inspect
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from vrambench.bench.benchmark import Benchmark
from vrambench.bench.predictions import checked, read_predictions
from vrambench.bench.predictor import Prediction
from vrambench.bench.rules import RULES, load_rule
from vrambench.bench.rules.learned import Proxies, fit_components
from vrambench.bench.running import run_rule
from vrambench.bench.suite import Suite
from vrambench.bench.tasks import QueryIds, Task
from vrambench.bench.tracks import nearest_to
from vrambench.dataset.load import load_dataset
from vrambench.dataset.model import Configuration, Dataset
from vrambench.errors import InputError, first_few
from vrambench.files.atomic import json_text
from vrambench.fitting.fit import fit_constants
from vrambench.fitting.profiles import load_profile
from vrambench.memory.constants import Constants, shipped
from vrambench.memory.forecast import forecast
from vrambench.spec import DEFAULT_MARGIN_MIB, Job, Run, Schedule, Versions
from vrambench.study.matrix import Matrix, slug

_PROFILE = "profile:"
_TRACK = "study"
_BLIND = ("always_approve", "always_reject")


@dataclass(frozen=True, slots=True)
class Predicted:
    """One method's predictions, in the order of the matrix."""

    origin: Literal["rule", "file"]
    source: str
    predictions: tuple[Prediction, ...]
    models: dict[str, bytes] = field(default_factory=dict)  # by file name


def predictor_name(rule: str) -> str:
    """`examples.my_estimator:Shifted` as `shifted`, to name its file and its score."""
    own = rule if rule.startswith(_PROFILE) else rule.rpartition(":")[2]
    return slug(own.removesuffix(".json").replace("-", "_")) or "predictor"


def check_predictors(rules: Sequence[str]) -> None:
    """Refuse a misspelt rule, and two of one name. The user's own classes are not imported for this."""
    for name, times in Counter(map(predictor_name, rules)).items():
        if times > 1:
            raise InputError(f"two predictors would be named {name}. Rename one of them.")
    for rule in rules:
        if ":" not in rule:
            load_rule(rule)


def by_rule(rule: str, matrix: Matrix, sources: Dataset) -> Predicted:
    """A rule's answers from the labelled `sources`. One for a setting that it was fitted to is marked."""
    key = rule.strip().lower().replace("-", "_")
    if fitted := _constants(rule if rule.startswith(_PROFILE) else key, sources):
        constants, seen = fitted
        models = {"constants.json": json_text(constants.to_dict()).encode()}
        predictions = [
            checked(Prediction.from_forecast(target.configuration_id, forecast(target.job, constants)))
            for target in matrix.targets
        ]
    else:
        answers = {each.query_id: each for each in run_rule(rule, _as_benchmark(matrix, sources))}
        predictions, seen = [answers[name] for name in matrix.target], () if key in _BLIND else sources.runs
        models = _coefficients(sources) if key == "component_regression" else {}
        if key not in RULES:
            with suppress(OSError, TypeError):
                models["source.py.txt"] = Path(inspect.getfile(load_rule(rule))).read_bytes()
    settings = {_setting(job) for job in {run.job for run in seen}}
    marked = (
        replace(prediction, saw_targets=prediction.saw_targets or _setting(target.job) in settings)
        for prediction, target in zip(predictions, matrix.targets, strict=True)
    )
    return Predicted("rule", rule, tuple(marked), models)


def from_file(path: Path, matrix: Matrix) -> Predicted:
    """A predictions file whose query ids are the configuration ids."""
    submission = read_predictions(path)
    given = [replace(each, query_id=each.query_id.lower()) for each in submission.predictions]
    times = Counter(each.query_id for each in given)
    lines = {each.query_id: line for each, line in zip(given, submission.lines, strict=True)}
    problems = {
        "missing": [key for key in matrix.target if key not in times],
        "unknown": [f"{key:.80} (line {lines[key]})" for key in times if key not in matrix.target],
        "repeated": [f"{key:.80} (line {lines[key]})" for key in times if times[key] > 1],
    }
    if listed := "".join(f"\n  {kind}: {first_few(ids)}" for kind, ids in problems.items() if ids):
        raise InputError(
            f"{submission.name} needs exactly one prediction for each configuration.{listed}\n"
            "  `vrambench protocol inputs DIR` lists their ids."
        )
    by_id = {each.query_id: each for each in given}
    return Predicted("file", path.name, tuple(by_id[key] for key in matrix.target))


def _constants(rule: str, sources: Dataset) -> tuple[Constants, Iterable[Run]] | None:
    """The constants of vrambench's own forecast under a rule, and the runs that they were fitted to."""
    if rule == "shipped":
        return shipped(), load_dataset().runs
    if rule == "timeline":
        return fit_constants(sources.runs), sources.runs
    if rule.startswith(_PROFILE):
        profile = load_profile(rule.removeprefix(_PROFILE))
        return profile.constants, (*load_dataset().runs, *profile.runs)
    return None


def _as_benchmark(matrix: Matrix, sources: Dataset) -> Benchmark:
    # A source may share a target's id, as when a study is repeated.
    targets = [Configuration(f"target:{each.configuration_id}", each.job) for each in matrix.targets]
    nearest = (nearest_to(target.job, sources.configurations) for target in targets)
    questions = tuple(
        QueryIds(key, target.id, source.id if source else None)
        for key, target, source in zip(matrix.target, targets, nearest, strict=True)
    )
    task = Task("this study", _TRACK, tuple(sources.by_id), questions)
    return Benchmark(Dataset((*sources.configurations, *targets)), Suite((task,)), _TRACK)


def _setting(job: Job) -> str:
    """Equal for jobs so alike that a measurement of one gives the other away."""
    return replace(job, schedule=Schedule(), versions=Versions(), margin_mib=DEFAULT_MARGIN_MIB).id


def _coefficients(sources: Dataset) -> dict[str, bytes]:
    completed = [each for each in sources.configurations if each.completed and each.peak_mib is not None]
    if len(completed) <= len(Proxies._fields):
        return {}
    coefficients, scales = fit_components(completed)
    model = {
        "intercept_gib": coefficients[0],
        "coefficients_gib": dict(zip(Proxies._fields, coefficients[1:].tolist(), strict=True)),
        "scales": dict(zip(Proxies._fields, scales.tolist(), strict=True)),
    }
    return {"coefficients.json": json_text(model).encode()}
