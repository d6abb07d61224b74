"""Reduces a script to its keywords and operators, with a short label for each run of words.

tree-sitter-bash 0.25 parses that outline faithfully, but not the words themselves. With no error, it joins
`a=1 b=2` or a three-stage pipeline to the next line, splits `a=$b-$c/$d.x` and `"a"\\ b` in two, fuses two
backquoted commands, gives arguments after `>log` to the redirection, and binds `!` and redirections to the
wrong statement; and it rejects `${a:-{"k":1}}` and `$(($a$b))`. tests/frameworks/shell has each of these.
"""

import re

from vrambench.shell import leaves
from vrambench.shell.cursor import BLANKS, Cursor
from vrambench.shell.syntax import Calculation, Parameter, RawWord, Redirection, Statement, Text
from vrambench.shell.words import read_arithmetic, read_word

_END = r"(?![^\s;&|()<>])"
_KEYWORD = re.compile(
    r"(?:if|then|elif|else|fi|while|until|do|done|for|select|case|esac|function|time(?: +-p)?|[{}!]|\[\[)"
    + _END
)
_OPERATOR = re.compile(r";;&|;;|;&|&&|\|\||\|&|[;|()]|&(?!>)")
_FUNCTION = re.compile(r"([\w:.-]++)[ \t]*+\([ \t]*+\)")
_FUNCTION_NAME = re.compile(r"([\w:.-]++)(?:[ \t]*+\([ \t]*+\))?")
_VARIABLE = re.compile(r"\w+")
_IN = re.compile("in" + _END)
_ESAC = re.compile("esac" + _END)
_CLOSERS = frozenset({"fi", "done", "esac", "}", ")"})
_AFTER_STATEMENT = frozenset({"then", "elif", "else", "fi", "do", "done", "}", "esac"})


class Outline:
    """A label is `s` or `w` and a position in `statements` or `words`; offsets are into `text()`."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.statements: list[Statement] = []
        self.words: list[list[RawWord]] = []
        self.negated_starts: set[int] = set()
        self.redirections_by_end: dict[int, list[Redirection]] = {}
        self.lines_by_start: dict[int, int] = {}
        self._tokens: list[str] = []
        self._length = 0
        self._complete = False
        self._open_subshells = 0

    def text(self) -> str:
        return " ".join(self._tokens) + "\n"

    def read(self, to_bracket: bool) -> None:
        """To the end of the text, or past the `)` that closes a substitution."""
        cursor, line = self.cursor, self.cursor.line
        while True:
            cursor.skip_blanks()
            if cursor.skip("\n"):
                self._terminate()
                leaves.read_here_documents(cursor)
                cursor.skip_empty_lines()
            elif not cursor.peek() or (to_bracket and not self._open_subshells and cursor.peek() == ")"):
                break
            else:
                self._token()
        if to_bracket:
            cursor.close(")", line)

    def _emit(self, token: str, complete: bool = False) -> None:
        self.lines_by_start[self._length] = self.cursor.line
        self._tokens.append(token)
        self._length += len(token) + 1
        self._complete = complete

    def _terminate(self) -> None:
        if self._complete:
            self._emit(";")

    def _statement(self, statement: Statement) -> None:
        if self._complete:
            raise self.cursor.error("a ; or a new line is missing")
        self._emit(f"s{len(self.statements)}", complete=True)
        self.statements.append(statement)

    def _label(self, words: list[RawWord]) -> None:
        self._emit(f"w{len(self.words)}")
        self.words.append(words)

    def _token(self) -> None:
        cursor, start = self.cursor, self.cursor.position
        if expression := read_arithmetic(cursor):
            self._statement(Calculation(expression))
        elif operator := cursor.take(_OPERATOR):
            self._operator(operator[0])
        elif keyword := cursor.take(_KEYWORD):
            self._keyword(keyword[0], start)
        elif function := cursor.take(_FUNCTION):
            self._function(function[1])
        else:
            self._statement(leaves.read_simple(cursor))

    def _operator(self, operator: str) -> None:
        if operator == "(" and self._complete:
            raise self.cursor.error("a ( that is not quoted follows a word")
        self._open_subshells += (operator == "(") - (operator == ")")
        if operator in _CLOSERS:
            self._close(operator)
            return
        self._emit(operator)
        if operator in (";;", ";&", ";;&"):
            self._patterns()

    def _keyword(self, keyword: str, start: int) -> None:
        if keyword in _AFTER_STATEMENT:
            self._terminate()
        if keyword in _CLOSERS:
            self._close(keyword)
        elif keyword == "[[":
            self._statement(leaves.read_conditional(self.cursor, start))
        elif keyword == "!":
            self.negated_starts ^= {self._length}
        elif keyword == "function":
            self._function(self._expect(_FUNCTION_NAME, "the function's name")[1])
        elif keyword in ("for", "select"):
            self._for()
        elif keyword == "case":
            self._case()
        elif not keyword.startswith("time"):
            self._emit(keyword)

    def _close(self, closer: str) -> None:
        self._emit(closer, complete=True)
        self.cursor.skip_blanks()
        while redirection := leaves.read_redirection(self.cursor):
            self.redirections_by_end.setdefault(self._length - 1, []).append(redirection)
            self.cursor.skip_blanks()

    def _expect(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        self.cursor.skip_blanks()
        self.cursor.skip_empty_lines()
        match = self.cursor.take(pattern)
        if not match:
            raise self.cursor.error(f"{what} is missing")
        return match

    def _name(self, name: str) -> RawWord:
        return RawWord((Text(name, False),), name, self.cursor.line)

    def _function(self, name: str) -> None:
        self._label([self._name(name)])
        self._emit("()")

    def _for(self) -> None:
        """The label holds the variable and its values, or an empty name and three expressions."""
        cursor = self.cursor
        cursor.skip_blanks()
        if cursor.skip("(("):
            words = [self._name("")]
            for closing in (";", ";", "))"):
                words.append(read_word(cursor, ";)", quoted=True, pair="()"))
                cursor.close(closing, words[0].line)
        else:
            words = [self._name(self._expect(_VARIABLE, "the loop's variable")[0])]
            cursor.skip_blanks()
            cursor.skip_empty_lines()
            everything = RawWord((Parameter("@", True),), '"$@"', cursor.line)
            words += leaves.read_words(cursor) if cursor.take(_IN) else [everything]
        self._emit("for")
        self._label(words)
        self._complete = True

    def _case(self) -> None:
        self.cursor.skip_blanks()
        self._emit("case")
        self._label([read_word(self.cursor)])
        self._expect(_IN, "the word `in`")
        self._emit("in")
        self._patterns()

    def _patterns(self) -> None:
        cursor = self.cursor
        cursor.skip_blanks()
        if cursor.skip("\n"):
            leaves.read_here_documents(cursor)
            cursor.skip_empty_lines()
        if cursor.at(_ESAC):
            # The grammar allows only `;;` after the last item, where all three endings mean the same.
            if self._tokens[-1] in (";&", ";;&"):
                self._tokens[-1] = ";;".ljust(len(self._tokens[-1]))
            return
        cursor.skip("(")
        patterns: list[RawWord] = []
        while not patterns or cursor.skip("|"):
            cursor.skip_blanks()
            patterns.append(read_word(cursor, BLANKS + "\n;|)", pair="()"))
            cursor.skip_blanks()
        if not cursor.skip(")"):
            raise cursor.error("a pattern's ) or the closing esac is missing")
        self._label(patterns)
        self._emit(")")
