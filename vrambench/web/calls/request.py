"""What the page asks. Values are text as the user typed it, so that only Python says what is wrong."""

import re
import shlex
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from vrambench.errors import InputError, suggest
from vrambench.frameworks.inputs import JobRequest

MAX_FILE_BYTES = 40_000_000  # of all the files of a request
MAX_REQUEST_BYTES = MAX_FILE_BYTES * 4 // 3 + 1_000_000  # in base64, with the rest
FLAGS = tuple(
    f.name for f in fields(JobRequest) if f.default is None and f.name not in ("source", "text", "run")
)


@dataclass(frozen=True, slots=True)
class Upload:
    """A dropped file, or the pasted text. `data` is base64, and left out once `key` has been sent."""

    name: str
    key: str
    size: int
    data: str | None = None


@dataclass(frozen=True, slots=True)
class PageRequest:
    """A job, and what is wanted for it. `source`, `script` and `lengths` name some of the `files`."""

    want: Literal["forecast", "assumptions", "plan", "map", "near", "share", "restore", "roles"]
    files: tuple[Upload, ...] = ()
    source: str | None = None
    script: str | None = None  # the launch script, where the source is a log
    lengths: str | None = None
    flags: dict[str, str] = field(default_factory=dict)  # the command line's, as in `JobRequest`
    env: dict[str, str] = field(default_factory=dict)
    overrides: str = ""  # as a shell would take them
    changes: dict[str, str] = field(default_factory=dict)  # the controls that were moved, by the job's paths
    worst_case: bool = False
    allow_unmodelled: bool = False
    card: str = "H100-80GB"  # where neither the input nor this machine shows one
    price: str = ""  # dollars for an hour of one GPU
    steps: str = ""  # of the whole run
    goal: str = "changes"  # of a plan: an objective, or the path of the control to maximize
    axes: tuple[str, ...] = ()  # of a map
    row: int = 0  # of a map
    link: str = ""

    def dollars(self) -> float | None:
        """The price, as a number."""
        if not (text := self.price.strip().removeprefix("$").strip()):
            return None
        if not re.fullmatch(r"[0-9]{0,9}\.?[0-9]{0,9}", text) or not text.strip("0."):
            raise InputError(f"the price is {self.price!r:.40}; it must be dollars above 0, like 2.5.")
        return float(text)

    def step_count(self) -> int | None:
        """The steps, as a number."""
        return (self.steps.strip() and whole_number("--steps", self.steps)) or None

    def with_flags(self, request: JobRequest) -> JobRequest:
        """The command line's request with these flags and overrides."""
        for name in self.flags.keys() - FLAGS:
            raise InputError(f"no flag {name!r:.60}.{suggest(name, FLAGS)}")
        flags: dict[str, Any] = {name: text.strip() for name, text in self.flags.items() if text.strip()}
        overrides = self._typed_overrides()
        if count := flags.get("gpus"):
            flags["gpus"] = whole_number("--gpus", count)
        return replace(request, overrides=overrides, **flags)

    def _typed_overrides(self) -> tuple[str, ...]:
        try:
            return tuple(shlex.split(self.overrides.replace("\\\n", " ")))
        except ValueError as error:
            raise InputError(f"the overrides cannot be read: {str(error).lower()}.") from None


def whole_number(name: str, text: str) -> int:
    """The number in a field of the page."""
    digits = text.strip().replace(",", "").replace("_", "")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 10):
        raise InputError(f"{name} is {text!r:.40}; it must be a whole number, of at most nine digits.")
    return int(digits)
