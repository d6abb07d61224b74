"""Reads what has words but no statements inside: simple commands, `[[ … ]]` and redirections."""

import re

from vrambench.shell.cursor import BLANKS, Cursor
from vrambench.shell.syntax import (
    Assignment,
    Conditional,
    RawWord,
    Redirected,
    Redirection,
    Simple,
    Statement,
    Substitution,
    Text,
)
from vrambench.shell.words import PLACEHOLDER, read_subscript, read_word

DECLARATIONS = frozenset({"declare", "export", "local", "readonly", "typeset"})
_TARGET = re.compile(r"(?:[A-Za-z_]\w*+)(?=(?:\[[^\n=]{1,200}\])?\+?=)", re.ASCII)
_KEYED_ELEMENT = re.compile(r"\[[^\n=]{1,200}\]\+?=")
_REDIRECTION = re.compile(r"(\d?)(<<<|<<-?|&>>?|>>|[<>]&|>\||<>|[<>](?!\())")
_PROCESS = re.compile(r"[<>]\(")
_TEST_OPERATOR = re.compile(r"&&|\|\||[()<>]")
_TEST_END = re.compile(r"\]\](?![^\s;&|)<>])")


def read_simple(cursor: Cursor) -> Statement:
    start, line = cursor.position, cursor.line
    assignments: list[Assignment] = []
    words: list[RawWord | Assignment] = []
    redirections: list[Redirection] = []
    end, declaring = start, False
    while True:
        if redirection := read_redirection(cursor):
            redirections.append(redirection)
        elif (declaring or not words) and (target := cursor.take(_TARGET)):
            (words if declaring else assignments).append(_assignment(cursor, target[0]))
        elif (word := _argument(cursor)).source:
            declaring = declaring or (not words and word.source in DECLARATIONS)
            words.append(word)
        else:
            break
        end = cursor.position
        cursor.skip_blanks()
    if end == start:
        raise cursor.error(f"{cursor.peek()!r} is out of place")
    simple = Simple(assignments, words, cursor.text[start:end], line)
    return Redirected(simple, redirections) if redirections else simple


def read_words(cursor: Cursor) -> list[RawWord]:
    """Up to the end of the line or the next operator."""
    words = []
    cursor.skip_blanks()
    while (word := read_word(cursor)).source:
        words.append(word)
        cursor.skip_blanks()
    return words


def read_conditional(cursor: Cursor, start: int) -> Conditional:
    line = cursor.line
    words: list[RawWord] = []
    while True:
        cursor.skip_blanks()
        cursor.skip_empty_lines()
        if cursor.take(_TEST_END):
            return Conditional(words, cursor.since(start), line)
        previous = words[-1].source if words else ""
        if previous in ("=~", "==", "=", "!="):
            word = read_word(cursor, BLANKS + "\n;&)", pair="()")
        elif operator := cursor.take(_TEST_OPERATOR):
            word = RawWord((Text(operator[0], False),), operator[0], line)
        else:
            word = read_word(cursor)
        if not word.source:
            raise cursor.error("the closing ]] is missing", line)
        words.append(word)


def read_redirection(cursor: Cursor) -> Redirection | None:
    match = cursor.at(_REDIRECTION)
    if not match or PLACEHOLDER.match(cursor.text, match.end(1)):
        return None
    cursor.position = match.end()
    cursor.skip_blanks()
    redirection = Redirection(match[1], match[2], _argument(cursor))
    if not redirection.target.source:
        raise cursor.error(f"nothing follows {match[2]}")
    if match[2] in ("<<", "<<-"):
        cursor.here_documents.append(redirection)
    return redirection


def read_here_documents(cursor: Cursor) -> None:
    """At the start of a line: the texts that the line before has announced."""
    for redirection in cursor.here_documents:
        delimiter = re.sub(r"""['"\\]""", "", redirection.target.source)
        tabs = r"\t*+" if redirection.operator == "<<-" else ""
        cursor.budget.spend(20 + len(delimiter))
        ending = re.compile(f"\n{tabs}{re.escape(delimiter)}[ \t]*+(?=\n|\\Z)")
        start, line = cursor.position, cursor.line
        end = ending.search(cursor.text, start - 1)
        text = cursor.text[start : end.start() + 1 if end else None]
        cursor.position = min(end.end() + 1, len(cursor.text)) if end else len(cursor.text)
        if tabs:
            cursor.budget.spend(text.count("\n"))
            text = re.sub(r"(?m)^\t+", "", text)
        if delimiter == redirection.target.source:
            redirection.target = read_word(cursor.over(text, line), "", quoted=True)
        else:
            redirection.target = RawWord((Text(text, True),), text, line)
    cursor.here_documents.clear()


def _argument(cursor: Cursor) -> RawWord:
    start = cursor.position
    if not cursor.take(_PROCESS):
        return read_word(cursor)
    line = cursor.line
    with cursor.budget.deeper():
        body = cursor.read_statements(cursor, True)
    return RawWord((Substitution(body, cursor.since(start), True),), cursor.since(start), line)


def _assignment(cursor: Cursor, name: str) -> Assignment:
    subscript = read_subscript(cursor)
    append = cursor.skip("+")
    cursor.close("=", cursor.line)
    if name and cursor.skip("("):
        return Assignment(name, subscript, append, _elements(cursor))
    return Assignment(name, subscript, append, read_word(cursor))


def _elements(cursor: Cursor) -> list[Assignment]:
    line = cursor.line
    elements = []
    while True:
        cursor.skip_blanks()
        if cursor.skip("\n"):
            cursor.skip_empty_lines()
        elif cursor.at(_KEYED_ELEMENT):
            elements.append(_assignment(cursor, ""))
        elif (word := read_word(cursor)).source:
            elements.append(Assignment("", None, False, word))
        else:
            cursor.close(")", line)
            return elements
