"""`vrambench protocol import`."""

from pathlib import Path
from typing import Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.protocol.options import DataOption, say
from vrambench.errors import InputError


def command(
    output: Annotated[Path, typer.Argument(metavar="DIR", help="Each design gets a folder in it.")],
    data: DataOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Rebuild the RLVRAMBench decision, estimation and host-capacity designs from their runs."""
    from vrambench.bench.benchmark import open_suite
    from vrambench.study.importing import imported_designs, write_imported

    dataset, suite = open_suite(data)
    designs = imported_designs(dataset, suite.design)
    if not designs:
        raise InputError(f"{data} has no runs of these studies. Leave out --data to use the bundled ones.")
    written = [str(path) for path in write_imported(output, designs)]
    if as_json:
        print_json({"designs": written})
    else:
        say(*(f"Wrote {path}" for path in written))
