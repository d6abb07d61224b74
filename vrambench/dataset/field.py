"""Field records: other people's runs, from the logs and tables that they published.

A record is one line of JSON (`schemas/field_record.schema.json`), and a data set is a folder of such files.
"""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from vrambench.config.settings import flatten
from vrambench.errors import InputError, first_few
from vrambench.files.locations import bundled
from vrambench.files.schema import check
from vrambench.files.text import read_text

FORMAT_VERSION = 1
FIELD = "field"  # the folder's name, in `releases/` and within a built release
ALLOCATED, RESERVED, KV_CACHE = "max_memory_allocated_gib", "max_memory_reserved_gib", "kv_cache_gib"
_NOT_STOCK = frozenset({"fork", "agent", "other_vendor"})


@dataclass(frozen=True)
class FieldRecord:
    """One run, or one start-up of an engine. The schema describes each field; what is unknown is unset."""

    id: str
    source: str  # runs of one source share a cluster and a code base, so a split keeps them together
    task: Literal["rl", "sft", "pretraining", "generation"]
    framework: str
    outcome: Literal["ran", "memory_failure", "host_oom"] | None = None  # None only in a benchmark's query
    url: str | None = None
    date: str | None = None
    trainer: str | None = None
    engine: str | None = None
    versions: dict[str, str] = field(default_factory=dict, hash=False)
    assumed_versions: dict[str, str] = field(default_factory=dict, hash=False)
    snapshot: str | None = None
    gpu: str | None = None
    gpu_basis: Literal["printed", "stated", "inferred"] | None = None
    gpu_total_gib: float | None = None
    gpus: int | None = None
    nodes: int | None = None
    model: str | None = None
    model_config: dict[str, Any] = field(default_factory=dict, hash=False)
    flags: tuple[str, ...] = ()
    stage: str | None = None
    steps: int | None = None
    lengths: dict[str, float] = field(default_factory=dict, hash=False)
    measured: dict[str, float] = field(default_factory=dict, hash=False)
    moments: dict[str, dict[str, float]] = field(default_factory=dict, hash=False)
    timing: dict[str, float] = field(default_factory=dict, hash=False)
    settings: dict[str, Any] = field(default_factory=dict, hash=False)  # by dotted key

    @property
    def ran(self) -> bool:
        return self.outcome == "ran"

    @property
    def stock(self) -> bool:
        """Whether it ran the framework's own memory code, one turn to a sample, on NVIDIA or AMD."""
        return _NOT_STOCK.isdisjoint(self.flags)

    @property
    def card_known(self) -> bool:
        """Whether the card or its size was printed, stated or inferred; `gpu_basis` says which."""
        return bool(self.gpu or self.gpu_total_gib)

    def to_dict(self) -> dict[str, Any]:
        """The record as it is stored, with its settings grouped by section."""
        sections: dict[str, Any] = {}
        for key, value in self.settings.items():
            section, _, name = key.rpartition(".")
            whole = not section or section in self.settings
            (sections if whole else sections.setdefault(section, {}))[key if whole else name] = value
        given = asdict(self) | {"flags": list(self.flags), "settings": sections}
        return {"format_version": FORMAT_VERSION} | {
            name: value for name, value in given.items() if value not in (None, {}, [])
        }

    @classmethod
    def from_dict(cls, document: Any, place: str = "the record") -> "FieldRecord":
        """The record that `to_dict` wrote, checked against the schema. `place` names it in messages."""
        check(document, "field_record", place)
        return _record(document)

    def __repr__(self) -> str:
        return f"<FieldRecord {self.id} of {self.source}>"


def load_field(source: str | PathLike[str] | None = None) -> tuple[FieldRecord, ...]:
    """The bundled records, or those of a file or of a folder's `.jsonl` files, in the order of their ids."""
    return _bundled() if source is None else _read(Path(source).expanduser(), checked=True)


def records_text(records: Iterable[FieldRecord]) -> str:
    """The text of a file that holds these records."""
    return "".join(
        json.dumps(record.to_dict(), separators=(",", ":"), allow_nan=False) + "\n" for record in records
    )


@cache
def _bundled() -> tuple[FieldRecord, ...]:
    """The schema takes many times longer than reading, so for these it is left to a test."""
    return _read(bundled("releases", FIELD), checked=False)


def _read(path: Path, checked: bool) -> tuple[FieldRecord, ...]:
    records = []
    for file in sorted(path.glob("[!.]*.jsonl")) if path.is_dir() else [path]:
        for number, line in enumerate(read_text(file).split("\n"), 1):
            if line.strip():
                place = f"{file}, line {number}"
                document = _parsed(line, place)
                records.append(FieldRecord.from_dict(document, place) if checked else _record(document))
    if not records:
        raise InputError(
            f"{path} holds no field records, which are lines of JSON in files named *.jsonl. Name another."
        )
    if repeated := [name for name, count in Counter(each.id for each in records).items() if count > 1]:
        raise InputError(f"{path}: each record needs an id of its own, and {first_few(repeated)} repeat.")
    return tuple(sorted(records, key=lambda record: record.id))


def _parsed(line: str, place: str) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a number")

    try:
        return json.loads(line, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise InputError(f"{place}: not valid JSON ({cause}). Write each record on one line.") from None


def _record(document: dict[str, Any]) -> FieldRecord:
    fields = {name: value for name, value in document.items() if name != "format_version"}
    fields |= {name: int(fields[name]) for name in fields.keys() & {"gpus", "nodes", "steps"}}  # 8.0 is whole
    settings = {each.key: each.value for each in flatten(fields.get("settings", {}), fields["id"])}
    fields |= {"flags": tuple(fields.get("flags", ())), "settings": settings}
    return FieldRecord(**fields)
