"""Statements, and the modules beside a script that it imports."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from vrambench.config.python import library
from vrambench.config.python.cells import CodeCell, parse_cell
from vrambench.config.python.expressions import MAX_ROUNDS
from vrambench.config.python.objects import Objects
from vrambench.config.python.result import (
    SCALARS,
    Call,
    Name,
    OwnClass,
    OwnFunction,
    ParsedCode,
    Part,
    PlacedDict,
    Scope,
    UnknownValue,
    cause_of,
)
from vrambench.config.python.state import MISSING, Raised
from vrambench.config.settings import named_text
from vrambench.errors import InputError
from vrambench.shell.syntax import word_set

_MAX_MODULES = 24
_LAST_IMPORT = 30_000  # the step after which no more of them are read
# Their calls are what is read, even where the script lies in their own repository.
_LIBRARIES = word_set(
    "accelerate argparse copy dataclasses datasets deepspeed hydra json math numpy omegaconf openrlhf os "
    "pathlib peft ray re subprocess swift sys torch transformers trl typing unsloth verl vllm yaml"
)
_REPORTERS = word_set("display logging mlflow pprint rich swanlab trackio wandb")


class Jump(NamedTuple):
    """How a block is left early. With `doubt`, it is left only if that holds, and otherwise goes on."""

    kind: type
    value: Any = None
    doubt: UnknownValue | None = None


class Evaluator(Objects):
    def run(self, block: Sequence[ast.stmt]) -> Jump | None:
        for index, statement in enumerate(block):
            self.budget.name, self.budget.line = self.code.name, statement.lineno
            self.budget.spend()
            self.node = statement
            if jump := self._statement(statement):
                if jump.doubt is None:
                    return jump
                rest = block[index + 1 :]
                sides = (lambda: jump._replace(doubt=None), lambda: self.run(rest))  # noqa: B023
                return self._one_jump(self.either(jump.doubt, *sides), jump.doubt)
        return None

    def _one_jump(self, jumps: list[Jump | None], test: UnknownValue) -> Jump | None:
        taken = [jump for jump in jumps if jump]
        if not taken:
            return None
        first = next((jump for jump in taken if jump.kind is ast.Return), taken[0])
        certain = len(taken) == len(jumps) and all(
            each.kind is first.kind and not each.doubt for each in taken
        )
        values = [jump.value for jump in taken if jump.kind is first.kind]
        return Jump(first.kind, self.one_of(values, test), None if certain else test)

    def body_of(self, function: OwnFunction) -> Any:
        if isinstance(function.node, ast.Lambda):
            return self.value(function.node.body)
        jump = self.run(function.node.body)
        if "yields" in self.scope.outer:
            return cause_of(function)
        return jump and (self.one_of([jump.value, None], jump.doubt) if jump.doubt else jump.value)

    def _statement(self, node: ast.stmt) -> Jump | None:
        match node:
            case ast.Expr(value=ast.Yield() | ast.YieldFrom()):
                self.scope.outer.add("yields")
            case ast.Expr():
                self._note_handed_over(self.value(node.value))
            case ast.Assign():
                value = self.value(node.value)
                for target in node.targets:
                    self.assign(target, value)
            case ast.AnnAssign(value=ast.expr() as given):
                self.assign(node.target, self.value(given))
            case ast.AugAssign():
                self._augment(node)
            case ast.If():
                test, self.node = self.truth(self.value(node.test)), node
                return self._branch(test, node.body, node.orelse)
            case ast.For() | ast.AsyncFor() | ast.While():
                jump = self.rationed(node, lambda: self._loop(node))
                return self._in_doubt(node, jump) if isinstance(jump, UnknownValue) else jump
            case ast.With() | ast.AsyncWith():
                for item in node.items:
                    value = self.value(item.context_expr)
                    if item.optional_vars:
                        self.assign(item.optional_vars, value)
                return self.run(node.body)
            case ast.Try() | ast.TryStar():
                return self._try(node)
            case ast.Match():
                return self._match(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                function = self.function(node)
                function.decorators = [self.value(each) for each in node.decorator_list]
                self.functions.append(function)
                self.bind(node.name, function)
            case ast.ClassDef():
                self.bind(node.name, self._class(node))
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case ast.Global() | ast.Nonlocal():
                self.scope.outer.update(node.names)
            case ast.Delete():
                for target in node.targets:
                    if isinstance(target, ast.Subscript) and isinstance(
                        owner := self.value(target.value), PlacedDict
                    ):
                        self.call(self.attribute(owner, "pop"), [self.value(target.slice)], PlacedDict())
            case ast.Return():
                return Jump(ast.Return, self.value(node.value) if node.value else None)
            case ast.Break() | ast.Continue():
                return Jump(type(node))
            case ast.Raise():
                raise Raised
        return None

    def _note_handed_over(self, call: Any) -> None:
        """A call for its effect alone, to code of the user's that is not here, may change its arguments."""
        if not isinstance(call, Call) or call.receiver or call.function[:1].isupper():
            return
        if call.name.partition(".")[0] not in _LIBRARIES | _REPORTERS and any(
            isinstance(each, PlacedDict) or (isinstance(each, Call) and each.function.endswith("Config"))
            for each in call.args
        ):
            self.notes.gather("Not read, and taken to leave their arguments as they are: {}.", call.name)

    def bind(self, name: str, value: Any) -> None:
        scope = self.scope
        if name in scope.outer:
            outer = list(scope.chain())[1:] or [scope]
            scope = next((each for each in outer if name in each.variables), outer[-1])
        is_unknown = isinstance(value, UnknownValue | Part | Call) and not _is_made(value)
        is_forced = name in self.forced and name not in self.taken and isinstance(value, (*SCALARS, list))
        if name in self.given and (is_unknown or is_forced):
            value = self.given[name]
            self.taken.add(name)
        self.changing(scope.variables)[name] = value

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name():
                self.bind(target.id, value)
            case ast.Attribute():
                owner = self.value(target.value)
                self.node = target
                self.set_attribute(owner, target.attr, value)
            case ast.Subscript():
                owner, key = self.value(target.value), self.value(target.slice)
                self.node = target
                if isinstance(owner, PlacedDict):
                    self.store(owner, key, value, self.place())
                elif isinstance(owner, list) and isinstance(key, int) and -len(owner) <= key < len(owner):
                    self.changing(owner)[key] = value
                elif isinstance(owner, list):
                    self.changing(owner)[:] = [self.unknown()] * len(owner)
                elif isinstance(key, str):
                    self.set_attribute(owner, key, value)
            case ast.Tuple() | ast.List():
                self._unpack(target.elts, value)

    def _unpack(self, targets: list[ast.expr], value: Any) -> None:
        star = next((index for index, each in enumerate(targets) if isinstance(each, ast.Starred)), None)
        if isinstance(value, list | tuple) and star is not None and len(value) >= len(targets) - 1:
            end = len(value) - (len(targets) - star - 1)
            value = [*value[:star], list(value[star:end]), *value[end:]]
        if not (isinstance(value, list | tuple) and len(value) == len(targets)):
            whole = value if isinstance(value, Call | Part | UnknownValue) else self.unknown()
            value = [self.item(whole, index) for index in range(len(targets))]
        for target, item in zip(targets, value, strict=True):
            self.assign(target.value if isinstance(target, ast.Starred) else target, item)

    def _augment(self, node: ast.AugAssign) -> None:
        held, value = self.value(node.target), self.value(node.value)
        self.node = node
        if isinstance(held, list) and isinstance(node.op, ast.Add):
            self.changing(held).extend(self.spread(value))
        elif isinstance(held, PlacedDict) and isinstance(node.op, ast.BitOr):
            self.update(held, value, self.place())
        else:
            self.assign(node.target, self.binary(type(node.op), held, value))

    def _branch(self, test: bool | UnknownValue, *sides: Sequence[ast.stmt]) -> Jump | None:
        if not isinstance(test, UnknownValue):
            place = self.place()
            try:
                return self.run(sides[0] if test else sides[1])
            except Raised:  # such as a check for a token, which the real run has
                if self.trying or self.conditions:
                    raise
                self.notes.gather("The job is taken to get past the check at {}.", place)
                return None
        if _gives_up(sides[0]) and not sides[1]:
            return None
        return self._one_jump(self.either(test, lambda: self.run(sides[0]), lambda: self.run(sides[1])), test)

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While) -> Jump | None:
        """Round by round while that is known; what later rounds would change is unknown."""
        doubt: UnknownValue | None = None
        if isinstance(node, ast.While):
            rounds: list[Any] | UnknownValue = [None] * (8 if self.budget.half_spent else MAX_ROUNDS)
            doubt = self.unknown(node.test)
        else:
            over = self.value(node.iter)
            self.node = node.iter
            rounds = self.rounds(over)
        for item in rounds if isinstance(rounds, list) else ():
            if isinstance(node, ast.While):
                test = self.truth(self.value(node.test))
                if test is not True:
                    doubt = test or None
                    break
            else:
                self.assign(node.target, item)
            jump = self.run(node.body)
            if jump and jump.kind is not ast.Continue:
                if doubt := jump.doubt:
                    break
                return jump if jump.kind is ast.Return else None
        if doubt := rounds if isinstance(rounds, UnknownValue) else doubt:
            return self._in_doubt(node, doubt)
        return self.run(node.orelse)

    def _in_doubt(self, node: ast.For | ast.AsyncFor | ast.While, doubt: UnknownValue) -> Jump | None:
        def once() -> Jump | None:
            if not isinstance(node, ast.While):
                self.assign(node.target, doubt)
            jump = self.run(node.body)
            return jump if jump and jump.kind is ast.Return else None

        return self._one_jump(self.either(doubt, once, lambda: None), doubt)

    def _try(self, node: ast.Try | ast.TryStar) -> Jump | None:
        """Only a `raise` that is certain reaches a handler: the job's libraries are taken to be there."""
        self.trying += bool(node.handlers)
        try:
            jump, rest = self.run(node.body), node.orelse
        except Raised:
            if not node.handlers:
                raise
            jump, rest = None, node.handlers[0].body
        finally:
            self.trying -= bool(node.handlers)
        jump = jump or self.run(rest)
        return self.run(node.finalbody) or jump

    def _match(self, node: ast.Match, first: int = 0) -> Jump | None:
        subject = self.value(node.subject)
        for index, case in enumerate(node.cases[first:], first):
            patterns = case.pattern.patterns if isinstance(case.pattern, ast.MatchOr) else [case.pattern]
            values = [self.value(each.value) for each in patterns if isinstance(each, ast.MatchValue)]
            if isinstance(case.pattern, ast.MatchAs) and not (
                case.pattern.pattern or case.pattern.name or case.guard
            ):
                return self.run(case.body)
            if len(values) < len(patterns) or case.guard or self.opaque([subject, values]):
                test = self.opaque(subject) or self.unknown(node.subject)
                sides = (lambda: self.run(case.body), lambda: self._match(node, index + 1))  # noqa: B023
                return self._one_jump(self.either(test, *sides), test)
            if subject in values:
                return self.run(case.body)
        return None

    def _class(self, node: ast.ClassDef) -> OwnClass:
        bases = [self.value(base) for base in node.bases]
        inherited = [each for base in bases if isinstance(base, OwnClass) for each in base.lineage]
        own = OwnClass(node.name, self.place(node), {}, {}, [], library.base_of(bases), {})
        own.lineage = [own, *dict.fromkeys(inherited)][:16]
        outer, self.scope = self.scope, Scope(own.members, self.scope)
        try:
            self.run(node.body)
        finally:
            self.scope = outer
        for member in own.members.values():
            if isinstance(member, OwnFunction) and member.scope.variables is own.members:
                member.scope, member.owner = outer, own
        # Without the decorator, a subclass of a library's dataclass keeps that one's defaults.
        for line in node.body if node.decorator_list or not own.base else ():
            if isinstance(line, ast.AnnAssign) and isinstance(line.target, ast.Name):
                own.fields[line.target.id] = self.spelt(line.annotation).strip("'\"")
                own.places[line.target.id] = self.place(line)
        return own

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                self.imports.add(top)
                self.bind(alias.asname or top, self.imported(alias.name if alias.asname else top))
            return
        package = str(self.variable("__package__")) if "__package__" in self.scope.variables else ""
        above = package.split(".")[: len(package.split(".")) - node.level + 1] if node.level else []
        module = ".".join(filter(None, [*above, node.module]))
        self.imports.add(module.partition(".")[0])
        for alias in node.names:
            if alias.name != "*":
                self.bind(alias.asname or alias.name, self.imported(f"{module}.{alias.name}".lstrip(".")))
            elif scope := self._module(module):
                public = {name: value for name, value in scope.variables.items() if name[0] != "_"}
                self.changing(self.scope.variables).update(public)

    def imported(self, name: str) -> Any:
        if (found := library.constant(self, name)) is not MISSING:
            return found
        module, _, last = name.rpartition(".")
        if name.partition(".")[0] in self.imports - _LIBRARIES or not module:
            if module and (scope := self._module(module)) and last in scope.variables:
                return scope.variables[last]
            if scope := self._module(name):
                return scope
        return Name(name, self.place())

    def _module(self, name: str) -> Scope | None:
        """A module of the user's own, from the script's folder or one above it."""
        if name in self.modules or name.partition(".")[0] in _LIBRARIES or self.budget.steps > _LAST_IMPORT:
            return self.modules.get(name)
        self.modules[name] = None
        self.budget.spend(20)
        file, stem = replace(self.file, files=self.files), name.replace(".", "/")
        with suppress(InputError):
            found = named_text(f"{stem}.py", file) or named_text(f"{stem}/__init__.py", file)
            if found and sum(map(bool, self.modules.values())) < _MAX_MODULES:
                code = parse_cell(CodeCell(*found))
                package = name if found[0].endswith("__init__.py") else name.rpartition(".")[0]
                self.modules[name] = Scope({"__name__": name, "__package__": package, "__file__": found[0]})
        if scope := self.modules[name]:
            self.budget.spend(len(code.lines))
            self.run_code(code, scope)
        return scope

    def run_code(self, code: ParsedCode, scope: Scope) -> str | None:
        outer = self.scope, self.code, self.node
        self.scope, self.code = scope, code
        try:
            self.run(code.tree.body)
        except Raised:
            return f"{self.budget.name}, line {self.budget.line}"
        finally:
            self.scope, self.code, self.node = outer
        return None


def _is_made(value: Any) -> bool:
    """Whether a value is a model or a configuration, which no override stands in for."""
    call = value.call if isinstance(value, Part) else value
    return (
        isinstance(call, Call)
        and (call.function[:1].isupper() or "model" in call.name.lower())
        and (call is value or value.path.isdecimal())
    )


def _gives_up(block: Sequence[ast.stmt]) -> bool:
    """`if not exists(data): print(…); return`: a guard, past which the job runs."""
    last = block[-1]
    bare = isinstance(last, ast.Return) and last.value is None
    return bare and all(isinstance(each, ast.Expr) and _only_reports(each.value) for each in block[:-1])


def _only_reports(node: ast.expr) -> bool:
    name = getattr(getattr(node, "func", None), "id", None) or getattr(
        getattr(node, "func", None), "attr", ""
    )
    return name in ("print", "info", "warning", "error", "exception")
