"""Contributions joined, each run and each study once."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from vrambench.dataset.model import Configuration, Dataset
from vrambench.errors import InputError
from vrambench.release.archive import Member
from vrambench.release.contributions import Contribution
from vrambench.release.manifest import RUNS, FileHash
from vrambench.release.studies import StudyFigures
from vrambench.spec import Run
from vrambench.study.layout import LEDGER


@dataclass
class Merged:
    """The first to bring a run decides how it is filed; a later copy must agree with it, and is dropped."""

    configurations: dict[str, Configuration] = field(default_factory=dict)
    evidence: dict[str, dict[str, Member]] = field(default_factory=dict)
    studies: dict[str, tuple[StudyFigures, Path]] = field(default_factory=dict)
    contributors: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    duplicates: int = 0
    _runs: dict[str, tuple[Run, Path]] = field(default_factory=dict)
    _added: dict[str, list[Run]] = field(default_factory=dict)

    @property
    def dataset(self) -> Dataset:
        """Configurations that gained runs are labelled anew."""
        joined = (
            each.with_runs([*each.runs, *self._added[key]]) if key in self._added else each
            for key, each in sorted(self.configurations.items())
        )
        return Dataset(tuple(joined))

    @property
    def members(self) -> dict[str, Member]:
        """The evidence, by its names in the archive."""
        return {place + name: each for place, files in self.evidence.items() for name, each in files.items()}

    def add(self, new: Contribution) -> None:
        """Take in what is not here yet."""
        for place, files in new.evidence.items():
            if place.startswith(RUNS):
                self._add_run_files(place, files, new.origin)
        for figures in new.studies:
            self._add_study(figures, new.evidence.get(figures.place), new.origin)
        for configuration in new.configurations:
            self._add_rows(configuration, new.origin)
        self.contributors.update(new.contributors)
        self.notes += new.notes

    def _add_rows(self, new: Configuration, origin: Path) -> None:
        fresh = [run for run in new.runs if self._is_fresh(run, origin)]
        known = self.configurations.get(new.id)
        if known is None and len(fresh) == len(new.runs):
            self.configurations[new.id] = new
        elif fresh:
            known = self.configurations.setdefault(new.id, replace(new, runs=(), recorded_attempts=0))
            if known.study != new.study or (known.job != new.job and known.job.id != new.job.id):
                raise InputError(f"{origin} has another job under the configuration id {new.id}.")
            self._added.setdefault(new.id, []).extend(replace(run, job=known.job) for run in fresh)

    def _is_fresh(self, run: Run, origin: Path) -> bool:
        if run.run_id not in self._runs:
            self._runs[run.run_id] = run, origin
            return True
        known, first = self._runs[run.run_id]
        if _outcome(known) != _outcome(run):
            raise _conflict(f"the run {run.run_id}, with another job or outcome", first, origin)
        self.duplicates += 1
        return False

    def _add_run_files(self, place: str, files: dict[str, Member], origin: Path) -> None:
        known = self._runs.get(place.removeprefix(RUNS).rstrip("/"))
        if place in self.evidence:
            old = self.evidence[place]
            if known and any(_original(old[name]) != _original(files[name]) for name in old.keys() & files):
                raise _conflict(f"the run {known[0].run_id}, with other files", known[1], origin)
            self.evidence[place] = files | old
        elif known is None or all(known[0].study != each.label for each, _ in self.studies.values()):
            self.evidence[place] = files

    def _add_study(self, new: StudyFigures, files: dict[str, Member] | None, origin: Path) -> None:
        """Of two copies of a study, the one that has gone further is kept."""
        known, first = self.studies.setdefault(new.place, (new, origin))
        old_files = self.evidence.get(new.place)
        if known.ledger_sha256 == new.ledger_sha256:
            files = old_files or files
        elif _goes_on(new, files, known):
            self.studies[new.place] = new, origin
        elif _goes_on(known, old_files, new):
            files = old_files
        else:
            raise _conflict(f"the study {new.name}, with ledgers that part ways", first, origin)
        self.evidence.pop(new.place, None)
        if files:
            self.evidence[new.place] = files


def _outcome(run: Run) -> tuple[object, ...]:
    return run.job.id, run.state, run.seed, run.observed_peak_mib, run.stage_peaks_mib


def _original(member: Member) -> str:
    return member.original_sha256 or FileHash.of(member.content).sha256


def _goes_on(later: StudyFigures, files: dict[str, Member] | None, earlier: StudyFigures) -> bool:
    """Whether one ledger holds the other's last hash. With no ledger at hand, the launches decide."""
    if files and LEDGER in files:
        content = files[LEDGER].content
        ledger = content if isinstance(content, bytes) else content.read_bytes()
        return earlier.ledger_sha256.encode() in ledger
    launched = "known_launched_processes"
    return not files and later.counts[launched] >= earlier.counts[launched]


def _conflict(what: str, first: Path, second: Path) -> InputError:
    return InputError(f"{first} and {second} both have {what}. Name only the one that is right.")


def merged(contributions: Iterable[Contribution]) -> Merged:
    """All of them, in the order given."""
    whole = Merged()
    for contribution in contributions:
        whole.add(contribution)
    return whole
