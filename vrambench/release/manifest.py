"""`manifest.json`, the SHA-256 and size of every file in a release, and `release.json`, which vouches for it
and for itself.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vrambench.errors import InputError
from vrambench.files.atomic import json_text
from vrambench.files.schema import check, parse_json
from vrambench.files.text import open_stored, read_bytes
from vrambench.spec import codec
from vrambench.study.hashing import digest

MANIFEST = "manifest.json"
EVIDENCE = "evidence/"  # files under it are in the archive alone
RUNS, STUDIES = f"{EVIDENCE}runs/", f"{EVIDENCE}studies/"
CARD = "README.md"
_SHA256 = re.compile(r"[0-9a-f]{64}")
_UNSAFE = re.compile(r"(?:^|/)\.{0,2}(?:/|$)|^[A-Za-z]:|[\\\x00-\x1f\x7f\ud800-\udfff]")
RELEASE = "release.json"
FORMAT_VERSION = 1
_OWN_HASH = "release_sha256"
_MAX_BYTES = 100_000_000


@dataclass(frozen=True, slots=True)
class FileHash:
    """A file as released. `original_sha256` is its hash before names were removed from it."""

    sha256: str
    size_bytes: int
    original_sha256: str | None = None

    @classmethod
    def of(cls, content: bytes | Path) -> "FileHash":
        """The entry of some bytes, or of a file of any size."""
        if isinstance(content, bytes):
            return cls(hashlib.sha256(content).hexdigest(), len(content))
        with open_stored(content) as stream:
            return cls(hashlib.file_digest(stream, "sha256").hexdigest(), stream.tell())

    def matches(self, other: "FileHash") -> bool:
        """Whether both stand for the same bytes."""
        return (self.sha256, self.size_bytes) == (other.sha256, other.size_bytes)


def stays_inside(name: str) -> bool:
    """Whether a name is a plain relative path, which leads below its folder on every system."""
    return not _UNSAFE.search(name)


def manifest_bytes(entries: Mapping[str, FileHash]) -> bytes:
    """The manifest of some files, in the order of their names."""
    files = {name: codec.encode(entries[name]) for name in sorted(entries)}
    return json_text({"format_version": FORMAT_VERSION, "algorithm": "sha256", "files": files}).encode()


def parse_manifest(data: bytes, place: str) -> dict[str, FileHash]:
    """The entries by name. `place` is for messages."""
    document = parse_json(data.decode(errors="replace"), place)
    try:
        entries = {name: FileHash(**entry) for name, entry in document["files"].items()}
        valid = document["format_version"] == FORMAT_VERSION and all(
            _SHA256.fullmatch(entry.sha256) and type(entry.size_bytes) is int and entry.size_bytes >= 0
            for entry in entries.values()
        )
    except (AttributeError, KeyError, TypeError):
        valid = False
    if not valid:
        # The schema takes seconds on a large manifest, so it only words the refusal.
        check(document, "manifest", place)
        raise InputError(f"{place} is not a valid manifest.")
    for name in entries:
        if not stays_inside(name):
            raise InputError(f"{place} names {name!r:.200}, which is not a path inside its folder.")
    return entries


def release_bytes(content: dict[str, Any]) -> bytes:
    """The file, ending in the hash of all else in it."""
    document = {key: value for key, value in content.items() if key != _OWN_HASH}
    return json_text(document | {_OWN_HASH: digest(document)}).encode()


def is_ours(path: Path) -> bool:
    """Whether vrambench wrote a `release.json`. Either mark is enough, so that damage to one is noticed."""
    data = read_bytes(path, _MAX_BYTES, stored=True)
    return any(f'"{key}"'.encode() in data for key in (_OWN_HASH, "baseline_scores"))


def read_release(path: Path) -> dict[str, Any]:
    """The document, if it fits its schema and not one byte of it has changed."""
    data = read_bytes(path, _MAX_BYTES, stored=True)
    document: dict[str, Any] = parse_json(data.decode(errors="replace"), str(path))
    check(document, "release", str(path))
    try:
        expected = release_bytes(document)
    except ValueError:  # NaN, or a number or a string that canonical JSON cannot hold
        expected = b""
    if data != expected:
        cause = (
            "in its line ends, perhaps by git" if data.replace(b"\r\n", b"\n") == expected else "or damaged"
        )
        raise InputError(f"{path} does not match its own {_OWN_HASH}: it was changed {cause}.")
    return document
