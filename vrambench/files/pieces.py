"""A file of any size in pieces, whatever its compression and encoding."""

import codecs
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib import import_module
from io import BufferedReader
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from vrambench.errors import InputError
from vrambench.files.text import display_name, sniff_encoding

_PIECE_BYTES = 1 << 20
_FREE_BYTES, _MAX_RATIO = 100_000_000, 100
_PACKERS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}
# NUL is absent because a log that was truncated while open begins with a run of it.
_NOT_TEXT = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])


def read_pieces(source: str | PathLike[str]) -> Iterator[bytes]:
    """The text of a file as UTF-8, or of standard input for `-`."""
    return as_utf8(raw_pieces(source), display_name(source))


def raw_pieces(source: str | PathLike[str]) -> Iterator[bytes]:
    """Its bytes, unpacked."""
    name = display_name(source)
    try:
        with ExitStack() as stack:
            raw: Any = (
                sys.stdin.buffer if str(source) == "-" else stack.enter_context(Path(source).open("rb"))
            )
            yield from _decompressed(raw, name)
    except FileNotFoundError:
        raise InputError(f"{name}: no such file.") from None
    except IsADirectoryError:
        raise InputError(f"{name} is a folder; give a file.") from None
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror or error}.") from None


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
    packer = next((module for magic, module in _PACKERS.items() if head.startswith(magic)), None)
    if packer is None:
        yield from iter(lambda: buffered.read(_PIECE_BYTES), b"")
        return
    packed, size, module = _Counted(buffered), 0, import_module(packer)
    try:
        # The archive of a job that was killed has no end; what precedes the cut is still good.
        with module.open(packed) as stream, suppress(EOFError):
            while piece := stream.read1(_PIECE_BYTES):
                if (size := size + len(piece)) > _FREE_BYTES + _MAX_RATIO * packed.size:
                    raise InputError(
                        f"{name} unpacks to more than the limit of {_FREE_BYTES / 1e6:,.0f} MB plus "
                        f"{_MAX_RATIO} times its size. If it is a real log, unpack it and give that, "
                        "or its end."
                    )
                yield piece
    except (zlib.error, getattr(module, "LZMAError", zlib.error)) as error:
        raise OSError(str(error)) from None


def as_utf8(pieces: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Pieces of text in any encoding, as UTF-8."""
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


def taken(pieces: Iterator[bytes], size: int) -> bytes:
    """The next pieces, until they are more than `size`."""
    kept = bytearray()
    while len(kept) <= size and (piece := next(pieces, None)) is not None:
        kept += piece
    return bytes(kept)
