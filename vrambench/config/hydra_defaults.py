"""Hydra's `defaults` lists: a configuration together with the files that it inherits from.

The rules are those of Hydra 1.1 and later (`_internal/defaults_list.py`, `core/default_element.py`).
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from vrambench.config.documents import MAX_BYTES, load_yaml
from vrambench.config.settings import MAX_SETTINGS, Setting, ShippedFiles, flatten, placed
from vrambench.config.values import canonical
from vrambench.errors import InputError
from vrambench.files.locations import nearby_file
from vrambench.files.text import read_text

MAX_FILES = 100
_HEADER = re.compile(r"\A(?:\s*+#[^\n]*+\n){0,200}?\s*+#\s*@package[ \t]+(\S+)")


class Document(NamedTuple):
    name: str
    content: dict[Any, Any]
    lines: dict[str, int]
    package: str | None = None  # from `# @package`


class _Entry(NamedTuple):
    """One item of a defaults list. `group` is empty for a file that is named directly."""

    group: str
    options: tuple[str, ...]
    package: str | None
    keywords: tuple[str, ...] = ()


class ConfigFile(NamedTuple):
    """A primary configuration, and where the files of its defaults list are sought."""

    primary: Document
    folders: Sequence[Path]


class Composed(NamedTuple):
    settings: tuple[Setting, ...]
    unread: tuple[str, ...]
    groups: frozenset[str]  # the keys of the overrides that choose a file, and set no option
    inherits: bool  # from one of the shipped files


def document_of(text: str, name: str, content: Any, lines: dict[str, int]) -> Document:
    header = _HEADER.match(text)
    return Document(name, content, lines, header[1] if header else None)


def load(path: Path) -> Document:
    text = read_text(path, MAX_BYTES)
    content, lines = load_yaml(text, str(path))
    if not isinstance(content, dict | None):
        raise InputError(f"{path} holds no settings; it should be a mapping of names to values.")
    return document_of(text, str(path), content or {}, lines)


def config_file(name: str, folders: Iterable[Path]) -> Path | None:
    """The first of the folders' files of that name."""
    names = [name] if name.endswith((".yaml", ".yml")) else [f"{name}.yaml", f"{name}.yml"]
    paths = (nearby_file(str((folder / file).absolute()), folder) for folder in folders for file in names)
    return next(filter(None, paths), None)


def compose(file: ConfigFile, overrides: Iterable[Setting], shipped: ShippedFiles) -> Composed:
    """The settings in the order in which Hydra merges them. `overrides` may choose among a group's files."""
    primary, folders = file
    composer = _Composer([*folders, *_search_path(primary, folders[0], shipped)], primary.name, shipped)
    appended = composer.choose(overrides, primary)
    # Hydra too works from the end, so that a later `override` is known when its group is reached.
    parts = [part for entry in reversed(appended) for part in composer.expand(entry, primary, "", "", ())]
    parts += composer.walk(primary, "", _package("", None, primary.package, ""), ())
    settings = tuple(setting for part in reversed(parts) for setting in part)
    if len(settings) > MAX_SETTINGS:
        raise InputError(f"{primary.name} and its defaults have more than {MAX_SETTINGS:,} settings.")
    return Composed(settings, tuple(composer.unread[::-1]), frozenset(composer.groups), composer.inherits)


def _search_path(primary: Document, folder: Path, shipped: ShippedFiles) -> Iterator[Path]:
    """`file://` is from the working folder and `pkg://` from Python's path: both are sought nearby."""
    hydra = primary.content.get("hydra")
    listed = hydra.get("searchpath") if isinstance(hydra, dict) else None
    for item in listed[:20] if isinstance(listed, list) else ():
        scheme, _, path = str(item).rpartition("://")
        path = path.replace(".", "/") if scheme == "pkg" else re.sub(r"^\$\{.*\}/", "", path)
        if not path.rstrip("/").endswith(shipped.folder):
            yield from (base / path for base in (Path(), folder, *folder.absolute().parents[:4]))


def _entries(document: Document) -> list[_Entry]:
    listed = document.content.get("defaults")
    entries = [_entry(item, document) for item in listed] if isinstance(listed, list) else []
    own = _Entry("", ("_self_",), None)
    return entries if own in entries else [*entries, own]


def _entry(item: Any, document: Document) -> _Entry:
    if isinstance(item, str):
        name, at, package = item.partition("@")
        return _Entry("", (name,), package if at else None)
    if isinstance(item, dict) and len(item) == 1 and (words := str(next(iter(item))).split()):
        (chosen,) = item.values()
        group, at, package = words[-1].partition("@")
        options = chosen if isinstance(chosen, list) else [] if chosen is None else [chosen]
        return _Entry(group, tuple(map(str, options)), package if at else None, tuple(words[:-1]))
    raise InputError(f"{_place(document)}: {item!r:.60} in defaults is neither a file nor `group: file`.")


def _place(document: Document) -> str:
    line = document.lines.get("defaults")
    return f"{document.name}, line {line}" if line else document.name


