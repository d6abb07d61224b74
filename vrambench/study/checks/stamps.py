"""The timestamps, offline."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

from vrambench.errors import InputError, MissingRequirementError
from vrambench.files.text import read_bytes, read_text
from vrambench.study.checks import Discrepancy, changed_files
from vrambench.study.layout import TIMESTAMPS, files_under
from vrambench.study.ledger import LedgerEntry, Stamp, attempts_in
from vrambench.study.timestamps import stamped_at


@dataclass(frozen=True, slots=True)
class Stamped:
    """A timestamp covers the seal, and the first `entries` of the ledger."""

    authority: str
    entries: int
    time_utc: str | None  # None: unchecked, for want of openssl
    trust: Literal["given", "stored", "system"]  # where the root certificate came from
    before_all_runs: bool


def check_stamps(
    folder: Path, seal_sha256: str, entries: Sequence[LedgerEntry], roots: str | None
) -> tuple[list[Stamped], list[Discrepancy]]:
    """`roots` are the checker's own certificates, which take the place of those in the study."""
    stamps = [entry.stamp for entry in entries if entry.stamp]
    covered = {seal_sha256: 0} | {entry.sha256: entry.number for entry in entries}
    known = {name for stamp in stamps for name in stamp.files_sha256}
    findings = [
        Discrepancy("added_file", name, f"{name} is not in the ledger.")
        for name in files_under(folder, TIMESTAMPS)
        if name not in known
    ]
    stamped = []
    for stamp in stamps:
        if changed := list(changed_files(folder, stamp.files_sha256, "bad_timestamp", "it was recorded")):
            findings += changed
            continue
        try:
            if stamp.stamped_sha256 in covered:
                stamped.append(_stamped(folder, stamp, covered[stamp.stamped_sha256], entries, roots))
                continue
            fault = "is of another seal or ledger."
        except InputError as error:
            fault = f"does not hold: {error}"
        findings.append(Discrepancy("bad_timestamp", stamp.reply, f"{stamp.reply} {fault}"))
    return stamped, findings


def _stamped(
    folder: Path, stamp: Stamp, covered: int, entries: Sequence[LedgerEntry], roots: str | None
) -> Stamped:
    stored = read_text(folder / stamp.certificate, stored=True) if stamp.certificate else None
    try:
        time = stamped_at(
            read_bytes(folder / stamp.reply, stored=True), stamp.stamped_sha256, roots or stored
        )
    except MissingRequirementError:
        if roots:
            raise
        time = None
    starts = (datetime.fromisoformat(attempt.started_at) for attempt in attempts_in(entries))
    unlaunched = not any(entry.launch for entry in entries[:covered])
    return Stamped(
        stamp.authority,
        covered,
        time.isoformat() if time else None,
        "given" if roots else "stored" if stored else "system",
        time is not None and unlaunched and all(time <= start for start in starts),
    )
