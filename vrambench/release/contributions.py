"""Each kind of source as rows for the tables and files for the archive, with the names removed."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from vrambench.dataset.model import Configuration, assemble, short_id
from vrambench.dataset.outcomes import read_panel
from vrambench.dataset.stored import read_stored
from vrambench.errors import InputError, first_few
from vrambench.frameworks.launching.variables import STORED_VARIABLES
from vrambench.measure.secrets import HIDDEN, LogFilter
from vrambench.measure.store import StoredRun
from vrambench.release.archive import Member
from vrambench.release.counts import CONTRIBUTED
from vrambench.release.evidence import is_binary, names_in_files, run_files, scrubbed_files
from vrambench.release.manifest import EVIDENCE, RELEASE, RUNS
from vrambench.release.names import Names, names_in_document
from vrambench.release.opened import open_release
from vrambench.release.scrub import Scrubber, ScrubOptions
from vrambench.release.studies import StudyFigures, figures_of, studies_in, vouched_files
from vrambench.release.verify import verify_release
from vrambench.spec import Run, codec
from vrambench.study.design import Protocol, read_protocol
from vrambench.study.layout import HEAD, LEDGER, PROTOCOL, SEAL, TIMESTAMPS
from vrambench.study.ledger import open_launches
from vrambench.study.opening import Study

T = TypeVar("T")


@dataclass(frozen=True)
class Contribution:
    """`evidence` has each folder's files, by the folder's place in the archive."""

    origin: Path
    configurations: tuple[Configuration, ...] = ()
    evidence: dict[str, dict[str, Member]] = field(default_factory=dict)
    studies: tuple[StudyFigures, ...] = ()
    contributors: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Intake:
    """Without `scratch`, in which scrubbed copies wait to be archived, no evidence is taken."""

    scrubbing: ScrubOptions
    scratch: Path | None

    def folder_for(self, origin: Path) -> Path | None:
        """A folder of its own for one source's copies."""
        return self.scratch and self.scratch / short_id("from", bytes(origin.resolve()))


def from_run(stored: StoredRun, intake: Intake) -> Contribution:
    """A run's folder. Only a finished job on a GPU is data."""
    folder, run = stored.folder, stored.run
    if stored.running or stored.record.rehearsal or run is None or run.job.device.vendor == "cpu":
        why = "is still running" if stored.running else "is a CPU rehearsal" if run else "ran a plain command"
        return Contribution(folder, notes=(f"{folder} {why}, and was left out.",))
    files = run_files(folder)
    scrubber = Scrubber(names_in_files(folder, files), intake.scrubbing)
    scrubber.require_clean(run.run_id, str(folder))
    run = _scrubbed(run, scrubber, folder)
    scratch = intake.folder_for(folder)
    evidence = {f"{RUNS}{run.run_id}/": scrubbed_files(folder, files, scrubber, scratch)} if scratch else {}
    return Contribution(
        folder, assemble([_as_contributed(run, _outside(run.study))]).configurations, evidence
    )


def from_study(study: Study, intake: Intake) -> Contribution:
    """A verified study: its last attempts, and every file that its seal or ledger vouches for."""
    folder, seal, entries = study.folder, study.seal, study.verification.entries
    if seal is None:
        why = "its runs are the original study's" if study.protocol.imported else "it is not sealed"
        return Contribution(folder, notes=(f"{folder} was left out: {why}.",))
    if awaited := open_launches(entries):
        raise InputError(
            f"{folder} has runs whose end is not on record: {first_few(awaited)}. "
            f"Wait for them, or finish with: vrambench protocol run {folder}"
        )
    files = [SEAL, HEAD, *[LEDGER] * bool(entries), *vouched_files(seal, entries)]
    signed = [name for name in files if name.startswith(f"{TIMESTAMPS}/")]  # by the authority, so left whole
    withheld = [name for name in files if name not in signed and is_binary(folder / name)]
    texts = sorted({*files} - {*signed, *withheld})
    scrubber = Scrubber(names_in_files(folder, texts), intake.scrubbing, _secrets_of(study.protocol))
    figures = figures_of(study, withheld)
    for identifier in (*study.matrix.slot, *seal.predictors, *seal.files_sha256):
        scrubber.require_clean(identifier, str(folder))
    runs = [_as_contributed(_scrubbed(run, scrubber, folder), figures.label) for run in study.runs]
    evidence = {}
    if scratch := intake.folder_for(folder):
        members = {name: Member(folder / name) for name in signed}
        evidence[figures.place] = members | scrubbed_files(folder, texts, scrubber, scratch)
    notes = [f"{folder} is a CPU rehearsal, so none of its runs is in the tables."] * study.rehearsal
    notes += [
        f"{folder / name} was left out: a binary file cannot be searched for names." for name in withheld
    ]
    rows = () if study.rehearsal else assemble(runs).configurations
    return Contribution(folder, rows, evidence, (figures,), notes=tuple(notes))


