"""Settings in a command's flags, as argparse takes them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from vrambench.config.settings import Setting
from vrambench.shell import Command, Word

_DISTRIBUTING = ("accelerate", "torchrun", "deepspeed")
_FLAG = re.compile(r"--([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)


def flag_settings(words: Sequence[Word], name: str) -> list[Setting]:
    """`--key value`, `--key=value`, `--key a b`, and `--key` or `--no_key` alone."""
    groups: list[tuple[re.Match[str], Word, list[Word]]] = []
    for word in words:
        if found := _FLAG.fullmatch(word.text):
            groups.append(
                (found, word, [] if found[2] is None else [Word(found[2], word.line, word.unknown)])
            )
        elif groups:
            groups[-1][2].append(word)
    settings = []
    for found, word, operands in groups:
        key, values = found[1].replace("-", "_"), [_flag_value(operand.text) for operand in operands]
        if not values:
            key, values = key.removeprefix("no_"), [not key.startswith("no_")]
        unknown = next((cause.describe() for operand in operands for cause in operand.unknown), "")
        value = values[0] if len(values) == 1 else values
        settings.append(Setting(key, value, f"{name}, line {word.line}", unknown=unknown))
    return settings


def _flag_value(text: str) -> Any:
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text


def launcher_settings(command: Command | None, name: str) -> list[Setting]:
    """The flags of `accelerate launch`, `torchrun` or `deepspeed` in front of a command."""
    launchers = [each for each in (command.launchers if command else ()) if each.name in _DISTRIBUTING]
    return [setting for each in launchers for setting in flag_settings(each.arguments, name)]
