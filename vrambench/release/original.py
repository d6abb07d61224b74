"""The original study's `release.json` and tables, checked as far as the files at hand allow."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from vrambench.bench.benchmark import open_suite
from vrambench.bench.suite import Suite
from vrambench.dataset.model import BENCHMARK, Dataset
from vrambench.dataset.published import Published
from vrambench.errors import InputError, first_few
from vrambench.files.schema import read_json
from vrambench.release.archive import SUFFIX, Reader, unpacked_limit
from vrambench.release.checks import CheckedRelease, ReleaseCheck, differences, judged, skipped
from vrambench.release.counts import release_counts
from vrambench.release.manifest import RELEASE, FileHash, stays_inside
from vrambench.release.scores import FIXED_RULES, SCORE_KEYS, baseline_scores, label_checks

_BUNDLED = "submission-20260915-6a7606f"  # the release that the bundled tables were converted from
_SUMMARY_KEYS = {  # those of summary.json, and what release.json calls them
    "eligible_processes": "curated_eligible_processes",
    "recorded_attempts": "curated_recorded_attempts",
    "distinct_target_configurations": "distinct_benchmark_target_configurations",
    "queries": "benchmark_queries",
    "tasks": "benchmark_tasks",
}


@dataclass(frozen=True, slots=True)
class StatedArchive:
    """What a manifest does not state is `None`."""

    path: PurePosixPath
    sha256: str | None
    size_bytes: int | None
    members: int | None


def stated_archives(document: dict[str, Any]) -> list[StatedArchive]:
    """The study has manifests with one `archive`, and with several `archives`, listed or by name."""
    several = document.get("archives") or []
    entries = [*several.items()] if isinstance(several, dict) else [("", entry) for entry in several]
    if document.get("archive"):
        entries.append(("", {"members": document.get("archive_members"), **document["archive"]}))
    archives = [_stated(key, entry) for key, entry in entries]
    return list({archive.path: archive for archive in archives}.values())


def _stated(key: str, entry: Any) -> StatedArchive:
    entry = {"path": entry} if isinstance(entry, str) else entry

    def first(kind: type, *names: str) -> Any:
        found = [entry.get(name) for name in names] if isinstance(entry, dict) else []
        return next((value for value in found if type(value) is kind), None)

    path = first(str, "path", "file", "filename", "name") or key
    if not stays_inside(path):
        raise InputError(f"{RELEASE} names the archive {path!r:.200}, which is no path inside its folder.")
    size, members = first(int, "size_bytes", "bytes", "size"), first(int, "archive_members", "members")
    return StatedArchive(PurePosixPath(path), first(str, "sha256"), size, members)


def verify_original(path: Path) -> CheckedRelease:
    """`path` is the `release.json`, its folder, the folder of the tables, or the one above either."""
    folder = path.parent if path.is_file() else path
    near = [folder, folder / BENCHMARK, folder / "published"]
    named = [path] if path.is_file() else []
    file = next((each for each in (*named, *(one / RELEASE for one in near)) if each.is_file()), None)
    if file and file.parent == folder:
        near.append(folder.resolve().parent / BENCHMARK)
    tables = next((one for one in near if (one / "configurations.csv").is_file()), None)
    if file is None and tables is None:
        raise InputError(
            f"{path} is not a release: it has neither a {RELEASE} nor the published configurations.csv. "
            "With no folder, the bundled release is verified."
        )
    document, checks = {}, []
    step = RELEASE
    try:
        if file is None:
            checks.append(skipped(RELEASE, "there is none here, nor the archive that it names"))
        else:
            document = read_json(file, "original_release")
            checks.append(ReleaseCheck(RELEASE, "passed", "it fits the schema of the original study's"))
            step = "archive"
            checks += _archive_checks(document, file)
        step = "tables"
        for check in _table_checks(document, file, tables):
            checks.append(check)
    except (InputError, OSError) as error:
        checks.append(ReleaseCheck(step, "failed", str(error)))
    return CheckedRelease(str(path), "published", document.get("release"), tuple(checks))


def _archive_checks(document: dict[str, Any], file: Path) -> Iterator[ReleaseCheck]:
    archives, held = stated_archives(document), set[str]()
    checks = [
        _archive_check("archive" if len(archives) == 1 else f"archive {number}", stated, file, held)
        for number, stated in enumerate(archives, 1)
    ]
    yield from checks
    hashes = {key: value for key, value in document.items() if key.endswith("_sha256")}
    name, statuses = "protocol and seal hashes", {check.status for check in checks}
    if "passed" not in statuses:
        if hashes and "failed" not in statuses:
            yield skipped(name, f"they need the archive: {', '.join(hashes)}")
        return
    if found := [key for key, value in hashes.items() if value in held]:
        yield ReleaseCheck(name, "passed", f"the archive has the files of {', '.join(found)}")
    if others := [key for key in hashes if key not in found]:
        yield skipped("other hashes", f"they are of no file in the archive: {', '.join(others)}")


def _archive_check(label: str, stated: StatedArchive, file: Path, held: set[str]) -> ReleaseCheck:
    """The hashes of its members are added to `held`."""
    name = stated.path
    places = (file.parent / name, file.parent / name.name, file.resolve().parent.parent / name)
    archive = next((place for place in places if place.is_file()), None)
    if archive is None:
        size = f" ({stated.size_bytes / 1e6:,.0f} MB)" if stated.size_bytes else ""
        absent = f"the archive {name.name}{size} is not here"
        return skipped(label, f"{absent}, so not checked: its SHA-256, size and members")
    if stated.sha256 is None:
        return skipped(label, f"{RELEASE} states no SHA-256 for {name.name}")
    entry = FileHash.of(archive)
    if entry.sha256 != stated.sha256.lower() or stated.size_bytes not in (None, entry.size_bytes):
        return ReleaseCheck(label, "failed", f"{archive} does not match its SHA-256 and size in {RELEASE}")
    members = []
    if name.name.endswith(SUFFIX):
        with archive.open("rb") as stream:
            reader = Reader(stream, unpacked_limit(entry.size_bytes))
            members = [(each.isdir(), each.isreg() and reader.content(each)) for each in reader.headers()]
    held.update(member.sha256 for _, member in members if member)
    if stated.members is None or not members:
        return ReleaseCheck(label, "passed", f"{name.name} has the SHA-256 that is stated")
    # Whether the study counted folders as members is not documented.
    counts = (len(members), sum(not is_folder for is_folder, _ in members))
    problems = [f"it has {counts[0]:,} members, not {stated.members:,}"] * (stated.members not in counts)
    return judged(label, problems, "its SHA-256, size and number of members are as stated")


def _table_checks(document: dict[str, Any], file: Path | None, tables: Path | None) -> Iterator[ReleaseCheck]:
    if tables is None and document.get("release") != _BUNDLED:
        yield skipped("counts, labels and scores", "the tables are not beside it")
        return
    if tables is None:
        yield skipped("file hashes", "its tables are not beside it; the bundled copy stands in")
    elif published := Published.find(tables):
        hashed = list(_hash_checks(published))
        yield from hashed
        if any(check.status == "failed" for check in hashed):
            return
    dataset, suite = open_suite(tables)
    yield from _count_checks(document, tables, dataset, suite)
    yield from label_checks(dataset)
    yield _score_check(file, dataset, suite)


def _hash_checks(published: Published) -> Iterator[ReleaseCheck]:
    manifest = published.manifest
    paths = {name: manifest.path.parent / name for name in manifest.hashes}
    here = {name: path for name, path in paths.items() if path.is_file()}
    problems = (
        f"{name} does not match its SHA-256"
        for name, path in here.items()
        if FileHash.of(path).sha256 != manifest.hashes[name]
    )
    yield judged("file hashes", problems, f"{len(here)} files match {manifest.path.name}")
    if absent := [name for name in paths if name not in here]:
        yield skipped("absent files", f"the manifest also lists {first_few(absent)}")
    if unlisted := [f"{name}/" for name in ("extracts", "panels") if (published.root / name).is_dir()]:
        yield skipped("unlisted files", f"no manifest has hashes for {' and '.join(unlisted)}")


def _count_checks(
    document: dict[str, Any], tables: Path | None, dataset: Dataset, suite: Suite
) -> Iterator[ReleaseCheck]:
    computed = release_counts(dataset, suite)
    counts = {
        key: value
        for key, value in document.items()
        if type(value) is int or (key.endswith("_counts") and isinstance(value, dict))
    }
    stated = {key: value for key, value in counts.items() if key in computed}
    problems = list(differences(stated, computed))
    summed = {key: computed[name] for key, name in _SUMMARY_KEYS.items()}
    summed["configurations"] = sum(each.panel == BENCHMARK for each in dataset.configurations)
    read = read_json(tables / "summary.json") if tables and (tables / "summary.json").is_file() else {}
    summary = {key: read[key] for key in summed if isinstance(read, dict) and key in read}
    problems += differences(summary, summed, "summary.json")
    yield judged("counts", problems, f"{len(stated) + len(summary)} counts were computed again, and agree")
    if others := [key for key in counts if key not in computed and key != "archive_members"]:
        why = "they count files of the archive, or runs that these tables lack"
        yield skipped("other counts", f"{why}: {', '.join(others)}")


def _score_check(file: Path | None, dataset: Dataset, suite: Suite) -> ReleaseCheck:
    def scored(block: dict[str, Any]) -> dict[str, Any]:
        return {key: block[key] for key in SCORE_KEYS}

    name, computed, stated = "baseline scores", baseline_scores(dataset, suite), {}
    path = file and file.with_name("scores.json")
    if path is None or not path.is_file():
        overall = computed["source_label"]["overall"]
        right = f"source_label gets {overall['correct_three_state']} of {overall['queries']} right"
        return skipped(name, f"{right}; there is no scores.json to compare that with")
    try:
        published = read_json(path)["reference_scores"]
        for rule in FIXED_RULES:
            tracks = {track: scored(part) for track, part in published[rule]["per_track"].items()}
            stated[rule] = {"overall": scored(published[rule]["overall"]), "per_track": tracks}
    except (AttributeError, KeyError, TypeError) as error:
        return ReleaseCheck(name, "failed", f"{path} does not hold the reference scores ({error!r})")
    return judged(name, differences(stated, computed), f"{', '.join(FIXED_RULES)} score as stated")
