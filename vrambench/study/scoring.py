"""Sealed predictions against the labels that the runs gave."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vrambench.bench.predictor import Prediction
from vrambench.bench.scoring.answers import Answer
from vrambench.bench.scoring.labels import label_scores
from vrambench.bench.scoring.peaks import peak_scores
from vrambench.bench.tasks import Task
from vrambench.dataset.model import Dataset
from vrambench.spec import State
from vrambench.study.opening import Study

_TASK = Task("study", "study", (), ())


def known_failures(study: Study) -> set[str]:
    """The configurations of which any attempt ran out of GPU memory, whether or not they have a label."""
    return {
        result.slot.configuration_id
        for result in study.slots
        if result.state is State.MEMORY_FAILURE or result.memory_evidence
    }


def score(study: Study, predictions: Mapping[str, Prediction]) -> dict[str, Any]:
    """The benchmark's scores, of resolved configurations alone. The rest is counted beside them."""
    answers = [Answer(target.id, _TASK, target, predictions[target.id]) for target in study.configurations]
    resolved = [answer for answer in answers if answer.target.state is not State.UNRESOLVED]
    blind = [a.query_id for a in answers if a.approved and a.target.state is State.UNRESOLVED]
    above = {result.slot.configuration_id for result in study.slots if result.state is State.ABOVE_MARGIN}
    labels = label_scores(resolved, Dataset(()))
    # A rehearsal's peaks are host memory.
    measured = [replace(a, prediction=Prediction(a.query_id, a.prediction.state)) for a in resolved]
    return {key: value for key, value in labels.items() if "source" not in key} | {
        "unresolved_targets": len(answers) - len(resolved),
        "approved_unresolved": len(blind),
        "approved_unresolved_configurations": blind,
        "approved_unresolved_known_memory_failure": len(known_failures(study).intersection(blind)),
        "approved_unresolved_known_above_margin": len(above.intersection(blind)),
        "fallbacks": sum(answer.prediction.fallback for answer in answers),
        "saw_targets": sum(answer.prediction.saw_targets for answer in answers),
        "peaks": peak_scores(measured if study.rehearsal else resolved),
    }