def _package(parent: str, stated: str | None, header: str | None, group: str) -> str:
    """The section that a file's values go to. The list's word wins over the file's own, which is absolute."""
    if stated is None and header not in (None, "_group_"):
        stated = f"_global_.{header}"
    own = group.strip("/").replace("/", ".") if stated is None else "" if stated == "_here_" else stated
    return ".".join(filter(None, (parent, own))).rpartition("_global_")[2].lstrip(".")


class _Composer:
    def __init__(self, folders: list[Path], name: str, shipped: ShippedFiles) -> None:
        self.folders, self.name, self.shipped = folders, name, shipped
        self.unread: list[str] = []
        self.groups: set[str] = set()
        self.inherits = False
        self._chosen: dict[str, tuple[str, ...]] = {}  # by `group` or `group@package`
        self._listed: dict[str, tuple[str, ...]] = {}
        self._files = 0

    def choose(self, overrides: Iterable[Setting], primary: Document) -> list[_Entry]:
        """Record the overrides that name a group, and return those that add one."""
        listed = {entry.group for entry in _entries(primary)} - {"", *self.shipped.options}
        appended = {}
        for setting in overrides:
            group, at, package = setting.key.partition("@")
            is_folder = "." not in group and any(_is_folder(folder / group) for folder in self.folders)
            if not (is_folder or group in listed) or str(setting.value).startswith("{"):
                continue
            if setting.unknown:
                raise InputError(f"{setting.place}: {setting.key} depends on {setting.unknown}.")
            names = () if setting.prefix == "~" else re.findall(r"[^\s,'\"\[\]]+", str(setting.value))
            self._chosen[setting.key] = tuple(name for name in names if name != "null")
            self.groups |= {setting.key} - self.shipped.options
            if setting.prefix == "+" and group not in listed:
                appended[setting.key] = _Entry(group, (), package if at else None)
        return list(appended.values())

    def walk(
        self, document: Document, base: str, package: str, above: tuple[str, ...]
    ) -> Iterator[list[Setting]]:
        """The settings of each file, last first. `base` is the document's own group."""
        entries = _entries(document)
        for entry in reversed(entries):
            if "override" in entry.keywords:
                self._chosen.setdefault(self._key(entry, base, package), entry.options)
                if entry.group in self.shipped.options:
                    self.shipped.has("".join(entry.options), _place(document))
        self._listed |= {
            self._key(e, base, package): e.options for e in entries if e.group and not e.keywords
        }
        for entry in reversed(entries):
            if entry.options == ("_self_",):
                own = {
                    key: value for key, value in document.content.items() if key not in ("defaults", "hydra")
                }
                flat = (placed(setting, document.lines) for setting in flatten(own, document.name))
                prefix = f"{package}." if package else ""
                yield [replace(s, key=prefix + s.key) for s in flat if s.value != "???"]
            elif "override" not in entry.keywords:
                yield from self.expand(entry, document, base, package, above)
            elif entry.group in self.shipped.options:
                yield self.shipped.implies("".join(entry.options), _place(document))

    def expand(
        self, entry: _Entry, parent: Document, base: str, package: str, above: tuple[str, ...]
    ) -> Iterator[list[Setting]]:
        options = self._chosen.get(self._key(entry, base, package), entry.options)
        for option in reversed(options if entry.group else entry.options):
            relative = PurePosixPath(entry.group, self._interpolated(option))
            name = str(PurePosixPath(base, relative)).lstrip("/")
            if name.startswith("hydra/"):
                continue
            self._files += 1
            if self._files > MAX_FILES:
                raise InputError(f"{self.name} inherits from more than {MAX_FILES} files; give fewer.")
            path = config_file(name, self.folders)
            if path is None:
                self._absent(name, entry, parent)
                yield self.shipped.implies(name, _place(parent))
                continue
            if str(path.resolve()) in above:
                raise InputError(f"{_place(parent)}: {name} inherits from itself; take it out of defaults.")
            child = load(path)
            group = "/".join(part for part in relative.parent.parts if part not in ("/", ".."))
            section = _package(package, entry.package, child.package, group)
            yield from self.walk(child, name.rpartition("/")[0], section, (*above, str(path.resolve())))

    def _absent(self, name: str, entry: _Entry, parent: Document) -> None:
        if self.shipped.has(re.sub(r"^(?:.*\.\./)", "", name), _place(parent)):
            self.inherits = True
        elif "optional" not in entry.keywords:
            self.unread.append(
                f"{canonical('defaults', name)}: {_place(parent)}: {name:.80}, in defaults, is not here, "
                "so what it sets is not counted."
            )

    def _interpolated(self, option: str) -> str:
        """`${group}` is the name of the file that was chosen for the group."""
        known = self._listed | self._chosen
        return re.sub(r"\$\{([^{}]*)\}", lambda found: "".join(known.get(found[1], found[0])), option)

    @staticmethod
    def _key(entry: _Entry, base: str, package: str) -> str:
        group = str(PurePosixPath(base, entry.group)).lstrip("/")
        section = _package(package, entry.package, None, entry.group)
        return group if section == group.replace("/", ".") else f"{group}@{section or '_global_'}"


def _is_folder(path: Path) -> bool:
    try:
        return any(path.glob("*.yaml"))
    except (OSError, ValueError):
        return False
