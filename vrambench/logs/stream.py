"""The outputs of a notebook, as a log."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from vrambench.errors import InputError

MAX_BYTES = 100_000_000  # JSON has to be held whole
_FIRST_KEY = re.compile(rb'\s*\{\s*"(?:cells|metadata|nbformat|nbformat_minor)"\s*:')
_OWN_KEY = re.compile(rb'"(?:cells|nbformat)"\s*:')
# Trainer draws its progress as HTML, with the count on a line of its own.
_COUNT = re.compile(r"^ *\[ *\d+/\d+ .{0,80}\]$", re.MULTILINE)


def is_notebook(head: bytes) -> bool:
    """Whether a file that begins so is an .ipynb. Jupyter, Colab and Kaggle each order the keys their way."""
    return bool(_FIRST_KEY.match(head) and _OWN_KEY.search(head))


def notebook_outputs(pieces: Iterable[bytes], name: str) -> Iterator[str]:
    """The text of each output, from the first cell to the last."""
    data = bytearray()
    for piece in pieces:
        data += piece
        if len(data) > MAX_BYTES:
            raise InputError(
                f"{name} is a notebook of over {MAX_BYTES / 1e6:.0f} MB; "
                "save the failing cell's output as text, and give that."
            )
    try:
        cells = json.loads(data.decode(errors="replace"), strict=False)["cells"]
        for output in (output for cell in cells for output in cell.get("outputs") or ()):
            if text := _text(output):
                yield text.removesuffix("\n") + "\n"
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        place = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(
            f"{name}{place}: not a whole notebook in nbformat 4. Save it again, or give the failing cell's "
            "output as text."
        ) from None


def _text(output: dict[str, Any]) -> str:
    if output.get("output_type") == "error":
        frames = "\n".join(output.get("traceback") or ())
        # Some kernels leave the exception itself out of the traceback.
        raised = f"{output.get('ename', '')}: {output.get('evalue', '')}"
        return frames if output.get("evalue") and output["evalue"] in frames else f"{frames}\n{raised}"
    shown = output.get("data") or {}
    counts = _COUNT.findall("".join(shown.get("text/html", "")))
    return "\n".join(counts) or "".join(output.get("text") or shown.get("text/plain", ""))
