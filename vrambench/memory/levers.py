"""How a backend says which settings a plan may move."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vrambench.spec import Critic, Job, Trainer

Changes = dict[str, Any]  # by dotted path, as for `Job.changed`


@dataclass(frozen=True, slots=True)
class Lever:
    """One thing to change. Its steps go from the mildest to the strongest."""

    name: str
    steps: tuple[Changes, ...]
    effort: float  # of one step: an order among changes, and no measure of speed
    effect: str
    changes_training: bool = False
    sizes: tuple[
        str, ...
    ] = ()  # where its steps are alternatives: the fields that say how far apart they lie

    def cost(self, step: int) -> float:
        """Any change costs one, so that fewer changes come first."""
        return 1 + self.effort * (step + 1)


def ladder(name: str, path: str, values: Sequence[Any], effort: float, effect: str) -> Lever:
    """One field, and the values to try in turn."""
    return Lever(name, tuple({path: value} for value in values), effort, effect)


def switch(name: str, wanted: object, changes: Changes, effort: float, effect: str) -> Lever:
    """A single step, if it is `wanted`."""
    return Lever(name, (changes,) if wanted else (), effort, effect)


def divisors(number: int) -> list[int]:
    return [size for size in range(1, min(number, 1024) + 1) if number % size == 0]


def halvings(value: int, least: int) -> list[int]:
    return [value >> shift for shift in range(1, value.bit_length()) if value >> shift >= least]


def wider(job: Job, current: int) -> list[int]:
    """The larger numbers of a node's GPUs among which the attention heads can be split."""
    heads, kv_heads = job.model.heads, job.model.kv_heads
    return [
        ways
        for ways in divisors(job.gpus // job.nodes)
        if ways > current and heads % ways == 0 and (kv_heads % ways == 0 or ways % kv_heads == 0)
    ]


def trained_parts(trainer: Trainer) -> list[tuple[str, str, Trainer | Critic]]:
    """The actor's settings and the critic's, each with its word in a sentence and its path."""
    actor = ("", "trainer.", trainer)
    critic = trainer.critic
    return [actor, ("critic ", "trainer.critic.", critic)] if critic and not critic.like_actor else [actor]
