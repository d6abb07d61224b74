"""A release from the bundled data, or another release, and the studies and runs that are named."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from vrambench.bench.benchmark import open_suite
from vrambench.bench.field.tasks import records_at
from vrambench.dataset.credit import NOTICE
from vrambench.dataset.field import load_field
from vrambench.dataset.load import Source, locate
from vrambench.dataset.model import Dataset
from vrambench.dataset.write import dataset_files
from vrambench.errors import InputError, first_few
from vrambench.measure.store import StoredRun, load_run
from vrambench.release.archive import SUFFIX, Member, write_archive
from vrambench.release.card import card_text
from vrambench.release.contributions import (
    Contribution,
    Intake,
    from_release,
    from_run,
    from_study,
    from_table,
)
from vrambench.release.describe import NOTICE_FILE, About, Contents, release_files, task_files
from vrambench.release.field import field_files
from vrambench.release.folders import contents as files_in
from vrambench.release.folders import replacing_folder
from vrambench.release.manifest import CARD, RELEASE, FileHash, is_ours
from vrambench.release.merge import Merged, merged
from vrambench.release.opened import open_release
from vrambench.release.scores import label_checks
from vrambench.release.scrub import ScrubOptions
from vrambench.release.sources import ReleaseInputs, find_sources
from vrambench.study.layout import refuse_in_package
from vrambench.study.opening import open_study


@dataclass(frozen=True, slots=True)
class Recipe:
    """`data` is what the release starts from; by default the bundled one."""

    sources: tuple[str | PathLike[str], ...] = ()
    data: Source = None
    about: About = field(default_factory=About)
    scrubbing: ScrubOptions = field(default_factory=ScrubOptions)
    archive: bool = True
    card: bool = False


@dataclass(frozen=True, slots=True)
class Built:
    """`document` is its `release.json`; `notes` say what was left out."""

    document: dict[str, Any]
    added_runs: int
    duplicate_runs: int
    notes: tuple[str, ...]


def build_release(recipe: Recipe, output: Path) -> Built:
    """Write a release to a new folder, or in place of an earlier one. The same inputs give the same bytes."""
    sources, base = find_sources(recipe.sources), locate(recipe.data)
    if base.is_file():
        raise InputError(f"--data {base} must be a release's folder. Name a run table without --data.")
    _refuse_output(output, sources)
    dataset, suite = open_suite(recipe.data)
    with replacing_folder(output) as draft:
        intake = Intake(recipe.scrubbing, draft.scratch if recipe.archive else None)
        whole = merged(_contributions(_base(recipe, base, dataset, intake), sources, intake))
        about = replace(recipe.about, contributors=(*recipe.about.contributors, *whole.contributors))
        contents = Contents(whole.dataset, suite, about, tuple(each for each, _ in whole.studies.values()))
        for check in label_checks(contents.dataset):
            if check.status == "failed":
                raise InputError(f"the release would not verify: {check.detail}. Correct those runs.")
        document = _write(draft.folder, contents, whole, recipe)
    added = len(contents.dataset.runs) - len(dataset.runs)
    return Built(document, added, whole.duplicates, tuple(whole.notes))


def _base(recipe: Recipe, folder: Path, dataset: Dataset, intake: Intake) -> Contribution:
    if recipe.data is not None and (folder / RELEASE).is_file() and is_ours(folder / RELEASE):
        return from_release(folder, intake)
    return Contribution(folder, dataset.configurations)


def _contributions(base: Contribution, sources: ReleaseInputs, intake: Intake) -> Iterator[Contribution]:
    """In an order that follows from their content, and not from where they lie or how they were named."""
    yield base
    others = [path for real, path in sources.releases.items() if real != base.origin.resolve()]
    releases = [from_release(path, intake) for path in others]
    yield from sorted(releases, key=lambda each: FileHash.of(each.origin / RELEASE).sha256)
    studies = [from_study(open_study(path), intake) for path in sources.studies.values()]
    yield from sorted(studies, key=lambda each: [(one.place, one.ledger_sha256) for one in each.studies])
    yield from (from_run(stored, intake) for stored in _runs(sources.runs.values()))
    for path in sorted(sources.tables.values(), key=lambda path: FileHash.of(path).sha256):
        yield from_table(path, intake)


def _runs(folders: Iterable[Path]) -> list[StoredRun]:
    """A copy that was taken while a run was going on gives way to the finished one."""
    runs = sorted(map(load_run, folders), key=lambda stored: stored.record.run_id)
    ended = {stored.record.run_id for stored in runs if stored.record.ended_at}
    return [stored for stored in runs if stored.record.ended_at or stored.record.run_id not in ended]


def _write(folder: Path, contents: Contents, whole: Merged, recipe: Recipe) -> dict[str, Any]:
    files = dataset_files(contents.dataset) | task_files(contents.suite) | {NOTICE_FILE: NOTICE.encode()}
    records = records_at(recipe.data) or load_field()
    files |= field_files(records)
    if recipe.card:
        files[CARD] = card_text(contents, len(records)).encode()
    unnamed = folder / SUFFIX
    if recipe.archive:
        members = {name: Member(data) for name, data in files.items()} | whole.members
        entries, archive = write_archive(unnamed, members)
    else:
        entries, archive = {name: FileHash.of(data) for name, data in files.items()}, None
    described, document = release_files(contents, entries, archive)
    if archive:
        unnamed.rename(folder / document["archive"]["path"])
    for name, data in (files | described).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    return document


def _refuse_output(output: Path, sources: ReleaseInputs) -> None:
    """The whole folder is replaced, so it must hold nothing but an earlier release."""
    refuse_in_package(output)
    if output.resolve() == locate(None):
        raise InputError(
            f"{output} is the bundled release, which `release import` makes. Name another folder."
        )
    for real, path in (sources.studies | sources.runs).items():
        if output.resolve().is_relative_to(real):
            raise InputError(f"{output} is inside {path}, which is being released. Name another folder.")
    if not output.is_dir() or not (files := files_in(output)):
        return
    with suppress(InputError):
        files = [name for name in open_release(output).strangers() if Path(name).name != ".DS_Store"]
    if files:
        raise InputError(
            f"{output} holds files that are not an intact release's, and they would be lost: "
            f"{first_few(files, 3)}. Name a new or an empty folder."
        )
