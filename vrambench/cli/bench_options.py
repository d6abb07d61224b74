"""The options that the benchmark's commands share."""

from pathlib import Path
from typing import Annotated

import typer

from vrambench.bench.tasks import HARDER_TRACKS, PUBLISHED_TRACKS
from vrambench.errors import InputError

TrackOption = Annotated[
    str,
    typer.Option(
        "--track",
        metavar="NAME",
        help=f"'all' is the 400 published queries: {', '.join(PUBLISHED_TRACKS)}. "
        f"The harder tracks are {', '.join(HARDER_TRACKS)}. 'every' is all nine.",
    ),
]
DataOption = Annotated[
    str | None,
    typer.Option(
        "--data",
        metavar="DIR",
        help="A release or the published RLVRAMBench folder, in place of the bundled one.",
    ),
]
MarginOption = Annotated[
    int | None,
    typer.Option(
        "--margin", metavar="MIB", help="Relabel from the run peaks with this margin below capacity."
    ),
]


def output_option(text: str) -> typer.models.OptionInfo:
    """`--output FILE`, with its help."""
    option: typer.models.OptionInfo = typer.Option("--output", "-o", metavar="FILE", help=text)
    return option


def refuse_overwrite(output: Path | None, *inputs: str | None) -> None:
    """Stop before a result takes the place of the file that it was computed from."""
    for name in inputs:
        if output and name and output.is_file() and Path(name).is_file() and output.samefile(name):
            raise InputError(f"{output} is one of the inputs and would be overwritten. Name another output.")
