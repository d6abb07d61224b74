"""Stage marks: how a measured process says what it is doing. Outside a measurement they do nothing.

Each mark is one line of JSON, appended in one write, so that a process killed at any moment tears at
most its last line.
"""

import json
import os
import time
from contextlib import AbstractContextManager, suppress
from types import TracebackType

MARKS_VARIABLE = "VRAMBENCH_MARKS"
RUN_VARIABLE = "VRAMBENCH_RUN"
IDLE = "idle"

_current = IDLE


def measuring() -> bool:
    """Whether this process is part of a measurement."""
    return bool(os.environ.get(MARKS_VARIABLE))


def stage(name: str) -> AbstractContextManager[None]:
    """Mark the start of a stage for `vrambench measure`. It lasts until the next mark.

    In a `with` statement it lasts until the block ends, and the stage before it resumes. Among the ranks
    of a distributed job only rank 0 is heard. Marking does not synchronise GPUs.
    """
    global _current
    before, _current = _current, str(name)
    _append({"stage": _current})
    return _Block(before)


def step_done(step: int, lengths: dict[str, float]) -> None:
    """Put a finished step on record, with its token counts under the names of `RealisedLengths`."""
    _append({"step": step, "lengths": lengths})


class _Block(AbstractContextManager[None]):
    def __init__(self, before: str) -> None:
        self._before = before

    def __enter__(self) -> None:
        return None

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # After an error the mark stays, so that the record names the stage that failed.
        if kind is None:
            stage(self._before)


def _append(mark: dict[str, object]) -> None:
    if not measuring() or os.environ.get("RANK", "0") != "0":
        return
    line = json.dumps({"time_s": round(time.time(), 4), **mark}) + "\n"
    # Marking must never end a job. A mark that is lost on a full disk leaves the run unresolved.
    with suppress(OSError):
        descriptor = os.open(os.environ[MARKS_VARIABLE], os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, line.encode())
        finally:
            os.close(descriptor)
