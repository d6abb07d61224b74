"""ms-swift's settings in a command, in the file that it names, and in a server's command beside it."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from vrambench.config.documents import mapping_in
from vrambench.config.flags import flag_settings, launcher_settings
from vrambench.config.settings import Setting, Source, flatten, named_text
from vrambench.errors import InputError
from vrambench.frameworks.flagged import with_flags
from vrambench.frameworks.swift.config import MEGATRON, NODES, PER_NODE
from vrambench.frameworks.trl.residents import SERVER
from vrambench.shell import Command, Word

_LISTS = re.compile(r"--vllm_server_(?:host|port|base_url|group_port)")
_SERVER = re.compile(r"swift(?:[./]cli[./]| )rollout\b")


def read_command(source: Source) -> Source:
    """From `cli/main.py`: flags win over a file that comes first, and lose to one that `--config` names."""
    assert source.command
    command, name = source.command, source.name
    settings = [Setting(MEGATRON, True, f"{name}, line {command.line}")] if MEGATRON in source.entry else []
    for key in (PER_NODE, NODES):
        if (word := command.environment.get(key.upper())) and word.unknown:
            cause = f"{word.unknown[0].describe()}, or give --gpus"
            settings.append(Setting(key, word.text, f"{name}, line {word.line}", unknown=cause))
    settings += launcher_settings(command, name)
    for word in source.arguments[:1]:
        if word.text.endswith((".yaml", ".yml", ".json")) and not word.text.startswith("-"):
            cause = word.unknown[0].describe() if word.unknown else ""
            settings += _filed(Setting("", word.text, f"{name}, line {word.line}", unknown=cause), source)
    flagged = with_flags(replace(source, arguments=tuple(_without_addresses(source.arguments))), ())
    flags = flagged.settings[len(source.settings) :]
    settings += (each for each in flags if each.key != "config")
    settings += (part for each in flags if each.key == "config" for part in _filed(each, source))
    return replace(flagged, settings=(*source.settings, *settings))


def _without_addresses(words: Sequence[Word]) -> Iterator[Word]:
    """Of a list of servers, no entry bears on memory, so the unknown ones need no mention."""
    listing, first = False, False
    for word in words:
        if word.text.startswith("--"):
            listing, first = bool(_LISTS.fullmatch(word.text)), True
        elif listing and not first and word.unknown:
            continue
        else:
            first = False
        yield word


def _filed(file: Setting, source: Source) -> list[Setting]:
    name = str(file.value)
    if found := named_text(name.lstrip("/") if file.unknown else name, source):
        return flatten(mapping_in(*found), found[0])
    why = f"depends on {file.unknown}" if file.unknown else f"{name:.200} is not here"
    raise InputError(
        f"{file.place}: the configuration {why}. Run from the script's folder, or give that file."
    )


def with_server(source: Source, commands: Sequence[Command]) -> Source:
    """With the arguments of the first `swift rollout`. Further ones are taken as copies of it."""
    for command in commands:
        if _SERVER.search(" ".join(word.text for word in command.words[:3])):
            flags = flag_settings(command.words, source.name)
            return source.extended(replace(each, key=SERVER + each.key) for each in flags)
    return source


def as_typed(printed: str) -> str:
    """A command that was printed without its quotes, with those that a shell needs."""
    head, *flags = re.split(r" (?=--[a-z])", printed)
    for index, text in enumerate(flags):
        flag, _, value = text.partition(" ")
        if re.search(r"[^\w ./=:,+-]", value):
            flags[index] = f"{flag} {shlex.quote(value)}"
    return " ".join([head, *flags])
