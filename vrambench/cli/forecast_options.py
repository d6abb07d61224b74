"""The options that say how a job is forecast."""

import re
from typing import Annotated

import typer

from vrambench.errors import InputError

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
PriceOption = Annotated[
    list[str] | None,
    typer.Option(
        "--price",
        metavar="GPU=DOLLARS",
        help="Of one GPU for an hour; one for each card.",
        show_default=False,
    ),
]
StepsOption = Annotated[
    int | None,
    typer.Option(
        "--steps", metavar="N", help="The run's steps, for its cost; else the job's own.", show_default=False
    ),
]


def prices_of(arguments: list[str] | None) -> dict[str, float]:
    """By GPU name. One `--price` may hold several, between commas."""
    prices: dict[str, float] = {}
    for argument in arguments or ():
        for part in re.split(r",(?=[^,]*=)", argument):
            found = re.fullmatch(r"\s*([^=]+?)\s*=\s*\$?(\d{1,9}(?:\.\d*)?|\.\d+)\s*", part)
            if found is None:
                raise InputError(
                    f"--price takes a GPU and its dollars an hour, like H100=2.5, not {part!r:.60}."
                )
            if prices.setdefault(found[1], float(found[2])) != float(found[2]):
                raise InputError(f"{found[1]} has two prices. Give one.")
    return prices
