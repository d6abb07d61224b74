"""The versions that a script's own repository shows: a copy of the framework, a lock file, requirements."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from vrambench.config.documents import MAX_BYTES, load_yaml
from vrambench.config.settings import flatten
from vrambench.errors import InputError
from vrambench.files.text import read_text
from vrambench.frameworks.base import Framework

_DEEPEST = 8
_VERSION = r"v?(\d{1,4}(?:\.\d{1,4})+[\w.+]{0,30})"
_LOCKED = r'(?m)^name = "{name}"\nversion = "{version}"'
# `name==1.2`, `name[extra]==1.2`, conda's `name=1.2`, and a tag on GitHub.
_PINNED = (
    r"""(?mi)^(?:[^#\n]*?[ \t"'\[])?(?:{name}(?:\[[\w, -]*\])? *={{1,3}} *"""
    r"""|git\+\S+/{name}(?:\.git)?@){version}(?![\w.*])"""
)
_FILES = {  # the most exact first
    "REQUIRED_*.txt": r"(?m)^PIP_INSTALL=pip install {name}=={version}$",  # of each of verl's recipes
    **dict.fromkeys(("uv.lock", "poetry.lock", "pdm.lock", "pylock.toml"), _LOCKED),
    **dict.fromkeys(("requirements.txt", "requirements*.txt", "environment.y*ml", "pyproject.toml"), _PINNED),
    "setup.py": _PINNED,
}
_PLACES = ("{}", "{0}/{0}", "*/{0}/{0}")  # in the repository itself, as a submodule, or among others


class Copy(NamedTuple):
    """A framework's source within a repository. `keys` are those of its configuration."""

    folder: Path
    version: str
    keys: frozenset[str]


def pinned_versions(script: Path, libraries: Iterable[str]) -> dict[str, tuple[str, Path]]:
    """By library, its version and the nearest file that pins it to one."""
    pins: dict[str, tuple[str, Path]] = {}
    for folder in _folders(script):
        for names, pattern in _FILES.items():
            for file in sorted(folder.glob(names)):
                text = _text(file)
                if file.name == "pyproject.toml":  # An extra may or may not be installed.
                    text = "".join(re.findall(r"(?ms)^dependencies *= *(\[.*?\] *$)", text))
                # Engines are extras in a `setup.py`, so it pins the framework alone, which comes first.
                asked = list(libraries)[: 1 if file.name == "setup.py" else None]
                for name in (name for name in asked if name in text.lower()):
                    found = set(re.findall(pattern.format(name=re.escape(name), version=_VERSION), text))
                    if len(found) == 1:
                        pins.setdefault(name, (found.pop(), file))
    return pins


def vendored(script: Path, framework: Framework[Any]) -> Copy | None:
    """The nearest copy of the framework that states its version."""
    for folder in _folders(script):
        for package in (
            each
            for place in _PLACES
            for each in sorted(folder.glob(place.format(framework.package or framework.name)))
        ):
            stated = _text(package / "version" / "version") or _text(package / "__init__.py")
            if package.joinpath("trainer").is_dir() and (
                found := re.search(rf"""(?m)(?:\A|^__version__ = ["']){_VERSION}""", stated + "\n")
                or re.match(
                    _VERSION, _text(package.parent / "VERSION") or _text(package.parent / "version.txt")
                )
            ):
                return Copy(package, found[1], _keys(package / name for name in framework.config_files))
    return None


def _folders(script: Path) -> list[Path]:
    """From the script's folder up to its repository's root; outside a repository, that folder alone."""
    own, *above = script.resolve().parents[:_DEEPEST]
    folders = [own, *(each for each in above if each != Path.home())]
    for marks in ((".git",), ("pyproject.toml", "setup.py", "requirements.txt", "uv.lock")):
        for depth, folder in enumerate(folders, 1):
            with suppress(OSError):
                if any((folder / mark).exists() for mark in marks):
                    return folders[:depth]
    return folders[:1]


def _text(file: Path) -> str:
    with suppress(InputError):
        return read_text(file, MAX_BYTES, stored=True)
    return ""


def _keys(files: Iterable[Path]) -> frozenset[str]:
    return next(filter(None, (_keys_in(_text(file)) for file in files)), frozenset())


@lru_cache(maxsize=4)
def _keys_in(text: str) -> frozenset[str]:
    with suppress(InputError):
        if isinstance(document := load_yaml(text, "")[0], dict):
            return frozenset(setting.key for setting in flatten(document, ""))
    return frozenset()
