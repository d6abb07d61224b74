"""Which GPUs, and how many: each cluster at its fastest safe settings, by time and by cost."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from vrambench.advice.choices import WORTH_A_PLAN, Choices, Settable, pulled
from vrambench.advice.fastest import SpeedSearch
from vrambench.advice.options import Cost, Option, PlanContext
from vrambench.advice.search import Overshoot
from vrambench.advice.sizes import SizedChoice
from vrambench.advice.sizing import clusters_of
from vrambench.catalog.devices import resolve_device
from vrambench.errors import InputError
from vrambench.memory.levers import Changes
from vrambench.spec import Device, Job
from vrambench.timing import step_time

_PATIENCE, _LEAST_PATIENCE, _MOST_PATIENCE = 300, 12, 30  # of the whole table, and of one of its rows
_USUAL_COUNTS, _COUNTS_FOR_THE_CHEAPEST = 7, 3
_WORTH_DOUBLING = 0.15  # of the step; beyond a cluster that gains less, none is tried
_SQUEEZED = 4  # levers
_DEAREST = 2.5  # times the least cost of a card; nor is one tried beyond that
_WORTH_THE_SPEED = 0.15  # of the least cost


class Setups(NamedTuple):
    """`table` is cheapest first. `others` has the cheapest setup of each card that cannot be compared."""

    table: list[Option]
    others: list[Option]
    too_small: list[Device]  # no count of these is enough


class _Setup(NamedTuple):
    search: SpeedSearch
    point: SizedChoice
    cost: Cost

    def is_beaten(self, others: Iterable["_Setup"]) -> bool:
        """So clearly that its option, whose step may differ a little, need not be written."""
        own = self.cost
        return any(
            max(each.cost.step_s / own.step_s, each.cost.per_step / own.per_step) < 1 - WORTH_A_PLAN
            for each in others
        )


def setups(
    context: PlanContext,
    overshoot: Overshoot,
    prices: Mapping[Device, float],
    devices: Sequence[Device] = (),
    steps: int | None = None,
) -> Setups:
    """The priced cards compete in dollars. Without prices, only counts of the job's own card compete.

    An hour of one card is not an hour of another, so each of the remaining `devices` gets the price at which
    it would break even.
    """
    own = context.job.device
    competing = list(prices or [own])
    names = {device.name for device in competing}
    others = list({each.name: each for each in (own, *devices) if each.name not in names}.values())
    rows = _USUAL_COUNTS * len(competing) + _COUNTS_FOR_THE_CHEAPEST * len(others)
    walk = _Walk(context, overshoot, min(_MOST_PATIENCE, max(_LEAST_PATIENCE, _PATIENCE / rows)))

    def priced(option: Option) -> Option:
        time = option.forecast.time
        assert time
        price = prices.get(option.forecast.job.device)
        return replace(option, cost=Cost(time.step_s, time.gpus, steps or context.job.schedule.steps, price))

    found: list[_Setup] = []
    too_small = []
    for device in competing:
        counts = walk.counts(device, prices.get(device), found)
        too_small += [] if counts else [device]
        found = found + counts
    table = frontier(map(priced, _options(each for each in found if not each.is_beaten(found))))
    least = _cost(table[0]).per_step if table else None
    if least:
        affordable = [each for each in table if _cost(each).per_step <= least * (1 + _WORTH_THE_SPEED)]
        table[len(affordable) - 1] = replace(
            affordable[-1], cost=replace(_cost(affordable[-1]), best_value=True)
        )
    cheapest = []
    for device in others:
        counts = sorted(walk.counts(device, cheapest=True), key=lambda each: each.cost.per_step)
        too_small += [] if counts else [device]
        for option in map(priced, islice(_options(counts), 1)):
            cost = _cost(option)
            cheapest.append(replace(option, cost=replace(cost, break_even=least and least / cost.per_step)))
    cheapest.sort(key=lambda option: _cost(option).per_step)
    return Setups(table, cheapest, too_small)


def priced_devices(own: Device, prices: Mapping[str, float]) -> dict[Device, float]:
    """A name that leaves the size open, such as A100, means the job's own card if that is one."""
    priced: dict[Device, float] = {}
    for name, price in prices.items():
        if isinstance(price, bool) or not isinstance(price, int | float) or not 0 < price < math.inf:
            raise InputError(f"the price of {name!s:.40} is {price!r:.40}; it must be dollars, above 0.")
        is_own = name.strip().lower() in (own.name.lower(), own.name.partition("-")[0].lower())
        device = own if is_own else resolve_device(name)[0]
        if priced.setdefault(own if device.name == own.name else device, price) != price:
            raise InputError(f"{device.name} has two prices. Give one.")
    return priced


