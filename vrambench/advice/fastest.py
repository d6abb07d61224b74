"""The fastest safe settings of one job on one cluster.

The levers (parallel sizes, offloading, recomputation and so on) are searched outwards from the best choice
so far: one move, then two at once, and so on, until no choice is left or patience runs out. A choice that
could not win with unlimited memory is dropped on its time alone, which costs far less than a trial.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import chain

from vrambench.advice.choices import WORTH_A_CHANGE, WORTH_A_PLAN, Choices, Move, moved, pulled
from vrambench.advice.options import Option
from vrambench.advice.search import SAFE, UNCHANGED, Choice, Overshoot
from vrambench.advice.sizes import TIMING_WORK, SizedChoice, SizeFitter, score_of
from vrambench.memory.levers import Changes, Lever
from vrambench.spec import Job, Stage

_SPARE_TRIALS = 150  # for the long way from the most frugal settings
_RELIEF_MIB = 256
_MOST_FALLBACKS = 5
# How far from the best choice each round looks, and whether only at what promises to be better.
_ROUNDS = ((1, True), (2, True), (1, False), (3, True), *((distance, False) for distance in range(2, 9)))


class SpeedSearch:
    """It ends once `patience` trials in a row have found nothing better, or after a few times as many."""

    def __init__(self, choices: Choices, overshoot: Overshoot, patience: float) -> None:
        self.choices, self._overshoot, self._patience = choices, overshoot, patience
        self._fitter = SizeFitter(choices, overshoot)
        self._seen: set[Choice] = set()
        self._found: list[SizedChoice] = []

    def first_safe(self, like: Job | None = None) -> SizedChoice | None:
        """The levers of a job `like` this one, else the job's own, else the most frugal."""
        choices, frugal = self.choices, self.choices.frugal()
        point = None
        for job in filter(None, (like, choices.job, frugal)):
            if (point := self._fitted(choices.like(job), job)) and point.safe:
                return self._pruned(point) if job is frugal else point
        # A saving can do harm: offloading overfills the host, and wide engines need communicators.
        choice, pressure = choices.like(frugal), point.trial.pressure if point else math.inf
        limit, before = self._fitter.work + self._patience, None
        while choice != before:
            before = choice
            for move in (move for move, far in choices.moves(before) if far == 1):
                point = self._fitted(moved(choice, [move]), frugal) if self._fitter.work < limit else None
                if point and point.safe:
                    return self._pruned(point)
                if point and point.trial.pressure < pressure:
                    choice, pressure = point.choice, point.trial.pressure
        return None

    def fastest(self, like: Job | None = None) -> SizedChoice | None:
        """The best point that the trials reach, with nothing moved for nothing."""
        best = self.first_safe(like)
        while best and (better := self._improved(best)):
            best = better
        return best and self._fitter.eased(self._pruned(best))

    def simpler(self, best: SizedChoice) -> Iterator[SizedChoice]:
        """The fastest points found that move at most half as many levers, then half of those, and so on."""
        while few := [
            each
            for each in self._found
            if pulled(each.choice) <= pulled(best.choice) // 2 < pulled(best.choice)
        ]:
            yield (best := self._fitter.eased(min(few, key=lambda point: point.score)))

    def best_option(self, best: SizedChoice, *, explained: bool = False) -> Option | None:
        """The option of a point, or of the next best whose overrides read back to a safe job.

        Where that gains too little to tell, it is the job as it is, if that is safe.
        """
        choices = self.choices
        own = self._fitter.tried(choices.start, {})
        as_fast = own.seconds and best.step_s > own.step_s * (1 - WORTH_A_PLAN)
        if (
            as_fast
            and self._overshoot.safe(own.trial.job)
            and (plain := choices.context.option(choices.cluster, []))
        ):
            return plain
        others = sorted(self._found, key=lambda point: point.score)[:_MOST_FALLBACKS]
        points = chain([best], (self._fitter.eased(each) for each in others if each.choice != best.choice))
        return next(filter(None, (self.option(each, explained=explained) for each in points)), None)

    def option(self, point: SizedChoice, *, explained: bool = False) -> Option | None:
        """With `explained`, each change says what it gains."""
        if self._overshoot.pressure(point.trial.job) != SAFE:
            return None
        levers = [
            replace(lever, effect=lever.effect + (self._gain(point, *without) if explained else ""))
            for lever, without in self._undone(point)
        ]
        context, changes = self.choices.context, self.choices.changes(point.choice) | point.sizes
        return context.option(
            {p: value for p, value in changes.items() if context.job.at(p) != value}, levers
        )

    def _fitted(self, choice: Choice, like: Job, to_beat: float = math.inf) -> SizedChoice | None:
        self._seen.add(choice)
        point = self._fitter.fitted(choice, like, to_beat)
        self._found += [point] if point and point.safe else []
        return point

    def _pruned(self, point: SizedChoice) -> SizedChoice:
        """Without the levers that it neither needs nor gains from, the most costly given back first."""
        levers = self.choices.levers
        for index in sorted(range(len(levers)), key=lambda index: -levers[index].effort):
            if point.choice[index] != UNCHANGED:
                choice = moved(point.choice, [(index, UNCHANGED)])
                sizes = self.choices.sizes_like(choice, point.trial.job)
                if (
                    score_of(self._fitter.seconds(choice, sizes, math.inf), self.choices.penalty(choice))
                    < point.score
                ):
                    point = min(point, self._fitter.tried(choice, sizes), key=lambda each: each.score)
        return point

    def _improved(self, best: SizedChoice) -> SizedChoice | None:
        """The nearest better choice. At one distance, those that promise most come first."""
        fitter, job, moves = self._fitter, best.trial.job, list(self.choices.moves(best.choice))
        limit = min(fitter.work + self._patience, _SPARE_TRIALS + 3 * self._patience)
        least, relieved = fitter.least(best.choice, best.sizes), self.choices.settable.relieved
        spare = best.score - score_of(least, best.penalty)
        cramped = {stage for stage in least if best.could_save(stage, least)}
        fitter.first_tried.clear()

        @cache
        def gain(move: Move) -> float:
            """At the present sizes. A move that is impossible alone may be possible beside another."""
            choice = moved(best.choice, [move])
            seconds = fitter.seconds(choice, self.choices.sizes_like(choice, job), best.trial.cache_mib)
            return best.score - score_of(seconds or best.seconds, self.choices.penalty(choice))

        def promise(together: tuple[Move, ...]) -> float:
            """A lone move that has made no room where it is wanted comes after those that may."""
            (index, step), *others = together
            known = relieved.get(self.choices.levers[index].name) if step != UNCHANGED else None
            return sum(map(gain, together)) + spare * (
                not others and (known is None or bool(known & cramped))
            )

        def is_promising(together: tuple[Move, ...]) -> bool:
            """More memory could pay for a lone move. Of several, each is faster or makes room for another."""
            if len(together) == 1 or sum(map(gain, together)) <= 0:
                return len(together) == 1 and gain(*together) + spare > 0
            alone = {move: fitter.first_tried.get(moved(best.choice, [move])) for move in together}
            trials = {move: each.trial for move, each in alone.items() if each and each.seconds}
            full = {stage for each in trials.values() for stage, mib in each.excess.items() if mib > 0}
            return any(each.cache_shortfall > 0 for each in trials.values()) or all(
                gain(move) > 0
                or any(each.excess.get(s, 0) < best.trial.excess.get(s, 0) - _RELIEF_MIB for s in full)
                for move, each in trials.items()
            )

        for distance, choosy in _ROUNDS:
            within = [(move, far) for move, far in moves if far <= distance]
            untimed = max(0, len(within) - gain.cache_info().currsize) * (distance > 1)
            if fitter.work + TIMING_WORK * untimed >= limit:
                return None
            for together in sorted(_sets(within, distance), key=promise, reverse=True):
                choice = moved(best.choice, together)
                if (
                    fitter.work < limit
                    and choice not in self._seen
                    and (not choosy or is_promising(together))
                ):
                    point = self._fitted(choice, job, best.score)
                    if len(together) == 1:
                        self._note_relief(*together, best)
                    if point and point.score < best.score:
                        return point
        return None

    def _note_relief(self, move: Move, before: SizedChoice) -> None:
        lever, after = (
            self.choices.levers[move[0]],
            self._fitter.first_tried.get(moved(before.choice, [move])),
        )
        if after and after.seconds and len(lever.steps) == 1 and move[1] != UNCHANGED:
            old, new = before.trial, after.trial
            stages = {s for s, mib in old.excess.items() if new.excess.get(s, 0) < mib - _RELIEF_MIB}
            for_cache = (
                max(old.engine_excess - new.engine_excess, new.cache_mib - old.cache_mib) > _RELIEF_MIB
            )
            stages = stages - {Stage.ROLLOUT} | ({Stage.ROLLOUT} if for_cache else set())
            self.choices.settable.relieved.setdefault(lever.name, set()).update(stages)

    def _undone(self, point: SizedChoice) -> Iterator[tuple[Lever, tuple[Choice, Changes]]]:
        """Each change of a point in words, and the choice and size that undo it."""
        choices = self.choices
        # The user never had the values that a repair or another number of GPUs put in.
        interim = {*choices.cluster, *dict(choices.context.repair.changes)}

        def goes(name: str, path: str, new: float) -> str:
            old = None if path in interim else choices.job.at(path)
            return f"{name} goes{f' from {old:,}' if old else ''} to {new:,}"

        for index, (lever, step) in enumerate(zip(choices.levers, point.choice, strict=True)):
            if step != UNCHANGED:
                if not lever.effect:
                    path = lever.sizes[0]
                    lever = replace(lever, effect=goes(lever.name, path, lever.steps[step][path]))
                yield lever, (moved(point.choice, [(index, UNCHANGED)]), {})
        unsized = choices.unsized(point.choice)
        names = {each.path: f"the {each.name}" for each in (unsized.passes if unsized else ())}
        for path, new in point.sizes.items():
            if (old := choices.job.at(path)) and old != new:
                effect = goes(names.get(path, "gpu_memory_utilization"), path, new)
                yield Lever(path, (), 0, effect), (point.choice, {path: old})

    def _gain(self, point: SizedChoice, choice: Choice, size: Changes) -> str:
        other = self._fitter.tried(choice, self.choices.sizes_like(choice, point.trial.job) | size)
        if not other.safe:
            return "; the rest needs it"
        loss = other.step_s / point.step_s - 1
        return f"; without it the step is {loss:.0%} longer" if loss > WORTH_A_CHANGE / 2 else ""


def _sets(moves: list[tuple[Move, int]], distance: int) -> Iterator[tuple[Move, ...]]:
    """The sets of moves, each of another lever, whose distances add up to this. `moves` are by lever."""
    for place, (move, far) in enumerate(moves):
        if far == distance:
            yield (move,)
        elif far < distance:
            later = [each for each in moves[place:] if each[0][0] != move[0]]
            yield from ((move, *rest) for rest in _sets(later, distance - far))
