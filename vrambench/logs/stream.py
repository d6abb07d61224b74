"""A log of any size as pieces of UTF-8, whatever its compression and encoding; or a notebook's outputs."""

import bz2
import codecs
import gzip
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from io import BufferedReader
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from vrambench.errors import InputError
from vrambench.files.text import display_name, sniff_encoding

_PIECE_BYTES = 1 << 20
_FREE_BYTES, _MAX_RATIO = 100_000_000, 100
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
# NUL is absent because a log that was truncated while open begins with a run of it.
_NOT_TEXT = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
MAX_BYTES = 100_000_000  # JSON has to be held whole
_FIRST_KEY = re.compile(rb'\s*\{\s*"(?:cells|metadata|nbformat|nbformat_minor)"\s*:')
_OWN_KEY = re.compile(rb'"(?:cells|nbformat)"\s*:')
# Trainer draws its progress as HTML, with the count on a line of its own.
_COUNT = re.compile(r"^ *\[ *\d+/\d+ .{0,80}\]$", re.MULTILINE)


def read_pieces(source: str | PathLike[str]) -> Iterator[bytes]:
    """The content of a file, or of standard input for `-`."""
    name = display_name(source)
    try:
        with ExitStack() as stack:
            raw: Any = (
                sys.stdin.buffer if str(source) == "-" else stack.enter_context(Path(source).open("rb"))
            )
            yield from _as_utf8(_decompressed(raw, name), name)
    except FileNotFoundError:
        raise InputError(f"{name}: no such file.") from None
    except IsADirectoryError:
        raise InputError(f"{name} is a folder; give a file.") from None
    except (OSError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


class _Counted:
    """A stream that knows how much was read from it, which a pipe does not."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.size = stream, 0

    def read(self, count: int = -1) -> bytes:
        data: bytes = self._stream.read(count)
        self.size += len(data)
        return data


def _decompressed(raw: Any, name: str) -> Iterator[bytes]:
    buffered = raw if hasattr(raw, "peek") else BufferedReader(raw)
    head = buffered.peek(8)
    opener = next((opener for magic, opener in _OPENERS.items() if head.startswith(magic)), None)
    if opener is None:
        yield from iter(lambda: buffered.read(_PIECE_BYTES), b"")
        return
    # The archive of a job that was killed has no end; what precedes the cut is still good.
    packed, size = _Counted(buffered), 0
    with opener(packed) as stream, suppress(EOFError):
        while piece := stream.read1(_PIECE_BYTES):
            if (size := size + len(piece)) > _FREE_BYTES + _MAX_RATIO * packed.size:
                raise InputError(
                    f"{name} unpacks to more than the limit of {_FREE_BYTES / 1e6:,.0f} MB plus {_MAX_RATIO} "
                    "times its size. If it is a real log, unpack it and give that, or its end."
                )
            yield piece


def _as_utf8(pieces: Iterator[bytes], name: str) -> Iterator[bytes]:
    first = next(pieces, b"")
    encoding = sniff_encoding(first)
    if encoding.startswith("utf-8"):
        head = first[:4096]
        if len(head.translate(None, _NOT_TEXT)) < 0.97 * len(head):
            raise InputError(f"{name} is not a text file; give the log as text, or compressed with gzip.")
        yield from chain([first.removeprefix(codecs.BOM_UTF8)], pieces)
        return
    for text in codecs.iterdecode(chain([first], pieces), encoding, errors="replace"):
        yield text.encode()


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
