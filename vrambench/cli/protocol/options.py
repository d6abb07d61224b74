"""What the subcommands share."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from vrambench.errors import InputError
from vrambench.report.console import say

StudyArgument = Annotated[Path, typer.Argument(metavar="DIR", help="The study's folder.")]
DataOption = Annotated[
    str | None, typer.Option("--data", metavar="DIR", help="Measurements in the place of the bundled ones.")
]
CertificateOption = Annotated[
    Path | None,
    typer.Option("--ca", metavar="FILE", help="The timestamp authority's root certificate, as PEM."),
]


def pairs(flag: str, given: list[str] | None, *, bare: bool = False) -> list[tuple[str, str]]:
    """The names and values of an option written NAME=VALUE. With `bare`, the value may be left out."""
    split = [pair.partition("=") for pair in given or ()]
    for name, equals, value in split:
        if not name or not (bare or equals):
            raise InputError(f"{flag} {name}{equals}{value}: write it as NAME=VALUE.")
    return [(name, value) for name, _, value in split]


def next_step(subcommand: str, folder: Path, before: str = "") -> None:
    """The command to type next."""
    say(f"{before} Next: vrambench protocol {subcommand} {shlex.quote(str(folder))}".lstrip())
