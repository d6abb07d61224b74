"""The two files that make a folder of tables a release: `manifest.json` and `release.json`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vrambench.bench.suite import Suite, suite_files
from vrambench.catalog.hub import is_hub_id
from vrambench.dataset.hub import COMMIT
from vrambench.dataset.model import Dataset
from vrambench.dataset.stored import INDEX
from vrambench.errors import InputError
from vrambench.files.atomic import write_bytes
from vrambench.files.schema import check, parse_json, read_json
from vrambench.release.archive import SUFFIX
from vrambench.release.counts import release_counts
from vrambench.release.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    RELEASE,
    FileHash,
    manifest_bytes,
    release_bytes,
)
from vrambench.release.scores import baseline_scores
from vrambench.release.studies import StudyFigures, study_keys

NOTICE_FILE = "NOTICE"
TASKS = "tasks/"
FROM_BUNDLED = "from_bundled_release"
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,99}", re.ASCII)


@dataclass(frozen=True, slots=True)
class About:
    """What cannot be computed. Nothing is taken from the clock, the machine or a git checkout."""

    name: str | None = None  # None: from the manifest's hash
    repository: str | None = None
    revision: str | None = None  # of the repository, if the release was imported from it
    source_commit: str | None = None
    contributors: tuple[str, ...] = ()
    from_bundled: tuple[str, ...] | None = None  # what a pull took from the bundled release, in words

    def __post_init__(self) -> None:
        if self.name is not None and not _NAME.fullmatch(self.name):
            raise InputError(
                f"the name {self.name!r:.120} must be up to 100 letters, digits, '.', '-' or '_'."
            )
        if self.repository is not None and not is_hub_id(self.repository):
            raise InputError(f"the repository {self.repository!r:.120} must have the form owner/name.")
        if self.source_commit is not None and not COMMIT.fullmatch(self.source_commit):
            raise InputError(f"the commit {self.source_commit!r:.120} must be 40 hexadecimal digits.")
        if not all(name.strip() and name.isprintable() for name in self.contributors):
            raise InputError("each credit must be one line of text.")


@dataclass(frozen=True)
class Contents:
    """All that `release.json` is computed from, besides the files."""

    dataset: Dataset
    suite: Suite
    about: About = About()
    studies: tuple[StudyFigures, ...] = ()


def release_files(
    contents: Contents,
    entries: Mapping[str, FileHash],
    archive: FileHash | None,
    *,
    tasks_included: bool = True,
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """The two files by name, and what `release.json` says."""
    manifest, about = manifest_bytes(entries), contents.about
    manifest_sha256 = FileHash.of(manifest).sha256
    name = about.name or f"rlvrambench-{manifest_sha256[:12]}"
    document = {
        "format_version": FORMAT_VERSION,
        "release": name,
        "source_commit": about.source_commit,
        "huggingface_repository": about.repository,
        "huggingface_revision": about.revision,
        **({} if about.from_bundled is None else {FROM_BUNDLED: list(about.from_bundled)}),
        "archive": archive
        and {"path": name + SUFFIX, "sha256": archive.sha256, "size_bytes": archive.size_bytes},
        "manifest_sha256": manifest_sha256,
        "manifest_entries": len(entries),
        "archive_members": archive and len(entries) + 1,
        "scrubbed_files": sum(entry.original_sha256 is not None for entry in entries.values()),
        "tasks_included": tasks_included,
        "model_checkpoint_payloads_included": False,
        "original_material_license": "MIT",
        "contributors": sorted(set(about.contributors)),
        "benchmark_protocol_version": "1.0",
        "benchmark_evaluator_version": "1.1",
        **release_counts(contents.dataset, contents.suite),
        **study_keys(contents.studies),
        "baseline_scores": baseline_scores(contents.dataset, contents.suite),
    }
    data = release_bytes(document)
    signed = parse_json(data.decode(), RELEASE)
    check(signed, "release", RELEASE)
    return {MANIFEST: manifest, RELEASE: data}, signed


def task_files(suite: Suite) -> dict[str, bytes]:
    """The tasks, by their names in a release."""
    return {TASKS + name: data for name, data in suite_files(suite).items()}


def describe_import(folder: Path, contents: Contents, tasks: Path | None = None) -> dict[str, Any]:
    """Add the two files to imported tables, and give `release.json`. With `tasks`, the tasks went there."""
    names = (NOTICE_FILE, INDEX, *read_json(folder / INDEX)["files"])
    entries = {name: FileHash.of(folder / name) for name in names}
    entries |= {name: FileHash.of(data) for name, data in task_files(contents.suite).items()}
    included = tasks is None or tasks.resolve() == (folder / TASKS).resolve()
    files, document = release_files(contents, entries, None, tasks_included=included)
    for name, data in files.items():
        write_bytes(folder / name, data)
    return document
