"""What a search for speed chooses among: the levers that a job's framework has, and the jobs they lead to."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from vrambench.advice.levers import UTILIZATION, PassSize, pass_sizes, saving_levers, speed_levers
from vrambench.advice.options import PlanContext
from vrambench.advice.search import UNCHANGED, Choice, is_possible
from vrambench.frameworks.base import framework_named
from vrambench.memory.levers import Changes, Lever
from vrambench.spec import Job, Stage

Move = tuple[int, int]  # a lever and its step
# Shares of the step. The time model ranks settings that differ by a fifth, so far less than this is noise.
WORTH_A_CHANGE, WORTH_A_PLAN = 0.02, 0.05
_ORDINARY_EFFORT = 2.5
_EXAMPLES = 3  # one value may be refused where the next is not


@dataclass(frozen=True, slots=True)
class Settable:
    """What has been found out of one input. Writing overrides and reading them back is the slow part."""

    names: dict[str, bool] = field(default_factory=dict)  # whether the framework has a lever, or a size
    deriving: set[str] = field(default_factory=set)  # the levers that move a field which it derives
    # By lever, the stages that it has made room in. The rollout stands for the KV cache.
    relieved: dict[str, set[Stage]] = field(default_factory=dict)


class Unsized(NamedTuple):
    """A choice's job before its sizes are fitted, and the passes that have one."""

    job: Job
    passes: list[PassSize]


class Choices:
    """`cluster` comes before any other change, and the fields in `fixed` stay as they are."""

    def __init__(
        self,
        context: PlanContext,
        cluster: Changes | None = None,
        fixed: Collection[str] = (),
        settable: Settable | None = None,
    ) -> None:
        self.context, self.cluster, self._fixed = context, cluster or {}, frozenset(fixed)
        self.settable, self._derived = settable or Settable(), framework_named(context.job.framework).derived
        self._followers: dict[tuple[tuple[str, object], ...], Changes | None] = {}
        self._unsized: dict[Choice, Unsized | None] = {}
        self._places: dict[Move, tuple[float, ...]] = {}
        self.job = context.job.changed(self.cluster | (self._following(self.cluster) or {}))
        self._savers = [each for each in saving_levers(self.job) if not each.changes_training]
        self.levers = [lever for lever in speed_levers(self.job, self._savers) if self._can_move(lever)]
        self.start: Choice = (UNCHANGED,) * len(self.levers)
        own = self.job.rollout.utilization
        shares = {step[UTILIZATION] for each in self._savers for step in each.steps if UTILIZATION in step}
        examples = ({UTILIZATION: share} for share in sorted(shares, key=lambda share: abs(share - own)))
        can_share = shares and UTILIZATION not in self._fixed and self._can_set("utilization", examples)
        self.shares: list[float] = sorted({own, *shares}) if can_share else []

    def frugal(self) -> Job:
        """The job with every saving at its end. The utilization has its best value in the middle."""
        ends = {path: value for each in self._savers for path, value in each.steps[-1].items()}
        return self.job.changed(ends | {UTILIZATION: self.job.rollout.utilization})

    def changes(self, choice: Choice, only: Collection[str] | None = None) -> Changes:
        """What a choice sets; with `only`, what the levers of those names set."""
        changes = dict(self.cluster)
        for lever, step in zip(self.levers, choice, strict=True):
            if step != UNCHANGED and (only is None or lever.name in only):
                changes |= lever.steps[step]
        return changes

    def penalty(self, choice: Choice) -> float:
        """The share of the step that a choice has to gain. A drastic lever, less tried, has to gain more."""
        efforts = (lever.effort for lever, step in zip(self.levers, choice, strict=True) if step != UNCHANGED)
        return WORTH_A_CHANGE * sum(max(1.0, effort / _ORDINARY_EFFORT) for effort in efforts)

    def unsized(self, choice: Choice) -> Unsized | None:
        """None if no machine could run the choice, or the framework cannot express it."""
        if choice not in self._unsized:
            changes, self._unsized[choice] = self.changes(choice), None
            if is_possible(job := self.context.job.changed(changes)):
                following = self._following(self.changes(choice, self.settable.deriving))
                if following is not None:
                    passes = [each for each in pass_sizes(job) if self._can_size(each, job, changes)]
                    self._unsized[choice] = Unsized(job.changed(following), passes)
        return self._unsized[choice]

    def like(self, job: Job) -> Choice:
        """The choice that comes nearest to another job's settings."""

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

    def sizes_like(self, choice: Choice, job: Job) -> Changes:
        """The sizes of another job, or the nearest below that this choice allows."""
        if not (unsized := self.unsized(choice)):
            return {}
        sizes: Changes = {UTILIZATION: job.rollout.utilization} if self.shares else {}
        for each in unsized.passes:
            wanted = job.at(each.path) or unsized.job.at(each.path)
            sizes[each.path] = max(
                (value for value in each.values if value <= wanted), default=each.values[0]
            )
        return sizes

    def moves(self, choice: Choice) -> Iterator[tuple[Move, int]]:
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

    def _following(self, changes: Changes) -> Changes | None:
        """The fields that the framework derives, after some changes."""
        if not (self._derived and changes):
            return {}
        if (key := tuple(changes.items())) not in self._followers:
            job = self.context.job_with(changes)
            self._followers[key] = self._derived_in(job, self.context.job) if job else None
        return self._followers[key]

    def _derived_in(self, job: Job, before: Job) -> Changes:
        return {path: job.at(path) for path in self._derived if job.at(path) != before.at(path)}

    def _can_move(self, lever: Lever) -> bool:
        def examples() -> Iterator[Changes]:
            for step in lever.steps:
                if is_possible(job := self.job.changed(step)):
                    yield step | {
                        e.path: e.values[0] for e in pass_sizes(job) if job.at(e.path) not in e.values
                    }

        return self._fixed.isdisjoint(lever.steps[0]) and self._can_set(lever.name, examples())

    def _can_size(self, size: PassSize, job: Job, beside: Changes) -> bool:
        def examples() -> Iterator[Changes]:
            for value in sorted(size.values, key=lambda value: abs(value - job.at(size.path)))[1:]:
                yield beside | {size.path: value}

        return size.path not in self._fixed and self._can_set(size.name, examples())

    def _can_set(self, name: str, examples: Iterable[Changes]) -> bool:
        names = self.settable.names
        for example in () if name in names else islice(examples, _EXAMPLES):
            changes = self.cluster | example
            job = self.context.job_with(changes) if self.context.can_save(changes) else None
            names[name] = job is not None
            if job:
                self.settable.deriving.update([name] if self._derived_in(job, self.job) else ())
                break
        return names.get(name, False)


def moved(choice: Choice, moves: Iterable[Move]) -> Choice:
    """The choice after some moves."""
    steps = list(choice)
    for index, step in moves:
        steps[index] = step
    return tuple(steps)


def pulled(choice: Choice) -> int:
    """How many levers a choice moves."""
    return len(choice) - choice.count(UNCHANGED)


def _apart(one: tuple[float, ...], other: tuple[float, ...]) -> float:
    return sum(abs(a - b) for a, b in zip(one, other, strict=True))
