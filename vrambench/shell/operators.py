"""The operators of `${…}` that change a value: trimming, replacing, case and slices."""

import shlex
from collections.abc import Sequence
from typing import TypeVar

from vrambench.shell import patterns
from vrambench.shell.escapes import unescape
from vrambench.shell.holes import has_hole
from vrambench.shell.state import Shell

_Item = TypeVar("_Item")


def transform(shell: Shell, value: str, operator: str, pattern: str, replacement: str) -> str:
    shell.budget.spend(characters=len(value))
    if has_hole(pattern):
        return shell.holes.derived([value, pattern])
    if operator[0] in "#%":
        result = patterns.trim(shell.budget, value, operator, pattern)
        result = value if result is None else result
        # The last part of a path is the same whatever comes before it.
        if operator == "##" and pattern.startswith("*") and not pattern.endswith(("*", "?", "]")):
            return result
    elif operator[0] == "/":
        result = patterns.substitute(shell.budget, value, operator, pattern, replacement)
    elif operator == "@":
        result = _at(shell, value, pattern)
    else:
        result = _case(shell, value, operator, pattern)
    return shell.holes.derived([value]) if has_hole(value) and not has_hole(result) else result


def sliced(items: Sequence[_Item], offset: int, length: int | None) -> Sequence[_Item]:
    start = offset if offset >= 0 else len(items) + offset
    if start < 0:
        return items[:0]
    return items[start : None if length is None else length if length < 0 else start + length]


def _case(shell: Shell, value: str, operator: str, pattern: str) -> str:
    change = str.upper if operator[0] == "^" else str.lower
    head, tail = (value, "") if len(operator) == 2 else (value[:1], value[1:])
    if not pattern:
        return change(head) + tail
    shell.budget.spend(len(head))
    return "".join(change(c) if patterns.matches(shell.budget, pattern, c) else c for c in head) + tail


def _at(shell: Shell, value: str, letter: str) -> str:
    if letter == "Q":
        quoted = shlex.quote(value)
        return quoted if quoted != value else f"'{value}'"
    if letter == "E":
        return unescape(value, shell.budget)
    if letter in ("U", "u", "L"):
        return _case(shell, value, {"U": "^^", "u": "^", "L": ",,"}[letter], "")
    return shell.unknown_output(f"${{…@{letter}}}")
