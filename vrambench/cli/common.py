"""What every command shares."""

import json
import sys
from typing import Annotated

import typer

from vrambench.files.atomic import json_text
from vrambench.files.text import CONTROL

JsonFlag = Annotated[bool, typer.Option("--json", help="Write only JSON to standard output.")]


def print_json(value: object) -> None:
    """One JSON document on standard output."""
    text = json_text(value)
    if not text.isascii() and not (sys.stdout.encoding or "").lower().startswith("utf"):
        text = json.dumps(value, indent=2) + "\n"
    sys.stdout.write(CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text))
