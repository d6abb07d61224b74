"""Hydra's override syntax, after its OverrideLexer.g4 and OverrideParser.g4 (1.3). Tests compare the two."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

MAX_DEPTH = 32

_OVERRIDE = re.compile(r"(\+\+|\+|~|)([A-Za-z_][\w./@:-]*)(?:=(.*))?", re.DOTALL | re.ASCII)
_ESCAPE = r"\\[\\()\[\]{}:=, \t]"
_INTERPOLATION = r"\$\{[^}]++\}"
_LETTER = r"[\w/\\+.$%*@?|-]"
_IN_WORD = rf"{_ESCAPE}|{_LETTER}|[ \t]++(?={_LETTER})"
_WORD = re.compile(rf"(?:{_INTERPOLATION}|{_IN_WORD}|[ \t]*+:[ \t]*+)+", re.ASCII)
_KEY = re.compile(rf"((?>(?:{_IN_WORD})+))[ \t]*+:", re.ASCII)
_QUOTED = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\"""", re.DOTALL)
_CALL = re.compile(r"([A-Za-z_][\w-]*+)[ \t]*+\(", re.ASCII)
_ARGUMENT = re.compile(r"(?:([A-Za-z_][\w-]*+)[ \t]*+=)?", re.ASCII)
_DIGITS = r"\d(?:_?\d)*"
_UNSIGNED = r"(?:0|[1-9](?:_?\d)*)"
_POINT = rf"(?:{_UNSIGNED}\.|{_UNSIGNED}?\.{_DIGITS})"
_INT = re.compile(rf"[+-]?{_UNSIGNED}")
_FLOAT = re.compile(rf"[+-]?(?:{_POINT}|(?:{_UNSIGNED}|{_POINT})e[+-]?{_DIGITS}|inf|nan)", re.IGNORECASE)
_CONSTANTS = {"true": True, "false": False, "null": None}
_INVALID, _SWEEP = "Hydra cannot parse it", "it is a sweep over several values"
_SWEEPS = ("choice", "range", "interval", "glob", "tag")
_CASTS: dict[str, Callable[[Any], Any]] = {
    "int": int,
    "float": float,
    "str": lambda value: str(value).lower() if isinstance(value, bool) else str(value),
    "bool": lambda value: (
        {"true": True, "false": False}[value.lower()] if isinstance(value, str) else bool(value)
    ),
}


def split_override(text: str) -> tuple[str, str, str] | None:
    """The prefix (`+`, `++`, `~` or none), key and unparsed value; None if the text is no override."""
    found = _OVERRIDE.fullmatch(text)
    if found is None or (found[3] is None and found[1] != "~"):
        return None
    return found[1], found[2], found[3] or ""


@lru_cache(maxsize=1024)
def parse_value(text: str) -> Any:
    """The value that Hydra reads after the `=`. Raises ValueError with the reason where it reads none."""
    if not text.strip(" \t"):
        return ""
    values, _ = _items(text, 0, "", 0)
    if len(values) > 1:
        raise ValueError(_SWEEP)
    return values[0][1]


def format_value(value: Any) -> str:
    """The text that Hydra reads as this value."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(format_value, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{format_value(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return "null" if value is None else str(value)
    if re.fullmatch(r"[\w/.+-]+", value, re.ASCII) and isinstance(_primitive(value), str):
        return value
    # Backslashes are doubled only before a quote, the closing one included.
    return "'" + re.sub(r"(\\+)(?='|\Z)", r"\1\1", value).replace("'", r"\'") + "'"


def _items(text: str, at: int, closer: str, depth: int) -> tuple[list[tuple[Any, Any]], int]:
    """Values between commas, each after its key if it has one, up to `closer` or the end of the text."""
    if depth > MAX_DEPTH:
        raise ValueError("it is too long or too deeply nested")
    items: list[tuple[Any, Any]] = []
    while text[(at := _skip_blanks(text, at)) : at + 1] != closer:
        if items and not text.startswith(",", at):
            raise ValueError(_INVALID)
        at, key = _skip_blanks(text, at + bool(items)), None
        if closer in ("}", ")"):
            if not (named := (_KEY if closer == "}" else _ARGUMENT).match(text, at)):
                raise ValueError(_INVALID)
            at, key = _skip_blanks(text, named.end()), named[1] and _primitive(named[1])
        value, at = _element(text, at, depth)
        items.append((key, value))
    return items, at + 1


def _element(text: str, at: int, depth: int) -> tuple[Any, int]:
    if closer := {"[": "]", "{": "}"}.get(text[at : at + 1]):
        items, at = _items(text, at + 1, closer, depth + 1)
        return dict(items) if closer == "}" else [value for _, value in items], at
    if found := _QUOTED.match(text, at):
        halved = re.sub(rf"(?<!\\)\\++(?={text[at]})", lambda run: run[0][1::2], found[0])
        return halved[1:-1], found.end()
    if found := _CALL.match(text, at):
        items, at = _items(text, found.end(), ")", depth + 1)
        return _call(found[1], items), at
    if found := _WORD.match(text, at):
        return _primitive(found[0]), found.end()
    raise ValueError(_INVALID)


def _call(name: str, arguments: list[tuple[Any, Any]]) -> Any:
    values = [value for key, value in arguments if key in (None, "value" if name in _CASTS else "list")]
    reverse = [value for key, value in arguments if (name, key) == ("sort", "reverse")]
    if name in _SWEEPS or (name in (*_CASTS, "sort", "shuffle") and len(values) > 1):
        raise ValueError(_SWEEP)
    if len(values) != 1 or 1 + len(reverse) != len(arguments):
        raise ValueError(_INVALID)
    (value,) = values
    try:
        if name == "sort":
            return sorted(value, reverse=any(reverse)) if isinstance(value, list) else value
        if name == "shuffle":  # any order will do
            return value if isinstance(value, list) else [value]
        return _cast(_CASTS[name], value)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise ValueError(_INVALID) from None


def _cast(cast: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cast(cast, item) for key, item in value.items()}
    if value is None and cast is not _CASTS["bool"]:
        raise TypeError
    return [_cast(cast, item) for item in value] if isinstance(value, list) else cast(value)


def _skip_blanks(text: str, at: int) -> int:
    while text.startswith((" ", "\t"), at):
        at += 1
    return at


def _primitive(word: str) -> Any:
    if "\\" in word:
        return re.sub(f"({_INTERPOLATION})|{_ESCAPE}", lambda found: found[1] or found[0][1], word)
    if len(word) > 100:
        return word
    if _INT.fullmatch(word):
        return int(word)
    return float(word) if _FLOAT.fullmatch(word) else _CONSTANTS.get(word.lower(), word)
