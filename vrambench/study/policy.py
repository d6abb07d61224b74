"""The rules for stopping and replacing, applied to what the ledger holds."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from vrambench.measure.outcome import TORN
from vrambench.spec import State
from vrambench.study.design import Replacing, Stopping
from vrambench.study.ledger import Attempt, by_slot
from vrambench.study.matrix import Slot

CUT_SHORT = (TORN, "interrupted", "disk_full")


def due_slots(slots: Sequence[Slot], attempts: Sequence[Attempt], rules: Replacing) -> Iterator[Slot]:
    """Those that have yet to run, or whose last attempt may be replaced, in their order."""
    history = by_slot(attempts)
    used = {key: sum(not _resumed(each, rules) for each in own[:-1]) for key, own in history.items()}
    left = rules.in_all - sum(used.values())
    for slot in slots:
        own = history.get(slot.slot_id)
        if not own:
            yield slot
        # Running again until a sign of running out of memory goes away would be choosing the outcome.
        elif own[-1].state is not State.UNRESOLVED or any(attempt.memory_evidence for attempt in own):
            continue
        elif _resumed(own[-1], rules):
            yield slot
        elif own[-1].failure_kind in rules.reasons and used[slot.slot_id] < rules.per_slot and left > 0:
            left -= 1
            yield slot


def _resumed(attempt: Attempt, rules: Replacing) -> bool:
    return rules.resume_interrupted and attempt.failure_kind in CUT_SHORT


def reason_to_stop(attempts: Sequence[Attempt], latest: Sequence[Attempt], rules: Stopping) -> str | None:
    """Why no further run may start. `latest` are the attempts of this call."""
    hours = sum(attempt.gpu_seconds for attempt in attempts) / 3600
    if rules.max_gpu_hours is not None and hours >= rules.max_gpu_hours:
        return (
            f"{hours:.3g} GPU-hours are spent, and stopping.max_gpu_hours is {rules.max_gpu_hours:g}. "
            "To go on, amend that."
        )
    unresolved = list(takewhile(lambda attempt: attempt.state is State.UNRESOLVED, reversed(latest)))
    if rules.max_unresolved_in_a_row is not None and len(unresolved) >= rules.max_unresolved_in_a_row:
        return (
            f"{len(unresolved)} attempts in a row were unresolved, the last by {unresolved[0].failure_kind} "
            f"(see {unresolved[0].place}). Mend the cause, then run again."
        )
    return None
