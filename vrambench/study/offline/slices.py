"""One slice of a study on an offline machine: as many runs as its time allows, saved after each."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from math import inf
from pathlib import Path
from statistics import median
from typing import Literal

from vrambench.errors import InputError, MissingRequirementError
from vrambench.files.atomic import write_bytes, write_json
from vrambench.measure.campaign import CUT_SHORT
from vrambench.measure.layout import LOG
from vrambench.measure.progress import Observer
from vrambench.measure.store import read_record
from vrambench.spec import Job, State, Trainer
from vrambench.study.accounting import due_slots, reason_to_stop
from vrambench.study.layout import LOCK
from vrambench.study.ledger import Attempt, attempts_in, holding, ledger_lines
from vrambench.study.matrix import Slot
from vrambench.study.offline.archive import SLICES, catch_up, pack_study, slice_seconds
from vrambench.study.opening import Study, current_study
from vrambench.study.running import StudyRunOptions, run_study

STOPPING_S = 45.0  # the supervisor may need this long to end a job and its sampler
_SIGNALS = (signal.SIGALRM, signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LOG_LINES = 12
START_S = 14.0  # imports, CUDA, the weights, the sampler, and the exit
_FLOPS = 350e12  # about a third of the data sheet's dense bf16 rate
_DECODE_S_PER_LAYER = 0.002  # Python's time, whatever the layer's size


@dataclass(frozen=True, slots=True)
class SliceOptions:
    """As `start` takes them."""

    output: Path
    seconds: float
    device: Literal["gpu", "cpu"] = "gpu"
    resume: Path | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        if not STOPPING_S < self.seconds <= 86400:
            raise InputError(f"--minutes must be above {STOPPING_S / 60:g}, and at most a day.")
        if self.limit is not None and self.limit < 1:
            raise InputError(f"--limit is {self.limit}; it must be 1 or more.")


def run_slice(packed: Path, folder: Path, options: SliceOptions, started_s: float) -> int:
    """Go on in `folder` from the furthest of the bundle's study and the results so far. `started_s` is the
    monotonic time at which the command began. Gives 1 if a stopping rule ends the slice, else 0."""
    results = options.output / f"{folder.name}-{'results' if options.device == 'gpu' else 'rehearsal'}.tar.gz"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with holding(folder.parent / LOCK, f"a slice is already running in {folder}. Wait until it has ended."):
        for archive in filter(None, (packed, options.resume, results if results.exists() else None)):
            catch_up(folder, archive)
        this = _Slice(current_study(folder), options, results, started_s)
        this.save()
        stopped = None
        try:
            with _until(this.deadline_s):
                stopped = this.run()
        finally:
            this.save()
        for line in this.summary(stopped):
            _say(line)
        return int(stopped is not None)


def in_order(slots: Sequence[Slot]) -> list[Slot]:
    """Every configuration once; then all other seeds of one before the next, since a label needs them all."""
    place = {key: number for number, key in enumerate(dict.fromkeys(s.configuration_id for s in slots))}
    return sorted(slots, key=lambda slot: (slot.seed != slots[0].seed, place[slot.configuration_id]))


class _Slice:
    """`stopping.max_gpu_hours` limits the time of all slices together, idle time included."""

    def __init__(self, study: Study, options: SliceOptions, results: Path, started_s: float) -> None:
        self._study, self._options, self._results, self._started_s = study, options, results, started_s
        self._ledger, self._earlier = study.verification.ledger(), slice_seconds(study.folder)
        self._budget_s = (study.protocol.stopping.max_gpu_hours or inf) * 3600
        self._spent_s = max(sum(self._earlier), study.gpu_hours * 3600)
        self._length_s = min(options.seconds, self._budget_s - self._spent_s)
        self._entries_saved = 0
        self.deadline_s = started_s + self._length_s - STOPPING_S

    def run(self) -> str | None:
        """Why a stopping rule ended it, if one did. A slot is tried once in a slice."""
        latest: list[Attempt] = []
        tried: set[str] = set()
        if self._next(self.deadline_s - time.monotonic(), tried):
            _check_machine(self._study, self._options.device)
        while len(latest) != self._options.limit and (
            slot := self._next(self.deadline_s - time.monotonic(), tried)
        ):
            tried.add(slot.slot_id)
            options = StudyRunOptions(self._options.device, limit=1, only=(slot.slot_id,))
            for attempt in run_study(self._study.folder, options, Observer(self._noted)).attempts:
                latest.append(attempt)
                _say(self._outcome(attempt))
            self.save()
            if stopped := reason_to_stop((), latest, self._study.protocol.stopping):
                return stopped
        return None

    def _attempts(self) -> list[Attempt]:
        return attempts_in(self._ledger.entries())

    def _due(self) -> list[Slot]:
        rules = self._study.protocol.replacing
        return list(due_slots(in_order(self._study.matrix.slots), self._attempts(), rules))

    def _next(self, left_s: float, tried: set[str]) -> Slot | None:
        """The first that should end in time, by its estimate and by how far earlier runs were over theirs."""
        completed = (a for a in self._attempts() if a.state in (State.WITHIN_MARGIN, State.ABOVE_MARGIN))
        over = [a.gpu_seconds - self._estimate_s(a.slot_id) for a in completed]
        left_s -= max(0.0, median(over or [0.0]))
        fitting = (slot for slot in self._due() if self._estimate_s(slot.slot_id) <= left_s)
        return next((slot for slot in fitting if slot.slot_id not in tried), None)

    def _estimate_s(self, slot_id: str) -> float:
        matrix = self._study.matrix
        job = matrix.target[matrix.slot[slot_id].configuration_id].job
        return estimate_run_s(job) if self._options.device == "gpu" else START_S

    def _noted(self, _: str) -> None:
        """A launch is saved before its job starts, and charged in advance, as the machine may vanish."""
        if len(ledger_lines(self._study.folder)) > self._entries_saved and self._ledger.entries()[-1].launch:
            self.save(self._study.protocol.stopping.timeout_s or inf)

    def save(self, ahead_s: float = 0.0) -> None:
        """Write the results, whole or not at all."""
        folder, elapsed_s = self._study.folder, time.monotonic() - self._started_s
        charged_s = max(elapsed_s, min(elapsed_s + ahead_s, self._length_s))
        write_json(folder / SLICES, [*self._earlier, round(charged_s, 1)])
        self._entries_saved = len(ledger_lines(folder))
        write_bytes(self._results, pack_study(folder, folder.name))

    def _outcome(self, attempt: Attempt) -> str:
        folder = self._study.folder / attempt.place
        record = read_record(folder)
        line = f"{attempt.slot_id}: {attempt.state} after {record.elapsed_seconds or 0:.0f} s"
        if attempt.state is State.UNRESOLVED:
            log = (folder / LOG).read_text(errors="replace").splitlines()[-_LOG_LINES:]
            return "\n    ".join([f"{line} ({attempt.failure_kind}). {record.reason}", *log])
        if record.rehearsal:
            return f"{line} (a tiny model on the CPU)"
        key = self._study.matrix.slot[attempt.slot_id].configuration_id
        name, predictions = next(iter(self._study.predictions.items()))
        peak = "" if predictions[key].peak_mib is None else f", {predictions[key].peak_mib:,.0f} MiB"
        return f"{line}, {record.observed_peak_mib or 0:,} MiB; {name} said {predictions[key].state}{peak}"

    def summary(self, stopped: str | None) -> Iterator[str]:
        """Where the study stands, and what to do next."""
        due, planned = self._due(), len(self._study.matrix.slots)
        spent_s = self._spent_s + time.monotonic() - self._started_s
        for attempt in self._attempts()[len(attempts_in(self._study.verification.entries)) :]:
            if attempt.failure_kind in CUT_SHORT and any(slot.slot_id == attempt.slot_id for slot in due):
                yield f"{attempt.slot_id} was cut short, and will run again."
        yield f"{planned - len(due)} of {planned} slots are done, in {spent_s / 60:.1f} minutes."
        yield f"Results: {self._results}"
        if stopped:
            yield stopped
        elif self._next(self._budget_s - spent_s - STOPPING_S - START_S, set()):
            yield f"Run this command again; on a fresh machine, add --resume {self._results.name}"
        else:
            why = f": its {self._budget_s / 60:.0f} minutes leave room for no further run" if due else ""
            yield f"The study has ended{why}."
            name = self._study.folder.name
            yield f"At home: tar -xzf {self._results.name} && vrambench protocol collect {name}"


def _say(line: str) -> None:
    with suppress(OSError):  # a terminal that has gone must not end the runs
        print(line, flush=True)


@contextmanager
def _until(deadline_s: float) -> Iterator[None]:
    """At the deadline or on a signal the block ends as on Ctrl-C, so that the run is stopped and recorded."""
    armed = True

    def interrupt(*_: object) -> None:
        nonlocal armed
        if armed:
            armed = False
            raise KeyboardInterrupt

    before = {number: signal.signal(number, interrupt) for number in _SIGNALS}
    try:
        with suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, max(0.0, deadline_s - time.monotonic()))
            yield
    finally:
        armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in before.items():
            signal.signal(number, handler)


def _check_machine(study: Study, device: str) -> None:
    """What would spoil every run is refused before it uses up a slot. It also warms the disk's cache."""
    sealed_at, now = study.verification.sealed().frozen_at_utc, datetime.now(UTC)
    if now < datetime.fromisoformat(sealed_at):
        raise InputError(
            f"this machine's clock says {now:%F %R} UTC, which is before the seal ({sealed_at}), "
            "so no run would verify. Set the clock that is wrong; if it was the seal's, seal again."
        )
    if device == "gpu" and not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        raise MissingRequirementError("Triton needs a C compiler for TRL's kernels. Install gcc, or set CC.")
    code = "import peft, torch; from trl import GRPOTrainer" + "; torch.cuda.init()" * (device == "gpu")
    done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=False)
    if done.returncode:
        said = "\n  ".join(done.stderr.splitlines()[-_LOG_LINES:])
        raise MissingRequirementError(f"TRL does not start here, so no run was made:\n  {said}")


def estimate_run_s(job: Job) -> float:
    """Of a TRL run with random weights that completes on an H100. The rates are assumed, not measured."""
    model, lengths, trainer = job.model, job.lengths, job.trainer or Trainer()
    length = lengths.max_prompt + lengths.max_response
    linear = 2 * model.all_layer_parameters
    attention = 2 * model.layers * model.heads * model.head_dim * length  # causal, so half of the square
    forwards = 2 + trainer.gradient_checkpointing + trainer.reference  # the prefill and the loss, at least
    # A frozen weight needs no gradient of its own; fused attention computes its scores again.
    per_token = linear * (forwards + (1 if trainer.lora_rank else 2)) + attention * (forwards + 2.5)
    compute_s = per_token * length * trainer.batch_size * job.rollout.samples / _FLOPS
    decode_s = lengths.max_response * model.layers * _DECODE_S_PER_LAYER
    return START_S + (job.schedule.steps or 1) * (compute_s + decode_s)
