"""What `release.json` says of a sealed study, under the original manifest's names."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from vrambench.release.counts import PROSPECTIVE
from vrambench.release.document import RELEASE, canonical_sha256
from vrambench.release.manifest import STUDIES
from vrambench.spec import codec
from vrambench.study.layout import RESULTS
from vrambench.study.ledger import Entry, attempts_in
from vrambench.study.opening import Study
from vrambench.study.seal import Seal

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
        execution_commits_sha256=canonical_sha256(commits),
        withheld_files=tuple(sorted(withheld)),
    )


def vouched_files(seal: Seal, entries: Sequence[Entry]) -> dict[str, str]:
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
