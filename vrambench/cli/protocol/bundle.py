"""`vrambench protocol bundle`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.protocol.options import StudyArgument, say


def command(
    folder: StudyArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Else the study's name, with .pyz.")
    ] = None,
    python: Annotated[str, typer.Option(metavar="X.Y", help="The offline machine's Python.")] = "3.12",
    as_json: JsonFlag = False,
) -> None:
    """Pack a sealed TRL study into one file that runs it, in slices, on a machine without a network."""
    from vrambench.study.layout import locate
    from vrambench.study.offline.bundle import build_bundle

    found = locate(folder)
    output = output or Path(f"{found.resolve().name}.pyz")
    built = build_bundle(found, output, python)
    if as_json:
        print_json(built)
        return
    say(
        f"Bundle: {output} ({built['size_mib']} MiB)",
        f"Seal:   {built['seal_sha256']}",
        f"Next, on the offline machine: python3 {shlex.quote(output.name)} --output results",
    )
