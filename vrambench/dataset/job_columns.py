"""A column for every field of a job, named `job.` and its dotted path. They follow `spec.job` by themselves.

A model and a device take one cell each: a name in the catalog, or else JSON.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from vrambench.catalog import registry
from vrambench.catalog.devices import DEVICES, resolve_device
from vrambench.catalog.models import resolve_model
from vrambench.dataset import cells as parse
from vrambench.errors import InputError
from vrambench.spec import Device, Job, ModelShape, codec

PREFIX = "job."
_UNSET = "unset"
_READERS: dict[Any, Callable[[str, str], Any]] = {bool: parse.flag, int: parse.whole, float: parse.number}
_BARE = re.compile(r"[A-Za-z0-9](?:[ -~]*[!-~])?")


def _paths(kind: Any, prefix: str = "") -> Iterator[tuple[str, Any, bool]]:
    """Each path with its type, and whether it may be unset. A part that may be absent has a path too."""
    hints = get_type_hints(kind)
    for field in fields(kind):
        own, path = hints[field.name], prefix + field.name
        if optional := get_origin(own) in (Union, UnionType):
            (own,) = (each for each in get_args(own) if each is not NoneType)
        if optional or not _is_part(own):
            yield path, own, optional
        if _is_part(own):
            yield from _paths(own, f"{path}.")


def _is_part(kind: Any) -> bool:
    return is_dataclass(kind) and kind not in (ModelShape, Device)


_KINDS = {path: (kind, optional) for path, kind, optional in _paths(Job)}
PATHS = tuple(_KINDS)
_LISTS = ("unmodelled", "uncounted_savings")  # blank when empty
_NEEDED = ("rollout.utilization", "trainer.micro_batch")


def cells_of(job: Job) -> dict[str, str]:
    """The job by column. What is unset is blank."""
    return {PREFIX + path: _cell(job.at(path) or None if path in _LISTS else job.at(path)) for path in PATHS}


def defaults_in(job: Job, cells: Mapping[str, str]) -> dict[str, str]:
    """By path, a sentence on each value of a whole job that its cells left blank."""
    blank = [path for path, (_, optional) in _KINDS.items() if not optional and path not in (*cells, *_LISTS)]
    assumed = {path: value for path in blank if (value := job.at(path)) is not None}
    for path in assumed.keys() & _NEEDED:
        raise InputError(f"{PREFIX}{path} is blank or absent, and no forecast can do without it. Fill it in.")
    return {
        path: f"The table gives no {PREFIX}{path}; {value} is assumed." for path, value in assumed.items()
    }


def job_from(cells: Mapping[str, str], base: Job | None = None) -> Job:
    """The job that filled cells describe, by path. The rest is as in `base`, else each field's default."""
    document: dict[str, Any] = base.to_dict() if base else {"versions": {}, "rollout": {}}
    absent: list[str] = []
    for path in sorted(cells, key=PATHS.index):
        *parts, name = path.split(".")
        if off := next((each for each in absent if path.startswith(f"{each}.")), None):
            raise InputError(f"{PREFIX}{path} is set, but {PREFIX}{off} is {cells[off]}. Blank one of them.")
        within, value = document, _value(cells[path], path)
        for part in parts:
            within = within.setdefault(part, {})
        if value is None:
            absent.append(path)
            within.pop(name, None)
        elif value != {} or name not in within:
            within[name] = value
    return Job.from_dict(document)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, ModelShape | Device):
        with suppress(InputError):
            if value.name in (*registry.entries(), *DEVICES) and _named(type(value), value.name) == value:
                return value.name
    elif is_dataclass(value):
        return "True"
    elif isinstance(value, int | float):
        return repr(value)
    elif isinstance(value, str) and _BARE.fullmatch(value) and not parse.is_blank(value):
        return value if value.lower() != _UNSET else json.dumps(value)
    return json.dumps(codec.encode(value))


def _named(kind: Any, name: str) -> Any:
    return resolve_model(name)[0] if kind is ModelShape else resolve_device(name)[0]


def _value(cell: str, path: str) -> Any:
    """As `codec.encode` would give it, which leaves the last checks to `Job.from_dict`."""
    (kind, optional), column = _KINDS[path], PREFIX + path
    if optional and cell.lower() == _UNSET:
        return None
    if _is_part(kind):
        return {} if parse.flag(cell, column) else None
    if kind in _READERS:
        return _READERS[kind](cell, column)
    if cell[0] in '{["' or get_origin(kind) is tuple:
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            raise InputError(f'{column} is {cell!r:.60}; it must be JSON, such as [1, 2] or ["a"].') from None
    return codec.encode(_named(kind, cell)) if kind in (ModelShape, Device) else cell
