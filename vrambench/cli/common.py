"""What every command writes through: JSON, and streams on which a failed write is no traceback."""

import errno
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Annotated, Any, TextIO, cast

import typer

from vrambench.files.atomic import json_text
from vrambench.files.text import CONTROL, printable

JsonFlag = Annotated[bool, typer.Option("--json", help="Write only JSON to standard output.")]


def print_json(value: object) -> None:
    """One JSON document on standard output."""
    text = json_text(value)
    if not text.isascii() and not (sys.stdout.encoding or "").lower().startswith("utf"):
        text = json.dumps(value, indent=2) + "\n"
    sys.stdout.write(CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text))


class OutputError(Exception):
    """Standard output takes no more. Not an `OSError`, which readers would take for their own file's."""

    def __init__(self, cause: OSError) -> None:
        super().__init__(cause.strerror or str(cause))
        self.reader_left = cause.errno == errno.EPIPE


class _Stream:
    """A stream that is `None` was closed before the program started."""

    def __init__(self, stream: TextIO | None, *, essential: bool) -> None:
        self._stream, self._essential = stream, essential
        self.encoding = getattr(stream, "encoding", "utf-8")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def write(self, text: str) -> int:
        self._attempt(lambda stream: stream.write(text))
        return len(text)

    def flush(self) -> None:
        if self._stream is not None:
            self._attempt(lambda stream: stream.flush())

    def _attempt(self, action: Callable[[TextIO], object]) -> None:
        try:
            if self._stream is None:
                raise OSError(errno.EBADF, "it is closed")
            action(self._stream)
        except OSError as error:
            if self._essential:
                raise OutputError(error) from None


class _PlainStream(_Stream):
    def __init__(self, stream: TextIO | None, *, essential: bool) -> None:
        super().__init__(stream, essential=essential)
        # rich writes to this one, so its colours pass; `report.console` cleans the text between them.
        self.rich_proxied_file = _Stream(stream, essential=essential)

    def write(self, text: str) -> int:
        return super().write(printable(text))


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Within the block, a failed write to standard output raises `OutputError`; one to error is dropped."""
    out, err = _PlainStream(sys.stdout, essential=True), _PlainStream(sys.stderr, essential=False)
    with redirect_stdout(cast(TextIO, out)), redirect_stderr(cast(TextIO, err)):
        yield
