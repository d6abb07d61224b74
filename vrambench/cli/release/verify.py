"""`vrambench release verify`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json

if TYPE_CHECKING:
    from vrambench.release.checks import Check

_WORDS = {
    "passed": ("ok", "green"),
    "failed": ("FAILED", "bold red"),
    "skipped": ("not checked", "yellow"),
    "noted": ("note", "yellow"),
}
_SOURCE_HELP = (
    "A release, a pulled repository or the original study's release.json; by default, the bundled one."
)


def command(
    source: Annotated[
        str | None, typer.Argument(metavar="[DIR]", help=_SOURCE_HELP, show_default=False)
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail also if a check lacks a file, such as the archive.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check a release's schema, hashes and counts, and compute its labels and baseline scores again."""
    from vrambench.release.verify import verify_release
    from vrambench.report.console import printable

    verification = verify_release(source)
    skipped = len(verification.with_status("skipped"))
    passed = verification.passed and not (strict and skipped)
    if as_json:
        print_json(verification.to_dict() | {"status": "passed" if passed else "failed"})
    else:
        show_checks(verification.checks)
        unmade = f"; checks that could not be made: {skipped}" if skipped else ""
        verdict = "passed" if passed else "failed"
        print(printable(f"{verification.release or verification.place}: {verdict}{unmade}."))
    raise typer.Exit(0 if passed else 1)


def show_checks(checks: Iterable["Check"]) -> None:
    """One row for each check."""
    from rich.table import Table
    from rich.text import Text

    from vrambench.report.console import console, printable

    table = Table.grid(padding=(0, 2))
    for wraps in (False, False, True):
        table.add_column(no_wrap=not wraps, overflow="fold")
    for check in checks:
        table.add_row(Text(*_WORDS[check.status]), Text(printable(check.name)), Text(printable(check.detail)))
    console().print(table)
