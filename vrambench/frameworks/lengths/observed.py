"""Lengths in tokens. `None` is what the source does not say."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean


@dataclass(frozen=True, slots=True)
class StepLengths:
    """One training step's batch."""

    step: int
    mean_response: float | None = None
    longest_response: int | None = None
    mean_prompt: float | None = None
    longest_prompt: int | None = None


@dataclass(frozen=True, slots=True)
class ObservedLengths:
    """`steps` are in order, each with a mean response; training data has none."""

    steps: tuple[StepLengths, ...] = ()
    mean_prompt: float | None = None
    longest_prompt: int | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of_steps(cls, steps: Iterable[StepLengths], notes: Iterable[str]) -> "ObservedLengths":
        """Of a step that a resumed run logged again, the later record counts."""
        latest = {step.step: step for step in steps}
        ordered = tuple(latest[number] for number in sorted(latest))
        means = [step.mean_prompt for step in ordered if step.mean_prompt is not None]
        longest = [step.longest_prompt for step in ordered if step.longest_prompt is not None]
        return cls(ordered, fmean(means) if means else None, max(longest, default=None), tuple(notes))
