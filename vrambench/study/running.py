"""Running a sealed study's slots, from wherever an earlier call stopped."""

import os
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from vrambench.errors import InputError, VrambenchError
from vrambench.measure.campaign import CUT_SHORT, Local, measure_all
from vrambench.measure.preflight import preflight
from vrambench.measure.progress import SILENT, Observer
from vrambench.measure.request import SYNTHETIC, Request
from vrambench.measure.secrets import hide, secret_values
from vrambench.measure.slurm import Slurm
from vrambench.study.accounting import due_slots, reason_to_stop
from vrambench.study.design import Protocol, prompts_digest, read_protocol
from vrambench.study.exports import unset_variables
from vrambench.study.layout import LOCK, PROTOCOL, RUNS
from vrambench.study.ledger import (
    Attempt,
    Ledger,
    NoRun,
    SlotLaunch,
    amended,
    attempts_in,
    holding,
    open_launches,
)
from vrambench.study.matrix import Matrix, Slot, request_of
from vrambench.study.opening import sealed_matrix
from vrambench.study.recording import record_ended, record_slot
from vrambench.study.seal import this_code
from vrambench.study.verifying import check_study


@dataclass(frozen=True, slots=True)
class StudyRunOptions:
    """How one call runs a study. None of this is part of the design."""

    device: Literal["gpu", "cpu"] = "gpu"
    slurm: Slurm | None = None  # None: here
    at_once: int = 1  # the stopping rules are applied between such batches
    limit: int | None = None  # on the attempts of this call
    only: tuple[str, ...] = ()  # patterns of slot ids


@dataclass(frozen=True, slots=True)
class Campaign:
    """What one call did. `stopped` says why a stopping rule ended it."""

    attempts: tuple[Attempt, ...]
    stopped: str | None = None


def run_study(folder: Path, orders: StudyRunOptions, observer: Observer = SILENT) -> Campaign:
    """Run every slot that is due. An unsealed or altered study is refused."""
    ledger, design, matrix, chosen = _opened(folder, orders)
    with holding(folder / LOCK, f"{folder} is being run by another process. Wait until that has ended."):
        for slot_id in sorted(record_ended(ledger)):
            observer.note(f"{slot_id} is still running from an earlier call; the next call will record it.")
            chosen.discard(slot_id)
        _refuse_mixing(ledger, orders.device)
        if orders.device == "gpu" and (unset := unset_variables(design)):
            observer.note(f"The study's scripts set {', '.join(unset)}, and this shell does not export them.")
        earlier = len(attempts_in(ledger.entries()))
        while True:
            entries = ledger.entries()
            protocol, attempts = amended(design, entries), attempts_in(entries)
            latest = tuple(attempts[earlier:])
            # What was cut short in this call waits for the next, or a full disk would be tried without end.
            chosen -= {attempt.slot_id for attempt in latest if attempt.failure_kind in CUT_SHORT}
            due = _due(matrix, protocol, attempts, chosen)
            left = None if orders.limit is None else max(0, orders.limit - len(latest))
            batch = due[: orders.at_once][:left]
            if not batch:
                return Campaign(latest)
            if stopped := reason_to_stop(attempts, latest, protocol.stopping):
                return Campaign(latest, stopped)
            requests = {slot.slot_id: _request(ledger, protocol, matrix, slot, orders) for slot in batch}
            observer.note(f"{len(due)} to run; next {', '.join(requests)}")
            chosen -= _run_batch(ledger, requests, orders, observer)


def next_requests(folder: Path, options: StudyRunOptions) -> list[Request]:
    """What `run_study` would start with. Nothing is written."""
    ledger, design, matrix, chosen = _opened(folder, options)
    entries = ledger.entries()
    protocol = amended(design, entries)
    due = _due(matrix, protocol, attempts_in(entries), chosen)
    return [_request(ledger, protocol, matrix, slot, options) for slot in due[: options.limit or 1]]


