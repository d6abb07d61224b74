"""The options that say how a job is forecast."""

from typing import Annotated

import typer

LengthsOption = Annotated[
    str | None,
    typer.Option(
        "--lengths",
        metavar="FILE",
        help="Real lengths, from a trainer_state.json, a verl log or the training Parquet file.",
        show_default=False,
    ),
]
WorstCaseFlag = Annotated[
    bool, typer.Option("--worst-case", help="Let every sequence reach the length caps.")
]
AllowUnmodelled = Annotated[
    bool,
    typer.Option("--allow-unmodelled", help="Call a job safe although some of its memory is not counted."),
]
ProfileOption = Annotated[
    str | None,
    typer.Option(
        "--profile",
        metavar="NAME",
        help="A profile from `calibrate`, or 'shipped' for none; else the one named 'default', if any.",
        show_default=False,
    ),
]
VerboseFlag = Annotated[bool, typer.Option("--verbose", "-v", help="Show every assumption and detail.")]
