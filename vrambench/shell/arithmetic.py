"""Bash's 64-bit integer arithmetic. It works on expanded text, as bash does: `a=1+2; $(($a*3))` is 7."""

import operator
import re
from collections.abc import Callable
from contextlib import suppress

from vrambench.shell import variables
from vrambench.shell.holes import HOLE, has_hole, only_holes
from vrambench.shell.state import Shell

_TOKEN = re.compile(
    rf"(?:[\w#]|{HOLE.pattern})++(?:\[[^\]]{{0,200}}\])?|\*\*|\+\+|--|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=?|[^\s\"]"
)
_NUMBER = re.compile(r"0[xX]([0-9a-fA-F]{1,64})|(0[0-7]{0,64})|([1-9][0-9]{0,64})|([0-9]{1,2})#(\w{1,64})")
_LEVELS = (",", "= += -= *= /= %= <<= >>= &= |= ^=", "?", "||", "&&", "|", "^", "&", "== !=")
_PRECEDENCE = {
    symbol: level
    for level, symbols in enumerate((*_LEVELS, "< <= > >=", "<< >>", "+ -", "* / %", "**"))
    for symbol in symbols.split()
}
_ASSIGNMENT = _PRECEDENCE["="]


def _divide(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": lambda left, right: left - right * _divide(left, right),
    "**": lambda left, right: pow(left, right, 1 << 64),
    "<<": lambda left, right: left << (right & 63),
    ">>": lambda left, right: left >> (right & 63),
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "&&": lambda left, right: bool(left and right),
    "||": lambda left, right: bool(left or right),
    ",": lambda _, right: right,
}


