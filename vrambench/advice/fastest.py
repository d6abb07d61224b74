"""The fastest safe settings of one job on one cluster.

The levers (parallel sizes, offloading, recomputation and so on) are searched outwards from the best choice
so far: one move, then two at once, and so on, until no choice is left or patience runs out. For each choice
the sizes (the passes' micro-batches and the utilization) are fitted to the room that it leaves. A choice that
could not win with unlimited memory is dropped on its time alone, which costs far less than a trial.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain, count, islice
from typing import NamedTuple

from vrambench.advice.levers import UTILIZATION, PassSize, pass_sizes, saving_levers, speed_levers
from vrambench.advice.options import Option, PlanContext
from vrambench.advice.search import SAFE, UNCHANGED, Choice, Overshoot, is_possible
from vrambench.advice.trials import SpeedTrial, stage_seconds, trial_of
from vrambench.frameworks.base import framework_named
from vrambench.memory.levers import Changes, Lever
from vrambench.spec import Job, Stage

# Shares of the step. The time model ranks settings that differ by a fifth, so far less than this is noise.
WORTH_A_CHANGE, WORTH_A_PLAN = 0.02, 0.05
_WORTH_A_NOTCH = 0.004  # of a size that moves anyway
_TIMING_WORK = 0.2  # of a trial's
_SPARE_TRIALS = 150  # for the long way from the most frugal settings
_RELIEF_MIB = 256
_MOST_FALLBACKS = 5
# How far from the best choice each round looks, and whether only at what promises to be better.
_ROUNDS = ((1, True), (2, True), (1, False), (3, True), *((distance, False) for distance in range(2, 7)))
Move = tuple[int, int]  # a lever and its step


class Tuned(NamedTuple):
    """A choice of the levers, with the sizes that go with it."""

    choice: Choice
    sizes: Changes
    trial: SpeedTrial

    @property
    def safe(self) -> bool:
        return not self.trial.pressure

    @property
    def score(self) -> float:
        """Lower is better. A lever has to pay for being moved."""
        return math.log(self.trial.step_s) + _penalty(self.choice) if self.safe else math.inf


def _penalty(choice: Choice) -> float:
    return WORTH_A_CHANGE * (len(choice) - choice.count(UNCHANGED))


class SpeedSearch:
    """It ends once `patience` trials in a row have found nothing better.

    `cluster` comes before any other change, and the fields in `fixed` stay as they are.
    Searches of one input may share `known`, which says by name what its framework can set.
    """

    def __init__(
        self,
        context: PlanContext,
        overshoot: Overshoot,
        patience: float,
        cluster: Changes | None = None,
        fixed: Collection[str] = (),
        known: dict[str, bool] | None = None,
    ) -> None:
        self._context, self._overshoot, self._cluster = context, overshoot, cluster or {}
        self._work = self._patience = patience
        self._spent = 0.0
        self._first_trials: dict[Choice, SpeedTrial] = {}
        self._fixed, self._known = frozenset(fixed), {} if known is None else known
        self._derives = bool(framework_named(context.job.framework).derived)
        self.job = context.job.changed(self._cluster)
        self._savers = [each for each in saving_levers(self.job) if not each.changes_training]
        self.levers = [lever for lever in speed_levers(self.job, self._savers) if self._can_move(lever)]
        shares = {step[UTILIZATION] for each in self._savers for step in each.steps if UTILIZATION in step}
        settable = shares and self._can_set("utilization", [{UTILIZATION: min(shares)}])
        self._shares = sorted({self.job.rollout.utilization, *shares}) if settable else []
        self.start: Choice = (UNCHANGED,) * len(self.levers)
        self._bases: dict[Choice, tuple[Job, list[PassSize]] | None] = {}
        self._places: dict[Move, tuple[float, ...]] = {}
        self._seen: set[Choice] = set()
        self.found: list[Tuned] = []  # every safe point, in the order of finding

    def first_safe(self, like: Job | None = None) -> Tuned | None:
        """The levers of a job `like` this one, else the job's own, else the most frugal."""
        for job in filter(None, (like, self.job)):
            if (point := self._fitted(self._choice_like(job), job)) and point.safe:
                return point
        ends = {path: value for each in self._savers for path, value in each.steps[-1].items()}
        frugal = self.job.changed(ends | {UTILIZATION: self.job.rollout.utilization})
        point = self._fitted(self._choice_like(frugal), frugal)
        self._work = self._patience
        # A saving can do harm: offloading overfills the host, and wide engines need communicators.
        while not (point and point.safe):
            before, choice = point, point.choice if point else self._choice_like(frugal)
            for index, step in (move for move, far in self._moves(choice) if far == 1):
                if self._work <= 0 or (point and point.safe):
                    break
                other = self._fitted(_moved(point.choice if point else choice, [(index, step)]), frugal)
                if other and other.trial.pressure < (point.trial.pressure if point else math.inf):
                    point = other
            if point is before:
                return None
        return self._pruned(point)

    def fastest(self, like: Job | None = None) -> Tuned | None:
        """The best point that the trials reach, with no size moved for nothing."""
        best = self.first_safe(like)
        while best and (better := self._improved(best)):
            best = better
        return best and self.eased(self._pruned(best))

    def best_option(self, best: Tuned, *, explained: bool = False) -> Option | None:
        """The option of a point, or of the next best whose overrides read back to a safe job.

        Where that gains too little to tell, it is the job as it is, if that is safe.
        """
        own = self._tried(self.start, {}).trial
        as_fast = own.seconds and best.trial.step_s > own.step_s * (1 - WORTH_A_PLAN)
        if as_fast and self._overshoot.safe(own.job) and (plain := self._context.option(self._cluster, [])):
            return plain
        others = sorted(self.found, key=lambda point: point.score)[:_MOST_FALLBACKS]
        points = chain([best], (self.eased(each) for each in others if each.choice != best.choice))
        return next(filter(None, (self.option(each, explained=explained) for each in points)), None)

    def option(self, point: Tuned, *, explained: bool = False) -> Option | None:
        """With `explained`, each change says what it gains."""
        changes = self._changes(point.choice) | point.sizes
        if self._overshoot.pressure(point.trial.job) != SAFE:
            return None
        levers = [
            replace(lever, effect=lever.effect + (self._gain(point, without) if explained else ""))
            for lever, without in self._undone(point)
        ]
        own = self._context.job
        return self._context.option({p: value for p, value in changes.items() if own.at(p) != value}, levers)

    def simpler(self, best: Tuned) -> Iterator[Tuned]:
        """The fastest points found that move at most half as many levers, then half of those, and so on."""
        while most := len(best.choice) - best.choice.count(UNCHANGED):
            few = [
                each for each in self.found if len(each.choice) - each.choice.count(UNCHANGED) <= most // 2
            ]
            if not few:
                return
            yield (best := self.eased(min(few, key=lambda point: point.score)))

    def eased(self, point: Tuned) -> Tuned:
        """Each size back at the job's own, or else as low as it can be at about the same speed."""
        base = self._base(point.choice)
        assert base
        ladders = {each.path: each.values for each in base[1]} | {UTILIZATION: self._shares}
        for path in point.sizes:
            own, now, limit = base[0].at(path), point.sizes[path], point.trial.step_s
            lower = [value for value in reversed(ladders[path]) if own < value < now]
            if own != now and (back := self._as_fast(point, path, own, limit * (1 + WORTH_A_CHANGE))):
                point = back
                continue
            for value in lower:
                if not (milder := self._as_fast(point, path, value, limit * (1 + 2 * _WORTH_A_NOTCH))):
                    break
                point = milder
        return point

    def _pruned(self, point: Tuned) -> Tuned:
        """Without the levers that it neither needs nor gains from, the most costly given back first."""
        for index in sorted(range(len(self.levers)), key=lambda index: -self.levers[index].effort):
            if point.choice[index] != UNCHANGED:
                choice = _moved(point.choice, [(index, UNCHANGED)])
                sizes = self._snapped(choice, point.trial.job)
                seconds = sum(self._seconds(choice, sizes, math.inf).values())
                if seconds and math.log(seconds) + _penalty(choice) < point.score:
                    point = min(point, self._tried(choice, sizes), key=lambda each: each.score)
        return point

    def _as_fast(self, point: Tuned, path: str, value: float, limit_s: float) -> Tuned | None:
        other = self._tried(point.choice, point.sizes | {path: value})
        return other if other.safe and other.trial.step_s <= limit_s else None

    def _improved(self, best: Tuned) -> Tuned | None:
        """The nearest better choice. At one distance, those that promise most come first."""
        moves, gains, job = list(self._moves(best.choice)), dict[Move, float](), best.trial.job
        spare = math.log(best.trial.step_s / sum(self._least(best.choice, best.sizes).values()))
        self._spent += self._patience - self._work
        self._work, self._first_trials = (
            self._patience * (self._spent < _SPARE_TRIALS + 2 * self._patience),
            {},
        )

        def gain(move: Move) -> float:
            """At the present sizes. A move that is impossible alone may be possible beside another."""
            if move not in gains:
                choice = _moved(best.choice, [move])
                seconds = self._seconds(choice, self._snapped(choice, job), best.trial.cache_mib)
                gains[move] = (
                    best.score - math.log(sum(seconds.values()) or best.trial.step_s) - _penalty(choice)
                )
            return gains[move]

        def is_promising(together: tuple[Move, ...]) -> bool:
            """More memory could pay for a lone move. In company, each is faster or makes room for another."""
            if len(together) == 1 or sum(map(gain, together)) <= 0:
                return len(together) == 1 and gain(*together) + spare > 0
            alone = {move: self._first_trials.get(_moved(best.choice, [move])) for move in together}
            full = {stage for each in alone.values() if each for stage, mib in each.excess.items() if mib > 0}
            return any(each and each.cache_shortfall > 0 for each in alone.values()) or all(
                gain(move) > 0
                or not (each and each.seconds)
                or any(each.excess[stage] < best.trial.excess[stage] - _RELIEF_MIB for stage in full)
                for move, each in alone.items()
            )

        for distance, choosy in _ROUNDS:
            within = [(move, far) for move, far in moves if far <= distance]
            if self._work <= _TIMING_WORK * sum(move not in gains for move, _ in within) * (distance > 1):
                return None
            for together in sorted(_sets(within, distance), key=lambda each: -sum(map(gain, each))):
                choice = _moved(best.choice, together)
                if self._work > 0 and choice not in self._seen and (not choosy or is_promising(together)):
                    point = self._fitted(choice, job, math.exp(best.score - _penalty(choice)))
                    if point and point.score < best.score:
                        return point
        return None

    def _moves(self, choice: Choice) -> Iterator[tuple[Move, int]]:
        """Each other step of each lever, and how many doublings away it is. The job's own is always near."""
        for index, lever in enumerate(self.levers):
            here = self._place(index, choice[index])
            for step in range(UNCHANGED, len(lever.steps)):
                if step != choice[index]:
                    far = round(_apart(here, self._place(index, step)))
                    yield (index, step), 1 if step == UNCHANGED else max(1, far)

    def _place(self, index: int, step: int) -> tuple[float, ...]:
        if (index, step) not in self._places:
            lever = self.levers[index]
            changes = {} if step == UNCHANGED else lever.steps[step]
            sizes = (changes[path] if path in changes else self.job.at(path) for path in lever.sizes)
            self._places[index, step] = tuple(math.log2(size or 1) for size in sizes)
        return self._places[index, step]

    def _choice_like(self, job: Job) -> Choice:
        def nearest(index: int, lever: Lever) -> int:
            steps = range(UNCHANGED, len(lever.steps))
            if lever.sizes:
                there = tuple(math.log2(job.at(path) or 1) for path in lever.sizes)
                return min(steps, key=lambda step: _apart(there, self._place(index, step)))
            if all(path.endswith("token_budget") for path in lever.steps[0]):  # whatever their sizes
                return 0 if all(map(job.at, lever.steps[0])) else UNCHANGED
            same = (s for s in steps[1:] if all(job.at(p) == value for p, value in lever.steps[s].items()))
            return next(same, UNCHANGED)

        return tuple(nearest(index, lever) for index, lever in enumerate(self.levers))

    def _fitted(self, choice: Choice, like: Job, to_beat_s: float = math.inf) -> Tuned | None:
        """The choice at its best sizes, starting from another job's. None if it cannot be fast enough."""
        self._seen.add(choice)
        if not (base := self._base(choice)):
            return None
        passes, sizes = base[1], self._snapped(choice, like)
        floor = {each.path: each.values[0] for each in passes}
        least = self._least(choice, sizes)
        if sum(least.values()) >= to_beat_s:
            return None
        point = self._settled(choice, sizes, least, to_beat_s)
        while point and not point.safe:
            trial, above = point.trial, [each for each in passes if point.sizes[each.path] > each.values[0]]
            if not above or trial.cache_shortfall > 0 > trial.engine_excess or _cannot_start(trial):
                return point
            blamed = [each for each in above if trial.excess.get(each.stage, 0) > 0]
            smaller = {each.path: _next(each.values, point.sizes[each.path], -1) for each in blamed}
            point = self._settled(choice, point.sizes | (smaller or floor), least, to_beat_s)
            if point and point.trial.seconds and trial.seconds:  # what a size could not have, it cannot gain
                stages = (each.stage for each in blamed)
                least |= {
                    s: max(least[s], min(point.trial.seconds[s], trial.seconds[s]))
                    for s in stages
                    if s in least
                }
                if sum(least.values()) >= to_beat_s:
                    return None
        for each in passes if point else ():
            for direction in (1, -1):
                assert point
                point = self._climbed(point, each, direction, least)
        self.found += filter(None, [point])
        return point

    def _least(self, choice: Choice, sizes: Changes) -> dict[Stage, float]:
        """Each stage's seconds if memory were no object."""
        base = self._base(choice)
        assert base
        least = self._seconds(choice, sizes | {each.path: each.values[-1] for each in base[1]}, math.inf)
        # Fewer, larger micro-batches leave a pipeline idle for longer.
        if base[0].trainer and base[0].trainer.model_parallel > 1:
            for other in (sizes, sizes | {each.path: each.values[0] for each in base[1]}):
                seconds = self._seconds(choice, other, math.inf)
                least = {stage: min(least[stage], seconds[stage]) for stage in least}
        return least

    def _climbed(self, point: Tuned, size: PassSize, direction: int, least: dict[Stage, float]) -> Tuned:
        """One size moved on for as long as that is faster. It looks past one value that gains nothing."""
        seconds, awake = point.trial.seconds, not point.trial.job.rollout.sleep
        if direction > 0 and _gain(point.trial, size.stage, least) < _WORTH_A_NOTCH:
            return point
        # Beside an engine that stays awake, a smaller pass leaves room for a larger cache.
        trades = awake and direction < 0 and _gain(point.trial, Stage.ROLLOUT, least) > _WORTH_A_NOTCH
        value, idle = point.sizes[size.path], 0
        while idle < 1 + (direction > 0 or trades) and (value := _next(size.values, value, direction)):
            sizes, limit = point.sizes | {size.path: value}, point.trial.step_s * (1 - _WORTH_A_NOTCH)
            seconds = self._seconds(point.choice, sizes, math.inf if trades else point.trial.cache_mib)
            other = self._settled(point.choice, sizes, least) if sum(seconds.values()) < limit else None
            if other and other.safe and other.trial.step_s < limit:
                point, idle = other, 0
            elif other and not other.safe and other.trial.seconds:
                break
            else:
                idle += 1
        return point

    def _settled(
        self, choice: Choice, sizes: Changes, least: dict[Stage, float], to_beat_s: float = math.inf
    ) -> Tuned | None:
        """With the highest utilization that is safe and of use. None if the rollout is then too slow."""
        point, ceiling = self._tried(choice, sizes), math.inf
        self._first_trials.setdefault(choice, point.trial)
        for attempt in count():
            trial, share = point.trial, point.sizes.get(UTILIZATION)
            if share is None or not trial.seconds or attempt == 3:
                break
            per_share = trial.job.device.usable_mib
            lowest = share + trial.cache_shortfall / per_share
            ceiling = min(share - trial.engine_excess / per_share, math.inf if attempt == 0 else ceiling)
            allowed = [each for each in self._shares if lowest <= each <= ceiling]
            if not allowed and not trial.job.rollout.sleep:  # a smaller pass may make the room
                allowed = [each for each in self._shares if lowest <= each][:1]
            starved = _gain(trial, Stage.ROLLOUT, least) > _WORTH_A_NOTCH
            if not allowed or allowed[-1] == share or (share in allowed and not starved):
                break
            if to_beat_s < math.inf and trial.job.rollout.sleep:
                rollout = self._seconds(choice, sizes, trial.cache_mib + (allowed[-1] - share) * per_share)
                if sum((least | {Stage.ROLLOUT: rollout[Stage.ROLLOUT]}).values()) >= to_beat_s:
                    return None
            point = self._tried(choice, sizes | {UTILIZATION: allowed[-1]})
        return point

    def _tried(self, choice: Choice, sizes: Changes) -> Tuned:
        self._work -= 1
        base = self._base(choice)
        trial = (
            trial_of(base[0].changed(sizes), self._overshoot, self._context.worst_case)
            if base
            else SpeedTrial(self.job, other_excess=math.inf)
        )
        return Tuned(choice, sizes, trial)

    def _seconds(self, choice: Choice, sizes: Changes, cache_mib: float) -> dict[Stage, float]:
        self._work -= _TIMING_WORK
        base = self._base(choice)
        return (
            stage_seconds(
                base[0].changed(sizes), self._context.constants, cache_mib, self._context.worst_case
            )
            if base
            else {}
        )

    def _snapped(self, choice: Choice, like: Job) -> Changes:
        """The sizes of another job, or the nearest below that this choice allows."""
        if not (base := self._base(choice)):
            return {}
        sizes: Changes = {UTILIZATION: like.rollout.utilization} if self._shares else {}
        for each in base[1]:
            wanted = like.at(each.path) or base[0].at(each.path)
            sizes[each.path] = max((v for v in each.values if v <= wanted), default=each.values[0])
        return sizes

    def _changes(self, choice: Choice) -> Changes:
        changes = dict(self._cluster)
        for lever, step in zip(self.levers, choice, strict=True):
            changes |= {} if step == UNCHANGED else lever.steps[step]
        return changes

    def _base(self, choice: Choice) -> tuple[Job, list[PassSize]] | None:
        """The job before its sizes are fitted, and the passes that have one. None if it cannot exist."""
        if choice not in self._bases:
            changes = self._changes(choice)
            job: Job | None = self._context.job.changed(changes)
            if job and not is_possible(job):
                job = None
            elif self._derives and changes:
                self._work -= 3
                job = self._context.job_with(changes)
            self._bases[choice] = (
                (job, [e for e in pass_sizes(job) if self._can_size(e, changes)]) if job else None
            )
        return self._bases[choice]

    def _can_size(self, size: PassSize, beside: Changes) -> bool:
        own = self._context.job.changed(beside).at(size.path) if size.name not in self._known else None
        others = sorted(
            (value for value in size.values if value != own), key=lambda value: abs(value - (own or 0))
        )
        return size.path not in self._fixed and self._can_set(
            size.name, [beside | {size.path: v} for v in others]
        )

    def _can_move(self, lever: Lever) -> bool:
        def with_least_budgets(step: Changes) -> Changes:
            job = self.job.changed(step)
            return step | {e.path: e.values[0] for e in pass_sizes(job) if job.at(e.path) not in e.values}

        free = self._fixed.isdisjoint(lever.steps[0])
        if lever.name in self._known or not free:
            return free and self._known[lever.name]
        possible = (step for step in lever.steps if is_possible(self.job.changed(step)))
        return self._can_set(lever.name, [with_least_budgets(step) for step in islice(possible, 3)])

    def _can_set(self, name: str, examples: list[Changes]) -> bool:
        if any(not self._fixed.isdisjoint(each) for each in examples[:1]):
            return False
        if name not in self._known and examples:
            self._known[name] = any(self._context.can_set(self._cluster | each) for each in examples[:3])
        return self._known.get(name, False)

    def _undone(self, point: Tuned) -> Iterator[tuple[Lever, tuple[Choice, Changes]]]:
        """Each change of a point, and the point without it."""
        for index, (lever, step) in enumerate(zip(self.levers, point.choice, strict=True)):
            if step != UNCHANGED:
                if len(lever.sizes) == 1 and self.job.at(lever.sizes[0]):
                    old, new = self.job.at(lever.sizes[0]), lever.steps[step][lever.sizes[0]]
                    lever = replace(
                        lever,
                        effect=f"{lever.name} goes from {old:,} to {new:,}"
                        + (lever.effect and f": {lever.effect}"),
                    )
                yield lever, (_moved(point.choice, [(index, UNCHANGED)]), {})
        base = self._base(point.choice)
        repaired = dict(self._context.repair.changes)
        names = {each.path: f"the {each.name}" for each in (base[1] if base else ())}
        for path, new in point.sizes.items():
            if (old := self.job.at(path)) and old != new:
                start = "" if path in self._cluster or path in repaired else f" from {old:,}"
                effect = f"{names.get(path, 'gpu_memory_utilization')} goes{start} to {new:,}"
                yield Lever(path, (), 0, effect), (point.choice, {path: old})

    def _gain(self, point: Tuned, without: tuple[Choice, Changes]) -> str:
        choice, sizes = without
        other = self._tried(choice, self._snapped(choice, point.trial.job) | sizes)
        if other.trial.seconds and other.trial.step_s > point.trial.step_s * (1 + WORTH_A_CHANGE / 2):
            return f"; without it the step is {other.trial.step_s / point.trial.step_s - 1:.0%} longer"
        return "" if other.safe else "; the rest needs it"


