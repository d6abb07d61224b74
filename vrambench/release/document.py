"""`release.json`: the one file that vouches for all the others, and for itself."""

from hashlib import sha256
from pathlib import Path
from typing import Any

import rfc8785

from vrambench.errors import InputError
from vrambench.files.atomic import json_text
from vrambench.files.schema import check, parse_json
from vrambench.files.text import read_bytes

RELEASE = "release.json"
FORMAT_VERSION = 1
_OWN_HASH = "release_sha256"
_MAX_BYTES = 100_000_000


def canonical_sha256(value: Any) -> str:
    """The SHA-256 of a value's canonical JSON (RFC 8785)."""
    return sha256(rfc8785.dumps(value)).hexdigest()


def release_bytes(content: dict[str, Any]) -> bytes:
    """The file, ending in the hash of all else in it."""
    document = {key: value for key, value in content.items() if key != _OWN_HASH}
    return json_text(document | {_OWN_HASH: canonical_sha256(document)}).encode()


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
