"""Wildcard patterns and `=~` expressions.

`re` cannot be stopped once it backtracks, so it only matches single characters here. The search around it
visits each step of the expression at each position once, and takes the longest match, as POSIX does.
"""

import re
from collections.abc import Iterator
from itertools import count
from typing import TypeAlias

from vrambench.shell.limits import Budget

# What must stand here, or the number of a group's edge to record, or jumps in order of preference.
_Step: TypeAlias = re.Pattern[str] | int | tuple[int, ...]

_SET = r"\]?+(?:\[:\w+:\]|\\.|[^\]]){0,200}+\]"
_GLOB_TOKEN = re.compile(rf"\\.|\[[!^]?+{_SET}|[?*+@]\(|\*+(?!\()|.", re.DOTALL)
_EXPRESSION_TOKEN = re.compile(rf"\\.|\[\^?+{_SET}|\{{(?!\}})[0-9]{{0,9}}(?:,[0-9]{{0,9}})?\}}|.", re.DOTALL)
_MEMBER = re.compile(r"\[:(\w+):\]|(\\.|.)(?:-(\\.|.))?", re.DOTALL)
_WILDCARD = re.compile(r"[*?\[\\(]")
_GROUP_ENDS = {"?(": ")?", "*(": ")*", "+(": ")+", "@(": ")"}
_REPEATS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}
_CLASSES = {"alpha": "a-zA-Z", "upper": "A-Z", "lower": "a-z", "digit": "0-9", "alnum": "a-zA-Z0-9"}
_CLASSES |= {"xdigit": "0-9a-fA-F", "word": r"\w", "space": r"\s", "blank": r" \t", "cntrl": r"\0-\x1f\x7f"}
_CLASSES |= {"punct": r"!-/:-@\[-`{-~", "graph": "!-~", "print": " -~", "ascii": r"\0-\x7f"}


def escape(text: str) -> str:
    """Quoted text as part of a pattern or an expression."""
    return re.sub(r"[][*?+@!\\(){}|.^$]", r"\\\g<0>", text)


def matches(budget: Budget, pattern: str, text: str) -> bool:
    if pattern == "*" or not _WILDCARD.search(pattern):
        return pattern in ("*", text)
    if pattern.startswith("!(") and pattern.endswith(")"):
        return not matches(budget, "@" + pattern[1:], text)
    return trim(budget, text, "##", pattern) == ""


def trim(budget: Budget, text: str, operator: str, pattern: str) -> str | None:
    """`${text#pattern}` and its three relatives; None if the pattern does not match."""
    matcher = _Matcher(budget, _translate(budget, pattern), text)
    if operator[0] == "#":
        ends = matcher.ends(0)
        return text[(max if operator == "##" else min)(ends) :] if ends else None
    starts = range(len(text) + 1)[:: 1 if operator == "%%" else -1]
    return next((text[:start] for start in starts if len(text) in matcher.ends(start)), None)


