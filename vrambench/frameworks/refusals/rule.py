"""What a rule is: a check that a range of releases makes, its message, and how to pass it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from vrambench.catalog.versions import Release
from vrambench.config.options import Options
from vrambench.config.values import flag, optional, word
from vrambench.spec import Job

T = TypeVar("T")


@dataclass(frozen=True, slots=True, eq=False)
class Case:
    """What the rules look at. For a job that came without settings, `options` is empty."""

    job: Job  # explicit: no field stands for another
    release: Release  # of the framework
    vllm: Release
    options: Options
    whole: bool = False  # a launch as it will be made, so what it leaves out is unset; else a sketch

    def value(self, key: str, convert: Callable[[Any], T], otherwise: T) -> T:
        """An option as given or by default; `otherwise` if it is null, unknown or unreadable."""
        if key not in self.options.given and key not in self.options.defaults:
            return otherwise
        found = self.options.peek(key, optional(convert), None)
        return otherwise if found is None else found

    def is_on(self, key: str, otherwise: bool = False) -> bool:
        return self.value(key, flag, otherwise)

    def word(self, key: str, otherwise: str = "") -> str:
        return self.value(key, word, otherwise)

    @property
    def runs_vllm(self) -> bool:
        """An engine that is not modelled is forecast as vLLM, but makes none of its checks."""
        rollout = self.job.rollout
        named = self.word("actor_rollout_ref.rollout.name", "vllm")
        return rollout.engine == "vllm" and rollout.colocated and named == "vllm"

    @property
    def serves(self) -> bool:
        """Whether verl runs vLLM as a server, and not inside its workers."""
        if self.job.framework != "verl":
            return False
        return self.release >= (0, 7) or self.word("actor_rollout_ref.rollout.mode") == "async"


@dataclass(frozen=True, slots=True)
class Fault:
    """One place at which a job breaks a rule. With neither `changes` nor `settings`, no override helps."""

    subject: str  # the field or option at fault; only its first fault is reported
    reason: str
    changes: dict[str, Any] = field(default_factory=dict)  # as for `Job.changed`
    settings: dict[str, Any] = field(default_factory=dict)  # by option, where the job stays as it is
    changes_training: bool = False


Finder = Callable[[Case], Iterable[Fault]]


@dataclass(frozen=True, slots=True)
class Rule:
    """It holds from `since` up to, and without, `before`. `prints` are as in `Printed.phrases`."""

    name: str
    library: str
    since: Release
    before: Release | None
    fix: str  # `{name}` stands for an option that the frameworks call differently
    prints: str
    find: Finder | None  # None: `validate` rejects such a job, and only the message is needed

    def holds_in(self, release: Release) -> bool:
        return self.since <= release and (self.before is None or release < self.before)


@dataclass(frozen=True, slots=True)
class Rules:
    """One library's rules, in the order in which they are reported and cleared."""

    library: str
    listed: list[Rule] = field(default_factory=list)

    def add(
        self, name: str, since: Release = (), before: Release | None = None, *, fix: str, prints: str
    ) -> Callable[[Finder | None], None]:
        """A decorator for the rule's condition."""
        phrases = "\n".join(line.strip() for line in prints.splitlines())
        return lambda find: self.listed.append(Rule(name, self.library, since, before, fix, phrases, find))


def largest_divisor(number: int, at_most: int) -> int:
    """The largest size up to a limit that divides a number."""
    return next(size for size in range(max(1, min(number, at_most, 1 << 16)), 0, -1) if number % size == 0)


def nearest_multiple(unit: int, near: int) -> int:
    """The positive multiple of a unit that is nearest to a number."""
    return max(1, (near + unit // 2) // unit) * unit
