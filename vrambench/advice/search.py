"""How far a job is from fitting safely, and the cheapest sets of changes that drive that to zero."""

from collections.abc import Sequence
from dataclasses import dataclass

from vrambench.advice.options import refusal_keys
from vrambench.errors import InputError
from vrambench.memory.constants import Constants
from vrambench.memory.forecast import forecast_once
from vrambench.memory.host import host_mib
from vrambench.memory.lessons import with_lessons
from vrambench.memory.levers import Changes, Lever
from vrambench.memory.processes import other_pools
from vrambench.memory.residents import shared_caches
from vrambench.memory.timeline import Timeline, timeline
from vrambench.memory.validate import validate
from vrambench.spec import Forecast, Job, Stage

SAFE = 0.0
IMPOSSIBLE = float("inf")
_DOUBTFUL = 1.0  # every moment is within the margin, but the interval or the risk is not
CUSHION_MIB = 512  # advice aims this far inside the margin, so that an ordinary error leaves it inside
_REFUSAL_MIB = 1e9  # more than any memory, yet finite, so that the search can clear one at a time
_HOST_PER_GPU_MIB = 256 << 10  # a large node's share; advice asks no more of a host whose size is unknown
CACHE_RESERVE_MIB = 1000  # a KV cache that holds just one sequence would start, and crawl
UNCHANGED = -1
Choice = tuple[int, ...]  # the step taken on each lever

_BEAM = 4
_DEPTH = 8
_MOST_TRIALS = 1500  # keeps a plan within its two seconds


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
        line, excess = with_lessons(job, timeline(job), self.constants), 0.0
        lines = [line, *(timeline(each) for each in other_pools(job).values())]
        for stage, terms, only_asked in (moment for each in lines for moment in each.moments):
            total = 0.0
            for _, mib, constant in terms:
                total += mib * factors[constant]
            excess += max(
                0.0,
                total * self.corrections.get(stage, 1)
                - (capacity if only_asked else job.limit_mib - CUSHION_MIB),
            )
        for cache in filter(None, [*(each.cache for each in lines), *(own for _, own in shared_caches(job))]):
            excess += max(0.0, cache.needed_mib + CACHE_RESERVE_MIB - cache.room_mib)
        excess += self.host_excess(job, line) + _REFUSAL_MIB * len(refusal_keys(job) - self.refused)
        if excess:
            return _DOUBTFUL + excess
        result = self._forecast(job)
        if result.safe:
            return SAFE
        return _DOUBTFUL * (result.failure_probability + max(0.0, result.interval_mib[1] / capacity - 1)) / 2

    def host_excess(self, job: Job, line: Timeline) -> float:
        """MiB beyond a node's memory, or beyond what advice may ask of a node of unknown size."""
        room = job.host_memory_mib or max(self.host_in_use_mib, _HOST_PER_GPU_MIB * job.gpus / job.nodes)
        return max(0.0, host_mib(job, line.states) - room)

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


