"""A position in a script's text, and the word there, cut into its quoted, literal and expanded parts."""

import re
from collections.abc import Callable
from functools import cache

from vrambench.errors import InputError
from vrambench.shell.limits import Budget
from vrambench.shell.result import IncludedLine, Notes
from vrambench.shell.syntax import (
    Arithmetic,
    Parameter,
    Part,
    Placeholder,
    RawWord,
    Redirection,
    Statement,
    Substitution,
    Text,
)

# No-break spaces come with text copied from a web page.
BLANKS = " \t\u00a0"
_BLANKS = re.compile(f"[{BLANKS}]*+(?:#[^\n]*+)?")
_EMPTY_LINES = re.compile(f"(?:[{BLANKS}\n]++|#[^\n]*+)*+")
_BROKEN_CONTINUATION = re.compile(f"\\\\[{BLANKS}]++(#[^\n]*+)?(?:\n|\\Z)|\\\\(#[{BLANKS}][^\n]*+)\n")
_REPAIRED = (
    " after a backslash (line {}) was read as the author meant it, with the command going on; "
    "bash would end the command there."
)
_OPTION = re.compile(r"""["']?(?:--?[a-z]|[+~]*\w+\.[\w.]+=|\+\w+=|\$@|\$\{@)""")
SEPARATORS = BLANKS + "\n;&|()<>"
# Not `<in >out` or `</dev/null 2>&1`, which are redirections.
PLACEHOLDER = re.compile(r"<(?!/dev/)(?:[^\W\d]|[/.])(?:[\w ./:,'-]{0,80}[\w./])?(?<! [12])>")
_QUOTED_PLACEHOLDER = re.compile(r"""<[^\W\d][\w ./-]{0,80}>(?=["'/])""")
_NAME = re.compile(r"[A-Za-z_]\w*|[0-9@*#?$!-]", re.ASCII)
_BRACED_NAME = re.compile(r"([#!](?=[\w@*#]))?([A-Za-z_]\w*|[0-9]{1,9}|[@*#?$!-])", re.ASCII)
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|[:@*]|(?=\})")
_SINGLE_QUOTED = re.compile(r"[^']*+")
_ANSI_QUOTED = re.compile(r"(?:[^'\\]++|\\.)*+", re.DOTALL)
_BACKQUOTED = re.compile(r"(?:[^`\\]++|\\.)*+", re.DOTALL)
_TO_BRACE = re.compile(r"[^}\n]*+")
_ESCAPE = re.compile(r"""\\(?:([abeEfnrtv\\'"])|(0?[0-7]{1,3})|x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{1,4}))""")
_LETTERS = dict(zip("abeEfnrtv", "\a\b\x1b\x1b\f\n\r\t\v", strict=True))
_Reader = Callable[["Cursor", bool], Statement]


class ShellSyntaxError(InputError):
    """The text is not valid bash."""


class Cursor:
    def __init__(self, text: str, line: int, budget: Budget, notes: Notes, read_statements: _Reader) -> None:
        self.text, self.budget, self.notes = text, budget, notes
        self.read_statements = read_statements
        self.position = 0
        self.here_documents: list[Redirection] = []
        self._line, self._counted = line, 0
        self._file = line.file if isinstance(line, IncludedLine) else None

    def over(self, text: str, line: int) -> "Cursor":
        """A cursor for text that is read again after its quoting is taken off."""
        self.budget.spend(characters=len(text))
        return Cursor(text, line, self.budget, self.notes, self.read_statements)

    @property
    def line(self) -> int:
        self._line += self.text.count("\n", self._counted, self.position)
        self._line -= self.text.count("\n", self.position, self._counted)
        self._counted = self.position
        self.budget.line = IncludedLine.of(self._line, self._file) if self._file else self._line
        return self.budget.line

    def peek(self) -> str:
        return self.text[self.position : self.position + 1]

    def at(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.text, self.position)

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := self.at(pattern):
            self.position = match.end()
        return match

    def skip(self, literal: str) -> bool:
        found = self.text.startswith(literal, self.position)
        if found:
            self.position += len(literal)
        return found

    def close(self, closing: str, opened_on: int) -> None:
        if not self.skip(closing):
            raise self.error(f"the closing {closing} is missing", opened_on)

    def since(self, start: int) -> str:
        return self.text[start : self.position]

    def error(self, cause: str, line: int | None = None) -> ShellSyntaxError:
        return ShellSyntaxError(
            f"{self.budget.name}, line {line or self.line}: this is not valid bash: {cause}. "
            "Correct it, or give only the launch command."
        )

    def skip_empty_lines(self) -> None:
        self.take(_EMPTY_LINES)

    def skip_blanks(self) -> None:
        """Up to the next word or line end. A continuation that bash would break is read as it was meant."""
        while True:
            self.budget.spend()
            self.take(_BLANKS)
            if self.peek() != "\\":
                return
            line = self.line
            if broken := self.take(_BROKEN_CONTINUATION):
                self.notes.gather(("A comment" if broken.lastindex else "A space") + _REPAIRED, line)
            elif not self.skip("\\\n") and not (self.position + 1 == len(self.text) and self.skip("\\")):
                return
            start = self.position
            self.skip_empty_lines()
            if "\n" in self.since(start) and self.at(_OPTION):
                self.notes.gather("A comment line or empty line" + _REPAIRED, line)
            else:
                self.position = start


