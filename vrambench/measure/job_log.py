"""A job's output on its way to `log.txt`: stripped of secrets, and watched for fatal messages."""

import os
import select
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from vrambench.logs import LogScanner, Outcome

_CHUNK_BYTES = 1 << 16
_DRAIN_S = 5.0


class JobLog:
    """The job writes to `inlet`, a pipe, so that a full disk is ours to notice and not its."""

    def __init__(self, descriptor: int, clean: Callable[[str], str]) -> None:
        self._descriptor, self._clean = descriptor, clean
        self._outlet, self.inlet = os.pipe()
        self._pending = b""
        self.scanner = LogScanner()
        self.size = 0
        self.error: str | None = None

    def pump(self, wait_s: float) -> bool:
        """Pass on what the job writes within a time; whether it wrote anything."""
        deadline_s, wrote = time.monotonic() + wait_s, False
        while (left_s := deadline_s - time.monotonic()) > 0 and self._take(left_s):
            wrote = True
        if not wrote:
            self._store(len(self._pending))  # a message with no line end, from a job that has gone quiet
        return wrote

    def finish(self) -> None:
        """Pass on the rest, once the job's processes have gone."""
        deadline_s = time.monotonic() + _DRAIN_S
        while time.monotonic() < deadline_s and self._take(0):
            pass
        self._store(len(self._pending))

    def _take(self, wait_s: float) -> bool:
        if not select.select([self._outlet], [], [], wait_s)[0]:
            return False
        # Whole lines, so that no secret is cut in two.
        self._pending += os.read(self._outlet, _CHUNK_BYTES)
        lines_end = max(self._pending.rfind(b"\n"), self._pending.rfind(b"\r")) + 1
        if not lines_end and len(self._pending) > _CHUNK_BYTES:  # at least whole entries of a dictionary
            lines_end = self._pending.rfind(b",") + 1 or self._pending.rfind(b" ") + 1 or len(self._pending)
        self._store(lines_end)
        return True

    def _store(self, length: int) -> None:
        if not length:
            return
        text = self._clean(self._pending[:length].decode(errors="surrogateescape"))
        self._pending, data = self._pending[length:], text.encode(errors="surrogateescape")
        self.scanner.feed(data)
        try:
            while data and not self.error:
                written = os.write(self._descriptor, data)
                self.size, data = self.size + written, data[written:]
        except OSError as error:
            self.error = error.strerror


class Watchdog:
    """Times how long a job has made no progress since a fatal message.

    Any program may print an error that it survives. So a plain command hangs only if memory ran out, and
    only while it is silent.
    """

    def __init__(self, log: JobLog, marks: Path, *, plain: bool) -> None:
        self._log, self._marks, self._plain = log, marks, plain
        self._read_bytes = self._marks_bytes = 0
        self._fatal = False
        self._since_s = time.monotonic()

    def hanging_s(self) -> float:
        """Zero for a job in good health."""
        progressed = False
        if self._log.size != self._read_bytes:
            self._read_bytes, scanner = self._log.size, self._log.scanner
            memory = (Outcome.MEMORY_FAILURE, Outcome.HOST_OOM)
            fatal = scanner.fatal and (not self._plain or scanner.diagnosis().outcome in memory)
            progressed, self._fatal = self._plain or not self._fatal, fatal
        with suppress(OSError):
            before, self._marks_bytes = self._marks_bytes, self._marks.stat().st_size
            progressed |= before != self._marks_bytes
        if progressed or not self._fatal:
            self._since_s = time.monotonic()
            return 0.0
        return time.monotonic() - self._since_s
