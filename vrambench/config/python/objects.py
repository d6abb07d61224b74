"""Attributes and calls: the script's own functions and classes are followed, a library's are recorded."""

from abc import ABC
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from vrambench.config.python import library, methods, parsers
from vrambench.config.python.expressions import Expressions
from vrambench.config.python.result import (
    SCALARS,
    UNPACKED,
    Call,
    Name,
    OwnClass,
    OwnFunction,
    Part,
    PlacedDict,
    Scope,
    UnknownValue,
    cause_of,
)
from vrambench.config.python.state import MISSING

_MAX_RECURSION = 4
_MAX_CALL_DEPTH = 24
_RETURN_THEMSELVES = ("to", "cuda", "eval", "train", "half", "bfloat16", "float", "requires_grad_")


@dataclass(frozen=True, eq=False)
class Method:
    """Of a plain value, or of the library's class behind `super()`."""

    owner: Any
    name: str


@dataclass(frozen=True, eq=False)
class Super:
    instance: Call
    after: OwnClass


class Objects(Expressions, ABC):
    def attribute(self, owner: Any, name: str) -> Any:
        match owner:
            case Name():
                return self.imported(f"{owner.name}.{name}"[:300])
            case Scope():
                return owner.variables[name] if name in owner.variables else self._submodule(owner, name)
            case OwnClass():
                found = self._member(owner.lineage, name, owner)
                return Name(f"{owner.base or owner.name}.{name}", self.place()) if found is MISSING else found
            case Super(instance=instance):
                lineage = instance.own_class.lineage if instance.own_class else []
                later = lineage[lineage.index(owner.after) + 1 :] if owner.after in lineage else []
                found = self._member(later, name, instance)
                return Method(owner, name) if found is MISSING else found
            case Call():
                return self._field(owner, name)
            case Part():
                path = f"{owner.path}.{name}"[:300]
                return owner.call.assigned.get(path, Part(owner.call, path))
            case PlacedDict() if name in owner and name not in methods.OF_TABLES:  # as in OmegaConf
                return owner[name]
            case UnknownValue():
                return owner.bare
        return methods.property_of(self, owner, name) or Method(owner, name)

    def _submodule(self, module: Scope, name: str) -> Any:
        return self.imported(f"{module.variables.get('__name__')!s:.200}.{name}")

    def _field(self, call: Call, name: str) -> Any:
        if name in call.assigned or name in call.kwargs:
            return call.assigned.get(name, call.kwargs.get(name))
        if name == "__dict__":
            return library.fields_of(self, call)
        if call.own_class and (found := self._member(call.own_class.lineage, name, call)) is not MISSING:
            return found
        if UNPACKED not in call.kwargs and (found := parsers.default_of(call, name)) is not MISSING:
            return found
        return Part(call, name)

    def _member(self, lineage: Sequence[OwnClass], name: str, through: Call | OwnClass) -> Any:
        found = next((each.members[name] for each in lineage if name in each.members), MISSING)
        if not isinstance(found, OwnFunction):
            return self.field_default(found)
        kinds = {each.name.rpartition(".")[2] for each in found.decorators if isinstance(each, Name)}
        if "classmethod" in kinds:
            return replace(found, bound=(through.own_class if isinstance(through, Call) else through,))
        if "staticmethod" in kinds or isinstance(through, OwnClass):
            return found
        bound = replace(found, bound=(through,))
        return self.call(bound, [], PlacedDict()) if kinds & {"property", "cached_property"} else bound

    def field_default(self, member: Any) -> Any:
        """What `field(default=…)` stands for, and the like of pydantic and typer."""
        if not (isinstance(member, Call) and member.named("field", "Field", "HfArg", "Option", "Argument")):
            return member
        given = member.arguments("default")
        if "default_factory" in given:
            return self.call(given["default_factory"], [], PlacedDict())
        return given.get("default", MISSING)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        if isinstance(owner, Call | Part):
            call, path = (owner, name) if isinstance(owner, Call) else (owner.call, f"{owner.path}.{name}")
            self.changing(call.assigned).put(path, value, self.place())
        elif isinstance(owner, PlacedDict):
            self.store(owner, name, value, self.place())
        elif isinstance(owner, OwnClass | Scope):
            self.changing(owner.members if isinstance(owner, OwnClass) else owner.variables)[name] = value
        elif isinstance(owner, UnknownValue):
            for option in owner.options:
                if not isinstance(option, UnknownValue):
                    self.set_attribute(option, name, value)

    def call(self, function: Any, args: Sequence[Any], kwargs: PlacedDict) -> Any:
        match function:
            case OwnFunction() if not (args or kwargs) and parsers.takes_flags(function):
                return parsers.with_flags(self, function)
            case OwnFunction():
                return self._enter(function, [*function.bound, *args], kwargs)
            case OwnClass():
                return self.instance(function, args, kwargs)
            case Name(name="super") if self.stack and (method := self.stack[-1]).owner and method.bound:
                return (
                    Super(method.bound[0], method.owner)
                    if isinstance(method.bound[0], Call)
                    else self.unknown()
                )
            case Name():
                found = library.call(self, function.name, args, kwargs)
                return self.record(function.name, args, kwargs) if found is MISSING else found
            case Method(owner=Super(instance=instance), name="__init__"):
                instance.args = list(args)
                self.update(instance.kwargs, kwargs, self.place())
                return None
            case Method(owner=Super(instance=instance)):
                return self.call(Part(instance, function.name), args, kwargs)
            case Method() if isinstance(function.owner, (*SCALARS, list, tuple, dict)):
                return methods.call(self, function.owner, function.name, args, kwargs)
            case Call(args=[wrapped, *first]) if function.named("partial"):
                return self.call(wrapped, [*first, *args], self.binary_or(function.kwargs, kwargs))
            case Part():
                return self._library_method(function, args, kwargs)
        return cause_of(function).bare if isinstance(function, UnknownValue) else self.unknown()

    def binary_or(self, first: PlacedDict, second: PlacedDict) -> PlacedDict:
        self.update(table := PlacedDict(first), second, self.place())
        return table

    def _library_method(self, method: Part, args: Sequence[Any], kwargs: PlacedDict) -> Any:
        path, _, name = method.path.rpartition(".")
        receiver = Part(method.call, path) if path else method.call
        if not path and (found := library.method(self, method.call, name, args, kwargs)) is not MISSING:
            return found
        made = self.record(f"{method.call.name}().{method.path}", args, kwargs, receiver)
        return receiver if name in _RETURN_THEMSELVES and "from_" in method.call.function else made

    def _enter(self, function: OwnFunction, args: list[Any], kwargs: PlacedDict) -> Any:
        if (
            len(self.stack) >= _MAX_CALL_DEPTH
            or sum(f.node is function.node for f in self.stack) >= _MAX_RECURSION
        ):
            return self.unknown()
        self.budget.spend(5)
        self.called.add(function.node)
        own, rest = function.node.args, PlacedDict(kwargs)
        positional = [each.arg for each in own.posonlyargs + own.args]
        variables = dict(zip(positional, args, strict=False))
        for name in [*positional[len(args) :], *(each.arg for each in own.kwonlyargs)]:
            default = self.field_default(function.defaults.get(name, MISSING))
            value = rest.pop(name, rest.get(UNPACKED, default))
            if value is MISSING:
                value = self.given.get(name, UnknownValue(name, cause_of(function).place))
            variables[name] = value
        if own.vararg:
            variables[own.vararg.arg] = tuple(args[len(positional) :])
        if own.kwarg:
            variables[own.kwarg.arg] = rest
        outer = self.scope, self.code, self.node
        self.scope, self.code = Scope(variables, function.scope), function.code
        self.stack.append(function)
        try:
            return self.rationed(function.node, lambda: self.body_of(function))
        finally:
            self.stack.pop()
            self.scope, self.code, self.node = outer

    def instance(self, own: OwnClass, args: Sequence[Any], kwargs: PlacedDict) -> Call:
        """As a dataclass makes it, unless the class has an `__init__`."""
        made = self.record(own.base or own.name, [], PlacedDict())
        made.own_class = own
        if isinstance(initialise := self._member(own.lineage, "__init__", made), OwnFunction):
            self.call(initialise, args, kwargs)
        else:
            fields = {name: each for each in reversed(own.lineage) for name in each.fields}
            for name, holder in fields.items():
                default = self.field_default(holder.members.get(name, MISSING))
                if default is not MISSING:
                    made.kwargs.put(name, kwargs.get(UNPACKED, default), holder.places[name])
            made.args = list(args) if own.base else []
            self.update(made.kwargs, [] if own.base else [*zip(fields, args, strict=False)], made.place)
            self.update(made.kwargs, kwargs, made.place)
            if isinstance(finish := self._member(own.lineage, "__post_init__", made), OwnFunction):
                self.call(finish, [], PlacedDict())
        if self.calls[-1] is not made and made in self.calls:  # after the calls that give its arguments
            self.calls.remove(made)
            self.calls.append(made)
        return made
