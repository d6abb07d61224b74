"""Scores of whatever a prediction gives besides its label."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from vrambench.bench.scoring.answers import Answer
from vrambench.bench.scoring.labels import average
from vrambench.spec import Stage

# These panels' sampler had left the stage before vLLM woke up, so their weight-sync peaks are too low.
_UNTRUSTED = {("mi250x", Stage.WEIGHT_SYNC), ("mi250x_7b", Stage.WEIGHT_SYNC)}


def peak_scores(answers: Sequence[Answer]) -> dict[str, Any]:
    """Each figure stands beside the number of queries that it could be computed for."""
    peaks = [(a.error_mib, a.needed_mib) for a in answers if a.error_mib is not None and a.needed_mib]
    covered = [answer for answer in answers if answer.covered is not None]
    briers = [answer.brier for answer in answers if answer.brier is not None]
    named = [
        _as_recorded(a, stage) is died
        for a in answers
        if (stage := a.prediction.limiting_stage) and (died := a.target.failing_stage)
    ]
    stages = defaultdict(list)
    for answer in answers:
        for stage, error_mib, observed_mib in _stage_errors(answer):
            stages[stage].append((error_mib, observed_mib))
    return {
        **_errors(peaks),
        "intervals": len(covered),
        "interval_coverage": average(bool(answer.covered) for answer in covered),
        "mean_interval_width_mib": average(i[1] - i[0] for a in covered if (i := a.prediction.interval_mib)),
        "probabilities": len(briers),
        "brier_score": average(briers),
        "failing_stages": len(named),
        "failing_stage_accuracy": average(named),
        "per_stage": {stage.value: _errors(stages[stage]) for stage in Stage if stage in stages},
    }


def _errors(pairs: Sequence[tuple[float, float]]) -> dict[str, Any]:
    return {
        "peaks": len(pairs),
        "mean_absolute_error_mib": average(abs(error) for error, _ in pairs),
        "mean_relative_error": average(abs(error) / observed for error, observed in pairs),
        "bias_mib": average(error for error, _ in pairs),
        "worst_underestimate_mib": max((max(0.0, -error) for error, _ in pairs), default=None),
    }


def _as_recorded(answer: Answer, stage: Stage) -> Stage:
    """The A100 runs record both log-probability passes as `reference_logprob`."""
    if stage is not Stage.OLD_LOGPROB or any(stage in run.stage_peaks_mib for run in answer.target.runs):
        return stage
    return Stage.REFERENCE_LOGPROB


def _stage_errors(answer: Answer) -> Iterator[tuple[Stage, float, float]]:
    if not answer.prediction.stage_peaks_mib or not answer.target.completed:
        return
    predicted: dict[Stage, float] = {}
    for stage, peak_mib in answer.prediction.stage_peaks_mib.items():
        recorded = _as_recorded(answer, stage)
        predicted[recorded] = max(peak_mib, predicted.get(recorded, 0))
    for stage, observed_mib in answer.target.stage_peaks_mib.items():
        if observed_mib and stage in predicted and (answer.target.panel, stage) not in _UNTRUSTED:
            yield stage, predicted[stage] - observed_mib, observed_mib
