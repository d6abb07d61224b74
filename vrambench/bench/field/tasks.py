"""The field tracks' tasks, which follow from the records, and what a method may see of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from vrambench.bench.tasks import (
    ALL_FIELD,
    FIELD_TRACKS,
    RECORD_TRACKS,
    TIME_TRACK,
    selection_named,
    tracks_of,
)
from vrambench.dataset.field import ALLOCATED, FIELD, KV_CACHE, RESERVED, FieldRecord, load_field
from vrambench.dataset.field_jobs import job_of, why_no_job
from vrambench.dataset.load import Source, locate
from vrambench.dataset.model import short_id
from vrambench.dataset.times import timed_record
from vrambench.errors import InputError
from vrambench.spec import Job

PEAK_TRACK, OUTCOME_TRACK, CACHE_TRACK = FIELD_TRACKS
OUTCOME, STEP = "outcome", "step_s"

# What is known before a run starts. Any other field or flag could tell how it ended: only a run that got
# through a step has lengths, and some logs print the card's total only as they run out of memory.
_SET_UP = (
    *("task", "framework", "trainer", "engine", "versions", "assumed_versions", "snapshot"),
    *("gpu", "gpus", "nodes", "model", "model_config", "settings"),
)
_SET_UP_FLAGS = frozenset(
    {"fork", "agent", "other_vendor", "custom_agent_loop", "teacher", "vision", "toy_model", "synthetic_data"}
)
# A figure is asked for together with the conditions under which it was taken.
_CONDITIONS = {PEAK_TRACK: ("gpu_total_gib", "lengths", "steps"), CACHE_TRACK: ("gpu_total_gib",)}
_CONDITIONS[TIME_TRACK] = _CONDITIONS[PEAK_TRACK]
_RANKS = frozenset({"first_rank", "last_rank"})


@dataclass(frozen=True, slots=True)
class FieldQuery:
    """`asks` is `outcome`, `step_s` or a figure in `measured`. `record` holds the set-up alone."""

    query_id: str
    asks: str
    record: FieldRecord

    @property
    def job(self) -> Job | None:
        """None if vrambench cannot express the record yet; a method may still answer from the record."""
        return job_of(self.record)


@dataclass(frozen=True, slots=True)
class FieldTask:
    """All that an estimator may see at once: other sources' whole records, and one source's set-ups."""

    task_id: str
    track: str
    sources: tuple[FieldRecord, ...]
    queries: tuple[FieldQuery, ...]


@dataclass(frozen=True)
class FieldBenchmark:
    """The records, under a selection of field tracks."""

    records: tuple[FieldRecord, ...]
    selection: str

    @cached_property
    def targets(self) -> dict[str, FieldRecord]:
        """The whole record behind each query of any field track, by the query's id."""
        return {_query_id(track, each): each for track in RECORD_TRACKS for each in self._asked(track)}

    @cached_property
    def query_tracks(self) -> dict[str, str]:
        """The track of every query, selected or not, by its id."""
        return {_query_id(track, each): track for track in RECORD_TRACKS for each in self._asked(track)}

    @cached_property
    def tasks(self) -> tuple[FieldTask, ...]:
        return tuple(task for track in tracks_of(self.selection) for task in self._tasks(track))

    def views(self) -> Iterator[FieldTask]:
        """What a method may see of each task, which is all of it."""
        return iter(self.tasks)

    def narrowed(self, selection: str) -> "FieldBenchmark":
        """The same records under a selection of fewer tracks."""
        return replace(self, selection=selection)

    def _asked(self, track: str) -> list[FieldRecord]:
        return [record for record in self.records if _asks(track, record)]

    def _tasks(self, track: str) -> Iterator[FieldTask]:
        asked = self._asked(track)
        for name in sorted(set(map(source_of, asked))):
            queries = [_query(track, record) for record in asked if source_of(record) == name]
            others = tuple(record for record in self.records if source_of(record) != name)
            queries.sort(key=lambda query: query.query_id)
            yield FieldTask(f"{track}-{name}", track, others, tuple(queries))


def source_of(record: FieldRecord) -> str:
    """What is held out together. The reports in one project's tracker share its code, so they are one."""
    return record.source.partition("#")[0].lower()


def records_at(source: Source) -> tuple[FieldRecord, ...]:
    """The bundled records, or a release's. An older release has none."""
    if source is None:
        return load_field()
    return load_field(folder) if (folder := locate(source) / FIELD).is_dir() else ()


def open_field(
    source: Source = None, track: str = ALL_FIELD, margin_mib: int | None = None
) -> FieldBenchmark:
    """A field track, or all three: on the records of a release, or of a plain file or folder."""
    if margin_mib is not None:
        raise InputError("the field records have no device peaks to relabel from. Leave out --margin.")
    benchmark = FieldBenchmark(records_at(source) or load_field(locate(source)), selection_named(track))
    if not benchmark.tasks:
        raise InputError(f"no record in {source} has the figure that {benchmark.selection} asks for.")
    return benchmark


def field_inputs(benchmark: FieldBenchmark) -> list[dict[str, Any]]:
    """One object for each task, for estimators in any language."""
    sources = {record.id: record.to_dict() for record in benchmark.records}
    return [
        {
            "task_id": task.task_id,
            "track": task.track,
            "source": [sources[record.id] for record in task.sources],
            "targets": [
                {
                    "query_id": query.query_id,
                    "asks": query.asks,
                    "record": query.record.to_dict(),
                    "job": query.job and query.job.to_dict(),
                    "why_no_job": why_no_job(query.record),
                }
                for query in task.queries
            ],
        }
        for task in benchmark.tasks
    ]


def figure_gib(record: FieldRecord, name: str) -> float | None:
    """A figure that can be scored or learnt from. A failed run's peak is only where it died."""
    trusted = "suspect" not in record.flags and (record.ran or name == KV_CACHE)
    return record.measured[name] if trusted and record.measured.get(name, 0) > 0 else None


def _asks(track: str, record: FieldRecord) -> str | None:
    if track == TIME_TRACK:
        # A trainer's benchmark times only a part of a step, and an agent's step holds its tools.
        whole = record.task == "rl" and record.engine and record.stock and "suspect" not in record.flags
        return STEP if whole and record.ran and record.timing.get(STEP, 0) > 0 else None
    if track == OUTCOME_TRACK:
        return OUTCOME
    names = (KV_CACHE,) if track == CACHE_TRACK else (ALLOCATED, RESERVED)
    return next((name for name in names if figure_gib(record, name)), None)


def _query_id(track: str, record: FieldRecord) -> str:
    return short_id(ALL_FIELD, track, record.id)


def _query(track: str, record: FieldRecord) -> FieldQuery:
    query_id, kept = _query_id(track, record), _SET_UP_FLAGS | (_RANKS if track == PEAK_TRACK else set())
    shown = {name: getattr(record, name) for name in (*_SET_UP, *_CONDITIONS.get(track, ()))}
    if track == TIME_TRACK and (timed := timed_record(record)) and (means := timed.job.lengths.profile):
        # The lengths of the steps that were timed, which a table may give only as a rate.
        shown["lengths"] = record.lengths | {"prompt_mean": means.mean_prompt}
        shown["timing"] = {"response_mean": means.mean_response}
    flags = tuple(flag for flag in record.flags if flag in kept)
    blind = FieldRecord(query_id, source_of(record), flags=flags, **shown)
    return FieldQuery(query_id, str(_asks(track, record)), blind)
