"""Users' text and figures as a page shows them."""

import re
from collections.abc import Iterator
from typing import Any

from markupsafe import Markup

from vrambench.spec import Job, State

MIB_PER_GIB = 1024
UNKNOWN = "\N{EN DASH}"

# Control codes, marks that reorder the text around them, and what XML or UTF-8 cannot hold.
_UNSHOWABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_LABEL_LENGTH = 24

# A tone is a class in the style sheet. Each has a sign, so that no verdict rests on colour.
SIGNS = {"good": "\N{CHECK MARK}", "doubt": "?", "tight": "!", "bad": "\N{MULTIPLICATION X}", "none": UNKNOWN}
TONES = {
    State.WITHIN_MARGIN: "good",
    State.ABOVE_MARGIN: "tight",
    State.MEMORY_FAILURE: "bad",
    State.UNRESOLVED: "none",
}


def plain(text: str) -> str:
    """Text with a replacement mark for each character that a page cannot show as it is."""
    return _UNSHOWABLE.sub("\N{REPLACEMENT CHARACTER}", text)


def label(text: str, length: int = _LABEL_LENGTH) -> str:
    """One line that is short enough for a chart."""
    line = plain(" ".join(text.split()))
    return line if len(line) <= length else line[: length - 1] + "\N{HORIZONTAL ELLIPSIS}"


def breakable(name: str) -> Markup:
    """A long name that may wrap between its parts."""
    return Markup("<wbr>").join(re.split(r"(?<=[_+/])", name))


def number(value: float | None, layout: str = ",.0f") -> str:
    """A figure, or a dash if it is unknown."""
    return UNKNOWN if value is None else format(value, layout).replace("-", "\N{MINUS SIGN}")


def share(value: float | None) -> str:
    """A fraction as a percentage."""
    return number(value, ".1%")


def gib(mib: float | None, layout: str = ",.1f") -> str:
    """MiB as GiB, without the unit."""
    return number(None if mib is None else mib / MIB_PER_GIB, layout)


def time_unit(seconds: float) -> tuple[str, int]:
    """The unit that suits a stretch of time, and its length in seconds."""
    return ("hours", 3600) if seconds >= 7200 else ("minutes", 60) if seconds >= 180 else ("seconds", 1)


def duration(seconds: float | None) -> str:
    """A stretch of time, with its unit."""
    if seconds is None:
        return UNKNOWN
    unit, length = time_unit(seconds)
    return f"{seconds / length:,.1f}\N{NO-BREAK SPACE}{ {'hours': 'h', 'minutes': 'min'}.get(unit, 's') }"


def settings_of(job: Job) -> dict[str, list[tuple[str, str]]]:
    """Every field that is set, under the part of the job that it belongs to. Names are the JSON's."""
    document = job.to_dict()
    parts = {name: value for name, value in document.items() if isinstance(value, dict)}
    rest = {name: value for name, value in document.items() if name not in parts}
    return {name: list(_rows(part, "")) for name, part in ({"job": {"id": job.id} | rest} | parts).items()}


def _rows(part: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in part.items():
        if isinstance(value, dict):
            yield from _rows(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            if value:
                yield prefix + name, ", ".join(map(str, value))
        else:
            yield prefix + name, str(value).lower() if isinstance(value, bool) else str(value)
