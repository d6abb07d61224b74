"""Data sets pulled from the Hugging Face Hub, as they lie in the cache. Nothing here uses the network."""

import re
from dataclasses import dataclass
from pathlib import Path

from vrambench.catalog.hub import is_hub_id
from vrambench.errors import InputError
from vrambench.files.atomic import write_json
from vrambench.files.locations import cache_dir
from vrambench.files.schema import check, read_json

DEFAULT_REPOSITORY = "kobzaond/RLVRAMBench"
COMMIT = re.compile(r"[0-9a-f]{40}")
_RECORD = "pulled.json"
_FORMAT_VERSION = 1
_ADDRESS = re.compile(r"^(?:(?:https://)?(?:huggingface\.co|hf\.co)/|hf://)datasets/")


@dataclass(frozen=True, slots=True)
class Repository:
    """A data set's name, and a branch, tag or commit of it."""

    name: str
    revision: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Repository | None":
        """From `owner/name`, `owner/name@revision` or the address of its page."""
        bare = _ADDRESS.sub("", text.strip()).rstrip("/")
        name, _, revision = re.sub(r"^([^/@]+/[^/@]+)/tree/", r"\1@", bare).partition("@")
        return cls(name, revision or None) if is_hub_id(name) else None

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @property
    def _home(self) -> Path:
        return cache_dir() / "datasets" / self.name.lower().replace("/", "--")

    def snapshot(self, commit: str) -> Path:
        """The folder of a pulled commit. It holds `release/`, and for the published layout `source/`."""
        return self._home / commit

    def pulled_commit(self) -> str | None:
        """The commit that this revision was when it was pulled; with no revision, the one pulled last."""
        last, revisions = self._record()
        if self.revision is None:
            return last
        prefixed = {path.name for path in self._home.glob("[0-9a-f]*") if path.name.startswith(self.revision)}
        return revisions.get(self.revision) or (prefixed.pop() if len(prefixed) == 1 else None)

    def record(self, commit: str) -> None:
        """Make a snapshot the one that this name stands for."""
        try:
            revisions = self._record()[1]
        except InputError:
            revisions = {}
        document = {"format_version": _FORMAT_VERSION, "repository": self.name, "commit": commit}
        write_json(
            self._home / _RECORD, document | {"revisions": revisions | {self.revision or "main": commit}}
        )

    def _record(self) -> tuple[str | None, dict[str, str]]:
        path = self._home / _RECORD
        if not path.is_file():
            return None, {}
        try:
            document = read_json(path)
            check(document, "pulled", str(path))
        except InputError as error:
            raise InputError(f"{error} Run `vrambench release pull {self}` again.") from None
        return document["commit"], document["revisions"]


def pulled_release(name: str) -> Path | None:
    """The release folder of a pulled repository; `None` if the text could not be a repository's name."""
    if (repository := Repository.parse(name)) is None:
        return None
    commit = repository.pulled_commit()
    if commit is None or not (folder := repository.snapshot(commit) / "release").is_dir():
        raise InputError(
            f"{name}: no such folder, and no data set of that name has been pulled. If it is on the Hub, "
            f"run `vrambench release pull {repository}` first."
        )
    return folder
