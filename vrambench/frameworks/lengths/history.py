"""Lengths in tokens, step by step, from the metrics that verl and TRL log. `None` is what was not logged."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import chain, islice, pairwise
from statistics import fmean
from typing import Any

from vrambench.errors import InputError, first_few
from vrambench.logs import metrics
from vrambench.logs.dialects import with_verls_lines

MAX_STEPS = 200_000
_MOST_TOKENS = 10**9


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


def from_trainer_state(document: Any) -> ObservedLengths:
    """The `log_history` that transformers saves with each checkpoint, or such a list alone."""
    history = document.get("log_history") if isinstance(document, dict) else document
    entries = [entry for entry in history if isinstance(entry, dict)] if isinstance(history, list) else []
    return from_steps(
        entry | entry["data"] if isinstance(entry.get("data"), dict) else entry for entry in entries
    )


def from_log(pieces: Iterable[bytes], name: str = "the log") -> ObservedLengths:
    """A console log, or the JSON lines of verl's file logger."""
    blocks = with_verls_lines(metrics.whole_lines(pieces))
    found = chain.from_iterable(metrics.steps_in(block, metrics.LENGTH_KEYS) for block in blocks)
    observed = from_steps(islice(found, MAX_STEPS))
    if next(found, None) is not None:
        raise InputError(f"{name} has more than {MAX_STEPS:,} lines of lengths. Give a part of it.")
    return observed


def from_steps(entries: Iterable[Mapping[str, Any]]) -> ObservedLengths:
    """Each step's metrics, by the logger's names."""
    steps: list[StepLengths] = []
    numbered, unreadable = True, 0
    for entry in entries:
        if (mean_response := _value(entry, metrics.MEAN_RESPONSE)) is None:
            unreadable += any(key in entry for key in metrics.MEAN_RESPONSE)
            continue
        step = _whole(_value(entry, metrics.NUMBER))
        numbered = numbered and step is not None
        steps.append(
            StepLengths(
                len(steps) + 1 if step is None else step,
                mean_response,
                _whole(_value(entry, metrics.LONGEST_RESPONSE)),
                _value(entry, metrics.MEAN_PROMPT),
                _whole(_value(entry, metrics.LONGEST_PROMPT)),
            )
        )
    skipped = [f"{unreadable} step(s) whose mean length is no number are left out."] if unreadable else []
    return ObservedLengths.of_steps(steps, (*_notes(steps, numbered), *skipped))


def _notes(steps: list[StepLengths], numbered: bool) -> Iterator[str]:
    if not numbered:
        yield "The log does not number its steps; each line of metrics is counted as one."
    gaps = [later - earlier for earlier, later in pairwise(sorted({step.step for step in steps}))]
    if gaps and min(gaps) > 1:
        yield f"Lengths were logged every {min(gaps)} steps; a step in between may have had longer responses."
    if all(step.longest_response is None for step in steps):
        yield "The run logged only mean response lengths, not the longest."
    if all(step.mean_prompt is None for step in steps):
        yield "The run logged no prompt lengths."


def _value(entry: Mapping[str, Any], keys: tuple[str, ...]) -> float | None:
    for key in keys:
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            if 0 <= (number := float(entry[key])) < _MOST_TOKENS:
                return number
    return None


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)
