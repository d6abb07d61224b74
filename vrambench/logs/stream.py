"""A log of any size as pieces of UTF-8, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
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
