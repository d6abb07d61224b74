"""Changing a sealed study's rules in the open."""

import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from vrambench.errors import InputError, suggest
from vrambench.study.checks.findings import differences
from vrambench.study.code import this_code
from vrambench.study.design import Protocol, Replacing, Stopping, read_protocol
from vrambench.study.hashing import from_document
from vrambench.study.layout import PROTOCOL
from vrambench.study.ledger import Amendment, Entry, amended
from vrambench.study.verifying import check_study

_SECTIONS = {"stopping": Stopping, "replacing": Replacing}
AMENDABLE = tuple(f"{section}.{field.name}" for section, kind in _SECTIONS.items() for field in fields(kind))
_SEALED = ("predict", "seed", "screen", "margin", "grid", "job", "measuring", "name", "arm_order", "model")


def amend_study(folder: Path, reason: str, changes: Sequence[tuple[str, str]] = ()) -> Entry:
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
