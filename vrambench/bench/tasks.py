"""Tasks: which measurements a method is given, and which configurations it is asked about."""

from dataclasses import dataclass

from vrambench.errors import InputError, suggest

ALL = "all"  # the published benchmark's name for its four tracks together
EVERY = "every"
PUBLISHED_TRACKS = ("model_transfer", "workload_transfer", "gpu_count_transfer", "horizon_transfer")
HARDER_TRACKS = ("family_holdout", "size_transfer", "hardware_transfer", "adaptation_transfer", "zero_shot")
TRACKS = (*PUBLISHED_TRACKS, *HARDER_TRACKS)  # those on the study's runs, which `every` selects
ALL_FIELD = "field"  # the tracks on field records together; their queries' ids begin with it
FIELD_TRACKS = ("field_peak", "field_outcome", "engine_cache")
TIME_TRACK = "step_time"  # on the field records too, but selected alone: it asks for no memory
RECORD_TRACKS = (*FIELD_TRACKS, TIME_TRACK)


@dataclass(frozen=True, slots=True)
class QueryIds:
    """One query, by configuration ids."""

    query_id: str
    target: str
    matched_source: str | None = None


@dataclass(frozen=True, slots=True)
class Task:
    """Queries that are answered from the same sources."""

    task_id: str
    track: str
    sources: tuple[str, ...]
    queries: tuple[QueryIds, ...]


def selection_named(name: str) -> str:
    """A track, `all`, `every` or `field`, from a user's spelling of it."""
    key = name.strip().lower().replace("-", "_")
    if key not in (known := (ALL, EVERY, *TRACKS, ALL_FIELD, *RECORD_TRACKS)):
        raise InputError(f"unknown track {name!r}.{suggest(key, known)} Use one of {', '.join(known)}.")
    return key


def tracks_of(selection: str) -> tuple[str, ...]:
    """The tracks that a selection stands for."""
    return {ALL: PUBLISHED_TRACKS, EVERY: TRACKS, ALL_FIELD: FIELD_TRACKS}.get(selection, (selection,))


def is_field_track(name: str) -> bool:
    """Whether a user's selection is of the field records."""
    return selection_named(name) in (ALL_FIELD, *RECORD_TRACKS)


def is_field_query(query_id: str) -> bool:
    """Whether an id is that of a field track's query."""
    return query_id.lower().startswith(f"{ALL_FIELD}-")
