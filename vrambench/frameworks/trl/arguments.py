"""TRL's settings in a command's flags, and as a log prints them."""

import ast
import re
from typing import Any

from vrambench.config.documents import literal, mapping_in, parse_python
from vrambench.config.flags import flag_settings, launcher_settings
from vrambench.config.settings import Setting, Source, flatten, named_text
from vrambench.errors import InputError

_PRINTED = re.compile(r"(?m)^(\w+)=(.*?),?$")


def read_command(source: Source) -> Source:
    """The flags of the command and its launcher, over the file that `--config` names."""
    settings = launcher_settings(source.command, source.name)
    flags = flag_settings(source.arguments, source.name)
    for file in (setting for setting in flags if setting.key == "config"):
        if file.unknown or (found := named_text(str(file.value), source)) is None:
            why = f"depends on {file.unknown}" if file.unknown else f"names {file.value}, which is not here"
            raise InputError(
                f"{file.place}: --config {why}. Run from the script's own folder, or give that file."
            )
        settings = flatten(mapping_in(*found), found[0]) + settings
    note = f"{source.entry} is not read; it is taken to pass its flags on to GRPOConfig."
    return source.extended((*settings, *flags), [note] if source.entry.endswith(".py") else [])


def read_printed(text: str, name: str) -> Source | None:
    """A log that prints its `GRPOConfig`."""
    start = text.find("GRPOConfig(\n")
    end = text.find("\n)", start)
    if start < 0 or end < 0:
        return None
    place = f"{name}, from line {text.count(chr(10), 0, start) + 1}"
    lines = _PRINTED.findall(text, start, min(end, start + 100_000))
    settings = tuple(Setting(key, _printed_value(value), place) for key, value in lines)
    return Source("trl", settings) if settings else None


def _printed_value(text: str) -> Any:
    if text.startswith(("{", "[")) and (tree := parse_python(text)) and isinstance(tree.body[0], ast.Expr):
        return literal(tree.body[0].value)
    return re.sub(r"^\w*(?:Strategy|Names)\.", "", text)
