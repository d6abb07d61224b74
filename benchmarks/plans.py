"""The answers that docs/planning.md shows. Run as `python -m benchmarks.plans` to write them anew."""

import io
import os
import re
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from benchmarks.markdown import with_blocks
from vrambench.cli.main import main
from vrambench.files.atomic import write_text

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/planning.md"
QUESTIONS = {
    "cheapest": "qwen3_8b.sh --gpu H100 --objective cost --price H100=2.5 --price A100-80GB=1.5",
    "fastest": "qwen3_30b_a3b.sh --gpu H100 --objective time",
    "nodes": "dapo_32b.sh --gpu H100 --objective cost",
    "longest": "qwen3_8b.sh --gpu H100 --maximize data.max_response_length",
}
_PINNED = ("--profile", "shipped", "--verl-version", "0.9.1")


def answer(arguments: str) -> str:
    """The command and its output, up to the assumptions."""
    command, shown = f"plan examples/{arguments}", io.StringIO()
    with chdir(ROOT), patch.dict(os.environ, COLUMNS="100", NO_COLOR="1"), redirect_stdout(shown):
        if main([*command.split(), *_PINNED]):
            raise SystemExit(f"`vrambench {command}` failed.")
    text = re.split(r"\n\n(?:Assumptions|verl \d)", shown.getvalue())[0]
    return f"```console\n$ vrambench {command}\n{re.sub(r'(?m) +$', '', text)}\n```"


def blocks() -> dict[str, str]:
    return {name: answer(arguments) for name, arguments in QUESTIONS.items()}


if __name__ == "__main__":
    write_text(PAGE, with_blocks(PAGE.read_text(encoding="utf-8"), blocks()))
