"""The runs' folders, against the ledger and the seal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

from vrambench.errors import InputError
from vrambench.measure.store import read_record
from vrambench.study.checks import Discrepancy, changed_files
from vrambench.study.layout import RUNS, files_under
from vrambench.study.ledger import Attempt, LedgerEntry, attempts_in, open_launches
from vrambench.study.seal import Seal

_DEPTH = 3  # runs/SLOT/attempt-N


def evidence_files(folder: Path) -> dict[str, list[str]]:
    """Every file under `runs`, by the attempt's folder that it is in."""
    found = defaultdict(list)
    for name in files_under(folder, RUNS):
        found["/".join(name.split("/")[:_DEPTH])].append(name)
    return found


def check_evidence(
    folder: Path, seal: Seal, entries: Sequence[LedgerEntry], files: dict[str, list[str]]
) -> Iterator[Discrepancy]:
    """`files` were listed before the ledger was read, so a run that starts meanwhile is not among them."""
    recorded = {attempt.place: attempt for attempt in attempts_in(entries)}
    for place, attempt in recorded.items():
        yield from _recorded(folder, attempt, files.get(place, ()))
    awaited = open_launches(entries)
    for place in sorted(files.keys() | recorded.keys()):
        slot_id = place.split("/")[1]
        strange = list(_origin(folder, place, slot_id, seal))
        yield from strange
        if place not in recorded and slot_id not in awaited and not strange:
            message = f"{place} is not in the ledger: its entry was dropped, or it was put there by hand."
            yield Discrepancy("unrecorded_run", place, message)


def _recorded(folder: Path, attempt: Attempt, present: Sequence[str]) -> Iterator[Discrepancy]:
    if not (folder / attempt.place).is_dir():
        message = f"Attempt {attempt.number} of {attempt.slot_id} was dropped: {attempt.place} is gone."
        yield Discrepancy("dropped_run", attempt.place, message)
        return
    expected = {f"{attempt.place}/{name}": sha256 for name, sha256 in attempt.files_sha256.items()}
    yield from changed_files(folder, expected, "edited_evidence", "its run was recorded")
    for name in present:
        if name not in expected:
            yield Discrepancy("added_file", name, f"{name} was added after its run was recorded.")


def _origin(folder: Path, place: str, slot_id: str, seal: Seal) -> Iterator[Discrepancy]:
    try:
        record = read_record(folder / place)
        early = datetime.fromisoformat(record.started_at) < datetime.fromisoformat(seal.frozen_at_utc)
    except (InputError, ValueError, TypeError):
        return  # its hash, or its absence from the ledger, speaks for it
    if early:
        message = (
            f"{place} ran before the seal: at {record.started_at}, and the seal is of {seal.frozen_at_utc}."
        )
        yield Discrepancy("run_before_seal", place, message)
    elif record.provenance.get("seal_sha256") != seal.sha256:
        yield Discrepancy("foreign_run", place, f"{place} was not run under this seal.")
    elif (own := record.provenance.get("slot_id")) != slot_id:
        yield Discrepancy("foreign_run", place, f"{place} is a run of another slot, {own}.")