class LeverSearch:
    """One job, the levers that may be pulled, and the pressures found so far."""

    def __init__(self, job: Job, levers: Sequence[Lever], overshoot: Overshoot) -> None:
        self.job, self.levers, self._overshoot = job, levers, overshoot
        self.start: Choice = (UNCHANGED,) * len(levers)
        self._pressures: dict[Choice, float] = {}

    def pulled(self, choice: Choice) -> list[tuple[Lever, int]]:
        """The levers that a choice moves, each with its step."""
        return [(lever, step) for lever, step in zip(self.levers, choice, strict=True) if step != UNCHANGED]

    def changes(self, choice: Choice) -> Changes:
        """What a choice sets."""
        return {
            path: value for lever, step in self.pulled(choice) for path, value in lever.steps[step].items()
        }

    def cost(self, choice: Choice) -> float:
        """The order of choices that fit."""
        return sum(lever.cost(step) for lever, step in self.pulled(choice))

    def pressure(self, choice: Choice) -> float:
        """Zero if the changed job fits safely."""
        if choice not in self._pressures:
            self._pressures[choice] = self._overshoot.pressure(self.job.changed(self.changes(choice)))
        return self._pressures[choice]

    def cheapest(self, count: int) -> list[Choice]:
        """Up to `count` choices that fit, none of which has a change that it could do without."""
        fallback = self.any_that_fits()
        if fallback is None:
            return []
        found, beam = {fallback}, [self.start]
        for _ in range(_DEPTH):
            children = set()
            for choice in beam:
                for index in range(len(self.levers)):
                    if choice[index] == UNCHANGED and len(self._pressures) < _MOST_TRIALS:
                        children.add(self._relieved(choice, index))
            children -= set(beam)
            fitting = sorted((child for child in children if self.pressure(child) == SAFE), key=self._rank)
            found |= {self._relaxed(choice) for choice in fitting[: count + 1]}
            beam = sorted(children - set(fitting), key=self._promise)[:_BEAM]
            if len(found) > count:
                break
        return sorted(found, key=self._rank)[:count]

    def any_that_fits(self) -> Choice | None:
        """Pull every lever to its end, undo what does harm, and then give back all that is not needed."""
        if self.pressure(self.start) == SAFE:
            return self.start
        ends = (UNCHANGED if _sets_utilization(lever) else len(lever.steps) - 1 for lever in self.levers)
        choice = tuple(ends)
        # Utilization has a best value in the middle, and offloading can overfill the host.
        order = sorted(range(len(choice)), key=lambda index: choice[index] != UNCHANGED)
        for index in [*order, *(index for index in order if choice[index] == UNCHANGED)]:
            if self.pressure(choice) == SAFE:
                break
            undone = _with(choice, index, UNCHANGED)
            moved = self._relieved(undone, index) if _sets_utilization(self.levers[index]) else undone
            choice = min(choice, moved, key=self.pressure)
        return self._relaxed(choice) if self.pressure(choice) == SAFE else None

    def furthest(self, choice: Choice, index: int) -> Choice:
        """One lever moved on for as long as the job fits."""
        for step in range(len(self.levers[index].steps)):
            moved = _with(choice, index, step)
            if self.pressure(moved) != SAFE:
                break
            choice = moved
        return choice

    def _relieved(self, choice: Choice, index: int) -> Choice:
        """One lever at the mildest step that gives all the relief that it can."""
        best = choice
        for step in range(len(self.levers[index].steps)):
            moved = _with(choice, index, step)
            if self.pressure(moved) < self.pressure(best):
                best = moved
            elif self.pressure(moved) != IMPOSSIBLE and (best != choice or step > 0):
                break
            if self.pressure(best) == SAFE:
                break
        return best

    def _relaxed(self, choice: Choice) -> Choice:
        """A choice that fits, with each lever eased as far as it can be, the most costly first."""
        while True:
            before = choice
            for index in sorted(range(len(choice)), key=lambda index: -self.levers[index].effort):
                eased = (_with(choice, index, step) for step in range(UNCHANGED, choice[index]))
                choice = next((milder for milder in eased if self.pressure(milder) == SAFE), choice)
            if choice == before:
                return choice

    def _rank(self, choice: Choice) -> tuple[float, Choice]:
        return self.cost(choice), choice

    def _promise(self, choice: Choice) -> tuple[float, Choice]:
        """The whole cost, were the rest of the relief to come at the same price."""
        relief = 1 - self.pressure(choice) / self.pressure(self.start)
        return self.cost(choice) / max(relief, 1e-9), choice


def _sets_utilization(lever: Lever) -> bool:
    return any(path.endswith(".utilization") for path in lever.steps[0])


def _with(choice: Choice, index: int, step: int) -> Choice:
    return (*choice[:index], step, *choice[index + 1 :])
