"""The commands' output that the README and docs/planning.md show, as a plain install prints it."""

import io
import os
import re
from contextlib import chdir, redirect_stdout
from importlib.metadata import PackageNotFoundError
from pathlib import Path
from unittest.mock import patch

from vrambench.cli.main import main

ROOT = Path(__file__).resolve().parents[1]
COMMANDS = {
    "forecast": "predict examples/train.sh --gpu H100",
    "cheapest": "plan examples/qwen3_8b.sh --gpu H100 --objective cost "
    "--price H100=2.5 --price A100-80GB=1.5",
    "fastest": "plan examples/qwen3_30b_a3b.sh --gpu H100 --objective time",
    "nodes": "plan examples/dapo_32b.sh --gpu H100 --objective cost",
    "longest": "plan examples/qwen3_8b.sh --gpu H100 --maximize data.max_response_length",
}


def answer(command: str) -> str:
    """The command and its output; a plan's only up to its assumptions."""
    with (
        chdir(ROOT),
        patch.dict(os.environ, COLUMNS="100", NO_COLOR="1"),
        patch("importlib.metadata.version", side_effect=PackageNotFoundError),
        redirect_stdout(io.StringIO()) as shown,
    ):
        if main([*command.split(), "--profile", "shipped"]):
            raise SystemExit(f"`vrambench {command}` failed.")
    text = shown.getvalue().rstrip()
    if command.startswith("plan"):
        text = re.split(r"\n\n(?:Assumptions|verl \d)", text)[0]
    return f"```console\n$ vrambench {command}\n{re.sub(r'(?m) +$', '', text)}\n```"


def blocks() -> dict[str, str]:
    return {name: answer(command) for name, command in COMMANDS.items()}
