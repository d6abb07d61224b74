"""One of our own releases, as its `release.json` and manifest describe it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vrambench.errors import InputError
from vrambench.files.text import read_bytes
from vrambench.release.archive import ArchiveError, read_archive
from vrambench.release.folders import contents, replacing_folder
from vrambench.release.manifest import EVIDENCE, MANIFEST, RELEASE, FileHash, parse_manifest, read_release


@dataclass(frozen=True)
class Release:
    """The document and the manifest are as they were written; the other files are not yet checked."""

    folder: Path
    document: dict[str, Any]
    manifest: FileHash
    entries: dict[str, FileHash]

    @property
    def loose(self) -> dict[str, FileHash]:
        """The files that stand beside the archive."""
        return {name: entry for name, entry in self.entries.items() if not name.startswith(EVIDENCE)}

    @property
    def archive(self) -> Path | None:
        """Where the archive belongs, whether or not it is there; `None` if the release never had one."""
        stated = self.document["archive"]
        return self.folder / str(stated["path"]) if stated else None

    def strangers(self) -> list[str]:
        """The files in its folder that are no part of it."""
        own = {RELEASE, MANIFEST, *self.loose, self.archive.name if self.archive else ""}
        return [name for name in contents(self.folder) if name not in own]

    def read_archive(self, target: Callable[[str], Path | None]) -> None:
        """Check the archive and all in it, writing each member to `target(name)` where that is a path."""
        if self.archive is None:
            raise InputError(f"the release in {self.folder} has no archive: its tables are all of it.")
        if not self.archive.is_file():
            raise InputError(f"{self.archive}: no such file. Fetch it, as with `release pull --archive`.")
        stated = FileHash(self.document["archive"]["sha256"], self.document["archive"]["size_bytes"])
        try:
            found = read_archive(self.archive, self.entries | {MANIFEST: self.manifest}, target)
            if not found.matches(stated):
                raise ArchiveError(f"it does not match its SHA-256 in {RELEASE}.")
        except ArchiveError as error:
            raise ArchiveError(f"{self.archive}: {error}") from None


def open_release(folder: Path) -> Release:
    """Read `release.json`, and the manifest that it vouches for."""
    return with_manifest(folder, read_release(folder / RELEASE))


def with_manifest(folder: Path, document: dict[str, Any]) -> Release:
    """The release of a document that has been read."""
    data = read_bytes(folder / MANIFEST, stored=True)
    if (entry := FileHash.of(data)).sha256 != document["manifest_sha256"]:
        raise InputError(f"{folder / MANIFEST} does not match its SHA-256 in {RELEASE}.")
    return Release(folder, document, entry, parse_manifest(data, str(folder / MANIFEST)))


def extract_release(release: Release, output: Path) -> None:
    """Unpack the archive into a new or empty folder: all of it, checked, or nothing."""
    if output.is_dir() and contents(output):
        raise InputError(f"{output} is not empty. Name a new or an empty folder.")
    with replacing_folder(output) as draft:
        release.read_archive(draft.folder.joinpath)
