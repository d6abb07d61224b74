"""Expressions: what is made of plain values is computed, and the rest says why it is not known."""

import ast
import operator
import re
from abc import ABC
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from vrambench.config.python.result import (
    HOLE,
    MAX_ITEMS,
    MAX_TEXT,
    SCALARS,
    UNPACKED,
    Call,
    Name,
    OwnFunction,
    Part,
    PlacedDict,
    Scope,
    UnknownValue,
    cause_of,
)
from vrambench.config.python.state import MISSING, EvaluatorState, doubted, is_object

MAX_ROUNDS = 200  # of a loop; a longer one is taken once, as one whose length is not known
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitOr: operator.or_,
    ast.BitAnd: operator.and_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
WIDE_FORMAT = re.compile(r"\d{4}|\*")
_Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp


def _arithmetic(kind: type, left: Any, right: Any) -> Any:
    """Refuses beforehand what would be huge."""
    if kind in (ast.Pow, ast.LShift) and abs(right) > 256:
        raise OverflowError
    for sequence, times in ((left, right), (right, left)) if kind is ast.Mult else ():
        if isinstance(sequence, str | list | tuple) and len(sequence) * times > MAX_TEXT:
            raise OverflowError
    if isinstance(left, str) and kind is ast.Div:  # a `Path`
        return right if right.startswith("/") else f"{left.rstrip('/')}/{right}"
    if isinstance(left, str) and kind is ast.Mod:
        fields = re.findall(r"%[^a-zA-Z%]*", left)
        if len(fields) > 50 or any(map(WIDE_FORMAT.search, fields)) or re.search(r"\)[^a-zA-Z]", left):
            raise OverflowError
    return _OPERATORS[kind](left, right)


