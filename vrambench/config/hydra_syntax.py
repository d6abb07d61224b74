"""Hydra's override syntax. Importing Hydra takes longer than a forecast, so ordinary values avoid it."""

import re
from functools import lru_cache
from typing import Any

MAX_DEPTH = 32
_MAX_GRAMMAR_LENGTH = 2000  # Hydra's parser needs a second for some thousands of characters

_OVERRIDE = re.compile(r"(\+\+|\+|~|)([A-Za-z_][\w./@:-]*)(?:=(.*))?", re.DOTALL | re.ASCII)
_ITEM = re.compile(r"""'([^'\\]*)'|"([^"\\]*)"|((?:[\w/:+.%*@?|-]|\$\{[\w.:,]+\})+)""", re.ASCII)
_KEY = re.compile(r"([A-Za-z_]\w*) *:", re.ASCII)
_DIGITS = r"\d(?:_?\d)*"
_UNSIGNED = r"(?:0|[1-9](?:_?\d)*)"
_POINT = rf"(?:{_UNSIGNED}\.|{_UNSIGNED}?\.{_DIGITS})"
_INT = re.compile(rf"[+-]?{_UNSIGNED}")
_FLOAT = re.compile(rf"[+-]?(?:{_POINT}|(?:{_UNSIGNED}|{_POINT})e[+-]?{_DIGITS}|inf|nan)", re.IGNORECASE)
_CONSTANTS = {"true": True, "false": False, "null": None}


class NotOrdinaryError(Exception):
    """The text needs Hydra's own grammar."""


def split_override(text: str) -> tuple[str, str, str] | None:
    """The prefix (`+`, `++`, `~` or none), key and unparsed value; None if the text is no override."""
    found = _OVERRIDE.fullmatch(text)
    if found is None or (found[3] is None and found[1] != "~"):
        return None
    return found[1], found[2], found[3] or ""


@lru_cache(maxsize=1024)
def parse_value(text: str) -> Any:
    """The value that Hydra reads after the `=`. Raises ValueError with the reason where it reads none."""
    try:
        return parse_ordinary(text)
    except NotOrdinaryError:
        return parse_with_hydra(text)


def parse_ordinary(text: str) -> Any:
    """Numbers, words, strings without escapes, and lists and dictionaries of them."""
    if not text:
        return ""
    value, end = _element(text, 0, 0)
    if end != len(text):
        raise NotOrdinaryError
    return value


def parse_with_hydra(text: str) -> Any:
    """Any value, by Hydra's grammar."""
    if len(text) > _MAX_GRAMMAR_LENGTH or sum(map(text.count, "[{(")) > MAX_DEPTH:
        raise ValueError("it is too long or too deeply nested")
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        (override,) = OverridesParser.create().parse_overrides([f"key={text}"])
    except HydraException:
        raise ValueError("Hydra cannot parse it") from None
    if override.is_sweep_override():
        raise ValueError("it is a sweep over several values")
    return override.value()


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


def _element(text: str, at: int, depth: int) -> tuple[Any, int]:
    at = _skip_spaces(text, at)
    if text.startswith(("[", "{"), at):
        value, at = _container(text, at, depth + 1)
    elif found := _ITEM.match(text, at):
        value, at = _primitive(found[3]) if found[3] else found[1] or found[2] or "", found.end()
    else:
        raise NotOrdinaryError
    return value, _skip_spaces(text, at)


def _container(text: str, at: int, depth: int) -> tuple[Any, int]:
    if depth > MAX_DEPTH:
        raise NotOrdinaryError
    closer = "]" if text[at] == "[" else "}"
    keys: list[str] = []
    items: list[Any] = []
    at = _skip_spaces(text, at + 1)
    while not text.startswith(closer, at):
        if items:
            if not text.startswith(",", at):
                raise NotOrdinaryError
            at = _skip_spaces(text, at + 1)
        if closer == "}":
            key = _KEY.match(text, at)
            if key is None or not isinstance(_primitive(key[1]), str):
                raise NotOrdinaryError
            keys.append(key[1])
            at = key.end()
        item, at = _element(text, at, depth)
        items.append(item)
    return items if closer == "]" else dict(zip(keys, items, strict=True)), at + 1


def _skip_spaces(text: str, at: int) -> int:
    while text.startswith(" ", at):
        at += 1
    return at


def _primitive(word: str) -> Any:
    if len(word) > 100:
        return word
    if _INT.fullmatch(word):
        return int(word)
    return float(word) if _FLOAT.fullmatch(word) else _CONSTANTS.get(word.lower(), word)