def calculate(shell: Shell, expression: str) -> int | str:
    """The number, or holes where an operand is unknown or bash would report an error."""
    if expression.isascii() and expression.isdigit() and len(expression) < 19 and expression[0] != "0":
        return int(expression)
    shell.budget.spend(1 + len(expression) // 4)
    try:
        return _Calculator(shell, expression).whole()
    except (SyntaxError, ZeroDivisionError):
        return shell.holes.derived([expression]) or shell.unknown_output(f"$(({expression}))")


def element_key(shell: Shell, name: str, subscript: str) -> str:
    """An expanded subscript as the key of an element; it has holes if it cannot be known."""
    variable = variables.lookup(shell, name)
    if "A" in variable.flags:
        return subscript
    index = calculate(shell, subscript)
    if isinstance(index, int) and index < 0 and variable.elements:
        index += int(list(variable.elements)[-1]) + 1
    return str(index)


def element(shell: Shell, name: str, key: str) -> str | None:
    variable = variables.lookup(shell, name)
    elements = variable.elements
    if has_hole(key):
        return shell.holes.derived([key])
    if variable.doubt and "A" not in variable.flags:
        return variable.doubt
    if key in elements:
        return elements[key]
    # An element that is wholly unknown may have been split into several.
    shell.budget.spend(len(elements) // 8)
    return shell.holes.derived(filter(only_holes, elements.values())) or None


def set_element(shell: Shell, name: str, key: str, value: str) -> None:
    variable = variables.lookup(shell, name)
    if has_hole(key):
        elements = dict.fromkeys(variable.elements or ["0"], shell.holes.derived([key]))
    else:
        elements = {**variable.elements, key: value}
    if "A" not in variable.flags:
        elements = dict(sorted(elements.items(), key=lambda item: int(item[0])))
    variables.store(shell, name, elements, "" if "A" in variable.flags else "a")


class _Calculator:
    """Precedence climbing. `live` is False on the side that `&&`, `||` or `?:` skips."""

    def __init__(self, shell: Shell, expression: str) -> None:
        self.shell = shell
        self.tokens = ["", *reversed(_TOKEN.findall(expression))]
        self.live = True
        # The holes of a condition that decides whether the present operand is evaluated.
        self.doubt = ""

    def whole(self) -> int | str:
        value = self._expression(0) if self.tokens[-1] else 0
        self._expect("")
        return value

    def _expect(self, token: str) -> None:
        if self.tokens.pop() != token:
            raise SyntaxError

    def _expression(self, lowest: int) -> int | str:
        with self.shell.budget.deeper():
            assigns = len(self.tokens) > 2 and _PRECEDENCE.get(self.tokens[-2]) == _ASSIGNMENT
            left = self._assignment() if assigns else self._operand()
            while (level := _PRECEDENCE.get(self.tokens[-1], -1)) >= lowest:
                symbol = self.tokens.pop()
                if symbol == "?":
                    left = self._choice(left)
                elif symbol in ("&&", "||"):
                    right = self._only_if(left, symbol == "&&", level + 1)
                    decided = isinstance(left, int) and bool(left) == (symbol == "||")
                    left = int(bool(left)) if decided else self._apply(symbol, left, right)
                else:
                    left = self._apply(symbol, left, self._expression(level + (symbol != "**")))
            return left

    def _assignment(self) -> int | str:
        target, symbol = self.tokens.pop(), self.tokens.pop()
        before = 0 if symbol == "=" else self._read(target, counter=True)
        value = self._expression(_ASSIGNMENT)
        return self._write(target, value if symbol == "=" else self._apply(symbol[:-1], before, value))

    def _choice(self, condition: int | str) -> int | str:
        first = self._only_if(condition, True, 0)
        self._expect(":")
        second = self._only_if(condition, False, _PRECEDENCE["?"])
        if isinstance(condition, str):
            return first if first == second else condition
        return first if condition else second

    def _only_if(self, condition: int | str, wanted: bool, lowest: int) -> int | str:
        before = self.live, self.doubt
        if isinstance(condition, str):
            self.doubt = condition
        elif bool(condition) != wanted:
            self.live = False
        value = self._expression(lowest)
        self.live, self.doubt = before
        return value

    def _apply(self, symbol: str, left: int | str, right: int | str) -> int | str:
        if not self.live:
            return 0
        if isinstance(left, str) or isinstance(right, str):
            return self.shell.holes.derived([str(left), str(right)])
        if symbol not in OPERATIONS or (symbol == "**" and right < 0):
            raise SyntaxError
        return _wrapped(OPERATIONS[symbol](left, right))

    def _operand(self) -> int | str:
        token = self.tokens.pop()
        if not token:
            raise SyntaxError
        if token == "(":
            value = self._expression(0)
            self._expect(")")
            return value
        if token in ("++", "--") and variables.NAME.match(self.tokens[-1]):
            target = self.tokens.pop()
            return self._write(target, self._apply(token[0], self._read(target, counter=True), 1))
        if token in ("+", "-", "!", "~", "++", "--"):
            symbol, left = {"-": ("-", 0), "!": ("==", 0), "~": ("^", -1)}.get(token, ("+", 0))
            return self._apply(symbol, left, self._expression(_PRECEDENCE["**"] + 1))
        if self.tokens[-1] in ("++", "--"):
            sign = self.tokens.pop()[0]
            if variables.NAME.match(token):
                value = self._read(token, counter=True)
                self._write(token, self._apply(sign, value, 1))
                return value
            self.tokens += [sign, sign]
        return self._read(token)

    def _read(self, token: str, counter: bool = False) -> int | str:
        """A counter starts from zero; any other variable that nothing sets is unknown."""
        if has_hole(token):
            return self.shell.holes.derived([token])
        if not variables.NAME.match(token):
            return _number(token)
        if not self.live:
            return 0
        name, bracket, subscript = token.partition("[")
        if bracket:
            text = element(self.shell, name, element_key(self.shell, name, subscript[:-1])) or ""
        else:
            text = variables.value_or_hole(self.shell, name)
        return calculate(self.shell, variables.settle(self.shell, text) if counter else text)

    def _write(self, token: str, value: int | str) -> int | str:
        name, bracket, subscript = token.partition("[")
        if not variables.NAME.fullmatch(name):
            raise SyntaxError
        text = self.doubt or str(value)
        if self.live and bracket:
            set_element(self.shell, name, element_key(self.shell, name, subscript[:-1]), text)
        elif self.live:
            variables.assign(self.shell, name, text)
        return value


def _number(token: str) -> int:
    if match := _NUMBER.fullmatch(token):
        hexadecimal, octal, decimal, base, digits = match.groups()
        radix = int(base or (16 if hexadecimal else 8 if octal else 10))
        with suppress(ValueError):
            return _wrapped(int(hexadecimal or octal or decimal or digits, radix))
    raise SyntaxError


def _wrapped(value: int) -> int:
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)
