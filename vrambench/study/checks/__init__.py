"""The checks of `verify`, one module for each part of a study. They report and never raise."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from vrambench.errors import InputError
from vrambench.files.atomic import json_text
from vrambench.files.text import read_bytes
from vrambench.study.hashing import exact_json, file_digest, from_document, is_intact

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Discrepancy:
    """One way in which a study is not as it was sealed or recorded."""

    kind: str  # docs/studies.md lists them
    file: str  # within the study
    message: str


def read_signed(kind: type[T], folder: Path, name: str, schema: str) -> T:
    """A file that carries its own hash, if not one byte of it has changed."""
    data = read_bytes(folder / name, stored=True)
    document = exact_json(data, name)
    value = from_document(kind, document, schema, name)
    if not is_intact(document):
        raise InputError(f"{name} was edited: its content no longer has the hash that it states.")
    if data != json_text(document).encode():
        raise InputError(f"{name} was saved again with other spacing or line ends; its content is the same.")
    return value


def changed_files(folder: Path, expected: Mapping[str, str], kind: str, since: str) -> Iterator[Discrepancy]:
    """Those that are gone, or have other bytes."""
    for name, sha256 in expected.items():
        if (found := file_digest(folder / name)) is None:
            yield Discrepancy("missing_file", name, f"{name} is missing or cannot be read.")
        elif found != sha256:
            yield Discrepancy(kind, name, f"{name} was changed after {since}.")


def differences(old: Any, new: Any, place: str = "") -> Iterator[str]:
    """Where two JSON values differ, in words."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{place}.{key}" if place else str(key))
    elif old != new:
        was, now = ("unset" if value is None else f"{value!r:.80}" for value in (old, new))
        yield f"{place or 'all of it'} was {was} and is {now}"
