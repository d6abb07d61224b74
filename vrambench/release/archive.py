"""`.tar.zst` archives, written and read as streams. Nothing about the machine or the moment goes in."""

import hashlib
import io
import os
import tarfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, cast

import zstandard

from vrambench.errors import InputError, first_few
from vrambench.release.manifest import MANIFEST, FileHash, manifest_bytes, stays_inside

SUFFIX = ".tar.zst"
_CHUNK_BYTES = 1 << 20
_HEADER_BYTES = 16 * tarfile.BLOCKSIZE  # the most that a member's headers and padding may take
# zstd gives the same bytes with any number of workers, but other bytes with none.
_WORKERS = min(4, os.cpu_count() or 1)

Sink = Callable[[bytes], object]


class ArchiveError(InputError):
    """An archive is damaged, or holds what it must not."""


@dataclass(frozen=True, slots=True)
class Member:
    """What goes into an archive under some name."""

    content: bytes | Path
    original_sha256: str | None = None


class _Hashed:
    """A file, and the hash of all that has been written to it or read from it."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._digest = stream, hashlib.sha256()

    def write(self, data: bytes) -> int:
        self._digest.update(data)
        return self._stream.write(data)

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._digest.update(data)
        return data

    def entry(self) -> FileHash:
        return FileHash(self._digest.hexdigest(), self._stream.tell())


def write_archive(path: Path, members: Mapping[str, Member]) -> tuple[dict[str, FileHash], FileHash]:
    """The members in the order of their names, then their manifest; each file is read once.

    Gives the manifest's entries, and the archive's own.
    """
    compressor = zstandard.ZstdCompressor(level=3, threads=_WORKERS, write_checksum=True)
    with path.open("wb") as file:
        hashed = _Hashed(file)
        with compressor.stream_writer(cast(BinaryIO, hashed), closefd=False) as stream:
            entries = {name: _add(stream.write, name, members[name]) for name in sorted(members)}
            _add(stream.write, MANIFEST, Member(manifest_bytes(entries)))
            stream.write(bytes(2 * tarfile.BLOCKSIZE))
        return entries, hashed.entry()


def _add(write: Sink, name: str, member: Member) -> FileHash:
    if not stays_inside(name):
        raise InputError(f"{name!r:.200} cannot be a name in an archive. Rename the file.")
    content = member.content
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb", buffering=0) as source:
        header = tarfile.TarInfo(name)  # mode 644, no owner, time 0
        header.size = source.seek(0, os.SEEK_END)
        source.seek(0)
        write(header.tobuf(tarfile.PAX_FORMAT, "utf-8"))
        entry = _copy(source.read, header.size, write)
        if entry.size_bytes != header.size or source.read(1):
            raise InputError(f"{content!s} changed while it was being archived. Try again.")
    write(bytes(-header.size % tarfile.BLOCKSIZE))
    return replace(entry, original_sha256=member.original_sha256) if member.original_sha256 else entry


def _copy(read: Callable[[int], bytes], size_bytes: int, write: Sink | None) -> FileHash:
    digest, left = hashlib.sha256(), size_bytes
    while left and (chunk := read(min(left, _CHUNK_BYTES))):
        digest.update(chunk)
        left -= len(chunk)
        if write:
            write(chunk)
    return FileHash(digest.hexdigest(), size_bytes - left)


class _Unpacked:
    """The decompressed stream, for tarfile, which would read a header of any stated size into memory."""

    def __init__(self, stream: zstandard.ZstdDecompressionReader, limit_bytes: int) -> None:
        self._stream, self._limit_bytes, self.tell = stream, limit_bytes, stream.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _CHUNK_BYTES:
            raise tarfile.ReadError("a header is too large")
        data = self._stream.read(size)
        if self.tell() > self._limit_bytes:
            raise tarfile.ReadError("it unpacks to more bytes than are stated")
        return data

    def seek(self, position: int) -> None:
        while (gap := position - self.tell()) > 0 and self.read(min(gap, _CHUNK_BYTES)):
            pass


class Reader:
    """One pass over an archive, through at most `limit_bytes` of unpacked data."""

    def __init__(self, file: BinaryIO, limit_bytes: int) -> None:
        self.hashed = _Hashed(file)  # the archive itself, whole once its headers are exhausted
        stream = zstandard.ZstdDecompressor().stream_reader(
            cast(BinaryIO, self.hashed), read_across_frames=True, closefd=False
        )
        self._unpacked = _Unpacked(stream, limit_bytes)

    def headers(self) -> Iterator[tarfile.TarInfo]:
        """Each member's header. Until the next is asked for, `content` reads that member."""
        try:
            with tarfile.TarFile(fileobj=cast(BinaryIO, self._unpacked), encoding="utf-8") as tar:
                while header := tar.next():
                    yield header
            while rest := self._unpacked.read(_CHUNK_BYTES):
                if rest.strip(b"\0"):
                    raise tarfile.ReadError("data follows its last member")
        except (tarfile.TarError, zstandard.ZstdError, RecursionError, ValueError) as error:
            raise ArchiveError(f"the archive is damaged: {error}.") from None

    def content(self, header: tarfile.TarInfo, write: Sink | None = None) -> FileHash:
        """Pass on the current member's bytes, and give their hash."""
        try:
            return _copy(self._unpacked.read, header.size, write)
        except (tarfile.TarError, zstandard.ZstdError) as error:
            raise ArchiveError(f"the archive is damaged: {error}.") from None


