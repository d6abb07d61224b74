"""What became of every planned slot, and which are still due by the rules for stopping and replacing."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from vrambench.dataset.model import Configuration, Dataset
from vrambench.errors import InputError, first_few
from vrambench.measure.campaign import CUT_SHORT
from vrambench.measure.record import Record
from vrambench.measure.store import StoredRun, attempts, concluded
from vrambench.spec import Run, State
from vrambench.study.design import Protocol, Replacing, Stopping
from vrambench.study.layout import RUNS
from vrambench.study.ledger import Attempt, LedgerEntry, attempts_in, by_slot, open_launches
from vrambench.study.matrix import Matrix, Slot


@dataclass(frozen=True, slots=True)
class SlotResult:
    """A slot's outcome is that of its last attempt."""

    slot: Slot
    run: Run | None = None
    launched: bool | None = False  # None: nobody knows
    gpu_seconds: float = 0.0  # of all its attempts, times their GPUs
    attempts: tuple[StoredRun, ...] = ()  # oldest first; an imported slot has no folders
    memory_evidence: bool = False  # whether any attempt's log blames GPU memory
    recorded_state: State | None = None  # as the runner judged it at the time

    @property
    def state(self) -> State:
        """Unresolved also if it never ran."""
        return self.run.state if self.run else State.UNRESOLVED


def gpu_seconds(record: Record) -> float:
    """A rehearsal takes none."""
    return 0.0 if record.rehearsal or not record.job else (record.elapsed_seconds or 0.0) * record.job.gpus


def measured_slots(folder: Path, matrix: Matrix, entries: Sequence[LedgerEntry]) -> Iterator[SlotResult]:
    """Outcomes are judged anew from each attempt's traces, marks, log and exit status."""
    recorded, awaited = by_slot(attempts_in(entries)), open_launches(entries)
    lost = {entry.no_run.slot_id for entry in entries if entry.no_run and not entry.no_run.refused}
    for slot in matrix.slots:
        own = recorded.get(slot.slot_id, [])
        stored = tuple(StoredRun(folder / each.place, concluded(folder / each.place)) for each in own)
        launched: bool | None = any(each.record.failure_kind != "not_started" for each in stored)
        if not launched and slot.slot_id in awaited:
            launched = len(attempts(folder / RUNS / slot.slot_id)) > len(own) or None
        elif not launched and slot.slot_id in lost:
            launched = None
        yield SlotResult(
            slot,
            _run_of(slot, stored[-1].record) if stored else None,
            launched,
            sum(gpu_seconds(each.record) for each in stored),
            stored,
            any(attempt.memory_evidence for attempt in own),
            own[-1].state if own else None,
        )


def _run_of(slot: Slot, record: Record) -> Run | None:
    details = {
        "slot_id": slot.slot_id,
        "pair_id": slot.pair_id,
        "period": slot.period,
        "seal_sha256": record.provenance.get("seal_sha256"),
        "execution_commit": record.provenance.get("execution_commit"),
        "rehearsal": record.rehearsal,
    }
    run = record.to_run()
    known = {key: str(value) for key, value in details.items() if value}
    return run and replace(run, condition="screen" if slot.screen else "", details=known)


def imported_slots(protocol: Protocol, matrix: Matrix, dataset: Dataset) -> Iterator[SlotResult]:
    """The release's runs of the study, whose ids are those of the slots."""
    assert protocol.imported
    runs = {run.run_id: run for run in dataset.runs if run.study == protocol.imported.study}
    if strays := sorted(runs.keys() ^ matrix.slot.keys()):
        raise InputError(f"the design and the release disagree on these runs: {first_few(strays)}.")
    for slot in matrix.slots:
        run = runs[slot.slot_id]
        seconds = float(run.details.get("invocation_elapsed_seconds") or run.elapsed_seconds or 0)
        launched = {"True": True, "False": False}.get(run.details.get("launched", ""))
        yield SlotResult(slot, run, run.state is not State.UNRESOLVED or launched, seconds * run.job.gpus)


def label_targets(name: str, matrix: Matrix, results: Iterable[SlotResult]) -> tuple[Configuration, ...]:
    """Each planned configuration, labelled by the data sets' rule. Screens take no part.

    One unresolved slot leaves it unresolved, or stopping after the seeds that went well would give a label.
    """
    own: dict[str, list[SlotResult]] = {key: [] for key in matrix.target}
    for result in results:
        if not result.slot.screen:
            own[result.slot.configuration_id].append(result)
    labelled = []
    for key, slots in own.items():
        each = Configuration(key, matrix.target[key].job, name).with_runs(
            slot.run for slot in slots if slot.run
        )
        labelled.append(each if each.eligible_runs == len(slots) else replace(each, state=State.UNRESOLVED))
    return tuple(labelled)


def count(matrix: Matrix, results: Sequence[SlotResult], labelled: Sequence[Configuration]) -> dict[str, int]:
    """The ten counts of the RLVRAMBench manifest, under its names and in its order."""
    eligible = sum(result.state is not State.UNRESOLVED for result in results)
    resolved = sum(configuration.state is not State.UNRESOLVED for configuration in labelled)
    return matrix.planned | {
        "eligible_processes": eligible,
        "completed_processes": sum(result.run.completed for result in results if result.run),
        "unresolved_processes": len(results) - eligible,
        "known_launched_processes": sum(result.launched is True for result in results),
        "unknown_launch_status_processes": sum(result.launched is None for result in results),
        "resolved_configurations": resolved,
        "unresolved_configurations": len(labelled) - resolved,
    }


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
