"""A folder's files, read only after their SHA-256 has matched its manifest."""

from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from vrambench.errors import InputError
from vrambench.files.text import read_bytes


def entry_for(data: bytes) -> dict[str, str | int]:
    """What a manifest says about a file."""
    return {"sha256": sha256(data).hexdigest(), "size_bytes": len(data)}


@dataclass(frozen=True, slots=True)
class Manifest:
    """The hashes of the files beside `path`, by name."""

    path: Path
    hashes: dict[str, str]

    @classmethod
    def of(cls, path: Path, document: object) -> "Manifest":
        """The manifest that a document holds under `files`."""
        files = document.get("files") if isinstance(document, dict) else None
        if not isinstance(files, dict) or not all(isinstance(entry, dict) for entry in files.values()):
            raise InputError(f'{path} is not a manifest: it needs "files", with a "sha256" for each.')
        for name in files:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise InputError(f"{path} names {name!r}, which is outside its folder.")
        return cls(path, {name: str(entry.get("sha256")).lower() for name, entry in files.items()})

    def read(self, name: str) -> bytes:
        """The bytes of a listed file."""
        file = self.path.with_name(name)
        if name not in self.hashes:
            raise InputError(f"{self.path} does not list {name}, so that file cannot be checked.")
        data = read_bytes(file, stored=True)
        if sha256(data).hexdigest() != self.hashes[name]:
            raise InputError(
                f"{file} does not match its SHA-256 in {self.path.name}: it was changed or damaged, "
                "perhaps only in its line ends. Fetch or build it again."
            )
        return data