class Expressions(EvaluatorState, ABC):
    def value(self, node: ast.expr) -> Any:
        self.budget.spend()
        match node:
            case ast.Constant(value=constant):
                return self.bounded(constant) if isinstance(constant, SCALARS) else self.unknown(node)
            case ast.Name(id=name):
                return self.variable(name, node)
            case ast.Attribute():
                owner = self.value(node.value)
                self.node = node
                return self.attribute(owner, node.attr)
            case ast.Call():
                function, args = self.value(node.func), self.items(node.args)
                kwargs = self.table([(each.arg, each.value, each) for each in node.keywords])
                self.node = node
                return self.call(function, args, kwargs)
            case ast.List() | ast.Set():
                return self.items(node.elts)
            case ast.Tuple():
                return tuple(self.items(node.elts))
            case ast.Dict():
                return self.table([(k, v, k or v) for k, v in zip(node.keys, node.values, strict=True)])
            case ast.Subscript():
                return self._subscript(node)
            case ast.JoinedStr():
                return self.joined([self.value(part) for part in node.values])
            case ast.FormattedValue():
                return self._formatted(node)
            case ast.BinOp():
                left, right = self.value(node.left), self.value(node.right)
                self.node = node
                return self.binary(type(node.op), left, right)
            case ast.UnaryOp(op=ast.Not()):
                truth = self.truth(self.value(node.operand))
                return truth.bare if isinstance(truth, UnknownValue) else not truth
            case ast.UnaryOp():
                return self.computed(_OPERATORS[type(node.op)], self.value(node.operand))
            case ast.BoolOp():
                return self._boolean(node)
            case ast.Compare():
                return self._compare(node)
            case ast.IfExp():
                test = self.truth(self.value(node.test))
                if not isinstance(test, UnknownValue):
                    return self.value(node.body if test else node.orelse)
                sides = self.either(test, lambda: self.value(node.body), lambda: self.value(node.orelse))
                return self.one_of(sides, test)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node)
            case ast.Lambda():
                return self.function(node)
            case ast.NamedExpr():
                self.assign(node.target, found := self.value(node.value))
                return found
            case ast.Await():
                return self.value(node.value)
        return self.unknown(node)

    def variable(self, name: str, node: Any = None) -> Any:
        for scope in self.scope.chain():
            if name in scope.variables:
                return scope.variables[name]
        if name in self.given:
            self.taken.add(name)
        return self.given.get(name, Name(name, self.place(node)))

    def function(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> OwnFunction:
        own = node.args
        pairs = [
            *zip(reversed(own.posonlyargs + own.args), reversed(own.defaults), strict=False),
            *zip(own.kwonlyargs, own.kw_defaults, strict=True),
        ]
        defaults = {name.arg: self.value(default) for name, default in pairs if default}
        return OwnFunction(node, self.scope, self.code, defaults)

    def items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        found: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                found += self.spread(self.value(node.value))
            else:
                found.append(self.value(node))
        return found if len(found) <= MAX_ITEMS else [self.unknown(nodes[0])]

    def spread(self, value: Any) -> list[Any]:
        """The items of something, or one unknown in their place."""
        if isinstance(value, list | tuple | dict | str):
            self.budget.spend(len(value) // 16)
            return (
                [value[key] if key == UNPACKED else key for key in value]
                if isinstance(value, dict)
                else [*value]
            )
        return [cause_of(value).bare]

    def table(self, entries: Sequence[tuple[ast.expr | str | None, ast.expr, ast.AST]]) -> PlacedDict:
        found = PlacedDict()
        for key, node, at in entries:
            name = self.value(key) if isinstance(key, ast.expr) else key
            if key is None:
                self.update(found, self.value(node), self.place(at))
            else:
                self.store(found, name, self.value(node), self.place(at))
        return found

    def store(self, table: PlacedDict, key: Any, value: Any, place: str) -> None:
        unknown = self.opaque(key)
        if unknown or not isinstance(key, SCALARS):
            key, value = UNPACKED, unknown or self.unknown()
        self.changing(table).put(key, value, place)

    def update(self, table: PlacedDict, other: Any, place: str) -> None:
        if isinstance(other, PlacedDict):
            self.budget.spend(len(other) // 8)
            for key, value in list(other.items()):
                self.changing(table).put(key, value, other.places.get(key, place))
            return
        for pair in self.spread(other):
            is_pair = isinstance(pair, list | tuple) and len(pair) == 2
            self.store(table, *(pair if is_pair else (UNPACKED, cause_of(pair))), place)  # type: ignore[call-arg]

    def joined(self, parts: Sequence[Any]) -> Any:
        """Texts, one after another. An unknown one leaves the rest known, as the key of `key={value}`."""
        texts = [part if isinstance(part, str) else getattr(part, "holed", "") or HOLE for part in parts]
        if sum(map(len, texts)) > MAX_TEXT:
            return self.unknown()
        text = self.bounded("".join(texts))
        unknown = next((cause_of(part) for part in parts if not isinstance(part, str)), None)
        return replace(unknown.bare, holed=text) if unknown else text

    def _formatted(self, node: ast.FormattedValue) -> Any:
        value, spec = self.value(node.value), self.value(node.format_spec) if node.format_spec else ""
        self.node = node
        if isinstance(value, UnknownValue):
            return value
        if isinstance(spec, str) and WIDE_FORMAT.search(spec):
            return self.unknown()
        if node.conversion > 0:
            value = self.computed(str if node.conversion == ord("s") else repr, value)
        return self.computed(format, value, spec)

    def binary(self, kind: type, left: Any, right: Any) -> Any:
        sides = (left, right)
        if kind is ast.BitOr and any(isinstance(side, PlacedDict) for side in sides):
            table = PlacedDict()
            for side in sides:
                self.update(table, side, self.place())
            return table
        if kind is ast.Add and any(isinstance(side, list | tuple) for side in sides):
            items = [*self.spread(left), *self.spread(right)]
            return self.bounded(tuple(items) if isinstance(left, tuple) else items)
        if kind is ast.Sub and type(left) is int and (unknown := self.opaque(right)):
            return replace(unknown, minuend=left)
        has_text = any(
            isinstance(side, str) or (isinstance(side, UnknownValue) and side.text) for side in sides
        )
        if kind in (ast.Add, ast.Div) and has_text and self.opaque(sides):
            return self.joined([left, "/" if kind is ast.Div else "", right])
        return self.computed(lambda *both: _arithmetic(kind, *both), left, right)

    def _boolean(self, node: ast.BoolOp) -> Any:
        """`unknown and False` is false, though its value is not known."""
        decisive, doubt, value = isinstance(node.op, ast.Or), None, None
        for operand in node.values:
            truth = self.truth(value := self.value(operand))
            if truth is decisive:
                break
            if isinstance(truth, UnknownValue):
                doubt = doubt or truth.bare
        return value if doubt is None or value is decisive else doubt

    def _compare(self, node: ast.Compare) -> Any:
        left = self.value(node.left)
        for kind, operand in zip(node.ops, node.comparators, strict=True):
            right = self.value(operand)
            self.node = node
            result = self._compared(type(kind), left, right)
            if result is not True:
                return result
            left = right
        return True

    def _compared(self, kind: type, left: Any, right: Any) -> Any:
        if kind in (ast.In, ast.NotIn):
            among = self.spread(right) if isinstance(right, dict) else right
            if isinstance(among, list) and isinstance(left, SCALARS) and left in among:
                return kind is ast.In
            return self.computed(lambda item, among: (item in among) == (kind is ast.In), left, among)
        if kind in (ast.Is, ast.IsNot) or (right is None and kind in (ast.Eq, ast.NotEq)):
            for side in (left, right):
                if not (is_object(side) or (isinstance(side, UnknownValue) and side.text)):
                    return self.opaque(side)
            return (left is right) == (kind in (ast.Is, ast.Eq))
        return self.computed(_OPERATORS[kind], left, right)

    def _subscript(self, node: ast.Subscript) -> Any:
        owner = self.value(node.value)
        if isinstance(node.slice, ast.Slice):
            ends = [end and self.value(end) for end in (node.slice.lower, node.slice.upper, node.slice.step)]
            self.node = node
            cut = self.computed(lambda *ends: [operator.index(end) if end else end for end in ends], *ends)
            if isinstance(cut, list) and cut[2] != 0 and isinstance(owner, list | tuple | str):
                return self.bounded(owner[slice(*cut)])
            return self.opaque([owner, cut]) or self.unknown()
        key = self.value(node.slice)
        self.node = node
        return self.item(owner, key)

    def item(self, owner: Any, key: Any, default: Any = MISSING) -> Any:
        if not isinstance(key, SCALARS):
            return self.opaque(key) or self.unknown()
        if isinstance(owner, PlacedDict):
            if key in owner or UNPACKED in owner:
                return owner.get(key, owner.get(UNPACKED))
            remedy = f"set it with --env {key}=VALUE" if owner is self.environment else ""
            if owner is self.environment and key == "WORLD_SIZE" and self.file.gpus:
                return str(self.file.gpus)
            return self.unknown(remedy=remedy) if default is MISSING else default
        if isinstance(owner, list | tuple | str) and isinstance(key, int) and -len(owner) <= key < len(owner):
            return owner[key]
        if isinstance(owner, Call | Part):
            return self.attribute(owner, str(key))
        return self.opaque(owner) or self.unknown()

    def rounds(self, value: Any) -> list[Any] | UnknownValue:
        """What a loop goes over, unless that is not known or too long."""
        if not isinstance(value, list | tuple | dict | str):
            return cause_of(value).bare
        too_long = len(value) > (8 if self.budget.half_spent else MAX_ROUNDS)
        return self.unknown() if too_long else self.spread(value)

    def _comprehension(self, node: _Comprehension) -> Any:
        outer, self.scope = self.scope, Scope({}, self.scope)
        found: list[Any] = []
        try:
            unknown = self._generate(node, 0, found, None)
        finally:
            self.scope = outer
        if unknown or not isinstance(node, ast.DictComp):
            return unknown or self.bounded(found)
        table = PlacedDict()
        self.update(table, found, self.place(node))
        return table

    def _generate(
        self, node: _Comprehension, level: int, found: list[Any], doubt: UnknownValue | None
    ) -> UnknownValue | None:
        if level == len(node.generators):
            if isinstance(node, ast.DictComp):
                key, value = self.value(node.key), self.value(node.value)
                found.append((key, replace(doubt, options=(value,)) if doubt else value))
            else:
                found.append(doubted(self.value(node.elt), doubt) if doubt else self.value(node.elt))
            return None
        loop = node.generators[level]
        over = self.value(loop.iter)
        self.node = node
        if isinstance(rounds := self.rounds(over), UnknownValue):
            return rounds
        for item in rounds:
            self.assign(loop.target, item)
            tests = [self.truth(self.value(test)) for test in loop.ifs]
            own = next((test for test in tests if isinstance(test, UnknownValue)), doubt)
            if False not in tests and (unknown := self._generate(node, level + 1, found, own)):
                return unknown
        return None
