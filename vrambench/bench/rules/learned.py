"""Rules fitted to one task's sources. Where those are too few, they copy the source label and say so."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vrambench.bench.predictor import Prediction, Query, TaskView
from vrambench.bench.rules.copying import fallback
from vrambench.dataset.model import Configuration
from vrambench.errors import MissingRequirementError
from vrambench.spec import PREDICTABLE, Job, State, Trainer, state_of_peak

SEED = 20260915  # the study's
FEWEST_ROWS = 9  # one for each proxy, and the intercept

Matrix = NDArray[np.float64]
_GIB = 2**30


class Proxies(NamedTuple):
    """The study's eight rough sizes of a job, each in GiB per device."""

    actor_shards: float
    adapter_optimizer: float
    generation_budget: float
    generation_replica: float
    largest_unit: float
    checkpoint_boundaries: float
    vocabulary_output: float
    resident_shards: float


def proxies(job: Job) -> Proxies:
    """The proxies as the study defines them, for LoRA; they have no term for full fine-tuning or a critic."""
    model, rollout, trainer = job.model, job.rollout, job.trainer or Trainer()
    adapters = model.lora_parameters(trainer.lora_rank, trainer.lora_targets)
    elements = model.parameters + adapters
    caps = job.lengths.max_prompt + job.lengths.max_response
    length = min(rollout.max_model_len or caps, caps)
    sequences = trainer.batch_size * rollout.samples / job.gpus
    logprob_batch = max(
        trainer.logprob_micro_batch or trainer.micro_batch, trainer.reference_micro_batch or 0
    )
    update_tokens = min(trainer.micro_batch, sequences) * length
    logprob_tokens = min(logprob_batch, sequences) * length
    shards = 4 * elements / job.gpus
    sizes_bytes = (
        shards,
        0 if trainer.optimizer_offload else 8 * adapters / job.gpus,
        rollout.utilization * job.device.capacity_mib * 2**20,
        2 * elements / rollout.tensor_parallel,
        4 * max(model.layer_parameters, model.non_layer_parameters, model.largest_tensor_parameters),
        2 * update_tokens * (model.layers + 1) * model.hidden_size,
        2 * max(update_tokens, logprob_tokens) * model.vocab_size,
        0 if trainer.param_offload else shards,
    )
    return Proxies(*(size / _GIB for size in sizes_bytes))


def _features(items: Iterable[Configuration | Query]) -> Matrix:
    return np.array([proxies(item.job) for item in items], dtype=np.float64)


def _classes(sources: Iterable[Configuration]) -> list[int]:
    return [PREDICTABLE.index(source.state) for source in sources]


def _by_probability(queries: Sequence[Query], probabilities: Any) -> Iterator[Prediction]:
    for query, row in zip(queries, probabilities, strict=True):
        failure = float(row[PREDICTABLE.index(State.MEMORY_FAILURE)])
        yield Prediction(query.query_id, PREDICTABLE[int(np.argmax(row))], failure_probability=failure)


def fit_components(completed: Sequence[Configuration]) -> tuple[Matrix, Matrix]:
    """Non-negative coefficients in GiB, intercept first, and what each proxy is divided by."""
    from scipy.optimize import nnls

    features = _features(completed)
    scales = np.maximum(features.max(axis=0), 1)
    design = np.column_stack([np.ones(len(features)), features / scales])
    coefficients, _ = nnls(design, np.array([source.peak_mib for source in completed]) / 1024)
    return coefficients, scales


class ComponentRegression:
    """Non-negative least squares from the proxies to the peak, with the study's start-up guard."""

    def predict(self, task: TaskView) -> Iterator[Prediction]:
        completed = [source for source in task.sources if source.completed and source.peak_mib is not None]
        if len(completed) < FEWEST_ROWS:
            yield from map(fallback, task.queries)
            return
        coefficients, scales = fit_components(completed)
        peaks_mib = 1024 * (coefficients[0] + _features(task.queries) / scales @ coefficients[1:])
        for query, peak_mib in zip(task.queries, peaks_mib.tolist(), strict=True):
            job, sizes = query.job, proxies(query.job)
            # vLLM does not start if the resident shards leave less than its budget.
            refused = 1024 * (sizes.resident_shards + sizes.generation_budget) > job.device.capacity_mib
            state = state_of_peak(peak_mib, job.device.capacity_mib, job.margin_mib)
            yield Prediction(query.query_id, State.MEMORY_FAILURE if refused else state, peak_mib)


class Logistic:
    """Multinomial logistic regression on the standardised proxies. It needs a source of every label."""

    def predict(self, task: TaskView) -> Iterator[Prediction]:
        classes = _classes(task.sources)
        if len(set(classes)) < len(PREDICTABLE):
            return map(fallback, task.queries)

        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        regression = LogisticRegression(class_weight="balanced", max_iter=10_000, random_state=SEED)
        model = make_pipeline(StandardScaler(), regression).fit(_features(task.sources), classes)
        return _by_probability(task.queries, model.predict_proba(_features(task.queries)))


class LightGBM:
    """Gradient-boosted trees from the proxies to the label, kept small for a few hundred rows."""

    def predict(self, task: TaskView) -> Iterator[Prediction]:
        classes = _classes(task.sources)
        if len(classes) < FEWEST_ROWS or len(set(classes)) < 2:
            return map(fallback, task.queries)
        objective = {"objective": "multiclass", "num_class": len(PREDICTABLE)}
        rows, asked = _features(task.sources), _features(task.queries)
        return _by_probability(task.queries, boosted_trees(objective, rows, classes, asked))


def boosted_trees(objective: dict[str, Any], rows: Matrix, truths: Any, asked: Matrix) -> Any:
    """LightGBM's predictions for the rows that are asked about, the same on every run."""
    try:
        import lightgbm
    except OSError as error:
        raise MissingRequirementError(
            f"LightGBM cannot load its OpenMP library ({error}). Install libgomp1, or on macOS libomp."
        ) from error
    settings = objective | {
        "num_leaves": 7,
        "min_data_in_leaf": 3,
        "min_data_in_bin": 1,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": 1,
        "seed": SEED,
        "verbosity": -1,
    }
    return lightgbm.train(settings, lightgbm.Dataset(rows, truths), 100).predict(asked, num_threads=1)
