"""How far a job is from fitting safely: what the search for a plan drives to zero."""

from dataclasses import dataclass

from vrambench.advice.repair import refusal_keys
from vrambench.errors import InputError
from vrambench.memory.constants import Constants
from vrambench.memory.forecast import forecast_once
from vrambench.memory.host import host_mib
from vrambench.memory.timeline import timeline
from vrambench.memory.validate import validate
from vrambench.spec import Forecast, Job, Stage

SAFE = 0.0
IMPOSSIBLE = float("inf")
_DOUBTFUL = 1.0  # every moment is within the margin, but the interval or the risk is not
_CUSHION_MIB = 512  # advice aims this far inside the margin, so that an ordinary error leaves it inside
_REFUSAL_MIB = 1e9  # more than any memory, yet finite, so that the search can clear one at a time
_HOST_PER_GPU_MIB = 256 << 10  # a large node's share; advice asks no more of a host whose size is unknown
CACHE_RESERVE_MIB = 1000  # a KV cache that holds just one sequence would start, and crawl


@dataclass(frozen=True, slots=True)
class Overshoot:
    """`corrections` scale the stages in which a real run took more than its forecast."""

    constants: Constants
    corrections: dict[Stage, float]
    unmodelled: tuple[str, ...] = ()
    host_in_use_mib: float = 0  # what the user's job asks of the host already
    refused: frozenset[str] = frozenset()  # the `refusal_keys` that the user's job has already

    def safe(self, job: Job) -> bool:
        """Whether a job may stay as it is. A changed one is held to `pressure`, which asks a little more."""
        if self.corrections:
            return self.pressure(job) == SAFE
        return is_possible(job) and refusal_keys(job) <= self.refused and self._forecast(job).safe

    def pressure(self, job: Job) -> float:
        """MiB over the limit, summed over all moments so that relieving any one of them counts."""
        if not is_possible(job):
            return IMPOSSIBLE
        factors, capacity = self.constants.stack(job).factors, job.device.capacity_mib
        line, excess = timeline(job), 0.0
        for stage, terms, only_asked in line.moments:
            total = 0.0
            for _, mib, constant in terms:
                total += mib * factors[constant]
            excess += max(
                0.0,
                total * self.corrections.get(stage, 1)
                - (capacity if only_asked else job.limit_mib - _CUSHION_MIB),
            )
        if cache := line.cache:
            excess += max(0.0, cache.needed_mib + CACHE_RESERVE_MIB - cache.room_mib)
        host_room = job.host_memory_mib or max(self.host_in_use_mib, _HOST_PER_GPU_MIB * job.gpus / job.nodes)
        excess += max(0.0, host_mib(job, line.states) - host_room)
        excess += _REFUSAL_MIB * len(refusal_keys(job) - self.refused)
        if excess:
            return _DOUBTFUL + excess
        result = self._forecast(job)
        if result.safe:
            return SAFE
        return _DOUBTFUL * (result.failure_probability + max(0.0, result.interval_mib[1] / capacity - 1)) / 2

    def _forecast(self, job: Job) -> Forecast:
        """No setting cures what is not modelled, so the search leaves that to the plan."""
        return forecast_once(job, self.constants, self.unmodelled, allow_unmodelled=True)


def is_possible(job: Job) -> bool:
    """Whether any machine could run the job."""
    try:
        validate(job)
    except InputError:
        return False
    return True
