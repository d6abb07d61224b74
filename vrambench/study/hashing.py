"""SHA-256 of JSON values in canonical form (RFC 8785), of files, and of documents that carry their own."""

import hashlib
import json
from pathlib import Path
from typing import Any, TypeVar

import rfc8785

from vrambench.errors import InputError
from vrambench.files.schema import check
from vrambench.files.text import open_stored
from vrambench.spec import codec

T = TypeVar("T")

FORMAT_VERSION = 1


def canonical(value: Any) -> bytes:
    """The one spelling of a JSON value."""
    try:
        return rfc8785.dumps(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it has no canonical JSON form ({error}).") from None


def digest(value: Any) -> str:
    """The same however the JSON was spaced, ordered or saved."""
    return bytes_digest(canonical(value))


def bytes_digest(data: bytes) -> str:
    """As `sha256sum` prints it."""
    return hashlib.sha256(data).hexdigest()


def file_digest(path: Path) -> str | None:
    """None for what is absent, unreadable or no plain file."""
    try:
        with open_stored(path) as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except (OSError, ValueError):
        return None


def document_of(value: object) -> dict[str, Any]:
    """A dataclass as a stored document."""
    return {"format_version": FORMAT_VERSION, **codec.encode(value)}


def from_document(kind: type[T], document: Any, schema: str, name: str) -> T:
    """The dataclass that a document holds, after a check against its schema. `name` is for messages."""
    check(document, schema, name)
    fields = {key: value for key, value in document.items() if key != "format_version"}
    return codec.decode(kind, fields, name)


def signed(value: object) -> dict[str, Any]:
    """A dataclass as a document whose `sha256` is the hash of the rest of it."""
    document = document_of(value)
    return document | {"sha256": _own_digest(document)}


def is_intact(document: dict[str, Any]) -> bool:
    """Whether a document still has the hash that `signed` gave it."""
    try:
        return document.get("sha256") == _own_digest(document)
    except InputError:
        return False


def _own_digest(document: dict[str, Any]) -> str:
    return digest({key: value for key, value in document.items() if key != "sha256"})


def exact_json(data: bytes, name: str) -> Any:
    """JSON that vrambench wrote, read without the repairs that users' files get."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise InputError(f"{name} is no longer valid JSON.") from None
