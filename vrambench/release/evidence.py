"""The files of a run or a study, as they may leave the machine."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vrambench.errors import InputError
from vrambench.files.atomic import json_text
from vrambench.files.schema import read_json
from vrambench.measure.layout import ENDING, LOG, MARKS, RECORD, trace_paths
from vrambench.release.archive import Member
from vrambench.release.manifest import FileHash
from vrambench.release.names import Names, names_in_document, names_in_file
from vrambench.release.scrub import Scrubber

_DOCUMENT_BYTES = 64 << 20  # a larger JSON file is treated as text, which needs no memory


def run_files(folder: Path) -> list[str]:
    """What the runner recorded. Whatever else a job left there, such as a checkpoint, is not evidence."""
    names = (RECORD, LOG, MARKS, ENDING, *(path.name for path in trace_paths(folder)))
    return [name for name in names if (folder / name).is_file()]


def is_binary(path: Path) -> bool:
    """Whether a file cannot be searched for names. A log is text even if a crash left zeros in it."""
    with path.open("rb") as stream:
        zeros = b"\0" in stream.read(8192)
    return zeros and path.name != LOG and _document(path) is None  # JSON may have been saved as UTF-16


def _document(path: Path) -> Any:
    if path.suffix != ".json" or path.stat().st_size > _DOCUMENT_BYTES:
        return None
    try:
        return read_json(path)
    except InputError:
        return None


def names_in_files(folder: Path, files: Sequence[str]) -> Names:
    """The names that any of some text files shows."""
    names = Names()
    for path in map(folder.joinpath, files):
        document = _document(path)
        names |= names_in_file(path) if document is None else names_in_document(document)
    return names


def scrubbed_files(
    folder: Path, files: Sequence[str], scrubber: Scrubber, scratch: Path
) -> dict[str, Member]:
    """Text files without the names. One that shows none keeps its bytes; the others go to `scratch`."""
    members = {name: _scrubbed(folder / name, scrubber, scratch / name) for name in files}
    for name, log in members.items():
        ending = name.removesuffix(LOG) + ENDING
        if Path(name).name == LOG and log.original_sha256 and ending in members:
            sizes = (folder / name).stat().st_size, (scratch / name).stat().st_size
            members[ending] = _with_log_size(folder / ending, members[ending], scratch / ending, *sizes)
    return members


def _scrubbed(path: Path, scrubber: Scrubber, copy: Path) -> Member:
    if (document := _document(path)) is None:
        return scrubber.file(path, copy)
    clean = scrubber.document(document, str(path))
    return Member(path) if clean == document else _rewritten(path, clean, copy)


def _rewritten(path: Path, document: object, copy: Path) -> Member:
    try:
        data = json_text(document).encode()
    except ValueError:  # NaN, or half of a character, in a file that vrambench did not write
        data = json.dumps(document, indent=2).encode() + b"\n"
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(data)
    return Member(copy, FileHash.of(path).sha256)


def _with_log_size(path: Path, member: Member, copy: Path, old_bytes: int, new_bytes: int) -> Member:
    """`exit.json` states the log's length; with the old one, the run would be judged as damaged."""
    document = _document(copy if member.original_sha256 else path)
    stated = document.get("log_bytes") if isinstance(document, dict) else None
    if old_bytes == new_bytes or not isinstance(stated, int):
        return member
    # A log that was not as stated stays so.
    return _rewritten(path, document | {"log_bytes": max(0, stated + new_bytes - old_bytes)}, copy)
