"""The methods of texts, lists and dictionaries. A `Path` is a text."""

import posixpath
import re
from collections.abc import Callable, Sequence
from string import Formatter
from typing import TYPE_CHECKING, Any

from vrambench.config.python.expressions import WIDE_FORMAT
from vrambench.config.python.result import MAX_TEXT, SCALARS, UNPACKED, PlacedDict
from vrambench.config.python.state import MISSING

if TYPE_CHECKING:
    from vrambench.config.python.objects import Objects

OF_TABLES = ("get", "pop", "setdefault", "update", "copy", "items", "keys", "values", "clear")
_OF_TEXTS = re.compile(
    r"lower|upper|title|casefold|capitalize|[lr]?strip|r?split|splitlines|r?partition|r?find|count|index"
    r"|(?:starts|ends)with|remove(?:pre|suf)fix|is(?:digit|decimal|numeric|alpha|alnum)"
)
_OF_PATHS: dict[str, Callable[[str], str]] = {
    "parent": lambda path: posixpath.dirname(path.rstrip("/")) or ".",
    "name": posixpath.basename,
    "stem": lambda path: posixpath.splitext(posixpath.basename(path))[0],
    "value": str,  # of an enumeration's member
}


def property_of(state: "Objects", owner: Any, name: str) -> Any:
    return state.computed(_OF_PATHS[name], owner) if isinstance(owner, str) and name in _OF_PATHS else None


def call(state: "Objects", owner: Any, name: str, args: Sequence[Any], kwargs: PlacedDict) -> Any:
    if isinstance(owner, PlacedDict):
        found = _of_table(state, owner, name, args, kwargs)
    elif isinstance(owner, str):
        found = _of_text(state, owner, name, args, kwargs)
    else:
        found = _of_list(state, owner, name, args) if isinstance(owner, list) else MISSING
    return state.unknown() if found is MISSING else found


def _of_table(state: "Objects", table: PlacedDict, name: str, args: Sequence[Any], kwargs: PlacedDict) -> Any:
    state.budget.spend(0 if args else len(table) // 8)
    match name, args:
        case "get" | "pop" | "setdefault", [key, *default]:
            found = state.item(table, key, default[0] if default else kwargs.get("default"))
            if name == "setdefault":
                state.store(table, key, found, state.place())
            elif name == "pop" and isinstance(key, SCALARS):
                state.changing(table).pop(key, None)
            return found
        case "update", _:
            for other in (*args, kwargs):
                state.update(table, other, state.place())
            return None
        case "copy" | "to_dict", []:
            return PlacedDict(table)
        case "items", []:
            return [value if key == UNPACKED else (key, value) for key, value in table.items()]
        case "keys", []:
            return state.spread(table)
        case "values", []:
            return list(table.values())
        case "clear", []:
            return state.changing(table).clear()
    return MISSING


def _of_list(state: "Objects", items: list[Any], name: str, args: Sequence[Any]) -> Any:
    match name, args:
        case "append" | "add", [item]:
            return state.changing(items).append(item)
        case "extend" | "update", [more]:
            return state.changing(items).extend(state.spread(more))
        case "insert", [int(index), item] if abs(index) < 1 << 30:
            return state.changing(items).insert(index, item)
        case "copy", []:
            return state.bounded(list(items))
        case "index" | "count", [item]:
            return state.computed(getattr(list, name), items, item)
        case "pop", [] | [int()] if -len(items) <= (args[0] if args else -1) < len(items):
            return state.changing(items).pop(*args)
        case "remove", [item] if isinstance(item, SCALARS) and item in items:
            return state.changing(items).remove(item)
    state.changing(items)[:] = [state.unknown()] * len(items)  # it may have changed them
    return MISSING


def _of_text(state: "Objects", text: str, name: str, args: Sequence[Any], kwargs: PlacedDict) -> Any:
    match name, args:
        case "join", [items]:
            return state.joined([part for item in state.spread(items) for part in (text, item)][1:])
        case "format", _:
            return _formatted(state, text, args, kwargs)
        case "replace", [str(old), str(new), *_] if (text.count(old) * len(new)) < MAX_TEXT:
            return state.computed(text.replace, *args)
        case "resolve" | "absolute" | "expanduser" | "as_posix", _:
            return text
        case "joinpath", _:
            return state.joined([text, *(part for each in args for part in ("/", each))])
        case "open" | "read_text" | "write_text", _:
            opened = state.record("open", [text, *(args if name == "open" else ())], kwargs)
            action = state.attribute(opened, name.removesuffix("_text"))
            return (
                opened if name == "open" else state.call(action, args[: name == "write_text"], PlacedDict())
            )
    if _OF_TEXTS.fullmatch(name) and all(isinstance(key, str) for key in kwargs):
        return state.computed(lambda given, named: getattr(text, name)(*given, **named), args, kwargs)
    return MISSING


def _formatted(state: "Objects", text: str, args: Sequence[Any], kwargs: PlacedDict) -> Any:
    """By our own look-up, since `str.format` would reach into attributes."""
    parts: list[Any] = []
    unnamed = iter(args)
    try:
        for literal, name, spec, _ in Formatter().parse(text):
            state.budget.spend()
            parts.append(literal)
            if name is None:
                continue
            value = next(unnamed) if not name else args[int(name)] if name.isdecimal() else kwargs[name]
            parts.append(
                state.unknown() if WIDE_FORMAT.search(spec or "") else state.computed(format, value, spec)
            )
    except (ValueError, LookupError, StopIteration):
        return MISSING
    return state.joined(parts)
