"""`test`, `[ … ]` and `[[ … ]]`, in three values: true, false and undecidable."""

import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

from vrambench.shell import arithmetic, devices, files, patterns, variables
from vrambench.shell.expansion import expand_pattern, expand_text
from vrambench.shell.holes import has_hole, known_part
from vrambench.shell.state import Shell, Status
from vrambench.shell.syntax import Conditional

# Undecidable is the text that the answer depends on, which is empty where that is the file system.
_Truth: TypeAlias = bool | str
_NUMERIC = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}
_BINARY = frozenset({"=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMERIC})
_UNARY = re.compile("-[abcdefghknoprstuvwxzGLNOS]")
_INTEGER = re.compile(r"\s*[-+]?[0-9]{1,18}\s*")


def test_command(shell: Shell, arguments: Sequence[str], source: str) -> Status:
    return _Test(shell, arguments, lambda index, _: arguments[index], extended=False).status(source)


def test_conditional(shell: Shell, statement: Conditional) -> Status:
    def operand(index: int, as_pattern: bool) -> str:
        return (expand_pattern if as_pattern else expand_text)(shell, statement.words[index])

    tokens = [word.source for word in statement.words]
    return _Test(shell, tokens, operand, extended=True).status(statement.source)


def compare(shell: Shell, text: str, pattern: str) -> _Truth:
    """Whether text matches a wildcard pattern."""
    text, pattern = variables.settle(shell, text), variables.settle(shell, pattern)
    if has_hole(pattern):
        return text + pattern
    matched = patterns.matches(shell.budget, pattern, text)
    # A match in which only `*` can have met the holes holds whatever they are.
    if not has_hole(text) or (matched and not re.search(r"[?\[(]", pattern)):
        return matched
    return text


class _Test:
    def __init__(
        self, shell: Shell, tokens: Sequence[str], operand: Callable[[int, bool], str], extended: bool
    ) -> None:
        self.shell, self.tokens, self.operand, self.extended = shell, tokens, operand, extended
        self.position = 0
        self.live = True

    def status(self, source: str) -> Status:
        try:
            truth = self._joined(True) if self.tokens else False
            if self.position != len(self.tokens):
                raise SyntaxError
        except SyntaxError:
            holes = self.shell.holes.derived(self.tokens)
            return self.shell.undecidable(source, holes) if holes else 2
        return self.shell.undecidable(source, truth) if isinstance(truth, str) else int(not truth)

    def _peek(self, ahead: int = 0) -> str | None:
        return self.tokens[self.position + ahead] if self.position + ahead < len(self.tokens) else None

    def _joined(self, decisive: bool) -> _Truth:
        """Terms joined by "or", which one true term decides, or by "and", which one false term decides."""
        joint = ("&&", "||")[decisive] if self.extended else ("-a", "-o")[decisive]
        live, truths = self.live, []
        while True:
            truths.append(self._joined(False) if decisive else self._term())
            self.live = self.live and truths[-1] is not decisive
            if self._peek() != joint:
                break
            self.position += 1
        self.live = live
        if decisive in truths:
            return decisive
        doubts = [truth for truth in truths if isinstance(truth, str)]
        return ("".join(doubts) if all(doubts) else "") if doubts else not decisive

    def _term(self) -> _Truth:
        token, following, start = self._peek(), self._peek(1), self.position
        self.shell.budget.spend()
        if token is None:
            raise SyntaxError
        if following is not None and following in _BINARY and self._peek(2) is not None:
            self.position += 3
            return self.live and self._binary(start, following)
        self.position += 1
        if following is not None and token in ("!", "("):
            with self.shell.budget.deeper():
                truth = self._term() if token == "!" else self._joined(True)
            if token == "!":
                return truth if isinstance(truth, str) else not truth
            if self._peek() != ")":
                raise SyntaxError
            self.position += 1
            return truth
        if following is not None and _UNARY.fullmatch(token):
            self.position += 1
            return self.live and self._unary(token, self.operand(start + 1, False))
        return self.live and self._unary("-n", self.operand(start, False))

    def _unary(self, operator: str, text: str) -> _Truth:
        shell = self.shell
        if operator == "-v":
            name, bracket, subscript = text.partition("[")
            if bracket:
                value = arithmetic.element(shell, name, arithmetic.element_key(shell, name, subscript[:-1]))
            else:
                value = variables.value_of(shell, name) if variables.NAME.fullmatch(name) else None
            if value is None:
                variables.assume_unset(shell, name)
                shell.found_empty.append(name)
            return text if has_hole(text) else value is not None
        text = variables.settle(shell, text)
        if operator in ("-n", "-z"):
            return text if text and not known_part(text) else bool(text) == (operator == "-n")
        if operator in ("-e", "-f", "-r", "-s") and files.holds_settings(shell, text):
            return True
        probe = devices.probe_status(shell, ["test", text], f"[ {operator} {known_part(text)} ]")
        return bool(text) and ("" if probe is None else probe == 0)

    def _binary(self, start: int, operator: str) -> _Truth:
        shell = self.shell
        left = self.operand(start, False)
        right = self.operand(start + 2, self.extended and operator in ("=", "==", "!=", "=~"))
        if operator in _NUMERIC:
            return self._numeric(left, operator, right)
        if operator in ("-nt", "-ot", "-ef"):
            return ""
        if self.extended and operator in ("=", "==", "!="):
            equal = compare(shell, left, right)
            return equal if isinstance(equal, str) else equal != (operator == "!=")
        left, right = variables.settle(shell, left), variables.settle(shell, right)
        if has_hole(left + right):
            return left + right
        if operator == "=~":
            groups = patterns.search(shell.budget, right, left)
            variables.store_list(shell, "BASH_REMATCH", groups)
            return bool(groups)
        return {"<": left < right, ">": left > right, "!=": left != right}.get(operator, left == right)

    def _numeric(self, left: str, operator: str, right: str) -> _Truth:
        if self.extended:
            left, right = (str(arithmetic.calculate(self.shell, side)) for side in (left, right))
        if has_hole(left + right):
            return left + right
        if not (_INTEGER.fullmatch(left) and _INTEGER.fullmatch(right)):
            raise SyntaxError
        return bool(arithmetic.OPERATIONS[_NUMERIC[operator]](int(left), int(right)))
