"""`vrambench replay`."""

from pathlib import Path
from typing import Annotated

from vrambench.cli.bench_options import DataOption, output_option
from vrambench.cli.common import JsonFlag, print_json
from vrambench.errors import InputError
from vrambench.files.atomic import json_text, write_text


def command(
    output: Annotated[
        Path | None, output_option("Write the full report as JSON, or its summary to a .csv file.")
    ] = None,
    data: DataOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Replay recorded runs: what does a rule approve after paying for 0 to 3 trial runs?"""
    from vrambench.bench.benchmark import open_suite
    from vrambench.bench.replay.cases import gather_cases
    from vrambench.bench.replay.scores import replay
    from vrambench.files.tables import csv_text
    from vrambench.report.replay import print_replay

    dataset, suite = open_suite(data)
    if suite.design is None or not suite.design.cases or not suite.design.budgets:
        raise InputError(
            f"{data} has no decision design (panels/decision_design.json). "
            "Leave out --data to use the bundled one."
        )
    report = replay(gather_cases(suite.design, dataset), suite.design.budgets)
    if output is not None:
        rows = report["summary"]
        write_text(output, csv_text(rows[0], rows) if output.suffix.lower() == ".csv" else json_text(report))
    if as_json:
        print_json(report)
    else:
        print_replay(report)
