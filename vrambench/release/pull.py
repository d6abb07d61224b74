"""A data set from the Hub: downloaded at one commit, verified, and imported into the cache."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from vrambench.dataset.hub import COMMIT, Repository
from vrambench.dataset.hub_client import Remote, open_remote
from vrambench.dataset.model import BENCHMARK
from vrambench.dataset.stored import INDEX, Manifest
from vrambench.errors import InputError, VrambenchError, first_few
from vrambench.files.schema import read_json
from vrambench.release.checks import CheckedRelease
from vrambench.release.completing import import_completed
from vrambench.release.describe import FROM_BUNDLED, About
from vrambench.release.folders import Draft, replacing_folder
from vrambench.release.manifest import CARD, MANIFEST, RELEASE, is_ours, stays_inside
from vrambench.release.opened import open_release
from vrambench.release.original import stated_archives
from vrambench.release.verify import verify_release

_TABLES = ("configurations.csv", "outcomes.csv", "queries.csv")
# What the importer and the checks read beside the benchmark's folder, if the repository has it.
_BESIDE = ("extracts/*.csv", "panels/*.csv", "panels/*.json", "published/*scores.*")


class DamagedError(VrambenchError):
    """What was downloaded failed its checks."""


@dataclass(frozen=True, slots=True)
class Pulled:
    """`verification` is of the files as they were downloaded; `folder` is the release that they gave."""

    repository: Repository
    commit: str
    folder: Path
    archive: Path | None
    downloaded: bool
    verification: CheckedRelease
    archives: tuple[Path, ...] = ()  # `archive` is the first
    from_bundled: tuple[str, ...] = ()  # what the download lacks and the bundled release gave, in words


def pull_release(
    repository: Repository,
    *,
    archive: bool = False,
    within: str | None = None,
    note: Callable[[str], object] = lambda _: None,
) -> Pulled:
    """Pull the tables, and if asked the archive. Until all is verified, the cache stays as it was.

    `within` names a folder of the repository, for one that holds several versions of the tables.
    """
    commit = repository.revision or ""
    remote = None if COMMIT.fullmatch(commit) else _remote(repository)  # a commit never changes
    commit = remote.commit if remote else commit
    snapshot = repository.snapshot(commit)
    verification = None if within else _cached(snapshot, archive)
    downloaded = verification is None
    if verification is None:
        remote = remote or _remote(repository)
        note(f"Downloading {repository.name} at {commit}")
        with replacing_folder(snapshot) as draft:
            verification = _fill(_Download(remote, draft), archive, within)
    repository.record(commit)
    verification = replace(verification, place=str(_as_downloaded(snapshot)))
    folder, archives = snapshot / "release", _archives(snapshot)
    taken = tuple(read_json(folder / RELEASE).get(FROM_BUNDLED, ()))
    first = next(iter(archives), None)
    return Pulled(repository, commit, folder, first, downloaded, verification, archives, taken)


def _remote(repository: Repository) -> Remote:
    try:
        return open_remote(repository)
    except InputError as error:
        if repository.pulled_commit() is None:
            raise
        raise InputError(f"{error} The copy pulled earlier still serves --data {repository}.") from None


def _as_downloaded(snapshot: Path) -> Path:
    return snapshot / ("source" if (snapshot / "source").is_dir() else "release")


def _archives(snapshot: Path) -> tuple[Path, ...]:
    folder = _as_downloaded(snapshot)
    folder = folder / "published" if folder.name == "source" else folder
    stated = stated_archives(read_json(folder / RELEASE)) if (folder / RELEASE).is_file() else []
    return tuple(path for each in stated if (path := folder / each.path.name).is_file())


def _cached(snapshot: Path, archive: bool) -> CheckedRelease | None:
    """A copy that lacks the archive, was damaged since, or was never completed, is fetched again."""
    try:
        if archive and not _archives(snapshot):
            return None
        if (snapshot / "source").is_dir() and FROM_BUNDLED not in read_json(snapshot / "release" / RELEASE):
            return None
        folders = dict.fromkeys((_as_downloaded(snapshot), snapshot / "release"))
        verifications = [verify_release(folder) for folder in folders]
    except InputError:
        return None
    return verifications[0] if all(each.passed for each in verifications) else None


@dataclass(frozen=True)
class _Download:
    remote: Remote
    draft: Draft

    def get(self, name: PurePosixPath) -> Path:
        """A file of the repository, in the scratch folder."""
        if not stays_inside(str(name)):
            raise DamagedError(f"{self.remote.repository} names {str(name)!r:.200}, outside its folder.")
        path = self.draft.scratch / name
        return path if path.is_file() else self.remote.download(str(name), self.draft.scratch)

    def put(self, name: PurePosixPath, place: str) -> None:
        """Give a file its place in the snapshot, if the repository has it. The checks notice if not."""
        if self.has(name):
            (target := self.draft.folder / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.get(name), target)

    def has(self, name: PurePosixPath) -> bool:
        return str(name) in self.remote.files

    def named(self, file_name: str) -> list[PurePosixPath]:
        """The files of one name, in any folder."""
        return [path for path in map(PurePosixPath, sorted(self.remote.files)) if path.name == file_name]


def _fill(download: _Download, archive: bool, within: str | None) -> CheckedRelease:
    remote, snapshot = download.remote, download.draft.folder
    folder = _tables_folder(download, within)
    fetch = _fetch_ours if download.has(folder / INDEX) else _fetch_published
    stated, near = fetch(download, folder)
    if archive:
        _fetch_archives(download, stated, near)
    verification = verify_release(_as_downloaded(snapshot))
    if not verification.passed:
        raise _damaged(download, verification.failures)
    if verification.layout == "published":
        about = About(repository=remote.repository.name, revision=remote.commit)
        import_completed(snapshot / "source", snapshot / "release", about)
    return verification


def _damaged(download: _Download, why: str) -> DamagedError:
    for folder in ("source", "release"):
        why = why.replace(f"{download.draft.folder / folder}/", "")
    return DamagedError(
        f"{download.remote.repository} at {download.remote.commit} failed its checks, and nothing was kept. "
        f"{why.rstrip('.')}."
    )


def _tables_folder(download: _Download, within: str | None) -> PurePosixPath:
    """The shallowest folder whose manifest stands beside tables."""
    repository = download.remote.repository
    folders = [
        path.parent
        for path in download.named(MANIFEST)
        if (within is None or path.is_relative_to(within.strip("/")))
        and any(download.has(path.with_name(name)) for name in (INDEX, _TABLES[0]))
    ]
    if not folders:
        raise InputError(
            f"{repository} holds no measurements{f' under {within}' if within else ''}: no {MANIFEST} in it "
            f"stands beside a {_TABLES[0]} or a {INDEX}. Check its name."
        )
    nearest = [folder for folder in folders if len(folder.parts) == min(len(each.parts) for each in folders)]
    if len(nearest) > 1:
        raise InputError(f"{repository} has tables in {first_few(nearest)}. Choose one with --path.")
    return nearest[0]


def _fetch_ours(download: _Download, folder: PurePosixPath) -> tuple[Any, PurePosixPath]:
    for name in (RELEASE, MANIFEST):
        download.put(folder / name, f"release/{name}")
    try:
        release = open_release(download.draft.folder / "release")
    except InputError as error:
        raise _damaged(download, str(error)) from None
    for name in sorted(release.loose.keys() - {CARD}):
        download.put(folder / name, f"release/{name}")
    return release.document, folder


def _fetch_published(download: _Download, folder: PurePosixPath) -> tuple[Any, PurePosixPath]:
    """The files go into the layout that `release import` reads, wherever the repository keeps them."""
    source = download.draft.folder / "source"
    download.put(folder / MANIFEST, f"source/{BENCHMARK}/{MANIFEST}")
    try:
        listed = Manifest.of(Path(folder / MANIFEST), read_json(source / BENCHMARK / MANIFEST)).hashes
    except InputError as error:
        raise _damaged(download, str(error)) from None
    for name in sorted({*listed, *_TABLES}):
        if name.endswith((".csv", ".json")):
            download.put(folder / name, f"source/{BENCHMARK}/{name}")
    for path in map(PurePosixPath, sorted(download.remote.files)):
        if path.parent.parent == folder.parent and any(map(path.match, _BESIDE)):
            download.put(path, f"source/{path.parent.name}/{path.name}")
    for path in sorted(download.named(RELEASE), key=lambda path: _distance(path, folder)):
        if not is_ours(download.get(path)):
            download.put(path, f"source/published/{RELEASE}")
            try:
                return read_json(source / "published" / RELEASE, "original_release"), path.parent
            except InputError as error:
                raise _damaged(download, str(error)) from None
    return {}, folder


def _distance(path: PurePosixPath, folder: PurePosixPath) -> tuple[int, int]:
    """A repository may keep older manifests; the current one is above the tables, or else closest to them."""
    steps_up = next(up for up, above in enumerate((folder, *folder.parents)) if path.is_relative_to(above))
    return not folder.is_relative_to(path.parent), steps_up + len(path.parts)


def _fetch_archives(download: _Download, stated: Any, near: PurePosixPath) -> None:
    repository = download.remote.repository
    if not (archives := stated_archives(stated)):
        raise InputError(f"{repository} has no {RELEASE} that names an archive. Leave out --archive.")
    found = {}
    for path in (archive.path for archive in archives):
        places = [each for each in (near / path, path, *download.named(path.name)) if download.has(each)]
        if not places:
            raise InputError(f"{repository} does not hold its archive, {path}. Leave out --archive.")
        found[path.name] = places[0]
    published = (download.draft.folder / "source").is_dir()
    for name, place in found.items():
        download.put(place, f"{'source/published' if published else 'release'}/{name}")
