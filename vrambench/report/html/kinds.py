"""What an input is, told by its content."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from vrambench.config.pasted import plain_texts
from vrambench.errors import InputError
from vrambench.files.schema import parse_json
from vrambench.files.text import decode, display_name, read_bytes
from vrambench.measure.layout import RECORD
from vrambench.study.layout import PROTOCOL, SEAL, shipped_studies

InputKind = Literal["job", "saved forecast", "run", "study", "predictions"]

_LARGEST_BYTES = 200_000_000
_HEAD = 100_000
_COLUMNS = tuple(re.compile(name, re.IGNORECASE) for name in (r"query[ _-]?id", r"predicted[ _-]?state"))
# By keys in the text, so that a damaged file gets the message for its own kind and is never read as a job.
_KEYS: dict[InputKind, tuple[str, ...]] = {
    "run": ("run_id", "request_id"),
    "saved forecast": ("interval_mib", "limiting_stage"),
}
_SCORES = ("approved_memory_failure",)


@dataclass(frozen=True, slots=True)
class Input:
    """The text is kept because a pipe can be read only once."""

    kind: InputKind
    source: str
    text: str | None = None

    @property
    def name(self) -> str:
        return display_name(self.source)

    def document(self) -> Any:
        """The JSON, also if it was copied with a fence or line numbers around it."""
        errors = []
        for text in (self.text or "", *plain_texts(self.text or "")):
            try:
                return parse_json(text, self.name)
            except InputError as error:
                errors.append(error)
        raise errors[1]


def recognise(source: str) -> Input:
    """A folder, a file, `-` for standard input, or a shipped study's name. Other text is a job."""
    path = Path(source)
    if is_folder(source):
        return Input("study" if any((path / name).exists() for name in (PROTOCOL, SEAL)) else "run", source)
    if path.name in (PROTOCOL, SEAL) or (source in shipped_studies() and not path.exists()):
        return Input("study", source)
    if path.name == RECORD and path.exists():
        return Input("run", source)
    data = read_bytes(source, _LARGEST_BYTES)
    text = None if data.startswith(b"PAR1") else decode(data, display_name(source))
    kind = "predictions" if text is None else _kind_of(text[:_HEAD], display_name(source))
    if kind == "predictions" and not path.is_file():
        raise InputError(f"{display_name(source)} holds predictions. Save them to a file, and name that.")
    return Input(kind, source, text)


def is_folder(source: str) -> bool:
    """False also for what cannot be a path."""
    return source not in ("", "-") and os.path.isdir(source)  # noqa: PTH112


def _kind_of(head: str, name: str) -> InputKind:
    if _has_keys(head, _SCORES):
        raise InputError(
            f"{name} holds scores. Give the predictions behind them, or nothing for the benchmark."
        )
    if all(column.search(head) for column in _COLUMNS):
        return "predictions"
    for kind, keys in _KEYS.items():
        if _has_keys(head, keys):
            return kind
    header = head.lstrip().partition("\n")[0]
    lacks_a_column = not re.search("[=#]", header) and any(column.search(header) for column in _COLUMNS)
    return "predictions" if lacks_a_column else "job"


def _has_keys(text: str, keys: tuple[str, ...]) -> bool:
    return all(re.search(rf"""["']{key}["']\s*:""", text) for key in keys)
