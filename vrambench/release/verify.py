"""Whether a release is whole, and says what its data say."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vrambench.bench.suite import Suite, read_suite
from vrambench.dataset.hub import Repository
from vrambench.dataset.load import locate
from vrambench.dataset.model import Dataset
from vrambench.dataset.stored import INDEX, read_stored
from vrambench.errors import InputError
from vrambench.files.locations import bundled
from vrambench.files.schema import read_json
from vrambench.measure.layout import RECORD
from vrambench.release.archive import SUFFIX
from vrambench.release.checks import CheckedRelease, ReleaseCheck, differences, judged, skipped
from vrambench.release.counts import CONTRIBUTED, release_counts
from vrambench.release.describe import TASKS
from vrambench.release.manifest import (
    CARD,
    EVIDENCE,
    MANIFEST,
    RELEASE,
    RUNS,
    STUDIES,
    FileHash,
    is_ours,
    read_release,
)
from vrambench.release.opened import Release, with_manifest
from vrambench.release.original import verify_original
from vrambench.release.scores import FIXED_RULES, baseline_scores, label_checks
from vrambench.release.studies import study_checks

_RECORDED = ("state", "seed", "observed_peak_mib")


def release_place(source: str | PathLike[str] | None) -> Path:
    """A release's folder, from the folder, a pulled name or its archive; or a JSON file that was named."""
    if source is not None and not Path(source).expanduser().exists() and not Repository.parse(str(source)):
        raise InputError(f"{source}: no such folder.")
    path = locate(source)
    return path.parent if path.is_file() and (path.name == RELEASE or path.name.endswith(SUFFIX)) else path


def verify_release(source: str | PathLike[str] | None = None) -> CheckedRelease:
    """Every check that the files at hand allow, of our own release or of the original study's."""
    path = release_place(source)
    document = path / RELEASE
    if not ((path / INDEX).is_file() or (document.is_file() and is_ours(document))):
        return verify_original(path)
    name, checks = None, []
    step = RELEASE
    try:
        stated = read_release(document)
        name, step = stated["release"], "manifest"
        checks.append(ReleaseCheck(RELEASE, "passed", "it fits its schema and its own hash"))
        release, step = with_manifest(path, stated), "tables"
        checks.append(ReleaseCheck("manifest", "passed", f"it matches its hash in {RELEASE}"))
        for check in _checks(release):
            checks.append(check)
    except (InputError, OSError) as error:
        checks.append(ReleaseCheck(step, "failed", str(error)))
    return CheckedRelease(str(path), "vrambench", name, tuple(checks))


def _checks(release: Release) -> Iterator[ReleaseCheck]:
    tasks = _tasks_folder(release)
    with TemporaryDirectory(prefix="vrambench-") as scratch:
        unpacked = Path(scratch)
        whole = [*_file_checks(release, tasks), *_archive_checks(release, unpacked)]
        yield from whole
        if any(check.status == "failed" for check in whole):
            yield skipped("counts, labels and scores", "they would be those of damaged files")
            return
        dataset = read_stored(release.folder)
        yield from _data_checks(release, dataset, read_suite(tasks) if tasks else None)
        yield from _record_checks(dataset, unpacked)
        yield from study_checks(release, dataset, unpacked)


def _tasks_folder(release: Release) -> Path | None:
    """A release that was imported without its tasks is used with the bundled ones, if they are the same."""
    if release.document["tasks_included"]:
        return release.folder / TASKS
    ours = {TASKS + path.name: FileHash.of(path) for path in bundled(TASKS).glob("*.json")}
    stated = {name: entry for name, entry in release.entries.items() if name.startswith(TASKS)}
    return bundled(TASKS) if ours == stated or release.folder.resolve() == locate(None) else None