def unpacked_limit(size_bytes: int) -> int:
    """The most that an archive may unpack to. Logs and traces shrink far less."""
    return 1000 * size_bytes + (1 << 30)


def read_archive(
    path: Path, expected: Mapping[str, FileHash], target: Callable[[str], Path | None] = lambda _: None
) -> FileHash:
    """Check that an archive holds exactly the expected files, and give its own hash and size.

    A member is written to `target(name)` where that is a path. Its hash is known only afterwards, so write
    to a folder that can be thrown away.
    """
    limit_bytes = sum(entry.size_bytes + _HEADER_BYTES for entry in expected.values()) + _CHUNK_BYTES
    left, most = dict(expected), unpacked_limit(path.stat().st_size)
    if (stated := sum(entry.size_bytes for entry in expected.values())) > most:
        raise ArchiveError(f"it would unpack to {stated:,} bytes, and the limit for its size is {most:,}.")
    with path.open("rb") as file:
        reader = Reader(file, limit_bytes)
        for header in reader.headers():
            if problem := _refusal(header, expected, left):
                raise ArchiveError(f"the archive's member {header.name!r:.200} {problem}.")
            if place := target(header.name):
                place.parent.mkdir(parents=True, exist_ok=True)
            with place.open("xb") if place else nullcontext() as copy:
                entry = reader.content(header, copy.write if copy else None)
            if not entry.matches(left.pop(header.name)):
                raise ArchiveError(f"{header.name} in the archive does not match its SHA-256 in {MANIFEST}.")
        if left:
            raise ArchiveError(f"the archive lacks {first_few(left)}.")
        return reader.hashed.entry()


def _refusal(
    header: tarfile.TarInfo, expected: Mapping[str, FileHash], left: Mapping[str, FileHash]
) -> str | None:
    if not stays_inside(header.name):
        return "would leave the folder"
    if header.issym() or header.islnk():
        return "is a link"
    if header.isdev():
        return "is a device or a pipe"
    if not header.isreg() or header.issparse():
        return "is not a plain file"
    if header.name not in left:
        return "occurs twice" if header.name in expected else f"is not in {MANIFEST}"
    stated = left[header.name].size_bytes
    return None if header.size == stated else f"has {header.size:,} bytes, and {MANIFEST} states {stated:,}"
