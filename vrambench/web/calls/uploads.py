"""The files that came with a request, in a folder where the command line's own readers find them."""

import binascii
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from vrambench.config.documents import load_mapping
from vrambench.errors import InputError, VrambenchError
from vrambench.files.pieces import raw_pieces
from vrambench.files.text import decode, read_text
from vrambench.frameworks.sources import is_log
from vrambench.web.calls.request import MAX_FILE_BYTES, PageRequest, Upload

_MOST_FILES, _MOST_COPIES = 32, 64
_EDITABLE_BYTES = 200_000
_NAME = re.compile(r"(?!\.{1,2}$|-$)[^/\\:\x00-\x1f]{1,200}")
_FOLDERS = re.compile(rb"(?:[\w-][\w.-]{0,60}/){1,6}$")


class UnsentError(Exception):
    """A file's content was left out, and is no longer here."""


class Uploads:
    """It keeps the files of the latest request, so that a long log is sent and read once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._contents: dict[tuple[str, str], bytes] = {}

    def receive(self, files: tuple[Upload, ...]) -> bool:
        """Make these the folder's files, and say whether they differ from the last."""
        if [(file.name, file.key) for file in files] == list(self._contents):
            return False
        _check(files)
        contents = {(file.name, file.key): self._content(file) for file in files}
        self._contents = {}
        shutil.rmtree(self.folder)
        self.folder.mkdir()
        for (name, _), data in contents.items():
            try:
                (self.folder / name).write_bytes(data)
            except (OSError, ValueError):
                raise InputError(f"{name!r:.80} cannot be a file's name here; rename it.") from None
        self._copy_where_named({name: data for (name, _), data in contents.items()})
        self._contents = contents
        return True

    def _content(self, file: Upload) -> bytes:
        if file.data is None:
            if (file.name, file.key) not in self._contents:
                raise UnsentError
            return self._contents[file.name, file.key]
        try:
            return binascii.a2b_base64(file.data, strict_mode=True)
        except ValueError:
            raise InputError(f"{file.name} did not arrive whole; give it again.") from None

    def _copy_where_named(self, contents: dict[str, bytes]) -> None:
        """A browser gives a file's name alone, and a script may say `$ROOT/configs/zero3.json`."""
        small = {name: data for name, data in contents.items() if len(data) <= _EDITABLE_BYTES}
        text, copies = b"\n".join(small.values()), dict[Path, bytes]()
        for name, data in small.items():
            for found in re.finditer(b"(?<=/)" + re.escape(name.encode()), text):
                if folders := _FOLDERS.search(text[max(0, found.start() - 300) : found.start()]):
                    parts = folders[0].decode().split("/")[:-1]
                    copies |= {self.folder.joinpath(*parts[n:], name): data for n in range(len(parts))}
        for path, data in list(copies.items())[:_MOST_COPIES]:
            with suppress(OSError):  # a file has the folder's name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)


def _check(files: tuple[Upload, ...]) -> None:
    if len(files) > _MOST_FILES:
        raise InputError(f"the page takes {_MOST_FILES} files at most; use the command line for more.")
    total = 0
    for file in files:
        if not _NAME.fullmatch(file.name):
            raise InputError(f"{file.name!r:.80} cannot be a file's name here; rename it.")
        if (total := total + file.size) > MAX_FILE_BYTES:
            others = "" if file.size > MAX_FILE_BYTES else ", with the other files,"
            raise InputError(
                f"{file.name}{others} is larger than {MAX_FILE_BYTES / 1e6:.0f} MB, too large for the page. "
                "Compress it with gzip, or give it to the command line."
            )


def roles(request: PageRequest) -> dict[str, Any]:
    """What each file is: a model's shape, a file that another names, a log, or a job. With its text."""
    texts = {file.name: _editable(file.name) for file in request.files}

    def role(name: str) -> str:
        if _is_model(name):
            return "model"
        if is_log(next(raw_pieces(name), b"")):
            return "log"
        # Hydra names its files without their ending.
        stem = re.escape(name.removesuffix(".yaml")) + r"(?:\.yaml)?"
        mention = re.compile(rf"(?m)^(?:[^#\n]{{0,400}}?[\s/='\"])?{stem}(?![\w./-])")
        named = any(mention.search(text or "") for other, text in texts.items() if other != name)
        return "companion" if named else "job"

    return {"files": [{"name": name, "role": role(name), "text": text} for name, text in texts.items()]}


def _editable(name: str) -> str | None:
    with suppress(VrambenchError):
        data = b"".join(piece for piece, _ in zip(raw_pieces(name), range(2), strict=False))
        return decode(data, name) if len(data) <= _EDITABLE_BYTES else None
    return None


def _is_model(name: str) -> bool:
    with suppress(VrambenchError):
        if read_text(name, _EDITABLE_BYTES).lstrip().startswith("{"):
            keys = load_mapping(Path(name)).keys()
            return "model_type" in keys and "num_generations" not in keys and "output_dir" not in keys
    return False
