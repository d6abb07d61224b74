"""Wildcard patterns and `=~` expressions, matched by an engine that can be stopped."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from vrambench.shell.limits import Budget

if TYPE_CHECKING:
    import regex

_TIMEOUT_SECONDS = 0.25
_MAX_REPEATS = 10_000
_TOKEN = re.compile(r"\\.|\[[!^]?+\]?+(?:\[:\w+:\]|\\.|[^\]]){0,200}+\]|[?*+@]\(|\*+(?!\()|.", re.DOTALL)
_WILDCARD = re.compile(r"[*?\[\\(]")
_GROUP_ENDS = {"?(": ")?", "*(": ")*", "+(": ")+", "@(": ")"}


def escape(text: str) -> str:
    """Quoted text as part of a pattern or an expression."""
    return re.sub(r"[][*?+@!\\(){}|.^$]", r"\\\g<0>", text)


def matches(budget: Budget, pattern: str, text: str) -> bool:
    if pattern == "*" or not _WILDCARD.search(pattern):
        return pattern in ("*", text)
    if pattern.startswith("!(") and pattern.endswith(")"):
        return not matches(budget, "@" + pattern[1:], text)
    return _first_match(budget, pattern, text, [(0, len(text))]) is not None


def trim(budget: Budget, text: str, operator: str, pattern: str) -> str | None:
    """`${text#pattern}` and its three relatives; None if the pattern does not match."""
    from_start, longest = operator[0] == "#", len(operator) == 2
    cuts = range(len(text), -1, -1) if from_start == longest else range(len(text) + 1)
    span = _first_match(budget, pattern, text, ((0, cut) if from_start else (cut, len(text)) for cut in cuts))
    return None if span is None else text[: span[0]] + text[span[1] :]


def substitute(budget: Budget, text: str, operator: str, pattern: str, replacement: str) -> str:
    """`${text/pattern/replacement}` and its three relatives."""
    if operator in ("/#", "/%"):
        rest = trim(budget, text, operator[1] * 2, pattern)
        return text if rest is None else replacement + rest if operator == "/#" else rest + replacement
    if not pattern:
        return text
    budget.spend(len(text) // 16, characters=len(replacement) * (len(text) if operator == "//" else 1))
    with _engine(budget, _translate(budget, pattern)) as compiled:
        if compiled is None:
            return text
        return compiled.sub(
            lambda match: replacement if match[0] or not text else "",
            text,
            count=int(operator == "/"),
            timeout=_TIMEOUT_SECONDS,
        )


def search(budget: Budget, expression: str, text: str) -> list[str]:
    """`BASH_REMATCH` after `[[ text =~ expression ]]`."""
    with _engine(budget, expression) as compiled:
        match = compiled.search(text, timeout=_TIMEOUT_SECONDS) if compiled else None
    return [match[0], *match.groups("")] if match else []


def _first_match(
    budget: Budget, pattern: str, text: str, spans: Iterable[tuple[int, int]]
) -> tuple[int, int] | None:
    with _engine(budget, _translate(budget, pattern)) as compiled:
        for index, (start, end) in enumerate(spans):
            budget.spend(index % 4 == 0, characters=end - start)
            if compiled and compiled.fullmatch(text, start, end, timeout=_TIMEOUT_SECONDS):
                return start, end
    return None


@contextmanager
def _engine(budget: Budget, expression: str) -> Iterator["regex.Pattern[str] | None"]:
    """None for an invalid expression, which matches nothing."""
    # Imported here: many scripts match no pattern, and it takes as long to import as this package.
    import regex

    budget.spend(64 + 4 * len(expression))
    # The engine writes counted repeats out in full, before any timeout applies.
    if math.prod(int(count[:9]) or 1 for count in re.findall(r"\{([0-9]+)", expression)) > _MAX_REPEATS:
        raise budget.exhausted()
    try:
        compiled = regex.compile(expression, regex.DOTALL)
    except regex.error:
        compiled = None
    try:
        yield compiled
    except (TimeoutError, MemoryError):
        raise budget.exhausted() from None


def _translate(budget: Budget, pattern: str) -> str:
    budget.spend(len(pattern))
    pieces, ends = [], []
    for token in _TOKEN.findall(pattern):
        if token in _GROUP_ENDS:
            ends.append(_GROUP_ENDS[token])
            pieces.append("(?:")
        elif ends and token in ("|", ")"):
            pieces.append("|" if token == "|" else ends.pop())
        elif token[0] in "*?":
            pieces.append("." if token == "?" else ".*")
        elif token[0] == "[" and len(token) > 1:
            pieces.append("[^" + token[2:] if token[1] == "!" else token)
        else:
            pieces.append(re.escape(token[-1]))
    return "".join(pieces)
