"""Text from a user's file, whichever editor or system saved it."""

import codecs
import sys
from os import PathLike
from pathlib import Path

from vrambench.errors import InputError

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


def read_bytes(source: str | PathLike[str], max_bytes: int | None = None) -> bytes:
    """The bytes of a file, or of standard input for `-`."""
    name = display_name(source)
    count = -1 if max_bytes is None else max_bytes + 1
    try:
        if str(source) == "-":
            data = sys.stdin.buffer.read(count)
        else:
            with Path(source).open("rb") as stream:
                data = stream.read(count)
    except FileNotFoundError:
        raise InputError(f"{name}: no such file.") from None
    except IsADirectoryError:
        raise InputError(f"{name} is a folder; give a file.") from None
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from None
    if max_bytes is not None and len(data) > max_bytes:
        raise InputError(f"{name} is larger than {max_bytes / 1e6:.0f} MB, too large for this kind of file.")
    return data


def read_text(source: str | PathLike[str], max_bytes: int | None = None) -> str:
    """The text of a file, or of standard input for `-`."""
    return decode(read_bytes(source, max_bytes), display_name(source))
