"""Run folders: making, finishing, finding and loading them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path

from vrambench.errors import InputError
from vrambench.files.atomic import write_json
from vrambench.files.schema import check, read_json
from vrambench.files.text import is_special
from vrambench.measure.isolation import is_locked
from vrambench.measure.layout import ENDING, LOG, MARKS, RECORD
from vrambench.measure.outcome import judge
from vrambench.measure.record import Record, RunOutcome, read_ending
from vrambench.spec import Run

Place = str | PathLike[str]
_ATTEMPT = "attempt-"


@dataclass(frozen=True, slots=True)
class StoredRun:
    """A run's folder and its record."""

    folder: Path
    record: Record
    running: bool = False

    @property
    def run(self) -> Run | None:
        """None for a plain command. Check `record.rehearsal` before using it as GPU data."""
        return self.record.to_run()


def next_attempt(output: Path) -> tuple[Path, int]:
    """The folder and number that the next attempt would have."""
    number = max((number for number, _ in _numbered(output)), default=0) + 1
    return output / f"{_ATTEMPT}{number}", number


def new_attempt(output: Path) -> tuple[Path, int]:
    """Make that folder, or the one after it if another runner was quicker."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        while True:
            folder, number = next_attempt(output)
            with suppress(FileExistsError):
                folder.mkdir()
                return folder, number
    except OSError as error:
        raise unwritable(output, error) from None


def unwritable(output: Path, error: OSError) -> InputError:
    """The message for a folder that cannot take a run."""
    why = "it is a file" if output.is_file() else error.strerror
    return InputError(f"{output} cannot hold runs: {why}. Give another folder with --output.")


def attempts(output: Path) -> list[StoredRun]:
    """The attempts in a request's output folder, oldest first."""
    return [load_run(folder) for _, folder in sorted(_numbered(output)) if (folder / RECORD).exists()]


def _numbered(output: Path) -> Iterator[tuple[int, Path]]:
    for folder in output.glob(f"{_ATTEMPT}*"):
        if (number := folder.name.removeprefix(_ATTEMPT)).isdecimal():
            yield int(number), folder


def timestamp(time_s: float) -> str:
    """A time as records hold it."""
    return datetime.fromtimestamp(time_s, UTC).isoformat(timespec="microseconds")


def write_record(folder: Path, record: Record) -> None:
    """Check a record against its schema and store it, whole or not at all."""
    document = record.to_dict()
    check(document, "run", str(folder / RECORD))
    write_json(folder / RECORD, document)


def read_record(folder: Path) -> Record:
    """A run's record, exactly as stored."""
    path = folder / RECORD
    return Record.from_dict(read_json(path, "run"), str(path))


def rebuild_outcome(folder: Place) -> RunOutcome:
    """The outcome that a run's traces, marks, log and exit status give now.

    Of `run.json` only what was asked for is used (steps, schedule, margin, GPUs), never its outcome.
    """
    _refuse_special(Path(folder))
    return judge(Path(folder), read_record(Path(folder)))


def _refuse_special(folder: Path) -> None:
    for path in (*map(folder.joinpath, (RECORD, LOG, MARKS, ENDING)), *folder.glob("trace*.csv")):
        if is_special(path):
            raise InputError(f"{path} is a pipe or a device, and must be an ordinary file. Restore it.")


def concluded(folder: Path) -> Record:
    """The record with the outcome and end time that the evidence gives."""
    record, ending = read_record(folder), read_ending(folder)
    ended_at = timestamp(ending.end_s) if ending else None
    return replace(record.with_outcome(judge(folder, record)), ended_at=ended_at)


def load_run(place: Place) -> StoredRun:
    """A run from its folder or its `run.json`. One that never ended is given with what it recorded."""
    path = Path(place)
    folder = path.parent if path.name == RECORD else path
    if not (folder / RECORD).exists():
        inside = next(_walk(folder), None)
        hint = f" Did you mean {inside}?" if inside else ""
        raise InputError(f"{path} is not a run: it has no {RECORD}.{hint}")
    _refuse_special(folder)
    running = is_locked(folder / LOG)
    record = read_record(folder)
    if record.ended_at is not None:
        return StoredRun(folder, record)
    return StoredRun(folder, concluded(folder), running)


def find_runs(places: Iterable[Place]) -> list[StoredRun]:
    """Every run at or below some paths, oldest first, and each once however often it was named or copied."""
    found: dict[str, StoredRun] = {}
    for path in map(Path, places):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder.")
        for stored in map(load_run, _walk(path) if path.is_dir() else [path]):
            # A copy may have been taken while the run was going on.
            earlier = found.get(stored.record.run_id)
            if earlier is None or (stored.record.ended_at and not earlier.record.ended_at):
                found[stored.record.run_id] = stored
    return sorted(found.values(), key=lambda stored: (stored.record.started_at, stored.record.run_id))


def gpu_runs(stored_runs: Iterable[StoredRun]) -> list[Run]:
    """Those that are GPU data: no rehearsal, no plain command, none still running. Some may be unresolved."""
    return [
        run
        for stored in stored_runs
        if not (stored.record.rehearsal or stored.running) and (run := stored.run)
    ]


def _walk(top: Path) -> Iterator[Path]:
    seen: set[Path] = set()
    for folder, inner, files in os.walk(top, followlinks=True):
        real = Path(folder).resolve()
        inner[:] = [] if real in seen else sorted(inner)
        if RECORD in files and real not in seen:
            yield Path(folder)
        seen.add(real)
