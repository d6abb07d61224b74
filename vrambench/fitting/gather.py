"""A user's runs from wherever they are kept, sorted into those that can teach a forecast and the rest."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from vrambench.dataset.load import load_dataset
from vrambench.dataset.published import Published
from vrambench.dataset.stored import INDEX
from vrambench.errors import InputError
from vrambench.files.schema import read_json
from vrambench.fitting.equations import why_unmodelled
from vrambench.fitting.realised import counted_profile, with_counts
from vrambench.measure.layout import RECORD
from vrambench.measure.record import Record
from vrambench.measure.store import StoredRun, find_runs
from vrambench.memory.forecast import unmodelled_of
from vrambench.memory.validate import validate
from vrambench.spec import Run, State

_OVERSHOOT = 1.02  # a driver's count can pass the nominal capacity by a little
_LEAST_PEAK_MIB = 256  # less than one context


@dataclass(frozen=True, slots=True)
class LeftOut:
    """A run that does not enter, and why."""

    run_id: str
    reason: str


def gather(
    places: Iterable[Path], read_log: Callable[[Path], Run | LeftOut | None] = lambda _: None
) -> tuple[list[Run], list[LeftOut]]:
    """The runs in run folders, `run.json` files, run tables and releases, each once.

    `read_log` gives the run of a training log, and None for anything else.
    """
    found = [each for place in places for each in _found(place, read_log)]
    runs = distinct(each for each in found if isinstance(each, Run))
    left_out = [each for each in found if isinstance(each, LeftOut)]
    left_out += [LeftOut(run.run_id, reason) for run in runs if (reason := _why_not_kept(run))]
    return [run for run in runs if not _why_not_kept(run)], list(dict.fromkeys(left_out))


def distinct(runs: Iterable[Run]) -> list[Run]:
    """The first of each run. Two tables may well use one id for different runs, so the id is not enough."""
    first: dict[object, Run] = {}
    for run in runs:
        first.setdefault((run.run_id, run.job.id, run.state, run.observed_peak_mib), run)
    return list(first.values())


def run_of(stored: StoredRun) -> Run | LeftOut:
    """A measured run with its token counts, if it is a job's on a GPU and has ended."""
    record = stored.record
    if stored.running:
        return LeftOut(record.run_id, "it is still running")
    if record.rehearsal:
        return LeftOut(record.run_id, "a rehearsal on the CPU says nothing about a GPU")
    if (run := stored.run) is None:
        return LeftOut(record.run_id, "a plain command has no job to forecast")
    # A run of an older release names these only beside its job.
    older = tuple(part for part in record.unmodelled if part not in unmodelled_of(run.job))
    job = replace(run.job, unmodelled=(*run.job.unmodelled, *older))
    return with_counts(replace(run, job=job), record.lengths)


def _why_not_kept(run: Run) -> str | None:
    return why_unusable(run) if run.logged is None else None


def why_unusable(run: Run) -> str | None:
    """What keeps a run out of a calibration."""
    return why_unsound(run) or why_unmodelled(run)


def why_unsound(run: Run) -> str | None:
    """Why a run says nothing even of its own job."""
    peak_mib = run.observed_peak_mib
    if run.job.device.vendor == "cpu":
        return "a rehearsal on the CPU says nothing about a GPU"
    if run.state is State.UNRESOLVED:
        return f"it neither completed nor ran out of GPU memory ({run.failure_kind or 'no reason recorded'})"
    if run.completed and peak_mib is None:
        return "it completed, but has no peak"
    if run.completed and not _LEAST_PEAK_MIB <= (peak_mib or 0) <= _OVERSHOOT * run.job.device.capacity_mib:
        return "its peak is not one that this GPU can have had; peaks are in MiB, for one device"
    try:
        validate(run.job)
    except InputError as error:
        return f"its job is impossible: {error}"
    return None


def _found(place: Path, read_log: Callable[[Path], Run | LeftOut | None]) -> Iterator[Run | LeftOut]:
    if not place.exists():
        raise InputError(f"{place}: no such file or folder.")
    if _may_be_log(place) and (logged := read_log(place)):
        yield logged
    elif place.is_file() and place.suffix.lower() == ".json" and place.name != RECORD:
        yield run_of(StoredRun(place.parent, Record.from_dict(read_json(place, "run"), str(place))))
    elif _is_dataset(place):
        try:
            runs = load_dataset(place).runs
        except InputError as error:
            raise (
                InputError(f"{error} It is no training log either.") if _may_be_log(place) else error
            ) from None
        for run in runs:
            counted_profile(run)  # refuses a count that is no number
            yield run
    elif stored := find_runs([place]):
        yield from map(run_of, stored)
    else:
        raise InputError(
            f"{place} holds no {RECORD} and is no release. `vrambench measure` makes runs; "
            "name a run table or a training log by its file."
        )


def _may_be_log(place: Path) -> bool:
    if place.is_dir():
        return not _is_dataset(place) and not any(place.rglob(RECORD))
    return place.name != RECORD and place.suffix.lower() not in (".csv", ".tsv", ".parquet")


def _is_dataset(place: Path) -> bool:
    if place.is_dir():
        return (place / INDEX).is_file() or Published.find(place) is not None
    return place.name != RECORD
