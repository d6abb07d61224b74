"""Tells the sources of lengths apart by their content."""

import re
import stat
from collections.abc import Iterable, Iterator
from itertools import chain
from os import PathLike
from pathlib import Path

from vrambench.errors import InputError
from vrambench.files.optional import needing
from vrambench.files.schema import parse_json
from vrambench.files.text import decode, display_name
from vrambench.frameworks.lengths.history import ObservedLengths, from_log, from_trainer_state

MAX_STREAM_BYTES = 256_000_000  # of what is unpacked or piped; a plain file may be of any size
MAX_JSON_BYTES = 128_000_000
_MAX_JSON_VALUES = 5_000_000
# A trainer state, or a list of records.
_DOCUMENT = re.compile(rb'^[ \t]*\{(?=[^\[]{0,8192}"log_history")|\A\s*\[\s*\{\s*"', re.MULTILINE)


def read_lengths(path: str | PathLike[str], *, model: str | None = None) -> ObservedLengths:
    """The lengths in a `trainer_state.json`, a verl or TRL log, or a Parquet file of prompts.

    `model` is a folder or Hub id whose tokenizer counts the prompts, if it is on this machine.
    """
    # The registry imports this package in its search for a framework, and need not wait for the scanner.
    from vrambench.files.pieces import read_pieces

    if (state := Path(path) / "trainer_state.json").is_file():
        path = state
    name = display_name(path)
    if _is_parquet(path):
        with needing(f"reading {name}"):
            from vrambench.frameworks.lengths.parquet import from_parquet

        return from_parquet(Path(path), model)
    pieces = _within(read_pieces(path), _limit(path), name)
    first = next(pieces, b"")
    if start := _DOCUMENT.search(first):
        data = b"".join(_within(chain([first[start.start() :]], pieces), MAX_JSON_BYTES, name))
        if sum(map(data.count, b",[{")) > _MAX_JSON_VALUES:
            raise InputError(f"{name} holds more than {_MAX_JSON_VALUES:,} values. Give a part of it.")
        # A fence or a comment around pasted JSON is dropped, but its lines still count in messages.
        text = "\n" * first.count(b"\n", 0, start.start()) + decode(data, name)
        observed = from_trainer_state(parse_json(text.rstrip().removesuffix("```"), name))
    else:
        observed = from_log(chain([first], pieces), name)
    if not observed.steps:
        raise InputError(
            f"{name} holds no response lengths. Give a GRPO run's trainer_state.json, a verl log with "
            "response_length/mean, or the training Parquet file."
        )
    return observed


def _limit(path: str | PathLike[str]) -> int:
    """A pipe that the shell set up has a writer. A named pipe or a device might keep us waiting for ever."""
    if re.fullmatch(r"-|/dev/stdin|/(?:dev|proc/\w+)/fd/\d+", str(path)):
        return MAX_STREAM_BYTES
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return MAX_STREAM_BYTES
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise InputError(f"{path} is a pipe or a device. Give a file, or pipe the log to --lengths -.")
    # UTF-8 takes at most half as much again as UTF-16, and a log may still be growing.
    return max(MAX_STREAM_BYTES, 2 * status.st_size)


def _within(pieces: Iterable[bytes], limit: int, name: str) -> Iterator[bytes]:
    size = 0
    for piece in pieces:
        if (size := size + len(piece)) > limit:
            raise InputError(
                f"{name} holds more than {limit / 1e6:,.0f} MB of text, the limit for lengths. "
                "Give only its lines with lengths, such as those that `zgrep _length` prints."
            )
        yield piece


def _is_parquet(path: str | PathLike[str]) -> bool:
    """A pipe is not looked into, because its first bytes could not be read again."""
    try:
        if str(path) == "-" or not Path(path).is_file():
            return False
        with Path(path).open("rb") as stream:
            return stream.read(4) == b"PAR1"
    except OSError:
        return False
