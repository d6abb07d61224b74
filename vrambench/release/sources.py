"""What the user named, sorted into releases, studies, runs and run tables."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from vrambench.dataset.hub import pulled_release
from vrambench.dataset.stored import INDEX
from vrambench.errors import InputError
from vrambench.measure.layout import RECORD
from vrambench.release.archive import SUFFIX
from vrambench.release.manifest import RELEASE
from vrambench.study.layout import PROTOCOL, SEAL


@dataclass(frozen=True)
class ReleaseInputs:
    """Each path as it was reached, by where it really is, so that none counts twice."""

    releases: dict[Path, Path] = field(default_factory=dict)
    studies: dict[Path, Path] = field(default_factory=dict)
    runs: dict[Path, Path] = field(default_factory=dict)
    tables: dict[Path, Path] = field(default_factory=dict)


def find_sources(places: Iterable[str | PathLike[str]]) -> ReleaseInputs:
    """Folders are searched for studies and runs. A release or a table counts only if it is named itself."""
    sources = ReleaseInputs()
    for place in places:
        path = Path(place).expanduser()
        if not path.exists():
            if (pulled := pulled_release(str(place))) is None:
                raise InputError(f"{path}: no such file or folder.")
            path = pulled
        if path.is_file() and (path.name in (RECORD, PROTOCOL, SEAL, RELEASE) or path.name.endswith(SUFFIX)):
            path = path.parent
        if path.is_file():
            sources.tables[path.resolve()] = path
        elif (path / INDEX).is_file():
            sources.releases[path.resolve()] = path
        elif not _search(path, sources):
            raise InputError(
                f"{path} holds no run ({RECORD}), study ({PROTOCOL}) or release. Name what `measure` or "
                "`protocol run` wrote; the folder to write to goes after --output."
            )
    return sources


def _search(top: Path, sources: ReleaseInputs) -> bool:
    found, seen = False, set()
    for place, inner, files in os.walk(top, followlinks=True):
        folder = Path(place)
        real = folder.resolve()
        kind = sources.studies if {PROTOCOL, SEAL} & set(files) else sources.runs if RECORD in files else None
        if kind is not None:
            kind[real], found = folder, True
        ends = kind is not None or real in seen or INDEX in files
        inner[:] = [] if ends else sorted(name for name in inner if not name.startswith("."))
        seen.add(real)
    return found
