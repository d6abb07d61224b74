"""A process that answers the page's calls, one at a time. It can be confined, and ended if it overruns."""

import json
import multiprocessing
import os
import signal
import tempfile
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vrambench.errors import VrambenchError
from vrambench.web.calls import Answerer, failure


class Worker:
    """`niceness` puts it behind the others for the processor."""

    def __init__(self, limit_s: float, niceness: int = 0) -> None:
        self._limit_s, self._niceness = limit_s, niceness
        self._turn, self._closed = threading.Lock(), False
        self._start()

    def _start(self) -> None:
        # A fork would copy the server's threads' locks as they stand.
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory(prefix="vrambench-", ignore_cleanup_errors=True)
        self._pipe, theirs = context.Pipe()
        arguments = theirs, self._folder.name, self._niceness
        self._process = context.Process(target=_work, args=arguments, daemon=True)
        self._process.start()
        theirs.close()

    def call(self, request: bytes) -> bytes:
        """The answer, as JSON."""
        with self._turn:
            why = "ended before it answered"
            with suppress(EOFError, OSError):
                self._pipe.send_bytes(request)
                if self._pipe.poll(self._limit_s):
                    return self._pipe.recv_bytes()
                why = f"was stopped after {self._limit_s:g} seconds"
            if not self._closed:
                self._end()
                self._start()
        return json.dumps(failure(f"the work {why}. The command line has no time limit.")).encode()

    def close(self) -> None:
        """End the process, and remove the files that it was given."""
        self._closed = True
        self._end()

    def _end(self) -> None:
        self._process.kill()
        self._process.join()
        self._folder.cleanup()


def _work(pipe: Connection, folder: str, niceness: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server ends it
    if hasattr(os, "nice"):
        os.nice(niceness)
    with tempfile.TemporaryDirectory(dir=folder) as own, suppress(EOFError, OSError):
        answerer = None
        while True:
            request = pipe.recv_bytes().decode(errors="replace")
            try:
                answerer = answerer or Answerer(own, _measured_runs)
                pipe.send_bytes(answerer.call(request).encode())
            except VrambenchError as error:  # such as a damaged calibration
                pipe.send_bytes(json.dumps(failure(str(error))).encode())
    with suppress(OSError):  # The server was killed, and cannot clean up.
        Path(folder).rmdir()


def _measured_runs() -> list[dict[str, Any]]:
    from vrambench.web.benchmark import measured_runs

    return measured_runs()