def _due(matrix: Matrix, protocol: Protocol, attempts: Sequence[Attempt], chosen: set[str]) -> list[Slot]:
    return [slot for slot in due_slots(matrix.slots, attempts, protocol.replacing) if slot.slot_id in chosen]


def _opened(folder: Path, options: StudyRunOptions) -> tuple[Ledger, Protocol, Matrix, set[str]]:
    """The last is the ids of the slots that `options.only` leaves."""
    verification = check_study(folder).without_results()
    seal, design = verification.sealed(), read_protocol(folder / PROTOCOL)
    if options.device == "gpu" and prompts_digest(design) != seal.prompts_sha256:
        raise InputError(f"the prompts in {design.measuring.data} were changed after the seal. Restore them.")
    matrix, chosen = sealed_matrix(folder), set[str]()
    for pattern in options.only or ("*",):
        if not (found := {key for key in matrix.slot if fnmatchcase(key, f"*{pattern}*")}):
            raise InputError(f"--only {pattern} matches no slot. They read like {matrix.slots[0].slot_id}.")
        chosen |= found
    return verification.ledger(), design, matrix, chosen


def _refuse_mixing(ledger: Ledger, device: str) -> None:
    entries = ledger.entries()
    devices = {entry.launch.slot_id: entry.launch.device for entry in entries if entry.launch}
    if any(devices.get(attempt.slot_id) != device for attempt in attempts_in(entries)):
        so_far = "was rehearsed on the CPU" if device == "gpu" else "has runs on GPUs"
        raise InputError(
            f"{ledger.folder} {so_far}, and a study never mixes the two. "
            f"Seal a copy: vrambench protocol new NEW_DIR --from {ledger.folder}"
        )


def _request(
    ledger: Ledger, protocol: Protocol, matrix: Matrix, slot: Slot, options: StudyRunOptions
) -> Request:
    code, target = this_code(), matrix.target[slot.configuration_id]
    provenance = {
        "study": protocol.name,
        "configuration_id": slot.configuration_id + ("-screen" if slot.screen else ""),
        "slot_id": slot.slot_id,
        "seal_sha256": ledger.seal_sha256,
        "execution_commit": code.commit,
        "execution_commit_modified": code.modified,
        "implementation_sha256": code.implementation_sha256,
    }
    request = request_of(target, protocol, ledger.folder / RUNS / slot.slot_id)
    request = replace(request, seed=slot.seed, device=options.device, provenance=provenance)
    return replace(request, command=(), data=SYNTHETIC) if options.device == "cpu" else request


def _run_batch(
    ledger: Ledger, requests: dict[str, Request], options: StudyRunOptions, observer: Observer
) -> set[str]:
    """The slots that were left without an attempt on record."""
    for request in requests.values():  # what keeps it from starting is raised before the ledger hears of it
        preflight(request, options.slurm.sbatch_options(request) if options.slurm else None).require()
    for slot_id in open_launches(ledger.entries()).keys() & requests.keys():
        ledger.append(NoRun(slot_id, False, "Its runner was killed, and no run of it was found."))
    results, why = None, "The runner was stopped before it began."
    try:
        for slot_id in requests:
            ledger.append(
                SlotLaunch(slot_id, options.device, "slurm" if options.slurm else "local", this_code())
            )
        results = measure_all(list(requests.values()), options.slurm or Local(), observer=observer)
        for slot_id, result in zip(requests, results, strict=True):
            record_slot(ledger, slot_id)
            kind = result.stored.record.failure_kind
            observer.note(f"{slot_id}: {result.stored.record.state}" + (f" ({kind})" if kind else ""))
    except VrambenchError as error:
        why = hide(str(error), secret_values(os.environ, ())).encode(errors="replace").decode()
        raise
    finally:
        if isinstance(results, Generator):
            results.close()  # cancels the Slurm jobs that are left
        running = {slot_id for slot_id in requests if record_slot(ledger, slot_id)}
        empty = open_launches(ledger.entries()).keys() & requests.keys() - running
        for slot_id in sorted(empty):
            ledger.append(NoRun(slot_id, True, why))
    return running | empty
