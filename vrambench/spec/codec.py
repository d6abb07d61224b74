"""Frozen dataclasses to JSON values and back."""

import math
from collections.abc import Callable
from dataclasses import MISSING, Field, fields, is_dataclass
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from vrambench.errors import InputError, suggest

T = TypeVar("T")

NOT_IN_ID = {"identity": False}
OPTIONS_IN_ID = {"identity": "options"}  # of sentences like `option=value: why`, only the options count

_PLAIN = frozenset({bool, int, float, str})
_fields: Callable[[Any], tuple[Field[Any], ...]] = cache(fields)


def encode(value: Any, *, identity: bool = False) -> Any:
    """A JSON value, without unset fields. With `identity`, also without names, paths and defaults."""
    if type(value) in _PLAIN:
        return value
    if is_dataclass(value):
        document = {}
        for field in _fields(type(value)):
            item = getattr(value, field.name)
            if item is None or (identity and (item == field.default or field.metadata == NOT_IN_ID)):
                continue
            if identity and field.metadata == OPTIONS_IN_ID:
                item = sorted({sentence.partition(": ")[0] for sentence in item})
            document[field.name] = item if type(item) in _PLAIN else encode(item, identity=identity)
        return document
    if isinstance(value, tuple | list):
        return [encode(item, identity=identity) for item in value]
    if isinstance(value, dict):
        return {str(key): encode(item, identity=identity) for key, item in value.items()}
    return value.value if isinstance(value, Enum) else value


def decode(kind: type[T], value: Any, place: str) -> T:
    """The value of type `kind` that `value` encodes. `place` names it in messages."""
    decoded: T = _decode(kind, value, place)
    return decoded


@cache
def _hints(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind)


def _decode(kind: Any, value: Any, place: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        (inner,) = (argument for argument in arguments if argument is not NoneType)
        return None if value is None else _decode(inner, value, place)
    if origin is Literal:
        return _one_of(arguments, value, place)
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_decode(arguments[0], item, place) for item in value)
    if origin is dict and isinstance(value, dict):
        keys, items = arguments
        return {_decode(keys, k, place): _decode(items, v, f"{place}.{k}") for k, v in value.items()}
    if is_dataclass(kind) and isinstance(value, dict):
        return _decode_fields(kind, value, place)
    if isinstance(kind, type) and issubclass(kind, Enum):
        return _one_of(tuple(kind), value, place)
    if type(value) in (int, float) and abs(value) < math.inf:
        if kind is float or (kind is int and value == int(value)):
            return kind(value)
    elif kind in (str, bool) and isinstance(value, kind):
        return value
    raise InputError(f"{place} should be of type {(origin or kind).__name__}, not {value!r:.60}.")


def _one_of(choices: tuple[Any, ...], value: Any, place: str) -> Any:
    if value not in choices:
        raise InputError(f"{place} is {value!r:.60}; it must be one of {', '.join(map(str, choices))}.")
    return choices[choices.index(value)]


def _decode_fields(kind: Any, document: dict[str, Any], place: str) -> Any:
    hints = _hints(kind)
    for name in document.keys() - hints.keys():
        raise InputError(f"{place} has an unknown field {name!r}.{suggest(str(name), hints)}")
    values = {name: _decode(hints[name], item, f"{place}.{name}") for name, item in document.items()}
    for field in fields(kind):
        if field.name not in values and field.default is MISSING and field.default_factory is MISSING:
            raise InputError(f"{place} lacks the field {field.name!r}.")
    return kind(**values)
