"""`manifest.json`: the SHA-256 and size of every file in a release."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from vrambench.errors import InputError
from vrambench.files.atomic import json_text
from vrambench.files.schema import check, parse_json
from vrambench.files.text import open_stored
from vrambench.spec import codec

MANIFEST = "manifest.json"
EVIDENCE = "evidence/"  # files under it are in the archive alone
RUNS, STUDIES = f"{EVIDENCE}runs/", f"{EVIDENCE}studies/"
CARD = "README.md"
_FORMAT_VERSION = 1
_SHA256 = re.compile(r"[0-9a-f]{64}")
_UNSAFE = re.compile(r"(?:^|/)\.{0,2}(?:/|$)|^[A-Za-z]:|[\\\x00-\x1f\x7f\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Entry:
    """A file as released. `original_sha256` is its hash before names were removed from it."""

    sha256: str
    size_bytes: int
    original_sha256: str | None = None

    @classmethod
    def of(cls, content: bytes | Path) -> "Entry":
        """The entry of some bytes, or of a file of any size."""
        if isinstance(content, bytes):
            return cls(hashlib.sha256(content).hexdigest(), len(content))
        with open_stored(content) as stream:
            return cls(hashlib.file_digest(stream, "sha256").hexdigest(), stream.tell())

    def matches(self, other: "Entry") -> bool:
        """Whether both stand for the same bytes."""
        return (self.sha256, self.size_bytes) == (other.sha256, other.size_bytes)


def stays_inside(name: str) -> bool:
    """Whether a name is a plain relative path, which leads below its folder on every system."""
    return not _UNSAFE.search(name)


def manifest_bytes(entries: Mapping[str, Entry]) -> bytes:
    """The manifest of some files, in the order of their names."""
    files = {name: codec.encode(entries[name]) for name in sorted(entries)}
    return json_text({"format_version": _FORMAT_VERSION, "algorithm": "sha256", "files": files}).encode()


def parse_manifest(data: bytes, place: str) -> dict[str, Entry]:
    """The entries by name. `place` is for messages."""
    document = parse_json(data.decode(errors="replace"), place)
    entries = _entries(document)
    if entries is None:
        # The schema takes seconds on a large manifest, so it only words the refusal.
        check(document, "manifest", place)
        raise InputError(f"{place} is not a valid manifest.")
    for name in entries:
        if not stays_inside(name):
            raise InputError(f"{place} names {name!r:.200}, which is not a path inside its folder.")
    return entries


def _entries(document: object) -> dict[str, Entry] | None:
    if not isinstance(document, dict) or document.get("format_version") != _FORMAT_VERSION:
        return None
    try:
        entries = {name: Entry(**entry) for name, entry in document["files"].items()}
        valid = all(
            _SHA256.fullmatch(entry.sha256) and type(entry.size_bytes) is int and entry.size_bytes >= 0
            for entry in entries.values()
        )
    except (AttributeError, KeyError, TypeError):
        return None
    return entries if valid else None
