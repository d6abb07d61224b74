"""`vrambench inputs`."""

from pathlib import Path
from typing import Annotated

from vrambench.cli.bench_options import DataOption, MarginOption, TrackOption, output_option
from vrambench.cli.common import JsonFlag, print_json
from vrambench.files.atomic import write_json


def command(
    output: Annotated[Path | None, output_option("Where to write them; by default, standard output.")] = None,
    track: TrackOption = "all",
    data: DataOption = None,
    margin: MarginOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Export what an estimator may see: each task's measured sources, and its targets without outcomes."""
    from vrambench.bench.benchmark import export_inputs, open_benchmark

    tasks = export_inputs(open_benchmark(data, track, margin))
    if output is None:
        print_json(tasks)
        return
    write_json(output, tasks)
    queries = sum(len(task["targets"]) for task in tasks)
    if as_json:
        print_json({"output": str(output), "tasks": len(tasks), "queries": queries})
    else:
        print(f"Wrote {len(tasks)} tasks with {queries} queries to {output}.")
        print("Give your estimator one task at a time: the targets of one are the sources of another.")
