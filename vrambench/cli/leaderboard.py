"""`vrambench leaderboard`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vrambench.cli.benchmark import (
    DataOption,
    MarginOption,
    TrackOption,
    output_option,
    refuse_overwrite,
    store_or_check,
)
from vrambench.cli.common import JsonFlag, print_json
from vrambench.errors import InputError
from vrambench.files.atomic import write_json
from vrambench.files.locations import bundled

if TYPE_CHECKING:
    from vrambench.bench.leaderboard import Entrant
    from vrambench.bench.running import AnyBenchmark


def command(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", help="Predictions to rank, on each track that they cover."),
    ] = None,
    rules: Annotated[
        list[str] | None,
        typer.Option("--rule", metavar="NAME", help="Run and rank your estimator, as package.module:Class."),
    ] = None,
    track: TrackOption = "every",
    data: DataOption = None,
    margin: MarginOption = None,
    recompute: Annotated[
        bool,
        typer.Option("--recompute", help="Run the reference rules instead of reading their predictions."),
    ] = False,
    output: Annotated[Path | None, output_option("Write the leaderboard as JSON.")] = None,
    output_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Recompute the reference predictions, scores and ranks, into DIR."),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Recompute; exit 1 unless the bundled results, or DIR's, agree.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Rank the reference rules, published estimators and your own, fewest approved failures first."""
    from vrambench.bench import baselines
    from vrambench.bench.leaderboard import Entrant, entrants_by_benchmark, rank
    from vrambench.bench.predictions import Submission, read_predictions
    from vrambench.bench.running import run_rule
    from vrambench.report.scores import print_leaderboard

    if check or output_dir:
        if files or rules or output:
            raise InputError(
                "--check and --output-dir are for the reference rules; give them nothing else to rank."
            )
        stored: dict[str, str] = {}
        for benchmark in baselines.benchmarks_for(data, track, margin):
            stored |= baselines.baseline_files(_computed(benchmark), benchmark)
        store_or_check(
            stored, output_dir or bundled("baselines"), "leaderboard", check=check, as_json=as_json
        )
        return
    refuse_overwrite(output, *files or ())
    benchmarks = baselines.benchmarks_for(data, track, margin)
    entrants = [Entrant(read_predictions(file), "file") for file in files or ()]
    entrants += [
        Entrant(Submission(rule, tuple(run_rule(rule, benchmarks[0]))), "plugin") for rule in rules or ()
    ]
    boards = []
    for benchmark, own in entrants_by_benchmark(entrants, benchmarks):
        references = None if recompute else baselines.references(benchmark, data)
        boards.append(rank(own + (references or _computed(benchmark)), benchmark))
    board = boards[0] | {"tracks": {name: rows for each in boards for name, rows in each["tracks"].items()}}
    if output is not None:
        write_json(output, board)
    if as_json:
        print_json(board)
    else:
        print_leaderboard(board)


def _computed(benchmark: "AnyBenchmark") -> list["Entrant"]:
    from vrambench.bench.baselines import computed
    from vrambench.report.console import console

    with console(stderr=True).status("Fitting the reference rules to each task"):
        return computed(benchmark)