def _private_variables(design: Protocol) -> dict[str, str]:
    """Those that an earlier version left in a design. Two jobs may give one name two values."""
    return {
        f"{index}_{name}": value
        for index, named in enumerate(design.jobs)
        for name, value in (named.variables or {}).items()
        if name not in STORED_VARIABLES and value != HIDDEN
    }


def _secrets_of(design: Protocol) -> LogFilter:
    command = [word for named in design.jobs for word in named.command]
    public = f"{design.name} {[(named.name, named.job) for named in design.jobs]}"
    return LogFilter(_private_variables(design), command, public)


def _without_variables(folder: Path, members: dict[str, Member], intake: Intake) -> dict[str, Member]:
    """The files of a study in an earlier release, which may hold the values of all its variables."""
    design = read_protocol(folder / PROTOCOL)
    if not _private_variables(design) or not (scratch := intake.folder_for(folder)):
        return members
    texts = sorted(name for name in members if not name.startswith(f"{TIMESTAMPS}/"))
    clean = scrubbed_files(folder, texts, Scrubber(Names(), intake.scrubbing, _secrets_of(design)), scratch)
    return members | {
        name: replace(member, original_sha256=members[name].original_sha256 or member.original_sha256)
        for name, member in clean.items()
    }


def from_table(path: Path, intake: Intake) -> Contribution:
    """A run table, which has no evidence."""
    read = read_panel(path).configurations
    rows = [codec.encode(replace(each, panel="", runs=())) for each in read]
    rows += [{"id": run.run_id, **run.details} for each in read for run in each.runs]
    scrubber = Scrubber(names_in_document(rows), intake.scrubbing)
    configurations: list[Configuration] = []
    for each in read:
        # A table without a study column is named after its file, and a file's name is not an input.
        named = replace(each, study="" if each.study == each.panel == path.stem else each.study, panel="")
        clean = _scrubbed(replace(named, runs=()), scrubber, path)
        runs = (_scrubbed(replace(run, study="", panel=""), scrubber, path) for run in each.runs)
        (made,) = assemble([_as_contributed(run, _outside(clean.study)) for run in runs]).configurations
        configurations.append(
            replace(made, level=clean.level, assumed=clean.assumed, settings=clean.settings)
        )
    return Contribution(path, tuple(configurations))


def from_release(folder: Path, intake: Intake) -> Contribution:
    """An earlier release, whose names were removed when it was built."""
    verification = verify_release(folder)
    if not verification.passed:
        raise InputError(f"{folder} does not verify, so nothing is built on it. {verification.failures}.")
    release, notes = open_release(folder), []
    evidence: dict[str, dict[str, Member]] = {}
    names = [name for name in release.entries if name.startswith(EVIDENCE)]
    if names and (scratch := intake.folder_for(folder)):
        if release.archive and release.archive.is_file():
            release.read_archive(scratch.joinpath)
            for name in names:
                *place, file = name.split("/", 3)
                member = Member(scratch / name, release.entries[name].original_sha256)
                evidence.setdefault("/".join(place) + "/", {})[file] = member
            for top in [top for top in evidence if PROTOCOL in evidence[top]]:
                evidence[top] = _without_variables(scratch / top, evidence[top], intake)
        else:
            notes.append(
                f"{folder} lacks the archive that its {RELEASE} names, so only its tables were taken."
            )
    studies, contributors = studies_in(release.document), release.document["contributors"]
    rows = read_stored(folder).configurations
    return Contribution(folder, rows, evidence, tuple(studies), tuple(contributors), tuple(notes))


def _scrubbed(value: T, scrubber: Scrubber, origin: Path) -> T:
    return codec.decode(type(value), scrubber.document(codec.encode(value), str(origin)), str(origin))


def _outside(study: str) -> str:
    return study if study.startswith(CONTRIBUTED) else "-".join(filter(None, (CONTRIBUTED, study)))


def _as_contributed(run: Run, study: str) -> Run:
    """Its configuration is one of its own study's, whatever id it came with, so that no label is pooled."""
    key = short_id("cfg", CONTRIBUTED, study, run.condition, run.job.id)
    return replace(run, study=study, panel=CONTRIBUTED, configuration_id=key)
