"""The parsed form of a script. Named tuples, since twenty dataclasses would triple the import time."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias


class Text(NamedTuple):
    text: str
    quoted: bool


class Parameter(NamedTuple):
    """`${<prefix>name[subscript]<operator><operands>}`, where the prefix is `#`, `!` or nothing."""

    name: str
    quoted: bool
    prefix: str = ""
    subscript: RawWord | None = None
    operator: str = ""
    operands: tuple[RawWord, ...] = ()


class Substitution(NamedTuple):
    body: Statement
    source: str
    quoted: bool


class Arithmetic(NamedTuple):
    expression: RawWord
    quoted: bool


class Placeholder(NamedTuple):
    source: str


Part: TypeAlias = Text | Parameter | Substitution | Arithmetic | Placeholder


class RawWord(NamedTuple):
    parts: tuple[Part, ...]
    source: str
    line: int


class Assignment(NamedTuple):
    """An array's element is an assignment with no name, and with no subscript unless it gives one."""

    name: str
    subscript: RawWord | None
    append: bool
    value: RawWord | list[Assignment]


class Redirection:
    """Mutable, because a here-document's text comes after the rest of its line."""

    def __init__(self, descriptor: str, operator: str, target: RawWord) -> None:
        self.descriptor, self.operator, self.target = descriptor, operator, target


class Simple(NamedTuple):
    assignments: list[Assignment]
    words: list[RawWord | Assignment]
    source: str
    line: int


class Conditional(NamedTuple):
    """`[[ … ]]`; its operators are words too."""

    words: list[RawWord]
    source: str
    line: int


class Calculation(NamedTuple):
    expression: RawWord


class Block(NamedTuple):
    statements: list[Statement]


class Chain(NamedTuple):
    """Statements with the `&&` or `||` in front of each; the first has none."""

    links: list[tuple[str, Statement]]


class Pipeline(NamedTuple):
    stages: list[Statement]


class Negation(NamedTuple):
    body: Statement


class Subshell(NamedTuple):
    body: Statement
    background: bool = False


class Redirected(NamedTuple):
    body: Statement
    redirections: list[Redirection]


class If(NamedTuple):
    """Conditions with their bodies; `else` has an empty condition, which is true."""

    branches: list[tuple[Statement, Statement]]


class While(NamedTuple):
    condition: Statement
    body: Statement
    step: Statement


class For(NamedTuple):
    name: str
    words: list[RawWord]
    body: Statement


class CaseItem(NamedTuple):
    patterns: list[RawWord]
    body: Statement
    ending: str


class CaseClause(NamedTuple):
    subject: RawWord
    items: list[CaseItem]


class Function(NamedTuple):
    name: str
    body: Statement


Leaf: TypeAlias = Simple | Conditional | Calculation
Compound: TypeAlias = Block | Chain | Pipeline | Negation | Subshell | Redirected
Statement: TypeAlias = Leaf | Compound | If | While | For | CaseClause | Function

NOTHING = Block([])


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())
