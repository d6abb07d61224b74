"""Writes that leave either the old file or the whole new one."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from vrambench.errors import InputError


@contextmanager
def replacing(path: str | PathLike[str]) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` once the block ends without an error."""
    given = Path(path)
    try:
        if given.is_dir():
            raise InputError(f"{given} is a folder; give a file name.")
        if given.exists() and not given.is_file():
            # A device or a pipe, such as /dev/stdout, cannot be replaced.
            with given.open("wb") as stream:
                yield stream
            return
        target = given.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
        try:
            with draft.open("xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{given} cannot be written: {error.strerror or error}.") from error


def write_bytes(path: str | PathLike[str], data: bytes) -> None:
    """Write a file, whole or not at all."""
    with replacing(path) as stream:
        stream.write(data)


def write_text(path: str | PathLike[str], text: str) -> None:
    """Write UTF-8 text, whole or not at all."""
    write_bytes(path, text.encode())


def json_text(value: object) -> str:
    """The project's JSON layout: two spaces, a final newline, no NaN."""
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def write_json(path: str | PathLike[str], value: object) -> None:
    """Write JSON, whole or not at all."""
    write_text(path, json_text(value))
