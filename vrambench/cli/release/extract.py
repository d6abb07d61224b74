"""`vrambench release extract`."""

from pathlib import Path
from typing import Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json


def command(
    source: Annotated[
        str, typer.Argument(metavar="DIR", help="A release, or a repository pulled with --archive.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder.")],
    as_json: JsonFlag = False,
) -> None:
    """Unpack a release's archive, checking every file against the manifest."""
    from vrambench.release.opened import extract_release, open_release
    from vrambench.release.verify import release_place
    from vrambench.report.console import printable

    release = open_release(release_place(source))
    extract_release(release, output)
    files = release.document["archive_members"]
    if as_json:
        print_json({"output": str(output), "release": release.document["release"], "files": files})
    else:
        print(printable(f"Checked and unpacked {files:,} files to {output}."))