def _cannot_start(trial: SpeedTrial) -> bool:
    return trial.excess.get(Stage.INITIALIZING, 0) > 0


def _gain(trial: SpeedTrial, stage: Stage, least: dict[Stage, float]) -> float:
    """The share of the step that a stage could still save."""
    return (trial.seconds.get(stage, 0) - least.get(stage, 0)) / trial.step_s


def _next(values: tuple[int, ...], value: int, direction: int) -> int | None:
    return next((each for each in values[::direction] if (each - value) * direction > 0), None)


def _apart(one: tuple[float, ...], other: tuple[float, ...]) -> float:
    return sum(abs(a - b) for a, b in zip(one, other, strict=True))


def _moved(choice: Choice, moves: Collection[Move]) -> Choice:
    steps = list(choice)
    for index, step in moves:
        steps[index] = step
    return tuple(steps)


def _sets(moves: list[tuple[Move, int]], distance: int) -> Iterator[tuple[Move, ...]]:
    """The sets of moves, each of another lever, whose distances add up to this. `moves` are by lever."""
    for place, (move, far) in enumerate(moves):
        if far == distance:
            yield (move,)
        elif far < distance:
            later = [each for each in moves[place:] if each[0][0] != move[0]]
            yield from ((move, *rest) for rest in _sets(later, distance - far))
