"""Text from a user's file, whichever editor or system saved it."""

import codecs
import errno
import os
import re
import stat
import sys
from io import BufferedReader
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from vrambench.errors import InputError

MAX_BYTES = 500_000_000  # of any file that is read whole
_PIECE_BYTES = 1 << 20
# All but tab and line feed; the last two ranges reorder the text around them.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def sniff_encoding(head: bytes) -> str:
    """The encoding that a file's first bytes show: a byte-order mark, or UTF-16's alternating zeros."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    sample = head[:512]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 4 and min(even, odd) < len(sample) / 32:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def decode(data: bytes, name: str) -> str:
    """Text with plain line feeds and no byte-order mark. `name` is for messages."""
    encoding = sniff_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")
    if "\0" in text:
        raise InputError(f"{name} is not a text file.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def display_name(source: str | PathLike[str]) -> str:
    """How messages name a source."""
    return "standard input" if str(source) == "-" else str(source)


def printable(text: str) -> str:
    """Text without the control characters that a terminal would act on."""
    return CONTROL.sub("?", text)


def is_special(path: str | PathLike[str]) -> bool:
    """Whether a path is a pipe, a socket or a device, which may block for ever or never end."""
    try:
        mode = Path(path).stat().st_mode
    except OSError:
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def open_stored(path: str | PathLike[str]) -> BufferedReader:
    """Open a file of a run, study, profile or release. One that is no ordinary file is an `OSError`."""
    if is_special(path):
        raise OSError(errno.EINVAL, "it is a pipe or a device, and must be an ordinary file", str(path))
    return Path(path).open("rb")


def read_bytes(source: str | PathLike[str], max_bytes: int | None = None, *, stored: bool = False) -> bytes:
    """The bytes of a file, or of standard input for `-`. Only one that is not `stored` may be a pipe."""
    name, limit = display_name(source), MAX_BYTES if max_bytes is None else max_bytes
    try:
        if str(source) == "-":
            data = _at_most(sys.stdin.buffer, limit)
        else:
            with open_stored(source) if stored else Path(source).open("rb") as stream:
                data = None if os.fstat(stream.fileno()).st_size > limit else _at_most(stream, limit)
    except FileNotFoundError:
        raise InputError(f"{name}: no such file.") from None
    except IsADirectoryError:
        raise InputError(f"{name} is a folder; give a file.") from None
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from None
    if data is None:
        raise InputError(f"{name} is larger than {limit / 1e6:.0f} MB, too large for this kind of file.")
    return data


def _at_most(stream: BinaryIO, limit: int) -> bytes | None:
    pieces, size = [], 0
    while piece := stream.read(_PIECE_BYTES):
        if (size := size + len(piece)) > limit:
            return None
        pieces.append(piece)
    return b"".join(pieces)


def read_text(source: str | PathLike[str], max_bytes: int | None = None, *, stored: bool = False) -> str:
    """The text of a file, or of standard input for `-`."""
    return decode(read_bytes(source, max_bytes, stored=stored), display_name(source))