def frontier(options: Iterable[Option]) -> list[Option]:
    """Those that no other beats on both time and cost, cheapest first."""
    kept: list[Option] = []
    for option in sorted(options, key=lambda each: (_cost(each).per_step, _cost(each).step_s)):
        if not kept or _cost(option).step_s < _cost(kept[-1]).step_s:
            kept.append(option)
    return kept


def _cost(option: Option) -> Cost:
    assert option.cost
    return option.cost


def _options(found: Iterable[_Setup]) -> Iterator[Option]:
    return filter(None, (each.search.best_option(each.point) for each in found))


class _Walk:
    """From count to count. Each search starts from its neighbour's settings, so that it needs few trials."""

    def __init__(self, context: PlanContext, overshoot: Overshoot, patience: float) -> None:
        self._context, self._overshoot, self._patience = context, overshoot, patience
        self._clusters = clusters_of(context.job, overshoot)
        self._settable = Settable()
        self._cheapest: Job | None = None

    def counts(
        self,
        device: Device,
        price: float | None = None,
        rivals: Sequence[_Setup] = (),
        *,
        cheapest: bool = False,
    ) -> list[_Setup]:
        """The counts of one card that may be worth a row; with `cheapest`, only those near its least cost."""
        context, like = self._context.on(device), self._cheapest
        # A crash tells of the GPU that it happened on.
        same = device == self._context.job.device
        overshoot = self._overshoot if same else replace(self._overshoot, corrections={})
        wanted = like.gpus * like.device.capacity_mib / device.capacity_mib if like else context.job.gpus
        sizes = [abs(math.log(each.get("gpus", context.job.gpus) / wanted)) for each in self._clusters]
        start = sizes.index(min(sizes)) if sizes else 0

        def fastest(cluster: Changes, like: Job | None, patience: float = self._patience) -> _Setup | None:
            search = SpeedSearch(Choices(context, cluster, (), self._settable), overshoot, patience)
            point = search.fastest(like)
            time = point and step_time(point.trial.job, context.constants, point.trial.cache_mib)
            return (
                _Setup(search, point, Cost(point.step_s, time.gpus, price=price)) if point and time else None
            )

        def least() -> float:
            return min(each.cost.per_step for each in found)

        found: list[_Setup] = []
        for cluster in self._clusters[start:]:
            last = found[-1] if found else None
            if not (more := fastest(cluster, last.point.trial.job if last else like)):
                continue
            gain = 1 - more.cost.step_s / last.cost.step_s if last else 1
            found += [more] * (gain >= WORTH_A_PLAN)
            # More GPUs cost less only where the job is squeezed onto these.
            if cheapest and (pulled(more.point.choice) < _SQUEEZED or more.cost.per_step > least()):
                break
            if last and (
                more.cost.per_step > least() * _DEAREST
                or (gain < _WORTH_DOUBLING and more.point.trial.job.gpus >= 2 * last.point.trial.job.gpus)
                or all(each.is_beaten(rivals) for each in (more, last))
            ):
                break
        # With fewer GPUs memory is tight, and the settings matter more.
        dearer, patience = 0, self._patience * (1 if cheapest else 2.5)
        for cluster in reversed(self._clusters[:start]) if found else ():
            if dearer == 2 - cheapest or not (fewer := fastest(cluster, found[0].point.trial.job, patience)):
                break
            dearer = dearer + 1 if fewer.cost.per_step > least() else 0
            found.insert(0, fewer)
        if found and not self._cheapest:
            self._cheapest = min(found, key=lambda each: each.cost.per_step).point.trial.job
        return found