def _file_checks(release: Release, tasks: Path | None) -> Iterator[ReleaseCheck]:
    paths = {name: release.folder / name for name in release.loose if not name.startswith(TASKS)}
    if tasks is None:
        yield skipped("tasks", "they were written to another folder, and are not the bundled ones")
    else:
        paths |= {name: tasks / name.removeprefix(TASKS) for name in release.loose if name.startswith(TASKS)}
    if CARD in paths and not paths[CARD].exists():
        del paths[CARD]
        yield skipped("card", f"{CARD} is not here; `pull` leaves it out, since cards get edited")
    problems = [
        f"{name} does not match its SHA-256" if path.is_file() else f"{name} is missing"
        for name, path in paths.items()
        if not (path.is_file() and FileHash.of(path).matches(release.entries[name]))
    ]
    # git, file managers and the Hub's client leave hidden files, and nothing reads those as data.
    visible = [name for name in release.strangers() if not any(part[0] == "." for part in name.split("/"))]
    problems += [f"{name} is not in {MANIFEST}" for name in visible]
    yield judged("file hashes", problems, f"{len(paths)} files match the manifest, and there is no other")


def _archive_checks(release: Release, unpacked: Path) -> Iterator[ReleaseCheck]:
    if release.archive is None:
        return
    if not release.archive.exists():
        evidence = sum(name.startswith(EVIDENCE) for name in release.entries)
        lacking = f"its hash, its members and the {evidence:,} files of evidence in it"
        yield skipped("archive", f"{release.archive.name} is not here, so not checked: {lacking}")
        return

    def wanted(name: str) -> Path | None:
        return unpacked / name if name.startswith(STUDIES) or name.endswith(f"/{RECORD}") else None

    try:
        release.read_archive(wanted)
    except (InputError, OSError) as error:
        yield ReleaseCheck("archive", "failed", str(error))
    else:
        yield ReleaseCheck(
            "archive", "passed", f"it and its {len(release.entries) + 1:,} members match their hashes"
        )


def _data_checks(release: Release, dataset: Dataset, suite: Suite | None) -> Iterator[ReleaseCheck]:
    document, entries = release.document, release.entries
    computed = release_counts(dataset, suite or Suite(()))
    if suite is None:
        of_tasks = ("tasks", "queries", "target_configurations")
        computed = {key: value for key, value in computed.items() if not key.endswith(of_tasks)}
    computed |= {
        "manifest_entries": len(entries),
        "archive_members": release.archive and len(entries) + 1,
        "scrubbed_files": sum(entry.original_sha256 is not None for entry in entries.values()),
    }
    stated = {key: document[key] for key in computed if key in document}
    index = read_json(release.folder / INDEX, "tables")["files"]
    rows = {name: index[f"{name}.parquet"]["rows"] for name in ("configurations", "runs", "stage_peaks")}
    problems = [*differences(stated, computed), *differences(rows, computed, INDEX)]
    yield judged("counts", problems, f"{len(stated)} counts were computed again, and agree")
    yield from label_checks(dataset)
    if suite is None:
        yield skipped("baseline scores", "they need the tasks, and so do the counts of tasks")
    else:
        problems = list(differences(document["baseline_scores"], baseline_scores(dataset, suite)))
        yield judged("baseline scores", problems, f"{', '.join(FIXED_RULES)} score as stated")


def _record_checks(dataset: Dataset, unpacked: Path) -> Iterator[ReleaseCheck]:
    """A log is not judged again: a later version may read it better, and the release must still verify."""
    rows = {run.run_id: run for run in dataset.runs if run.panel == CONTRIBUTED}
    problems, count = [], 0
    for path in sorted((unpacked / RUNS).glob(f"*/{RECORD}")):
        record: Any = read_json(path)
        row = rows.get(str(record.get("run_id"))) if isinstance(record, dict) else None
        if row is None or not record.get("ended_at"):
            continue
        count += 1
        if record.get("rehearsal"):
            problems.append(f"{row.run_id} is a CPU rehearsal")
        problems += differences({key: getattr(row, key) for key in _RECORDED}, record, row.run_id)
    if count:
        yield judged("run records", problems, f"each agrees with its row in the tables ({count:,})")
