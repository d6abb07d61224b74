"""A study's folder, verified and read."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from vrambench.bench.predictions import read_predictions
from vrambench.bench.predictor import Prediction
from vrambench.dataset.load import load_dataset
from vrambench.dataset.model import Configuration, Dataset
from vrambench.errors import InputError
from vrambench.files.schema import read_json
from vrambench.spec import Run
from vrambench.study.accounting import SlotResult, count, imported_slots, label_targets, measured_slots
from vrambench.study.design import Protocol, read_protocol
from vrambench.study.hashing import from_document
from vrambench.study.layout import MATRIX, PROTOCOL, Place, locate, predictions_file
from vrambench.study.ledger import amended
from vrambench.study.matrix import Matrix, expand
from vrambench.study.seal import Seal
from vrambench.study.verifying import CheckedStudy, check_study


@dataclass(frozen=True)
class Study:
    """`verification.kind` says whether it is sealed, unsealed or imported."""

    verification: CheckedStudy
    protocol: Protocol  # as amended
    matrix: Matrix
    slots: tuple[SlotResult, ...]
    predictions: dict[str, dict[str, Prediction]] = field(default_factory=dict)  # by predictor, then target

    @property
    def folder(self) -> Path:
        return self.verification.folder

    @property
    def seal(self) -> Seal | None:
        return self.verification.seal

    @property
    def rehearsal(self) -> bool:
        """Whether it ran on the CPU, so that none of its figures is GPU data. No study mixes the two."""
        return any(stored.record.rehearsal for result in self.slots for stored in result.attempts)

    @cached_property
    def runs(self) -> tuple[Run, ...]:
        """The last attempt of each slot, fit for `dataset.model.assemble`. A rehearsal's device is a `cpu`,
        and its `details["rehearsal"]` is set."""
        runs = [result.run for result in self.slots if result.run]
        kinds = defaultdict(set)
        for run in runs:
            kinds[run.configuration_id, run.condition].add(run.job.id)
        # Runs that were planned alike can differ as they ran; without an id, `assemble` keeps them apart.
        return tuple(
            run if len(kinds[run.configuration_id, run.condition]) == 1 else replace(run, configuration_id="")
            for run in runs
        )

    @cached_property
    def configurations(self) -> tuple[Configuration, ...]:
        """Each planned configuration, with its planned job, its runs and its label."""
        return label_targets(self.protocol.name, self.matrix, self.slots)

    @cached_property
    def counts(self) -> dict[str, int]:
        """The ten counts, under the names of the RLVRAMBench manifest."""
        return count(self.matrix, self.slots, self.configurations)

    @property
    def gpu_hours(self) -> float:
        """Of every attempt, replaced ones too."""
        return sum(result.gpu_seconds for result in self.slots) / 3600

    @property
    def execution_commits(self) -> dict[str, str]:
        """By slot, where the commit is known."""
        details = {result.slot.slot_id: result.run.details for result in self.slots if result.run}
        return {key: own["execution_commit"] for key, own in details.items() if "execution_commit" in own}


def open_study(place: Place, dataset: Dataset | None = None) -> Study:
    """The study in a folder, or the shipped one of that name. An altered study is an `InputError`.

    An imported design takes its runs from `dataset`, by default the bundled release.
    """
    return read_study(check_study(locate(place)), dataset)


def current_study(folder: Path) -> Study:
    """For commands that do not read `results.json`, whatever has become of it."""
    return read_study(check_study(folder).without_results())


def read_study(verification: CheckedStudy, dataset: Dataset | None = None) -> Study:
    """The study that was verified."""
    folder, seal, entries = verification.folder, verification.require_intact().seal, verification.entries
    protocol = amended(read_protocol(folder / PROTOCOL), entries)
    if seal is None:
        matrix = planned_matrix(folder, protocol)
        if protocol.imported:
            slots = tuple(imported_slots(protocol, matrix, dataset or load_dataset()))
        else:
            slots = tuple(map(SlotResult, matrix.slots))
        return Study(verification, protocol, matrix, slots)
    matrix = sealed_matrix(folder)
    predictions = {
        name: {each.query_id: each for each in read_predictions(folder / predictions_file(name)).predictions}
        for name in seal.predictors
    }
    return Study(verification, protocol, matrix, tuple(measured_slots(folder, matrix, entries)), predictions)


def planned_matrix(folder: Path, protocol: Protocol) -> Matrix:
    """The matrix that a design gives now."""
    try:
        return expand(protocol)
    except InputError as error:
        raise InputError(f"{folder / PROTOCOL}: {error}") from None


def sealed_matrix(folder: Path) -> Matrix:
    """The matrix as it was sealed, whatever the catalog says today."""
    return from_document(Matrix, read_json(folder / MATRIX), "matrix", str(folder / MATRIX))
