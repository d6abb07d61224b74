"""Putting attempts that have ended into the ledger."""

import shutil
from contextlib import suppress

from vrambench import logs
from vrambench.errors import InputError
from vrambench.measure.isolation import is_locked
from vrambench.measure.layout import LOG, RECORD
from vrambench.measure.store import StoredRun, attempts
from vrambench.spec import State
from vrambench.study.accounting import gpu_seconds
from vrambench.study.hashing import file_digest
from vrambench.study.layout import RUNS, files_under
from vrambench.study.ledger import Attempt, Ledger, attempts_in, open_launches


def record_ended(ledger: Ledger) -> set[str]:
    """Record what the open launches have left, as after a crash. The slots still running are given back."""
    return {slot_id for slot_id in open_launches(ledger.entries()) if record_slot(ledger, slot_id)}


def record_slot(ledger: Ledger, slot_id: str) -> bool:
    """Record a slot's new attempts, and say whether one of them is still running."""
    output = ledger.folder / RUNS / slot_id
    known = {attempt.place for attempt in attempts_in(ledger.entries())}
    new = [each for each in attempts(output) if f"{RUNS}/{slot_id}/{each.folder.name}" not in known]
    if any(stored.running for stored in new):
        return True
    for folder in output.glob(
        "attempt-*"
    ):  # a runner that is killed before its job starts leaves empty files
        empty = not any((folder / name).lstat().st_size for name in files_under(folder))
        if empty and not (folder / RECORD).exists() and not is_locked(folder / LOG):
            shutil.rmtree(folder, ignore_errors=True)
    for stored in new:
        ledger.append(_attempt(slot_id, stored))
    return False


def _attempt(slot_id: str, stored: StoredRun) -> Attempt:
    record, hashes = stored.record, {}
    for name in files_under(stored.folder):
        if (sha256 := file_digest(stored.folder / name)) is None:
            raise InputError(f"{stored.folder / name} cannot be read, so its run cannot be recorded.")
        hashes[name] = sha256
    blames_memory = record.state is State.MEMORY_FAILURE
    if record.state is State.UNRESOLVED:
        with suppress(InputError):
            blames_memory = logs.diagnose_file(stored.folder / LOG).outcome is logs.Outcome.MEMORY_FAILURE
    return Attempt(
        slot_id,
        record.attempt,
        record.run_id,
        record.started_at,
        record.state,
        blames_memory,
        round(gpu_seconds(record), 3),
        hashes,
        record.failure_kind,
    )
