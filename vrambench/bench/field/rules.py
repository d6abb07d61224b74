"""The reference rules on the field tracks. What a rule cannot be applied to, it leaves as a miss."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from vrambench.bench.field.tasks import OUTCOME, FieldQuery, FieldTask, figure_gib
from vrambench.bench.predictor import Prediction
from vrambench.bench.rules.learned import FEWEST_ROWS, SEED, Matrix, Proxies, boosted_trees, proxies
from vrambench.dataset.field import ALLOCATED, KV_CACHE, FieldRecord
from vrambench.dataset.field_jobs import device_of, job_of, model_of
from vrambench.dataset.load import load_dataset
from vrambench.errors import InputError
from vrambench.fitting.field import fit_to_field
from vrambench.fitting.fit import fit_constants
from vrambench.memory.constants import Constants, shipped
from vrambench.memory.forecast import forecast
from vrambench.spec import State, state_of_peak

# Settings by the last part of their names, in any framework. Where several match, the largest counts.
_SETTINGS = tuple(
    re.compile(f"(?:.*\\.|--)?(?:{names})")
    for names in (
        "gpu_memory_utilization|mem_fraction_static",
        "tensor.(?:model.)?parallel.size|tp_size",
        "pipeline.(?:model.)?parallel.size|pp_size",
        "ulysses_sequence_parallel_size|context.parallel.size|cp",
        "max_(?:response|completion|seq)_length|max_model_len|seq.len(?:gth)?|context_length|max_length",
        "(?:ppo_)?micro.batch.size(?:_per_gpu)?|per_device_train_batch_size",
        "lora_rank|r",
        "param_offload|offload_params",
        "load_in_4bit",
    )
)
_TASKS = ("rl", "sft", "pretraining", "generation")
_BILLIONS = re.compile(r"(?<![a-z\d.])(\d+(?:\.\d+)?)b(?![a-z])", re.IGNORECASE)

Fit = Callable[[Matrix, Matrix, Matrix, bool], Any]  # features, truths, the queries' features, is it a label


def miss(query: FieldQuery) -> Prediction:
    """No answer. The file's format wants a state, and the only safe one is a rejection."""
    return Prediction(query.query_id, State.MEMORY_FAILURE, fallback=True)


@lru_cache(maxsize=4096)
def features(record: FieldRecord) -> tuple[float, ...]:
    """Logarithms of what any record says, whether or not it has a job; NaN where it does not say."""
    device, given = device_of(record), record.settings.items()
    numbers = [(key, value) for key, value in given if isinstance(value, int | float) and value >= 0]
    sizes = [
        _millions(record),
        device.capacity_mib / 1024 if device else None,
        record.gpus,
        *(max((value for key, value in numbers if name.fullmatch(key)), default=None) for name in _SETTINGS),
    ]
    logarithms = (math.nan if size is None else math.log1p(size) for size in sizes)
    return *logarithms, *(float(record.task == task) for task in _TASKS)


def _millions(record: FieldRecord) -> float | None:
    """The model's parameters: from its shape, else from its name, else from its depth and width."""
    if model := model_of(record):
        return model.parameters / 1e6
    if named := _BILLIONS.search(record.model or ""):
        return 1000 * float(named[1])
    layers, width = (record.model_config.get(name) for name in ("num_layers", "hidden_size"))
    return 12 * abs(layers) * width**2 / 1e6 if isinstance(layers, int) and isinstance(width, int) else None


def _truth(record: FieldRecord, asks: str) -> float | None:
    """1 for a failure and 0 for a run, or a figure in MiB."""
    if asks == OUTCOME:
        return float(not record.ran)
    gib = figure_gib(record, asks)
    return gib and 1024 * gib


def _answer(query: FieldQuery, value: float) -> Prediction:
    if query.asks != OUTCOME:
        return Prediction(query.query_id, State.WITHIN_MARGIN, value)
    state = State.MEMORY_FAILURE if value > 0.5 else State.WITHIN_MARGIN
    return Prediction(query.query_id, state, failure_probability=value)


def _learned(task: FieldTask, fit: Fit) -> Iterator[Prediction]:
    """One model for each thing that is asked. Figures are fitted as logarithms."""
    for asks in sorted({query.asks for query in task.queries}):
        queries, is_label = [query for query in task.queries if query.asks == asks], asks == OUTCOME
        known = [
            (features(each), truth) for each in task.sources if (truth := _truth(each, asks)) is not None
        ]
        if len(known) < FEWEST_ROWS or len({truth for _, truth in known}) < 2:
            yield from map(miss, queries)
            continue
        rows, truths = map(np.array, zip(*known, strict=True))
        asked = np.array([features(query.record) for query in queries])
        values = fit(rows, truths if is_label else np.log(truths), asked, is_label)
        yield from map(_answer, queries, (values if is_label else np.exp(values)).tolist())


