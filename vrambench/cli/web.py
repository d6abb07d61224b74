"""`vrambench web`."""

import signal
import sys
import webbrowser
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.errors import InputError


def command(
    port: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, max=65535, help="Else 8642, or a free one.", show_default=False),
    ] = None,
    no_open: Annotated[bool, typer.Option("--no-open", help="Do not open a browser.")] = False,
    export: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the page for a static host.", show_default=False)
    ] = None,
    pyodide: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Export this copy of Pyodide; else its CDN's.", show_default=False),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Open a page that shows what fits: paste a script or a log, and move its settings."""
    if export is None and pyodide is not None:
        raise InputError("--pyodide goes with --export; the served page uses this Python.")
    if export is not None and port is not None:
        raise InputError("--export writes files and serves nothing, so it takes no --port.")
    if export is None:
        _serve(port, no_open, as_json)
        return
    from vrambench.web import site

    files = site.export(export, pyodide)
    if as_json:
        print_json({"folder": str(export), "files": files})
    else:
        print(f"Wrote {len(files)} files to {export}. Any static host can serve them.")


def _serve(port: int | None, no_open: bool, as_json: bool) -> None:
    from vrambench.web.server import PageServer

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers' files are removed
    with suppress(KeyboardInterrupt), PageServer(port) as server:
        if as_json:
            print_json({"url": server.url})
        else:
            print(f"The page is at {server.url}. Ctrl-C stops it.")
        sys.stdout.flush()
        if not no_open:  # A browser in the terminal would not return.
            Thread(target=webbrowser.open, args=(server.url,), daemon=True).start()
        server.serve_forever()