def substitute(budget: Budget, text: str, operator: str, pattern: str, replacement: str) -> str:
    """`${text/pattern/replacement}` and its three relatives."""
    if operator in ("/#", "/%"):
        rest = trim(budget, text, operator[1] * 2, pattern)
        return text if rest is None else replacement + rest if operator == "/#" else rest + replacement
    if not pattern:
        return text
    budget.spend(len(text) // 16, characters=len(replacement) * (len(text) if operator == "//" else 1))
    if not _WILDCARD.search(pattern):
        return text.replace(pattern, replacement, 1 if operator == "/" else -1)
    matcher, kept, position = _Matcher(budget, _translate(budget, pattern), text), [], 0
    for start in range(len(text) or 1):
        if start >= position and (ends := matcher.ends(start)) and (max(ends) > start or not text):
            kept.append(text[position:start])
            position = max(ends)
            matcher.visited.clear()
            if operator == "/":
                break
    return replacement.join([*kept, text[position:]])


def search(budget: Budget, expression: str, text: str) -> list[str]:
    """`BASH_REMATCH` after `[[ text =~ expression ]]`."""
    matcher = _Matcher(budget, expression, text)
    for start in range(len(text) + 1):
        if ends := matcher.ends(start):
            edges = {0: start, 1: max(ends)} | ends[max(ends)]
            return [text[edges.get(edge, 0) : edges.get(edge + 1, 0)] for edge in range(0, matcher.edges, 2)]
    return []


class _Matcher:
    """An invalid expression matches nothing."""

    def __init__(self, budget: Budget, expression: str, text: str) -> None:
        budget.spend(16 + 4 * len(expression))
        self.budget, self.text = budget, text
        # Kept from one start to the next: what led to no match before leads to none now.
        self.visited: set[tuple[int, int]] = set()
        edges = count(2, 2)
        try:
            self.steps = self._group(iter(_EXPRESSION_TOKEN.findall(expression)), edges, closed=False)
        except (re.error, KeyError):
            self.steps = [()]
        self.edges = next(edges)

    def ends(self, start: int) -> dict[int, dict[int, int]]:
        """Where a match from `start` can end, each with the edges of its groups."""
        found: dict[int, dict[int, int]] = {}
        waiting: list[tuple[int, int, dict[int, int]]] = [(0, start, {})]
        while waiting:
            index, position, edges = waiting.pop()
            if (index, position) in self.visited:
                continue
            self.visited.add((index, position))
            if len(self.visited) % 64 == 0:
                self.budget.spend(16)
            if index == len(self.steps):
                found[position] = edges
            elif isinstance(step := self.steps[index], tuple):
                waiting += [(index + jump, position, edges) for jump in reversed(step)]
            elif isinstance(step, int):
                waiting.append((index + 1, position, edges | {step: position}))
            elif match := step.match(self.text, position):
                waiting.append((index + 1, match.end(), edges))
        return found

    def _group(self, tokens: Iterator[str], edges: Iterator[int], closed: bool = True) -> list[_Step]:
        choices: list[list[list[_Step]]] = [[]]
        while (token := next(tokens, "")) not in ("", ")"):
            if token == "|":
                choices.append([])
            elif token == "(":
                with self.budget.deeper():
                    choices[-1].append([edge := next(edges), *self._group(tokens, edges), edge + 1])
            elif len(bounds := _REPEATS.get(token, token)) > 2 and bounds[0] == "{":
                if not choices[-1]:
                    raise re.error("nothing to repeat")
                choices[-1].append(self._repeated(choices[-1].pop(), bounds[1:-1].split(",")))
            else:
                choices[-1].append([re.compile(_character(token), re.DOTALL)])
        if closed != bool(token):
            raise re.error("unbalanced brackets")
        *others, steps = ([step for piece in choice for step in piece] for choice in choices)
        for other in reversed(others):
            steps = [(1, len(other) + 2), *other, (len(steps) + 1,), *steps]
        return steps

    def _repeated(self, body: list[_Step], bounds: list[str]) -> list[_Step]:
        least, most = (int(bound or 0) for bound in (bounds[0], bounds[-1]))
        self.budget.spend(len(body) * max(least, most, 1) // 2)
        if bounds[-1]:
            return body * least + [(1, len(body) + 1), *body] * (most - least)
        return [*body * least, (1, len(body) + 2), *body, (-len(body) - 1,)]


def _character(token: str) -> str:
    """One character, set or anchor, as `re` spells it."""
    if token[0] != "[" or len(token) == 1:
        return token
    start = "[^" if token[1] == "^" else "["
    members = (
        _CLASSES[name] if name else "-".join(end if end[1:] else re.escape(end) for end in ends if end)
        for name, *ends in _MEMBER.findall(token[len(start) : -1])
    )
    return f"{start}{''.join(members)}]"


def _translate(budget: Budget, pattern: str) -> str:
    """A wildcard pattern as an expression."""
    budget.spend(len(pattern))
    pieces, ends = [], []
    for token in _GLOB_TOKEN.findall(pattern):
        if token in _GROUP_ENDS:
            ends.append(_GROUP_ENDS[token])
            pieces.append("(")
        elif ends and token in ("|", ")"):
            pieces.append("|" if token == "|" else ends.pop())
        elif token[0] in "*?":
            pieces.append("." if token == "?" else ".*")
        elif token[0] == "[" and len(token) > 1:
            pieces.append("[^" + token[2:] if token[1] == "!" else token)
        else:
            pieces.append(re.escape(token[-1]))
    return "".join(pieces)
