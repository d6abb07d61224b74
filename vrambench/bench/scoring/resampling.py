"""Confidence intervals and paired differences, from resampling whole cases.

The queries of a case share a model, a workload and often a target, so they are not independent samples.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vrambench.bench.scoring.answers import Answer
from vrambench.spec import State

RESAMPLES = 2000
LEVEL = 0.95

# What a query adds to a figure's numerator and denominator; None if its prediction lacks what that needs.
Term = tuple[float, float] | None


def _given(value: float | None) -> Term:
    return None if value is None else (abs(value), 1)


def _approval_of(state: State) -> Callable[[Answer], Term]:
    return lambda answer: (answer.approved, 1) if answer.target.state is state else (0, 0)


_FIGURES: dict[str, Callable[[Answer], Term]] = {
    "approval_rate_on_memory_failure_targets": _approval_of(State.MEMORY_FAILURE),
    "three_state_accuracy": lambda answer: (answer.correct, 1),
    "within_margin_recall": _approval_of(State.WITHIN_MARGIN),
    "within_margin_approval_precision": lambda answer: (answer.approved and answer.correct, answer.approved),
    "mean_absolute_error_mib": lambda answer: _given(answer.error_mib),
    "interval_coverage": lambda answer: _given(answer.covered),
    "brier_score": lambda answer: _given(answer.brier),
}


def confidence_intervals(answers: Sequence[Answer], only: Sequence[str] = tuple(_FIGURES)) -> dict[str, Any]:
    """The number of cases, and each figure's low and high end; `None` where it has none."""
    cases = _cases(answers)
    intervals = {name: interval_of(resampled(cases, list(map(_FIGURES[name], answers)))) for name in only}
    return {"cases": int(cases.max()) + 1, **intervals}


def paired_differences(ours: Sequence[Answer], theirs: Sequence[Answer]) -> dict[str, Any]:
    """Ours minus theirs, on the queries that both give a figure for and on the same resamples."""
    cases, pairs = _cases(ours), list(zip(ours, theirs, strict=True))
    differences = {}
    for name, term in _FIGURES.items():
        terms = [(term(one), term(other)) for one, other in pairs]
        sides = [[pair[side] if None not in pair else None for pair in terms] for side in (0, 1)]
        first, second = (resampled(cases, side) for side in sides)
        if not np.isnan(first[0] - second[0]):
            differences[name] = {
                "value": float(first[0]),
                "other_value": float(second[0]),
                "difference": float(first[0] - second[0]),
                "interval": interval_of(first - second),
            }
    return {
        "only_this_correct": sum(one.correct and not other.correct for one, other in pairs),
        "only_other_correct": sum(other.correct and not one.correct for one, other in pairs),
        "differences": differences,
    }


def _cases(answers: Sequence[Answer]) -> NDArray[np.intp]:
    return np.unique([answer.target.case_id for answer in answers], return_inverse=True)[1]


@lru_cache(maxsize=16)
def _weights(cases: int) -> NDArray[np.float64]:
    """How often each case is drawn, a resample to a row. The first row is the sample itself."""
    # RandomState's stream, unlike Generator's, is the same in every numpy.
    draws = np.random.RandomState(0).multinomial(cases, np.full(cases, 1 / cases), RESAMPLES * (cases > 1))
    return np.vstack([np.ones(cases), draws])


def resampled(cases: NDArray[np.intp], terms: Sequence[Term]) -> NDArray[np.float64]:
    """A ratio of sums: in the sample itself, and then in each resample of its cases."""
    columns = np.array([term or (0, 0) for term in terms], dtype=np.float64).T
    weights = _weights(int(cases.max()) + 1)
    # einsum keeps clear of BLAS, whose threads cost more than this product.
    parts, wholes = (np.einsum("rc,c->r", weights, np.bincount(cases, column)) for column in columns)
    figures: NDArray[np.float64] = parts / np.where(wholes > 0, wholes, np.nan)
    return figures


def interval_of(figures: NDArray[np.float64]) -> list[float] | None:
    """The percentile interval of what `resampled` gave."""
    defined = np.sort(figures[1:][~np.isnan(figures[1:])])
    if not defined.size:
        return None
    tail = int(defined.size * (1 - LEVEL) / 2)
    return [float(defined[tail]), float(defined[-1 - tail])]
