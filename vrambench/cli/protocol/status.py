"""`vrambench protocol status`."""

from typing import Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.protocol.options import StudyArgument


def command(
    folder: StudyArgument,
    slots: Annotated[bool, typer.Option("--slots", help="A line for each slot.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what has run, what is left, and what that will take."""
    from vrambench.report.study import print_status
    from vrambench.study.layout import locate
    from vrambench.study.opening import read_study
    from vrambench.study.status import status_of
    from vrambench.study.verifying import check_study

    status = status_of(read_study(check_study(locate(folder)).without_results()))
    if as_json:
        print_json(status)
    else:
        print_status(status, by_slot=slots)
