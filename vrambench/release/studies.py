"""A released study: what `release.json` says of it, and whether that agrees with its seal and its ledger.

The keys are the original manifest's. Scrubbing changes files that were hashed. The manifest keeps each one's
original hash, which must be the one that the seal or the ledger states; all other files must be unchanged.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from vrambench.dataset.model import Dataset
from vrambench.errors import InputError, first_few
from vrambench.release.checks import ReleaseCheck, differences, judged, skipped
from vrambench.release.counts import PROSPECTIVE
from vrambench.release.manifest import RELEASE, STUDIES, FileHash, stays_inside
from vrambench.release.opened import Release
from vrambench.spec import codec
from vrambench.study.hashing import digest
from vrambench.study.layout import HEAD, LEDGER, RESULTS, SEAL
from vrambench.study.ledger import LedgerEntry, attempts_in
from vrambench.study.opening import Study, read_study
from vrambench.study.seal import Seal
from vrambench.study.verifying import check_study

_TAKEN = frozenset({*PROSPECTIVE, "decision", "benchmark"})


@dataclass(frozen=True, slots=True)
class StudyFigures:
    """In `release.json`, each field's key begins with the study's name. The hashes are as sealed."""

    name: str
    rehearsal: bool  # it ran on the CPU, and so has no rows in the tables
    counts: dict[str, int]
    gpu_hours: float
    protocol_sha256: str
    prediction_seal_sha256: str
    ledger_sha256: str  # of the last entry
    execution_commits: dict[str, str]
    execution_commits_sha256: str
    withheld_files: tuple[str, ...] = ()  # binary, so that they could not be searched for names

    @property
    def label(self) -> str:
        """Its `study` in the tables. Two studies may share a name, but not a seal."""
        return f"{self.name}-{self.prediction_seal_sha256[:12]}"

    @property
    def place(self) -> str:
        """Its folder in the archive."""
        return f"{STUDIES}{self.label}/"


def figures_of(study: Study, withheld: Iterable[str] = ()) -> StudyFigures:
    """Those of a sealed study."""
    seal, entries = study.verification.sealed(), study.verification.entries
    commits = dict(sorted(study.execution_commits.items()))
    return StudyFigures(
        name=study.protocol.name,
        rehearsal=study.rehearsal,
        counts=study.counts,
        gpu_hours=round(study.gpu_hours, 6),
        protocol_sha256=seal.protocol_sha256,
        prediction_seal_sha256=seal.sha256,
        ledger_sha256=entries[-1].sha256 if entries else seal.sha256,
        execution_commits=commits,
        execution_commits_sha256=digest(commits),
        withheld_files=tuple(sorted(withheld)),
    )


def vouched_files(seal: Seal, entries: Sequence[LedgerEntry]) -> dict[str, str]:
    """The SHA-256 of each file that the seal or the ledger names, by its path in the study."""
    files = dict(seal.files_sha256)
    for attempt in attempts_in(entries):
        files |= {f"{attempt.place}/{name}": sha256 for name, sha256 in attempt.files_sha256.items()}
    for entry in entries:
        files |= entry.stamp.files_sha256 if entry.stamp else {}
        files |= {RESULTS: entry.collection.results_sha256} if entry.collection else {}
    return files


def study_keys(studies: Sequence[StudyFigures]) -> dict[str, Any]:
    """`studies`, which lists the names, and keys such as `NAME_counts`."""

    def plain(text: str) -> str:
        return text.lower().replace("-", "_").replace(".", "_")

    uses = Counter([*_TAKEN, *(plain(each.name) for each in studies)])
    named = {plain(each.name if uses[plain(each.name)] == 1 else each.label): each for each in studies}
    own = {
        f"{name}_{key}": value for name in sorted(named) for key, value in codec.encode(named[name]).items()
    }
    return {"studies": sorted(named), **own}


def studies_in(document: Mapping[str, Any]) -> list[StudyFigures]:
    """The figures that `study_keys` wrote."""
    keys = [item.name for item in fields(StudyFigures)]
    return [
        codec.decode(StudyFigures, {key: document.get(f"{name}_{key}") for key in keys}, f"{RELEASE}: {name}")
        for name in document["studies"]
    ]


def study_checks(release: Release, dataset: Dataset, unpacked: Path) -> Iterator[ReleaseCheck]:
    """For each contributed study. Its files are below `unpacked` if the archive was there."""
    for stated in studies_in(release.document):
        name = f"study {stated.name}"
        entries = {
            file.removeprefix(stated.place): entry
            for file, entry in release.entries.items()
            if file.startswith(stated.place)
        }
        if not entries:
            yield ReleaseCheck(name, "noted", "the release holds its rows and counts, and none of its files")
            continue
        if not stays_inside(stated.place.rstrip("/")) or not (unpacked / stated.place).is_dir():
            yield skipped(name, "its seal, ledger and counts need the archive")
            continue
        try:
            yield from _checks(name, stated, unpacked / stated.place, entries, dataset)
        except InputError as error:
            yield ReleaseCheck(name, "failed", str(error).replace(f"{unpacked}/", ""))


def _checks(
    name: str, stated: StudyFigures, folder: Path, entries: dict[str, FileHash], dataset: Dataset
) -> Iterator[ReleaseCheck]:
    scrubbed = {file for file, entry in entries.items() if entry.original_sha256}
    if SEAL in scrubbed:
        yield ReleaseCheck(
            name, "noted", f"names were removed from {SEAL}, so only the original can be checked"
        )
        return
    verification = check_study(folder)
    excused = scrubbed.union(stated.withheld_files)
    problems = [found.message for found in verification.findings if found.file not in excused]
    vouched = vouched_files(verification.seal, verification.entries) if verification.seal else {}
    originals = {file: entry.original_sha256 or entry.sha256 for file, entry in entries.items()}
    problems += [
        f"{file} was not made from the file that was sealed or recorded"
        for file, sha256 in vouched.items()
        if originals.get(file) != sha256 and file not in stated.withheld_files
    ]
    if not problems:
        # A later version may read a log better, so the outcomes that the ledger recorded are accepted too.
        study = read_study(replace(verification, findings=()))
        slots = (
            replace(each, run=each.run and replace(each.run, state=each.recorded_state or each.state))
            for each in study.slots
        )
        readings = (study, replace(study, slots=tuple(slots)))
        problems = min((list(_disagreements(stated, reading, dataset)) for reading in readings), key=len)
    yield judged(name, problems, "its seal, ledger, predictions, counts and rows agree")
    if scrubbed & {LEDGER, HEAD}:
        yield ReleaseCheck(
            f"{name}, chain", "noted", "names were removed from the ledger, which breaks its chain"
        )
    if changed := sorted(excused - {LEDGER, HEAD}):
        why = "these were scrubbed or withheld, so their sealed hashes are the builder's word"
        yield ReleaseCheck(f"{name}, originals", "noted", f"{why}: {first_few(changed, 3)}")


def _disagreements(stated: StudyFigures, study: Study, dataset: Dataset) -> Iterator[str]:
    yield from differences(asdict(stated), asdict(figures_of(study, stated.withheld_files)))
    rows = {run.run_id: run for run in dataset.runs}
    for run in study.runs:
        row = rows.get(run.run_id)
        if stated.rehearsal and row:
            yield f"{run.run_id} is a CPU rehearsal, and is in the tables"
        elif not stated.rehearsal and row is None:
            yield f"{run.run_id} is not in the tables"
        elif row and (row.state, row.observed_peak_mib) != (run.state, run.observed_peak_mib):
            yield f"the row of {run.run_id} is not what its evidence gives"
