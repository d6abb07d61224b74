"""How one word becomes several: brace expansion, and the splitting of unquoted expansions."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from typing import TypeAlias

from vrambench.shell.limits import Budget
from vrambench.shell.syntax import Part, Text

_OPEN, _COMMA, _CLOSE = (Text(character, False) for character in "{,}")
_SEQUENCE = re.compile(
    r"(?:(-?[0-9]{1,18})\.\.(-?[0-9]{1,18})|([a-zA-Z])\.\.([a-zA-Z]))(?:\.\.-?([0-9]{1,18}))?"
)


def expand_braces(budget: Budget, parts: tuple[Part, ...]) -> list[tuple[Part, ...]]:
    if not any(isinstance(part, Text) and not part.quoted and "{" in part.text for part in parts):
        return [parts]
    atoms: list[Part] = []
    for part in parts:
        if isinstance(part, Text) and not part.quoted:
            budget.spend(len(part.text) // 4)
            atoms += [Text(piece, False) for piece in re.split("([{,}])", part.text) if piece]
        else:
            atoms.append(part)
    return list(_expand(budget, tuple(atoms)))


def _expand(budget: Budget, atoms: tuple[Part, ...]) -> Iterator[tuple[Part, ...]]:
    waiting = [atoms]
    while waiting:
        atoms = waiting.pop()
        for start, atom in enumerate(atoms):
            if atom == _OPEN and (group := _group(budget, atoms, start)):
                choices, end = group
                budget.spend(len(choices) * (1 + len(atoms) // 4))
                waiting += [atoms[:start] + choice + atoms[end + 1 :] for choice in reversed(choices)]
                break
        else:
            yield atoms


def _group(budget: Budget, atoms: tuple[Part, ...], start: int) -> tuple[list[tuple[Part, ...]], int] | None:
    """The choices between the brace at `start` and its partner, and where that partner is."""
    budget.spend(1 + len(atoms) // 8)
    depth, choices, begin = 0, [], start + 1
    for index in range(start, len(atoms)):
        depth += (atoms[index] == _OPEN) - (atoms[index] == _CLOSE)
        if depth == 0 or (depth == 1 and atoms[index] == _COMMA):
            choices.append(atoms[begin:index])
            begin = index + 1
        if depth == 0:
            choices = choices if len(choices) > 1 else _sequence(budget, choices[0])
            return (choices, index) if choices else None
    return None


def _sequence(budget: Budget, inside: tuple[Part, ...]) -> list[tuple[Part, ...]]:
    only = inside[0] if len(inside) == 1 else None
    match = _SEQUENCE.fullmatch(only.text) if isinstance(only, Text) and not only.quoted else None
    if not match:
        return []
    first, last = (int(match[1]), int(match[2])) if match[1] else (ord(match[3]), ord(match[4]))
    direction = 1 if first <= last else -1
    values = range(first, last + direction, (int(match[5] or 1) or 1) * direction)
    budget.spend(len(values))
    if not match[1]:
        return [(Text(chr(value), True),) for value in values]
    padded = any(re.match(r"-?0\d", end) for end in (match[1], match[2]))
    width = max(len(match[1]), len(match[2])) if padded else 0
    return [(Text(str(value).zfill(width), True),) for value in values]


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
