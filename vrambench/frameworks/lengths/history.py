"""Lengths in tokens, step by step, from the metrics that verl and TRL log. `None` is what was not logged."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import chain, pairwise
from statistics import fmean
from typing import Any

from vrambench.errors import InputError, first_few

# verl's name, then TRL's; TRL before 0.17 logged only `completion_length`.
_MEAN_RESPONSE = ("response_length/mean", "completions/mean_length", "completion_length")
_LONGEST_RESPONSE = ("response_length/max", "completions/max_length")
_MEAN_PROMPT = ("prompt_length/mean",)
_LONGEST_PROMPT = ("prompt_length/max",)
_STEP = ("step", "_step", "training/global_step", "train/global_step")
_KEYS = "|".join((*_MEAN_RESPONSE, *_LONGEST_RESPONSE, *_MEAN_PROMPT, *_LONGEST_PROMPT, *_STEP))
# The same in `key:1.5`, in JSON and in a printed dict. A colour code may end right before the key.
_METRIC = re.compile(
    rf"""(?:(?<![\w/])|(?<=\dm))({_KEYS})["']?: ?["']?(?:[\w.]+\()?"""
    r"""(\d{1,12}(?:\.\d+)?(?:[eE][+-]?\d\d?)?)(?=[\s,)}"'\x1b])""",
    re.ASCII,
)
_RESPONSE = re.compile(rb"_length(?:/mean|(?<=mean_length)|(?<=completion_length))")
MAX_STEPS = 200_000
_LONGEST_LINE_BYTES = 1 << 20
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
    return _observed(
        entry | entry["data"] if isinstance(entry.get("data"), dict) else entry for entry in entries
    )


def from_log(pieces: Iterable[bytes], name: str = "the log") -> ObservedLengths:
    """A console log, or the JSON lines of verl's file logger."""
    lines = (line.decode(errors="replace") for line in _lines(pieces, name))
    # A line's first `step` is the logger's own.
    return _observed({key: float(value) for key, value in reversed(_METRIC.findall(line))} for line in lines)


def _lines(pieces: Iterable[bytes], name: str) -> Iterator[bytes]:
    """The lines that may hold lengths. The others are searched past, never split."""
    rest, found = b"", 0
    for piece in chain(pieces, [b"\n"]):
        whole, _, rest = (rest[-_LONGEST_LINE_BYTES:] + piece).replace(b"\r", b"\n").rpartition(b"\n")
        whole, end = whole + b"\n", 0
        while hit := _RESPONSE.search(whole, end):
            start, end = whole.rfind(b"\n", 0, hit.start()) + 1, whole.index(b"\n", hit.end()) + 1
            if (found := found + 1) > MAX_STEPS:
                raise InputError(f"{name} has more than {MAX_STEPS:,} lines of lengths. Give a part of it.")
            yield whole[start:end]


def _observed(entries: Iterable[Mapping[str, Any]]) -> ObservedLengths:
    steps: list[StepLengths] = []
    numbered, unreadable = True, 0
    for entry in entries:
        if (mean_response := _value(entry, _MEAN_RESPONSE)) is None:
            unreadable += any(key in entry for key in _MEAN_RESPONSE)
            continue
        step = _whole(_value(entry, _STEP))
        numbered = numbered and step is not None
        steps.append(
            StepLengths(
                len(steps) + 1 if step is None else step,
                mean_response,
                _whole(_value(entry, _LONGEST_RESPONSE)),
                _value(entry, _MEAN_PROMPT),
                _whole(_value(entry, _LONGEST_PROMPT)),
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
