"""Models by name."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from vrambench.errors import InputError, suggest
from vrambench.spec import ModelShape


@cache
def _registry() -> dict[str, Any]:
    registry: dict[str, Any] = json.loads(Path(__file__).with_name("models.json").read_text())
    return registry


@cache
def resolve_model(name: str) -> tuple[ModelShape, tuple[str, ...]]:
    """The shape that a name or path stands for, and sentences on what was assumed to get there."""
    if name not in _registry():
        raise InputError(f"unknown model {name!r}.{suggest(name, _registry())}")
    return ModelShape(name=name, **_registry()[name]), ()
