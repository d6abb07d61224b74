"""Brace expansion: `a{b,c}` and `{1..4}`."""

import re
from collections.abc import Iterator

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
