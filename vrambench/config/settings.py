"""Settings as a user wrote them, each with its place, and what a file holds besides them."""

import json
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vrambench.config.hydra_syntax import MAX_DEPTH, parse_value, split_override
from vrambench.errors import InputError
from vrambench.files.locations import nearby_file
from vrambench.files.text import read_text
from vrambench.spec import Job

if TYPE_CHECKING:
    from vrambench.config.hydra_defaults import ConfigFile
    from vrambench.shell import Command, Word

COMMAND_LINE = "the command line"
MAX_SETTINGS = 5000
_MAX_NAMED_BYTES = 10_000_000


class Unparsed(str):
    """A value in Hydra's syntax. It is parsed only if memory depends on it."""


@dataclass(frozen=True, slots=True)
class Setting:
    """One option and its value. With `unknown`, the value holds the known parts alone."""

    key: str
    value: Any
    place: str  # "train.sh, line 12"
    prefix: str = ""  # Hydra's `+`, `++` or `~`
    unknown: str = ""  # what it depends on, and how to supply that


@dataclass(frozen=True, slots=True)
class HostLimit:
    """The host memory that a scheduler or container allows, for each node or for each GPU."""

    mib: int
    origin: str  # "Slurm's --mem"
    per_gpu: bool = False
    gpus: int = 0  # on a node, where the script says


@dataclass(frozen=True, slots=True)
class ShippedFiles:
    """The Hydra files that come with a framework, whose values are the defaults that its reader knows."""

    has: Callable[[str, str], bool]  # by a file's name, and a place for the error if it is not modelled
    folder: str
    options: frozenset[str]  # the groups that the reader takes as options
    implies: Callable[[str, str], list["Setting"]] = lambda name, place: []  # where a file departs from them


@dataclass(frozen=True, slots=True)
class Source:
    """What a file says, whatever its form. `framework` is None where nothing in it tells."""

    framework: str | None = None
    settings: tuple[Setting, ...] = ()
    entry: str = ""  # the module or script that it starts
    command: "Command | None" = None
    ran: bool = False  # it comes from a log, so the framework accepted every name in it
    outlived: frozenset[str] = frozenset()  # refusals that its log shows the job getting past, as a fork may
    notes: tuple[str, ...] = ()
    unmodelled: tuple[str, ...] = ()  # as in `Job.unmodelled`
    environment: Mapping[str, str] = field(default_factory=dict)
    folder: Path = Path()  # where the files that it names are looked for, after the working folder
    stored: Job | None = None  # where the file is a forecast or a run: its model, GPU and versions hold too
    from_code: bool = False  # the settings are arguments in Python source
    host_limit: HostLimit | None = None
    groups: frozenset[str] = frozenset()  # keys that choose a file of a Hydra group, and set no option
    name: str = ""  # of the file, for messages
    arguments: "tuple[Word, ...]" = ()  # the command's, after its entry
    base: "ConfigFile | None" = None  # the Hydra file under the settings, until it is composed
    files: Mapping[str, str] = field(default_factory=dict)  # what a notebook writes, by path
    gpu: str = ""  # the card and
    gpus: int | None = None  # the number of them, where the user names them, for code that asks
    overrides: tuple[Setting, ...] = ()  # the user's, which stand in for what code leaves unknown
    pins: Mapping[str, str] = field(default_factory=dict)  # the versions that a notebook installs
    # For code: by option, or under "" for any other, how to write it; with {key}, {value} or {flag}.
    edits: Mapping[str, str] = field(default_factory=dict)
    spare_flags: "tuple[Word, ...]" = ()  # the user's, after a file that is no Python and so takes none

    def extended(
        self, settings: Iterable[Setting] = (), notes: Iterable[str] = (), unmodelled: Iterable[str] = ()
    ) -> "Source":
        """With these after its own."""
        return replace(
            self,
            settings=(*self.settings, *settings),
            notes=(*self.notes, *notes),
            unmodelled=(*self.unmodelled, *unmodelled),
        )

    @property
    def runs_python(self) -> bool:
        return bool(self.command and self.command.words[0].text.rpartition("/")[2].startswith("python"))


def named_text(name: str, source: Source) -> tuple[str, str] | None:
    """The path and the text of a file that a source names: one that it writes, else one that lies near it."""
    path = posixpath.normpath(name)
    written = (key for key in source.files if f"/{path}".endswith(f"/{key}") or key.endswith(f"/{path}"))
    if key := path if path in source.files else next(written, None):
        return key, source.files[key]
    found = nearby_file(name, source.folder)
    return (str(found), read_text(found, _MAX_NAMED_BYTES, stored=True)) if found else None


def setting_from(text: str, place: str, unknown: str = "") -> Setting | None:
    """The setting in `key=value`, `+key=value`, `++key=value` or `~key`; None for any other text."""
    parts = split_override(text)
    return parts and Setting(parts[1], Unparsed(parts[2]), place, parts[0], unknown)


def flatten(document: Mapping[Any, Any], place: str, prefix: str = "") -> list[Setting]:
    """A nested mapping as settings with dotted keys."""
    settings: list[Setting] = []
    for key, value in _leaves(document, prefix, place, 0):
        settings.append(Setting(key, value, place))
        if len(settings) > MAX_SETTINGS:
            raise InputError(f"{place} has more than {MAX_SETTINGS:,} settings; it is not a configuration.")
    return settings


def placed(setting: Setting, lines: Mapping[str, int]) -> Setting:
    """With the line of its key, where that is known."""
    line = lines.get(setting.key)
    return replace(setting, place=f"{setting.place}, line {line}") if line else setting


def _leaves(document: Mapping[Any, Any], prefix: str, place: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > MAX_DEPTH:
        raise InputError(f"{place} is nested more than {MAX_DEPTH} levels deep; it is not a configuration.")
    for key, value in document.items():
        name = prefix + str(key).strip()[:200]
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{name}.", place, depth + 1)
        else:
            yield name, value


def merged(settings: Iterable[Setting]) -> dict[str, Setting]:
    """The settings that hold in the end, in the order in which each was last given."""
    given: dict[str, Setting] = {}
    for setting in settings:
        for part in _parts(setting):
            given.pop(part.key, None)
            if part.prefix != "~":
                given[part.key] = part
    return given


def _parts(setting: Setting) -> list[Setting]:
    """A dictionary is merged into its section, as Hydra does it."""
    value = setting.value
    if isinstance(value, Unparsed) and value.startswith("{") and not setting.unknown:
        for parse in (json.loads, parse_value):
            with suppress(ValueError, RecursionError):
                value = parse(setting.value)
                break
    if not isinstance(value, dict) or not value:
        return [setting]
    return [replace(part, prefix=setting.prefix) for part in flatten(value, setting.place, f"{setting.key}.")]
