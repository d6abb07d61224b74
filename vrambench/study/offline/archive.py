"""A study's folder as one file: how it travels to an offline machine, between two of them, and back."""

import io
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path

from vrambench.errors import InputError
from vrambench.files.schema import read_json
from vrambench.study.layout import SEAL, files_under
from vrambench.study.ledger import ledger_lines
from vrambench.study.verifying import check_study

SLICES = "slices.json"  # the seconds that each slice took


def pack_study(folder: Path, name: str) -> bytes:
    """A gzipped tar archive, of one folder `name`."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=3) as archive:
        for file in files_under(folder):
            archive.add(folder / file, f"{name}/{file}")
    return packed.getvalue()


def slice_seconds(folder: Path) -> list[float]:
    """Of the slices so far."""
    seconds = read_json(folder / SLICES) if (folder / SLICES).exists() else []
    if not isinstance(seconds, list) or not all(isinstance(each, int | float) for each in seconds):
        raise InputError(f"{folder / SLICES} must be a list of seconds, one for each slice. Restore it.")
    return seconds


def catch_up(folder: Path, archive: Path) -> None:
    """Put an archive's study in the place of the folder's, if it has come further.

    One ledger must continue the other: so no attempt is ever dropped, and none is counted twice.
    """
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        other = _unpacked(archive, Path(scratch), folder.name)
        if folder.exists():
            if (other / SEAL).read_bytes() != (folder / SEAL).read_bytes():
                raise InputError(f"{archive} has another seal than this bundle. Use the bundle that made it.")
            ours, theirs = ledger_lines(folder), ledger_lines(other)
            if any(one != two for one, two in zip(ours, theirs, strict=False)):
                raise InputError(
                    f"{archive} and {folder} have gone on separately, and their runs cannot be joined. "
                    "Keep both, and move away the one that is not to be continued."
                )
            if (len(theirs), len(slice_seconds(other))) <= (len(ours), len(slice_seconds(folder))):
                return
            shutil.move(folder, Path(scratch, "behind"))
        other.rename(folder)


def _unpacked(archive: Path, scratch: Path, name: str) -> Path:
    try:
        with tarfile.open(archive) as opened:
            opened.extractall(scratch / "new", filter="data")
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        why = getattr(error, "strerror", None) or "it is damaged, or is no tar archive"
        raise InputError(f"{archive} cannot be unpacked: {why}. Give the file that a slice wrote.") from None
    folder = scratch / "new" / name
    if not (folder / SEAL).is_file():
        raise InputError(f"{archive} does not hold the study {name}. Give the file that a slice wrote.")
    if findings := check_study(folder).without_results().findings:
        raise InputError(f"{archive} was altered: {findings[0].message} Give the file as a slice wrote it.")
    return folder
