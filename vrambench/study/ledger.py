"""`ledger.jsonl`: all that happened after the seal, each entry with the hash of the one before it.

A chain cannot show that its end was cut off, so `head.json` says where it ends.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from vrambench.errors import InputError
from vrambench.files.atomic import write_bytes, write_json
from vrambench.files.text import is_special, read_bytes
from vrambench.measure.isolation import locked
from vrambench.spec import State
from vrambench.study.design import Protocol, Replacing, Stopping
from vrambench.study.hashing import canonical, exact_json, from_document, signed
from vrambench.study.layout import HEAD, LEDGER, RUNS, now_utc
from vrambench.study.seal import Code


@dataclass(frozen=True, slots=True)
class SlotLaunch:
    """Written before a run starts, so that one which is thrown away leaves a trace."""

    slot_id: str
    device: Literal["gpu", "cpu"]
    executor: Literal["local", "slurm"]
    code: Code


@dataclass(frozen=True, slots=True)
class Attempt:
    """A run that has ended, with the hash of each file of its evidence."""

    slot_id: str
    number: int
    run_id: str
    started_at: str
    state: State
    memory_evidence: bool  # whether its log blames GPU memory, whatever its state
    gpu_seconds: float
    files_sha256: dict[str, str]
    failure_kind: str | None = None

    @property
    def place(self) -> str:
        """Its folder, within the study."""
        return f"{RUNS}/{self.slot_id}/attempt-{self.number}"


@dataclass(frozen=True, slots=True)
class NoRun:
    """A launch that left no run. Without `refused`, nobody knows whether it started."""

    slot_id: str
    refused: bool
    reason: str


@dataclass(frozen=True, slots=True)
class Amendment:
    """The rules from here on. There is no field for anything else, so nothing else can be amended."""

    reason: str
    changes: tuple[str, ...]  # in words
    launches_before: int
    stopping: Stopping
    replacing: Replacing
    code: Code


@dataclass(frozen=True, slots=True)
class Stamp:
    """An RFC 3161 reply for the seal's hash, or for that of an entry."""

    stamped_sha256: str
    authority: str
    reply: str  # files, within the study
    files_sha256: dict[str, str]
    certificate: str | None = None


@dataclass(frozen=True, slots=True)
class Collection:
    """`results.json` was written."""

    results_sha256: str  # of its bytes
    code: Code


Event = SlotLaunch | Attempt | NoRun | Amendment | Stamp | Collection


@dataclass(frozen=True, slots=True)
class LedgerEntry:
    """One line. Exactly one of its events is set. The first entry's `previous_sha256` is the seal's hash."""

    number: int
    recorded_at_utc: str
    previous_sha256: str
    launch: SlotLaunch | None = None
    attempt: Attempt | None = None
    no_run: NoRun | None = None
    amendment: Amendment | None = None
    stamp: Stamp | None = None
    collection: Collection | None = None
    sha256: str = ""

    def __str__(self) -> str:
        if self.attempt:
            return f"attempt {self.attempt.number} of {self.attempt.slot_id}"
        if self.launch:
            return f"the launch of {self.launch.slot_id}"
        if self.no_run:
            return f"the empty launch of {self.no_run.slot_id}"
        return "an amendment" if self.amendment else "a timestamp" if self.stamp else "a collection"


@dataclass(frozen=True, slots=True)
class Head:
    """`head.json`. With no entry yet, it points at the seal."""

    entries: int
    last_sha256: str
    last: str  # in words
    sha256: str = ""


_FIELDS = {
    SlotLaunch: "launch",
    Attempt: "attempt",
    NoRun: "no_run",
    Amendment: "amendment",
    Stamp: "stamp",
    Collection: "collection",
}


def parse_entry(line: bytes, name: str) -> LedgerEntry:
    """One line; `name` is for messages."""
    return from_document(LedgerEntry, exact_json(line, name), "ledger", name)


def ledger_lines(folder: Path) -> list[bytes]:
    """The lines, with their ends."""
    path = folder / LEDGER
    return read_bytes(path, stored=True).splitlines(keepends=True) if path.exists() else []


class Ledger:
    """The ledger of a study that has been verified. It takes in what other processes append."""

    def __init__(self, folder: Path, seal_sha256: str, entries: Sequence[LedgerEntry]) -> None:
        self.folder, self.seal_sha256, self._entries = folder, seal_sha256, list(entries)

    def entries(self) -> list[LedgerEntry]:
        """As they stand now."""
        self._catch_up(ledger_lines(self.folder))
        return list(self._entries)

    def append(self, event: Event) -> LedgerEntry:
        """The file is replaced by itself and one more line, so that no crash can tear it."""
        with holding(self.folder / ".ledger.lock"):
            lines = ledger_lines(self.folder)
            self._catch_up(lines)
            entry = LedgerEntry(len(lines) + 1, now_utc(), self._last_sha256())
            document = signed(replace(entry, **{_FIELDS[type(event)]: event}))  # type: ignore[arg-type]
            line = canonical(document) + b"\n"
            entry = parse_entry(line, "the new entry")
            write_bytes(self.folder / LEDGER, b"".join([*lines, line]))
            write_json(self.folder / HEAD, signed(Head(entry.number, entry.sha256, str(entry))))
            self._entries.append(entry)
        return entry

    def _last_sha256(self) -> str:
        return self._entries[-1].sha256 if self._entries else self.seal_sha256

    def _catch_up(self, lines: list[bytes]) -> None:
        name = str(self.folder / LEDGER)
        altered = InputError(f"{name} was altered meanwhile. See: vrambench protocol verify {self.folder}")
        if len(lines) < len(self._entries):
            raise altered
        for line in lines[len(self._entries) :]:
            entry = parse_entry(line, name)
            if entry.previous_sha256 != self._last_sha256():
                raise altered
            self._entries.append(entry)


@contextmanager
def holding(lock: Path, busy: str | None = None) -> Iterator[None]:
    """Hold a lock in a study's folder. If another process has it, wait, or with `busy` refuse."""

    def waiting() -> None:
        if busy:
            raise InputError(busy)

    if is_special(lock):
        raise InputError(f"{lock} is a pipe or a device. Delete it.")
    try:
        lock.touch()
    except OSError as error:
        raise InputError(f"{lock.parent} cannot be written: {error.strerror}. Work on a copy.") from None
    with locked(lock, waiting):
        yield


def amended(protocol: Protocol, entries: Sequence[LedgerEntry]) -> Protocol:
    """The design under its latest amendment."""
    for amendment in filter(None, (entry.amendment for entry in reversed(entries))):
        return replace(protocol, stopping=amendment.stopping, replacing=amendment.replacing)
    return protocol


def attempts_in(entries: Sequence[LedgerEntry]) -> list[Attempt]:
    """In the order in which they were recorded."""
    return [entry.attempt for entry in entries if entry.attempt]


def by_slot(attempts: Sequence[Attempt]) -> dict[str, list[Attempt]]:
    """Each slot's attempts, oldest first."""
    history: dict[str, list[Attempt]] = {}
    for attempt in attempts:
        history.setdefault(attempt.slot_id, []).append(attempt)
    return history


def open_launches(entries: Sequence[LedgerEntry]) -> dict[str, SlotLaunch]:
    """By slot: the launches whose end is not on record, as they are going on or their runner was killed."""
    launches: dict[str, SlotLaunch] = {}
    for entry in entries:
        if entry.launch:
            launches[entry.launch.slot_id] = entry.launch
        elif ending := entry.attempt or entry.no_run:
            launches.pop(ending.slot_id, None)
    return launches
