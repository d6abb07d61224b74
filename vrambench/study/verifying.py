"""Whether a study is as it was sealed and recorded, and if not, exactly what changed."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from vrambench.errors import InputError
from vrambench.study.checks import Discrepancy, changed_files, read_signed
from vrambench.study.checks.chain import read_chain
from vrambench.study.checks.evidence import check_evidence, evidence_files
from vrambench.study.checks.sealed import check_sealed
from vrambench.study.checks.stamps import Stamped, check_stamps
from vrambench.study.design import read_protocol
from vrambench.study.layout import AFTER_SEALING, PROTOCOL, RESULTS, SEAL
from vrambench.study.ledger import Ledger, LedgerEntry
from vrambench.study.seal import Seal


@dataclass(frozen=True, slots=True)
class CheckedStudy:
    """A study without a seal has no findings: there is nothing that it could differ from."""

    folder: Path
    kind: Literal["sealed", "unsealed", "imported"]
    findings: tuple[Discrepancy, ...] = ()
    seal: Seal | None = None
    entries: tuple[LedgerEntry, ...] = ()
    stamps: tuple[Stamped, ...] = ()

    def require_intact(self) -> "CheckedStudy":
        """Refuse an altered study."""
        if not self.findings:
            return self
        listed = "".join(f"\n  {finding.message}" for finding in self.findings[:5])
        raise InputError(
            f"{self.folder} was altered after it was sealed:{listed}\n"
            f"  Restore it; `vrambench protocol verify {self.folder}` lists every change."
        )

    def without_results(self) -> "CheckedStudy":
        """For commands that do not read `results.json`, which `collect` can always write again."""
        return replace(self, findings=tuple(found for found in self.findings if found.file != RESULTS))

    def sealed(self) -> Seal:
        """The seal of a study that is intact; anything else is refused."""
        self.require_intact()
        if self.kind == "imported":
            raise InputError(imported_refusal(self.folder))
        if self.seal is None:
            raise InputError(f"{self.folder} is not sealed. First run: vrambench protocol seal {self.folder}")
        return self.seal

    def ledger(self) -> Ledger:
        """The ledger of a sealed study that is intact, to append to."""
        return Ledger(self.folder, self.sealed().sha256, self.entries)


def imported_refusal(folder: Path) -> str:
    """Why an imported study cannot be sealed or run."""
    return (
        f"{folder} is imported: others have run it, so it cannot be sealed, amended or run. "
        f"To repeat its design: vrambench protocol new DIR --from {folder}"
    )


def check_study(folder: Path, roots: str | None = None) -> CheckedStudy:
    """Every hash, link and timestamp. `roots` are PEM certificates to check the timestamps with."""
    if not any((folder / name).exists() for name in AFTER_SEALING):
        return CheckedStudy(folder, "imported" if read_protocol(folder / PROTOCOL).imported else "unsealed")
    try:
        seal = read_signed(Seal, folder, SEAL, "seal")
    except InputError as error:
        kind = "edited_seal" if (folder / SEAL).exists() else "missing_file"
        return CheckedStudy(folder, "sealed", (Discrepancy(kind, SEAL, str(error)),))
    files = evidence_files(folder)
    entries, broken = read_chain(folder, seal.sha256)
    findings = [*check_sealed(folder, seal), *broken]
    stamps: list[Stamped] = []
    # An entry that was edited would accuse files that were not.
    if not any(found.kind == "edited_ledger" for found in broken):
        stamps, unsound = check_stamps(folder, seal.sha256, entries, roots)
        findings += [*check_evidence(folder, seal, entries, files), *unsound]
        if collections := [entry.collection for entry in entries if entry.collection]:
            expected = {RESULTS: collections[-1].results_sha256}
            findings += changed_files(folder, expected, "edited_results", "it was collected")
        elif (folder / RESULTS).exists():
            findings.append(Discrepancy("added_file", RESULTS, f"{RESULTS} is not in the ledger."))
    return CheckedStudy(folder, "sealed", tuple(findings), seal, tuple(entries), tuple(stamps))
