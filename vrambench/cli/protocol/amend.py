"""`vrambench protocol amend`."""

from typing import Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.protocol.options import StudyArgument, pairs, say


def command(
    folder: StudyArgument,
    reason: Annotated[str, typer.Option(help="Why. It stays in the ledger and the results.")],
    changes: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...", help="Such as stopping.timeout_s=7200 or replacing.per_slot=2."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Change a sealed study's rules for stopping and replacing, or put a note on record. Predictions stay."""
    from vrambench.report.study import amendment_line
    from vrambench.study.amending import amend_study
    from vrambench.study.collecting import amendment_row
    from vrambench.study.layout import own_study

    row = amendment_row(amend_study(own_study(folder), reason, pairs("the change", changes)))
    if as_json:
        print_json(row)
    else:
        say(amendment_line(row), f"Ledger: {row['sha256']}")
