"""Lengths in tokens. `None` is what the source does not say."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from statistics import fmean
from typing import Any

from vrambench.errors import first_few


@dataclass(frozen=True, slots=True)
class StepLengths:
    """One training step's batch."""

    step: int
    mean_response: float | None = None
    longest_response: int | None = None
    mean_prompt: float | None = None
    longest_prompt: int | None = None


def _longer(first: StepLengths, second: StepLengths) -> StepLengths:
    pairs = ((getattr(first, field.name), getattr(second, field.name)) for field in fields(StepLengths))
    values: list[Any] = [max(pair, key=lambda value: -1 if value is None else value) for pair in pairs]
    return StepLengths(*values)


@dataclass(frozen=True, slots=True)
class ObservedLengths:
    """`steps` are in order, each with a mean response; training data has none."""

    steps: tuple[StepLengths, ...] = ()
    mean_prompt: float | None = None
    longest_prompt: int | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of_steps(cls, steps: Iterable[StepLengths], notes: Iterable[str]) -> "ObservedLengths":
        """Of a step that a restarted run logged again, the longest lengths count: either may come back."""
        merged: dict[int, StepLengths] = {}
        repeated = set()
        for step in steps:
            merged[step.step] = _longer(step, merged[step.step]) if step.step in merged else step
            if merged[step.step] != step:
                repeated.add(step.step)
        if repeated:
            notes = (
                *notes,
                f"The log repeats steps ({first_few(sorted(repeated))}); the longer record counts.",
            )
        ordered = tuple(merged[number] for number in sorted(merged))
        means = [step.mean_prompt for step in ordered if step.mean_prompt is not None]
        longest = [step.longest_prompt for step in ordered if step.longest_prompt is not None]
        return cls(ordered, fmean(means) if means else None, max(longest, default=None), tuple(notes))
