"""`protocol verify`: the checks, the results computed again, and what all that does and does not prove."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vrambench.errors import InputError, first_few
from vrambench.files.schema import read_json
from vrambench.study.checks import Discrepancy, differences
from vrambench.study.checks.stamps import Stamped
from vrambench.study.collecting import evidence_sha256, results_of
from vrambench.study.layout import AFTER_SEALING, PROTOCOL, RESULTS, RUNS, SEAL, files_under
from vrambench.study.ledger import attempts_in, open_launches
from vrambench.study.opening import read_study
from vrambench.study.seal import NO_PROOF_OF_TIME, this_code
from vrambench.study.verifying import CheckedStudy, check_study

_TRUST = {
    "given": "the root certificate that you gave",
    "system": "this system's root certificates",
    "stored": "the root certificate stored in the study, which its author chose; give your own with --ca",
}


@dataclass(frozen=True, slots=True)
class Audit:
    """It passes if there are no findings. The notes are no faults."""

    verification: CheckedStudy
    findings: tuple[Discrepancy, ...]
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """The audit as JSON values."""
        seal, entries = self.verification.seal, self.verification.entries
        return {
            "ok": not self.findings,
            "kind": self.verification.kind,
            "seal_sha256": seal and seal.sha256,
            "ledger_sha256": entries[-1].sha256 if entries else None,
            "attempts": len(attempts_in(entries)),
            "amendments": sum(entry.amendment is not None for entry in entries),
            "timestamps": [asdict(stamp) for stamp in self.verification.stamps],
            "findings": [asdict(finding) for finding in self.findings],
            "notes": list(self.notes),
        }


def audit_study(folder: Path, roots: str | None = None, expected: str | None = None) -> Audit:
    """`expected` is a hash that the study's author published: the seal's, or a ledger entry's."""
    if expected is not None and not re.fullmatch(r"[0-9a-f]{64}", expected := expected.strip().lower()):
        raise InputError("--expect takes a SHA-256 hash, of 64 hexadecimal digits.")
    verification = check_study(folder, roots)
    findings = list(verification.findings)
    notes: list[str] = []
    if verification.kind == "unsealed":
        findings.append(
            Discrepancy("unsealed", SEAL, "The study is not sealed, so there is nothing to vouch for it.")
        )
    elif not findings:
        try:
            notes += _read_again(verification, findings)
        except InputError as error:
            findings.append(Discrepancy("unreadable", PROTOCOL, str(error)))
    hashes = {each.sha256 for each in (verification.seal, *verification.entries) if each}
    if expected and expected not in hashes:
        message = f"Neither the seal nor a ledger entry has the hash {expected}."
        findings.append(Discrepancy("unexpected_hash", SEAL, message))
    if verification.seal and not findings:
        notes += _limits(verification)
    return Audit(verification, tuple(findings), tuple(notes))


def _read_again(verification: CheckedStudy, findings: list[Discrepancy]) -> Iterator[str]:
    study = read_study(verification)
    if imported := study.protocol.imported:
        for row in results_of(study)["slots"]:
            messages = (
                f"{row['slot_id']} ran another job than the design's: {how}." for how in row["deviations"]
            )
            findings += (Discrepancy("edited_protocol", PROTOCOL, message) for message in messages)
        yield imported.credit
        yield f"Each of its {len(study.slots)} slots has its run in the release. There is no seal to check."
    collections = [entry.collection for entry in verification.entries if entry.collection]
    if not collections:
        return
    stored = read_json(verification.folder / RESULTS, "study_results")
    if stored.get("evidence_sha256") != evidence_sha256(verification.entries):
        yield f"{RESULTS} is older than the ledger's last entries. Collect again."
    elif not (changed := list(differences(stored, results_of(study)))):
        yield "The outcomes and scores were computed again from the raw evidence, and agree."
    elif collections[-1].code.implementation_sha256 == this_code().implementation_sha256:
        message = f"{RESULTS} does not follow from the evidence: {first_few(changed, 3)} when computed again."
        findings.append(Discrepancy("edited_results", RESULTS, message))
    else:
        yield f"{RESULTS} is of another vrambench version, and this one differs: {first_few(changed, 3)}."


def time_notes(stamps: tuple[Stamped, ...]) -> Iterator[str]:
    """What is known of when the seal was made."""
    if not stamps:
        yield NO_PROOF_OF_TIME
    for stamp in stamps:
        if stamp.time_utc is None:
            yield f"The timestamp of {stamp.authority} was not checked, because openssl is not installed."
            continue
        what = f"the seal and ledger entries 1 to {stamp.entries}" if stamp.entries else "the seal"
        yield f"{stamp.authority} saw {what} at {stamp.time_utc}. Checked offline with {_TRUST[stamp.trust]}."
    if stamps and not any(stamp.before_all_runs for stamp in stamps):
        yield "No timestamp is known to precede the runs, so none proves that the predictions came first."


def _limits(verification: CheckedStudy) -> Iterator[str]:
    yield from time_notes(verification.stamps)
    if awaited := open_launches(verification.entries):
        yield f"Launched, and not yet on record, so that no hash covers their files: {first_few(awaited)}."
    if lost := [e.no_run.slot_id for e in verification.entries if e.no_run and not e.no_run.refused]:
        yield f"Launched without leaving a run, which was lost or never began: {first_few(lost)}."
    own = (PROTOCOL, RUNS, *AFTER_SEALING)
    if others := [name for name in files_under(verification.folder) if name.split("/")[0] not in own]:
        yield f"Not part of the study, and not checked: {first_few(others)}."
