"""JSON documents: their canonical form, and their check against the schemas in `vrambench/schemas`."""

import json
import math
from decimal import Decimal
from functools import cache
from json.encoder import encode_basestring
from os import PathLike
from pathlib import Path
from typing import Any

from vrambench.errors import InputError
from vrambench.files.optional import needing
from vrambench.files.text import display_name, read_text

_SCHEMAS = Path(__file__).resolve().parent.parent / "schemas"


def parse_json(text: str, name: str) -> Any:
    """JSON from text; `name` is for messages."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{name}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except (RecursionError, ValueError):
        raise InputError(f"{name}: the JSON is nested too deeply or holds too long a number.") from None


def canonical_json(value: object) -> str:
    """The one spelling of a JSON value (RFC 8785). Raises ValueError for what has none."""
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: key.encode("utf-16-be"))
        return "{" + ",".join(f"{encode_basestring(key)}:{canonical_json(value[key])}" for key in keys) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(canonical_json, value))}]"
    if isinstance(value, str):
        return encode_basestring(value)
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    if isinstance(value, int) and abs(value) < 2**53:
        return str(int(value))
    if not isinstance(value, float) or not math.isfinite(value):
        raise ValueError(f"{value!r:.40} has no canonical JSON form")
    # As ECMAScript prints a number: Python's digits, with an exponent only outside 1e-6 to 1e21.
    digits, _, exponent = repr(float(value) + 0.0).removesuffix(".0").partition("e")
    if exponent and not -7 < int(exponent) < 21:
        return f"{digits}e{int(exponent):+}"
    return f"{Decimal(f'{digits}e{exponent}'):f}" if exponent else digits


@cache
def load_schema(kind: str) -> dict[str, Any]:
    """The schema `<kind>.schema.json`."""
    schema: dict[str, Any] = json.loads((_SCHEMAS / f"{kind}.schema.json").read_text(encoding="utf-8"))
    return schema


def check(document: Any, kind: str, name: str) -> None:
    """Refuse a document that breaks its schema, or that a newer vrambench wrote."""
    with needing(f"checking {name}"):
        from jsonschema import Draft202012Validator
        from jsonschema.exceptions import best_match

    schema = load_schema(kind)
    newest = schema.get("properties", {}).get("format_version", {}).get("maximum")
    version = document.get("format_version") if isinstance(document, dict) else None
    if newest is not None and isinstance(version, int) and version > newest:
        raise InputError(
            f"{name} has format version {version}, and this vrambench reads up to {newest}. Upgrade it."
        )
    if error := best_match(Draft202012Validator(schema).iter_errors(document)):
        place = ".".join(str(part) for part in error.absolute_path) or "top level"
        raise InputError(f"{name} is not a valid {kind} file: {place}: {error.message[:300]}")


def read_json(source: str | PathLike[str], kind: str | None = None) -> Any:
    """A stored JSON file, checked against the schema `kind` if one is named."""
    name = display_name(source)
    document = parse_json(read_text(source, stored=True), name)
    if kind is not None:
        check(document, kind, name)
    return document
