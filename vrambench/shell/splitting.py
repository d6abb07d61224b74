"""Word splitting, which cuts only what came out of an unquoted expansion."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import TypeAlias

from vrambench.shell.limits import Budget


class Origin(Enum):
    QUOTED = auto()
    LITERAL = auto()
    EXPANDED = auto()
    # Between two elements of an array. Its text joins them where the result is one string.
    BOUNDARY = auto()


Piece: TypeAlias = tuple[str, Origin]


def split_fields(budget: Budget, pieces: list[Piece], separators: str) -> list[str]:
    fields: list[str] = []
    current: list[str] = []
    for text, origin in pieces:
        if origin is Origin.BOUNDARY:
            fields += ["".join(current)] if current else []
            current = []
            continue
        start = 0
        for gap in gaps(separators).finditer(text) if origin is Origin.EXPANDED else ():
            budget.spend()
            if current or gap.start() > start or gap[0].strip(" \t\n"):
                fields.append("".join(current) + text[start : gap.start()])
            current, start = [], gap.end()
        if start < len(text) or origin is Origin.QUOTED:
            current.append(text[start:])
    return [*fields, "".join(current)] if current else fields


@lru_cache(maxsize=16)
def gaps(separators: str) -> re.Pattern[str]:
    """What stands between two fields under this `IFS`."""
    characters = set(separators)
    blanks, others = (
        re.escape("".join(kind)) for kind in (characters & set(" \t\n"), characters - set(" \t\n"))
    )
    blank, other = (f"[{kind}]" if kind else "(?!)" for kind in (blanks, others))
    return re.compile(f"(?:{blank})*+{other}(?:{blank})*+|(?:{blank})++")
