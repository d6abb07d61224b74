"""What a user adds to a sealed study, in the open: amendments of its rules, and timestamps."""

import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from vrambench.errors import InputError, suggest
from vrambench.files.atomic import write_bytes
from vrambench.study.checks import differences
from vrambench.study.design import Protocol, Replacing, Stopping, read_protocol
from vrambench.study.hashing import bytes_digest, from_document
from vrambench.study.layout import PROTOCOL, TIMESTAMPS
from vrambench.study.ledger import Amendment, LedgerEntry, Stamp, amended
from vrambench.study.seal import this_code
from vrambench.study.timestamps import Authority, fetch_reply
from vrambench.study.verifying import check_study

_SECTIONS = {"stopping": Stopping, "replacing": Replacing}
AMENDABLE = tuple(f"{section}.{field.name}" for section, kind in _SECTIONS.items() for field in fields(kind))
_SEALED = ("predict", "seed", "screen", "margin", "grid", "job", "measuring", "name", "arm_order", "model")


def amend_study(folder: Path, reason: str, changes: Sequence[tuple[str, str]] = ()) -> LedgerEntry:
    """Add an amendment. With no changes it records the reason and the code version alone."""
    if not reason.strip():
        raise InputError("an amendment needs a reason. Give one with --reason.")
    ledger = check_study(folder).without_results().ledger()
    entries = ledger.entries()
    before = amended(read_protocol(folder / PROTOCOL), entries).to_dict()
    document = before | {section: dict(before[section]) for section in _SECTIONS}
    for key, text in changes:
        section, name = _amendable(key).split(".")
        document[section][name] = _value(name, text)
    after = from_document(Protocol, document, "protocol", "the amended design")
    return ledger.append(
        Amendment(
            reason.strip().encode(errors="replace").decode(),
            tuple(differences(before, after.to_dict())),
            sum(entry.launch is not None for entry in entries),
            after.stopping,
            after.replacing,
            this_code(),
        )
    )


def _amendable(key: str) -> str:
    plain = key.strip().replace("-", "_")
    for path in AMENDABLE:
        if plain in (path, path.partition(".")[2]):
            return path
    why = "is sealed, and no amendment can change it." if plain.startswith(_SEALED) else "is no rule."
    raise InputError(
        f"{key} {why}{suggest(plain, AMENDABLE)} Predictions, jobs, seeds and the margin stay as sealed. "
        f"These can be amended: {', '.join(AMENDABLE)}."
    )


def _value(name: str, text: str) -> Any:
    if name == "reasons":
        return [word for part in text.strip("[]").split(",") if (word := part.strip("'\" "))]
    try:
        return None if text.lower() in ("", "none") else json.loads(text.lower(), parse_constant=str)
    except (ValueError, RecursionError):
        return text


def stamp_study(folder: Path, authority: Authority) -> Stamp:
    """Stamp the ledger's last entry, or the seal if there is none. Only that hash is sent."""
    ledger = check_study(folder).ledger()
    entries = ledger.entries()
    sha256 = entries[-1].sha256 if entries else ledger.seal_sha256
    name = f"{TIMESTAMPS}/{len(entries)}-{sha256[:12]}"
    reply, certificate = f"{name}.tsr", f"{name}.pem"
    files = {reply: fetch_reply(authority, sha256)}
    if authority.certificates:
        files[certificate] = authority.certificates.encode()
    hashes = {file: bytes_digest(data) for file, data in files.items()}
    stamp = Stamp(sha256, authority.url, reply, hashes, certificate if authority.certificates else None)
    try:
        for file, data in files.items():
            write_bytes(folder / file, data)
        ledger.append(stamp)
    finally:
        if not any(entry.stamp == stamp for entry in ledger.entries()):
            for file in files:
                (folder / file).unlink(missing_ok=True)
    return stamp
