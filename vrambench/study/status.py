"""How far a study has come, and what is left."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from vrambench.dataset.model import SEEDS_FOR_A_LABEL
from vrambench.measure.store import attempts
from vrambench.study.accounting import SlotResult, due_slots, reason_to_stop
from vrambench.study.collecting import amendment_row, slot_row
from vrambench.study.cost import estimate_cost
from vrambench.study.layout import RUNS
from vrambench.study.ledger import attempts_in, open_launches
from vrambench.study.opening import Study

PROGRESS = ("done", "running", "launched", "to_replace", "pending")


def status_of(study: Study) -> dict[str, Any]:
    """As JSON values. `estimate` is of the slots that are still due."""
    protocol, matrix, entries = study.protocol, study.matrix, study.verification.entries
    recorded = attempts_in(entries)
    due = [] if protocol.imported else list(due_slots(matrix.slots, recorded, protocol.replacing))
    due_ids, awaited = {slot.slot_id for slot in due}, set(open_launches(entries))
    slots = [
        slot_row(study, each) | {"progress": _progress(study, each, due_ids, awaited)} for each in study.slots
    ]
    progress = Counter(row["progress"] for row in slots)
    notes = [protocol.imported.credit] if protocol.imported else []
    if len(protocol.seeds) < SEEDS_FOR_A_LABEL:
        notes.append(f"A label needs {SEEDS_FOR_A_LABEL} seeds: with fewer, no prediction can be scored.")
    if due and (stopped := reason_to_stop(recorded, (), protocol.stopping)):
        notes.append(stopped)
    return {
        "folder": str(study.folder),
        "name": protocol.name,
        "kind": study.verification.kind,
        "rehearsal": study.rehearsal,
        "seal_sha256": study.seal and study.seal.sha256,
        "ledger_sha256": entries[-1].sha256 if entries else None,
        "predictors": list(study.predictions or protocol.predictors),
        "counts": study.counts,
        "progress": {name: progress[name] for name in PROGRESS},
        "gpu_hours": round(study.gpu_hours, 6),
        "estimate": estimate_cost(matrix, due) if due and not study.rehearsal else None,
        "amendments": [amendment_row(entry) for entry in entries if entry.amendment],
        "timestamps": [asdict(stamp) for stamp in study.verification.stamps],
        "slots": slots,
        "notes": notes,
    }


def _progress(study: Study, result: SlotResult, due: set[str], awaited: set[str]) -> str:
    slot_id = result.slot.slot_id
    if slot_id in awaited:
        running = any(each.running for each in attempts(study.folder / RUNS / slot_id))
        return "running" if running else "launched"
    if slot_id in due:
        return "to_replace" if result.run else "pending"
    return "done"
