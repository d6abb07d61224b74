"""`vrambench release import`."""

from pathlib import Path
from typing import Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json


def command(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The published benchmark/ folder, or the one above it.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Where to write the release.")
    ] = Path("rlvrambench-release"),
    tasks: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write the tasks; by default, in the release.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check the published RLVRAMBench tables and convert them to a release, for use with --data."""
    from vrambench.bench.importing import import_published
    from vrambench.release.describe import Contents, describe_import

    imported = import_published(folder, output, tasks)
    dataset = imported.dataset
    describe_import(output, Contents(dataset, imported.suite), tasks)
    counts = {
        "configurations": len(dataset.configurations),
        "labelled_configurations": len(dataset.labelled),
        "runs": len(dataset.runs),
        "stage_peaks": sum(len(run.stage_peaks_mib) + len(run.other_peaks_mib) for run in dataset.runs),
        "tasks": len(imported.suite.tasks),
        "queries": sum(len(task.queries) for task in imported.suite.tasks),
        "confirmed_labels": imported.confirmed_labels,
        "unconfirmed_labels": imported.unconfirmed_labels,
    }
    if as_json:
        print_json({"output": str(output), **counts})
        return
    print(
        "Wrote {runs:,} runs of {configurations:,} configurations ({labelled_configurations:,} labelled) and "
        "{tasks:,} tasks to {output}.".format(output=output, **counts)
    )
    if imported.confirmed_labels:
        print(f"{imported.confirmed_labels} published labels were recomputed from their runs, and agree.")
    if imported.unconfirmed_labels:
        print(f"{imported.unconfirmed_labels} labels are taken as published: no runs.csv has their runs.")
