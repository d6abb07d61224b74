"""A position in a script's text, and the blanks and line continuations between its words."""

import re
from collections.abc import Callable

from vrambench.errors import InputError
from vrambench.shell.limits import Budget
from vrambench.shell.notes import Notes
from vrambench.shell.result import Line
from vrambench.shell.syntax import Redirection, Statement

# No-break spaces come with text copied from a web page.
BLANKS = " \t\u00a0"
_BLANKS = re.compile(f"[{BLANKS}]*+(?:#[^\n]*+)?")
_EMPTY_LINES = re.compile(f"(?:[{BLANKS}\n]++|#[^\n]*+)*+")
BROKEN_CONTINUATION = re.compile(f"\\\\[{BLANKS}]++(#[^\n]*+)?(?:\n|\\Z)|\\\\(#[{BLANKS}][^\n]*+)\n")
_OPTION = re.compile(r"""["']?(?:--?[a-z]|[+~]*\w+\.[\w.]+=|\+\w+=|\$@|\$\{@)""")


class ShellSyntaxError(InputError):
    """The text is not valid bash."""


class Cursor:
    def __init__(
        self,
        text: str,
        line: int,
        budget: Budget,
        notes: Notes,
        read_statements: Callable[["Cursor", bool], Statement],
    ) -> None:
        self.text, self.budget, self.notes = text, budget, notes
        self.read_statements = read_statements
        self.position = 0
        self.here_documents: list[Redirection] = []
        self._line, self._counted = line, 0
        self._file = line.file if isinstance(line, Line) else None

    def over(self, text: str, line: int) -> "Cursor":
        """A cursor for text that is read again after its quoting is taken off."""
        self.budget.spend(characters=len(text))
        return Cursor(text, line, self.budget, self.notes, self.read_statements)

    @property
    def line(self) -> int:
        self._line += self.text.count("\n", self._counted, self.position)
        self._line -= self.text.count("\n", self.position, self._counted)
        self._counted = self.position
        self.budget.line = Line.of(self._line, self._file) if self._file else self._line
        return self.budget.line

    def peek(self) -> str:
        return self.text[self.position : self.position + 1]

    def at(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.text, self.position)

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self.text, self.position)
        if match:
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
            if broken := self.take(BROKEN_CONTINUATION):
                self._note_repair("A comment" if broken.lastindex else "A space", line)
            elif not self.skip("\\\n") and not (self.position + 1 == len(self.text) and self.skip("\\")):
                return
            start = self.position
            self.skip_empty_lines()
            if "\n" in self.since(start) and self.at(_OPTION):
                self._note_repair("A comment line or empty line", line)
            else:
                self.position = start

    def _note_repair(self, what: str, line: int) -> None:
        self.notes.gather(
            f"{what} after a backslash (line {{}}) was read as the author meant it, with the command "
            "going on; bash would end the command there.",
            line,
        )