def read_word(cursor: Cursor, stops: str = SEPARATORS, quoted: bool = False, pair: str = "") -> RawWord:
    """Up to the first unquoted character of `stops` that is not inside the brackets `pair`."""
    start, line = cursor.position, cursor.line
    plain = _plain(stops + pair)
    parts: list[Part] = []
    depth = 0
    while character := cursor.peek():
        cursor.budget.spend()
        if run := cursor.take(plain):
            parts.append(Text(run[0], quoted))
        elif character == "<" and not quoted and (placeholder := cursor.take(PLACEHOLDER)):
            parts.append(Placeholder(placeholder[0]))
        elif (character in stops and not depth and character != pair[:1]) or (
            character == "\\" and stops is SEPARATORS and cursor.at(_BROKEN_CONTINUATION)
        ):
            break
        else:
            depth += (character == pair[:1]) - (character == pair[1:])
            parts += _special(cursor, quoted, stops)
    return RawWord(tuple(parts), cursor.since(start), line)


def read_arithmetic(cursor: Cursor) -> RawWord | None:
    """The inside of `(( … ))`; None, with nothing consumed, where the brackets are two subshells."""
    start = cursor.position
    if cursor.skip("(("):
        expression = read_word(cursor, ")", quoted=True, pair="()")
        if cursor.skip("))"):
            return expression
    cursor.position = start
    return None


def read_subscript(cursor: Cursor) -> RawWord | None:
    if not cursor.skip("["):
        return None
    subscript = read_word(cursor, "]\n", pair="[]")
    cursor.close("]", subscript.line)
    return subscript


@cache
def _plain(stops: str) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(stops)}\\\\'\"$`]+")


def _special(cursor: Cursor, quoted: bool, stops: str) -> list[Part]:
    start, line = cursor.position, cursor.line
    character = cursor.peek()
    cursor.position += 1
    if character == "\\":
        return _escaped(cursor, quoted, stops)
    if character == "$":
        with cursor.budget.deeper():
            return _dollar(cursor, quoted)
    if character == "`":
        inside = _enclosed(cursor, _BACKQUOTED, "`")
        cursor.budget.spend(inside.count("\\"))
        inside = re.sub(r'\\([$`\\"])' if quoted else r"\\([$`\\])", r"\1", inside)
        with cursor.budget.deeper():
            body = cursor.read_statements(cursor.over(inside, line), False)
        return [Substitution(body, cursor.since(start), quoted)]
    # A here-document has no stops, and quotes mean nothing in it.
    if character == '"' and stops:
        parts = (*_leading_placeholder(cursor), *read_word(cursor, '"', quoted=True).parts)
        cursor.close('"', line)
        return list(parts) or [Text("", True)]
    if character == "'" and not quoted:
        return [*_leading_placeholder(cursor), Text(_enclosed(cursor, _SINGLE_QUOTED, "'"), True)]
    return [Text(character, quoted)]


def _leading_placeholder(cursor: Cursor) -> list[Part]:
    """In quotes, angle brackets are a placeholder only as the whole text or the start of a path."""
    match = cursor.take(_QUOTED_PLACEHOLDER)
    return [Placeholder(match[0])] if match else []


def _enclosed(cursor: Cursor, inside: re.Pattern[str], closing: str) -> str:
    start, line = cursor.position, cursor.line
    cursor.take(inside)
    text = cursor.since(start)
    cursor.close(closing, line)
    cursor.budget.spend(characters=len(text))
    return text


def _escaped(cursor: Cursor, quoted: bool, stops: str) -> list[Part]:
    character = cursor.peek()
    cursor.position += len(character)
    if character in ("\n", ""):
        return []
    if quoted and character not in "$`\\" + (stops and stops + '"'):
        return [Text("\\" + character, True)]
    return [Text(character, True)]


def _dollar(cursor: Cursor, quoted: bool) -> list[Part]:
    start, line = cursor.position - 1, cursor.line
    if name := cursor.take(_NAME):
        return [Parameter(name[0], quoted)]
    if cursor.skip("{"):
        parameter = _braced(cursor, quoted)
        if parameter is None:
            # Hydra's own interpolation, such as ${data.max_prompt_length}: pass it on as it stands.
            cursor.take(_TO_BRACE)
        cursor.close("}", line)
        return [parameter or Text(cursor.since(start), True)]
    if expression := read_arithmetic(cursor) or read_subscript(cursor):
        return [Arithmetic(expression, quoted)]
    if cursor.skip("("):
        return [Substitution(cursor.read_statements(cursor, True), cursor.since(start), quoted)]
    if not quoted and cursor.skip("'"):
        inside = _enclosed(cursor, _ANSI_QUOTED, "'")
        return [Text(unescape(inside, cursor.budget), True)]
    return [] if not quoted and cursor.peek() == '"' else [Text("$", quoted)]


def _braced(cursor: Cursor, quoted: bool) -> Parameter | None:
    head = cursor.take(_BRACED_NAME)
    subscript = read_subscript(cursor) if head else None
    found = cursor.take(_OPERATOR)
    if not head or not found:
        return None
    operator = found[0]
    between = operator[0] if operator == ":" or operator.startswith("/") else ""
    # Inside double quotes a default is quoted too, but a pattern keeps its wildcards.
    operands = [read_word(cursor, "}" + between, quoted and operator.endswith(("-", "=", "+", "?")))]
    if between and cursor.skip(between):
        operands.append(read_word(cursor, "}"))
    return Parameter(head[2], quoted, head[1] or "", subscript, operator, tuple(operands))


def unescape(text: str, budget: Budget) -> str:
    """Backslash escapes, as `$'…'`, `echo -e` and `printf` read them."""
    budget.spend(text.count("\\"))
    return _ESCAPE.sub(_character, text)


def _character(match: re.Match[str]) -> str:
    if match[1]:
        return _LETTERS.get(match[1], match[1])
    code = int(match[2], 8) if match[2] else int(match[3] or match[4], 16)
    return "\ufffd" if 0xD800 <= code <= 0xDFFF else chr(code)
