"""A released study, against its seal and its ledger.

Scrubbing changes files that those hashed. The manifest keeps each one's original hash, which must be the
one that the seal or the ledger states; all other files must still be as they were sealed or recorded.
"""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from vrambench.dataset.model import Dataset
from vrambench.errors import InputError, first_few
from vrambench.release.checks import Check, differences, judged
from vrambench.release.manifest import Entry, stays_inside
from vrambench.release.opened import Release
from vrambench.release.studies import StudyFigures, figures_of, studies_in, vouched_files
from vrambench.study.layout import HEAD, LEDGER, SEAL
from vrambench.study.ledger import attempts_in
from vrambench.study.opening import Study, read_study
from vrambench.study.verifying import check_study


def study_checks(release: Release, dataset: Dataset, unpacked: Path) -> Iterator[Check]:
    """For each contributed study. Its files are below `unpacked` if the archive was there."""
    for stated in studies_in(release.document):
        name = f"study {stated.name}"
        entries = {
            file.removeprefix(stated.place): entry
            for file, entry in release.entries.items()
            if file.startswith(stated.place)
        }
        if not entries:
            yield Check(name, "noted", "the release holds its rows and counts, and none of its files")
            continue
        if not stays_inside(stated.place.rstrip("/")) or not (unpacked / stated.place).is_dir():
            yield Check(name, "skipped", "its seal, ledger and counts need the archive")
            continue
        try:
            yield from _checks(name, stated, unpacked / stated.place, entries, dataset)
        except InputError as error:
            yield Check(name, "failed", str(error).replace(f"{unpacked}/", ""))


def _checks(
    name: str, stated: StudyFigures, folder: Path, entries: dict[str, Entry], dataset: Dataset
) -> Iterator[Check]:
    scrubbed = {file for file, entry in entries.items() if entry.original_sha256}
    if SEAL in scrubbed:
        yield Check(name, "noted", f"names were removed from {SEAL}, so only the original can be checked")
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
        problems += _figure_problems(stated, read_study(replace(verification, findings=())), dataset)
    yield judged(name, problems, "its seal, ledger, predictions, counts and rows agree")
    if scrubbed & {LEDGER, HEAD}:
        yield Check(f"{name}, chain", "noted", "names were removed from the ledger, which breaks its chain")
    if changed := sorted(excused - {LEDGER, HEAD}):
        why = "these were scrubbed or withheld, so their sealed hashes are the builder's word"
        yield Check(f"{name}, originals", "noted", f"{why}: {first_few(changed, 3)}")


def _figure_problems(stated: StudyFigures, study: Study, dataset: Dataset) -> list[str]:
    """A later version may read a log better, so the outcomes that the ledger recorded are accepted too."""
    recorded = {attempt.run_id: attempt.state for attempt in attempts_in(study.verification.entries)}
    slots = (
        replace(slot, run=slot.run and replace(slot.run, state=recorded[slot.run.run_id]))
        for slot in study.slots
    )
    readings = (study, replace(study, slots=tuple(slots)))
    return min((list(_disagreements(stated, reading, dataset)) for reading in readings), key=len)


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
