"""Tells the sources of lengths apart by their content."""

import re
from itertools import chain
from os import PathLike
from pathlib import Path

from vrambench.errors import InputError
from vrambench.files.schema import parse_json
from vrambench.files.text import decode, display_name
from vrambench.frameworks.lengths.history import from_log, from_trainer_state
from vrambench.frameworks.lengths.observed import ObservedLengths
from vrambench.frameworks.logs.stream import read_pieces

# A trainer state, or a list of records.
_DOCUMENT = re.compile(rb'^[ \t]*\{(?=[^\[]{0,8192}"log_history")|\A\s*\[\s*\{\s*"', re.MULTILINE)


def read_lengths(path: str | PathLike[str], *, model: str | None = None) -> ObservedLengths:
    """The lengths in a `trainer_state.json`, a verl or TRL log, or a Parquet file of prompts.

    `model` is a folder or Hub id whose tokenizer counts the prompts, if it is on this machine.
    """
    if (state := Path(path) / "trainer_state.json").is_file():
        path = state
    name = display_name(path)
    if _is_parquet(path):
        from vrambench.frameworks.lengths.parquet import from_parquet

        return from_parquet(Path(path), model)
    pieces = read_pieces(path)
    first = next(pieces, b"")
    if start := _DOCUMENT.search(first):
        # A fence or a comment around pasted JSON is dropped, but its lines still count in messages.
        text = "\n" * first.count(b"\n", 0, start.start()) + decode(
            first[start.start() :] + b"".join(pieces), name
        )
        observed = from_trainer_state(parse_json(text.rstrip().removesuffix("```"), name))
    else:
        observed = from_log(chain([first], pieces))
    if not observed.steps:
        raise InputError(
            f"{name} holds no response lengths. Give a GRPO run's trainer_state.json, a verl log with "
            "response_length/mean, or the training Parquet file."
        )
    return observed


def _is_parquet(path: str | PathLike[str]) -> bool:
    """A pipe is not looked into, because its first bytes could not be read again."""
    try:
        if str(path) == "-" or not Path(path).is_file():
            return False
        with Path(path).open("rb") as stream:
            return stream.read(4) == b"PAR1"
    except OSError:
        return False
