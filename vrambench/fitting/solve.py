"""The constants that best explain some observations without straying far from where they began."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import least_squares
from threadpoolctl import ThreadpoolController

from vrambench.fitting.equations import NAMES, Floats, Observation
from vrambench.memory.constants import PRIORS

_SOFTNESS_MIB = 20  # the largest moment is taken softly, so that the fit has one smooth optimum
_THREADS = ThreadpoolController()
_SPREADS = np.array([PRIORS[name].spread for name in NAMES], dtype=float)


class _Problem:
    """Residuals and their Jacobian, for steps measured in prior spreads."""

    def __init__(self, observations: Sequence[Observation], start: Floats) -> None:
        sizes = [len(observation.need) for observation in observations]
        self.start = start
        self.firsts = np.cumsum([0, *sizes[:-1]])
        self.owners = np.repeat(np.arange(len(sizes)), sizes)
        self.need = np.concatenate([observation.need for observation in observations])
        self.total = self.need + np.concatenate([observation.cache for observation in observations])
        self.capacity = np.repeat([observation.capacity_mib for observation in observations], sizes)
        self.measured = np.array([observation.mib for observation in observations])
        self.noise = np.array([observation.noise_mib for observation in observations])
        self.bound = np.array([int(observation.bound) for observation in observations])

    def evaluate(self, step: Floats) -> tuple[Floats, Floats]:
        constants = np.concatenate([[1.0], self.start + step * _SPREADS])
        need, total = self.need @ constants, self.total @ constants
        peaks = np.maximum(need, np.minimum(total, self.capacity))
        tops = np.maximum.reduceat(peaks, self.firsts)
        weights = np.exp(np.maximum(peaks - tops[self.owners], -30 * _SOFTNESS_MIB) / _SOFTNESS_MIB)
        weights /= np.add.reduceat(weights, self.firsts)[self.owners]
        predicted = np.add.reduceat(weights * peaks, self.firsts)
        weights *= 1 + (peaks - predicted[self.owners]) / _SOFTNESS_MIB
        slopes = (
            self.total * (weights * (total < self.capacity))[:, None]
            + self.need * (weights * (need >= self.capacity))[:, None]
        )
        jacobian = np.add.reduceat(slopes, self.firsts)[:, 1:] * _SPREADS

        errors = (predicted - self.measured) / self.noise
        binding = errors * self.bound <= 0
        # Errors beyond the noise count in proportion, not squared: one spike must not move a constant.
        root = np.sqrt(1 + errors**2)
        robust = errors * np.sqrt(2 / (1 + root))
        slope = np.sqrt((1 + root) / 2) / root
        jacobian *= (binding * slope / self.noise)[:, None]
        return np.concatenate([robust * binding, step]), np.vstack([jacobian, np.eye(len(step))])


def solve(observations: Sequence[Observation], start: Mapping[str, float]) -> dict[str, float]:
    """Robust least squares, with each constant non-negative and drawn toward `start` by its prior spread."""
    begin = np.array([start[name] for name in NAMES], dtype=float)
    if not observations:
        return dict(zip(NAMES, begin.tolist(), strict=True))
    problem = _Problem(observations, begin)
    last: list[tuple[Floats, Floats]] = []

    def residuals(step: Floats) -> Floats:
        last[:] = [problem.evaluate(step)]
        return last[0][0]

    lowest = -begin / _SPREADS
    # The matrices are so narrow that more threads only get in each other's way, fivefold on a busy machine.
    with _THREADS.limit(limits=1):
        # SciPy asks for the Jacobian only at the point that it has just evaluated.
        step = least_squares(
            residuals,
            np.maximum(lowest + 0.01, 0),
            lambda _: last[0][1],
            bounds=(lowest, np.inf),
            ftol=1e-9,
            max_nfev=200,
        ).x
    return {
        name: float(f"{value:.6g}")
        for name, value in zip(NAMES, (begin + step * _SPREADS).round(6), strict=True)
    }