class FieldSourceLabel:
    """The outcome or figure of the nearest record."""

    def candidates(self, task: FieldTask, query: FieldQuery) -> Sequence[FieldRecord]:
        return task.sources

    def predict(self, task: FieldTask) -> Iterator[Prediction]:
        for query in task.queries:
            pool = [each for each in self.candidates(task, query) if _truth(each, query.asks) is not None]
            if not pool:
                yield miss(query)
                continue
            gaps = np.abs(np.array([features(each) for each in pool]) - features(query.record))
            nearest = pool[int(np.argmin(np.nan_to_num(gaps, nan=0.5).sum(axis=1).round(6)))]
            yield _answer(query, _truth(nearest, query.asks) or 0.0)


class FieldDonorCopy(FieldSourceLabel):
    """The same, among the records of the same task and engine."""

    def candidates(self, task: FieldTask, query: FieldQuery) -> Sequence[FieldRecord]:
        kind = query.record.task, query.record.engine
        return [each for each in task.sources if (each.task, each.engine) == kind]


class FieldComponentRegression:
    """Non-negative least squares on the study's proxies. An outcome is judged by the allocated peak."""

    def predict(self, task: FieldTask) -> Iterator[Prediction]:
        from scipy.optimize import nnls

        for query in task.queries:
            asks = ALLOCATED if query.asks == OUTCOME else query.asks
            # The cache is the engine's budget, less everything else.
            signs = [1 if asks != KV_CACHE or name == "generation_budget" else -1 for name in Proxies._fields]
            known = [
                (proxies(job), truth)
                for each in task.sources
                if query.job and (truth := _truth(each, asks)) and (job := job_of(each))
            ]
            if query.job is None or len(known) < FEWEST_ROWS:
                yield miss(query)
                continue
            rows, truths = map(np.array, zip(*known, strict=True))
            mib = max(0.0, float(nnls(rows * signs, truths)[0] * signs @ proxies(query.job)))
            if query.asks == OUTCOME:
                state = state_of_peak(mib, query.job.device.capacity_mib, query.job.margin_mib)
                yield Prediction(query.query_id, state)
            else:
                yield _answer(query, mib)


class FieldLogistic:
    """Logistic regression for outcomes, and ridge regression for figures, on the standardised features."""

    def predict(self, task: FieldTask) -> Iterator[Prediction]:
        from sklearn.impute import SimpleImputer
        from sklearn.linear_model import LogisticRegression, Ridge
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        def fit(rows: Matrix, truths: Matrix, asked: Matrix, is_label: bool) -> Any:
            last = LogisticRegression(class_weight="balanced", random_state=SEED) if is_label else Ridge()
            model = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler(), last)
            model.fit(rows, truths)
            return model.predict_proba(asked)[:, 1] if is_label else model.predict(asked)

        return _learned(task, fit)


class FieldLightGBM:
    """Gradient-boosted trees on the features."""

    def predict(self, task: FieldTask) -> Iterator[Prediction]:
        def fit(rows: Matrix, truths: Matrix, asked: Matrix, is_label: bool) -> Any:
            objective = {"objective": "binary", "is_unbalance": True} if is_label else {"objective": "l2"}
            return boosted_trees(objective, rows, truths, asked)

        return _learned(task, fit)


class FieldTimelineRule:
    """vrambench's forecast, fitted to the study's runs and then to the task's sources alone."""

    def constants(self, task: FieldTask) -> Constants:
        return _fitted(task.sources)

    def predict(self, task: FieldTask) -> Iterator[Prediction]:
        for query in task.queries:
            yield _forecast(query, self.constants(task)) if query.job else miss(query)


class FieldShipped(FieldTimelineRule):
    """The forecast as `predict` runs it. Its constants were fitted to every bundled record."""

    saw_targets = True

    def constants(self, task: FieldTask) -> Constants:
        return shipped()


@cache
def _of_the_study() -> Constants:
    return fit_constants(load_dataset().runs)


@lru_cache(maxsize=64)
def _fitted(sources: tuple[FieldRecord, ...]) -> Constants:
    """The three tracks hold out the same sources."""
    return fit_to_field(sources, _of_the_study())


def _forecast(query: FieldQuery, constants: Constants) -> Prediction:
    assert query.job is not None
    try:
        result = forecast(query.job, constants)
    except InputError:
        return miss(query)
    if query.asks == OUTCOME:
        return Prediction(query.query_id, result.state, failure_probability=result.failure_probability)
    if (gib := getattr(result.logged, query.asks, None)) is None:
        return miss(query)
    ends = result.logged.interval_gib.get(query.asks)
    interval_mib = (1024 * ends[0], 1024 * ends[1]) if ends else None
    return Prediction(query.query_id, result.state, 1024 * gib, interval_mib)
