"""The published study as a release of our own: tables, tasks, credit and licence."""

from dataclasses import dataclass
from pathlib import Path

from vrambench.bench.benchmark import open_suite
from vrambench.bench.replay.cases import gather_cases
from vrambench.bench.suite import Suite, suite_files
from vrambench.dataset.credit import NOTICE
from vrambench.dataset.load import locate
from vrambench.dataset.model import Dataset
from vrambench.dataset.published import Published, relabelled
from vrambench.dataset.write import dataset_files
from vrambench.errors import InputError
from vrambench.files.atomic import replacing


@dataclass(frozen=True)
class ImportedRelease:
    """`confirmed_labels` counts the published labels that were recomputed from their runs."""

    dataset: Dataset
    suite: Suite
    confirmed_labels: int
    unconfirmed_labels: int


def import_published(source: Path, output: Path, tasks: Path | None = None) -> ImportedRelease:
    """Check a published folder and write it to `output`, with the tasks in `output/tasks` unless named.

    Nothing is written until every file has been read and every label confirmed.
    """
    if Published.find(locate(source)) is None:
        raise InputError(
            f"{source} is not the published RLVRAMBench layout: it has no configurations.csv, and no "
            "benchmark/ with one. Give the folder that holds manifest.json, or the one above it."
        )
    dataset, suite = open_suite(source)
    dataset = relabelled(dataset)
    if suite.design:
        gather_cases(suite.design, dataset)
    files = {(tasks or output / "tasks") / name: data for name, data in suite_files(suite).items()}
    files[output / "NOTICE"] = NOTICE.encode()
    files |= {output / name: data for name, data in dataset_files(dataset).items()}
    for path, data in files.items():
        with replacing(path) as stream:
            stream.write(data)
    has_runs = [bool(each.runs) for each in dataset.labelled if each.published]
    return ImportedRelease(dataset, suite, has_runs.count(True), has_runs.count(False))
