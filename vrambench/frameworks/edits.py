"""Overrides as changes to Python source, which takes none on its command line."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from vrambench.config.hydra_syntax import parse_value
from vrambench.config.settings import COMMAND_LINE, merged
from vrambench.frameworks.inputs import SourcedReading
from vrambench.frameworks.request import parse_overrides
from vrambench.spec import Reading


def edits_for(reading: Reading, overrides: Sequence[str]) -> list[str]:
    """Where to write each override, and how; nothing for a job that was not read from code."""
    source = reading.inputs.source if isinstance(reading, SourcedReading) and reading.inputs else None
    if source is None or not source.from_code:
        return []
    given, edits = merged(source.settings), []
    for setting in parse_overrides(overrides):
        key, value = setting.key, _parsed(setting.value)
        template = source.edits.get(key, "")
        if key in given and "{flag}" not in template:
            place, name = given[key].place, key.rpartition(".")[2] if source.edits else key
            template = (
                f"{place}: {name}={{value}}" if place != COMMAND_LINE else "give the script --{key} {flag}"
            )
        template = template or source.edits.get("", f"{source.name}: add {{key}}={{value}} to the options")
        flag = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        edits.append(template.replace("{key}", key).replace("{value}", repr(value)).replace("{flag}", flag))
    return list(dict.fromkeys(edits))


def _parsed(text: str) -> Any:
    with suppress(ValueError):
        return parse_value(str(text))
    return str(text)
