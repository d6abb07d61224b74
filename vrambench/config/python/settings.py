"""From a call's arguments to settings."""

from collections.abc import Iterator
from typing import Any

from vrambench.config.hydra_syntax import MAX_DEPTH
from vrambench.config.python.result import Call, PlacedDict, unknown_in
from vrambench.config.settings import MAX_SETTINGS, Setting
from vrambench.errors import InputError


def call_settings(call: Call, prefix: str = "", positional: tuple[str, ...] = ()) -> list[Setting]:
    """A call's arguments and later assignments, each under `prefix`. `positional` names the unnamed."""
    return settings_of(prefix.removesuffix("."), call.arguments(*positional), call.place)


def settings_of(key: str, value: Any, place: str) -> list[Setting]:
    """One value as settings: a dictionary or a configuration object has one for each of its keys.

    What is not known becomes a setting that is an error to read, and costs nothing if it is not read.
    An unknown `**mapping` has a key that ends in `**`, which `frameworks.programs` turns into an error.
    """
    settings = []
    for setting in _leaves(key, value, place, 0):
        settings.append(setting)
        if len(settings) > MAX_SETTINGS:
            raise InputError(f"{place} has more than {MAX_SETTINGS:,} settings; it is not a configuration.")
    return settings


def _leaves(key: str, value: Any, place: str, depth: int) -> Iterator[Setting]:
    if isinstance(value, Call) and value.function.endswith(("Config", "Params")) and value.arguments():
        value = value.arguments()
    if isinstance(value, dict) and (value or not key) and depth < MAX_DEPTH:
        places = value.places if isinstance(value, PlacedDict) else {}
        for name, item in value.items():
            path = f"{key}.{name!s:.200}" if key else f"{name!s:.200}"
            yield from _leaves(path, item, places.get(name, place), depth + 1)
    elif unknown := unknown_in(value):
        known = unknown.text if unknown is value else ""
        yield Setting(key, known or "…", place, unknown=unknown.describe(key))
    else:
        yield Setting(key, list(value) if isinstance(value, tuple) else value, place)
