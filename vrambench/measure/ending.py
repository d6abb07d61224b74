"""`exit.json`: how a job's process ended, as its supervisor saw it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vrambench.errors import InputError
from vrambench.files.atomic import write_json
from vrambench.files.schema import read_json
from vrambench.measure.layout import ENDING
from vrambench.spec import codec

Cause = Literal[
    "exited", "hung", "stalled", "timeout", "interrupted", "disk_full", "sampler_failed", "not_started"
]


@dataclass(frozen=True, slots=True)
class Ending:
    """`hung` means that the job outlived its grace after a fatal message, and `stalled` that it made no
    progress without one. Times are since the epoch."""

    cause: Cause
    start_s: float
    end_s: float
    exit_code: int | None = None
    detail: str | None = None
    log_bytes: int = 0  # as written, so that a log cut short later is noticed
    leftovers: int = 0  # processes that outlived the job and were ended
    survivors: int = 0  # processes that not even SIGKILL ended


def write_ending(folder: Path, ending: Ending) -> None:
    """Store it, whole or not at all."""
    write_json(folder / ENDING, {"format_version": 1, **codec.encode(ending)})


def read_ending(folder: Path) -> Ending | None:
    """None if the run has not ended, was torn, or the file is damaged."""
    try:
        document = read_json(folder / ENDING)
        if not isinstance(document, dict) or document.pop("format_version", None) != 1:
            return None
        return codec.decode(Ending, document, ENDING)
    except InputError:
        return None
