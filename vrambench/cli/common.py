"""What every command shares."""

import sys
from typing import Annotated

import typer

from vrambench.files.atomic import json_text

JsonFlag = Annotated[bool, typer.Option("--json", help="Write only JSON to standard output.")]


def print_json(value: object) -> None:
    """One JSON document on standard output."""
    sys.stdout.write(json_text(value))
