"""What reading Python gives: the calls that it would make to libraries, and the values of their arguments.

A value is None, a number, a text, a list, a tuple or a `PlacedDict`; or it is a `Call`, a `Part` of one, a
`Name`, an `UnknownValue`, or a function or class of the script's own. `torch.bfloat16` is the text
`bfloat16`.
"""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

UNPACKED = "**"  # the key under which a mapping holds what was unpacked into it and is not known
HOLE = "\0"
MAX_ITEMS = 10_000
_MAX_CONTAINERS = 200  # which also bounds the depth
MAX_TEXT = 200_000
SERIAL = count()
SCALARS = (type(None), bool, int, float, str)


class PlacedDict(dict[Any, Any]):
    """A dictionary that knows where each key was set."""

    def __init__(self, *items: Any) -> None:
        super().__init__(*items)
        self.born = next(SERIAL)
        self.places: dict[Any, str] = dict(getattr(items[0], "places", ())) if items else {}

    def put(self, key: Any, value: Any, place: str) -> None:
        self[key], self.places[key] = value, place


@dataclass(frozen=True, eq=False)
class UnknownValue:
    """Something that only running the code could tell."""

    source: str  # as the code spells it
    place: str  # "train.py, line 12", "grpo.ipynb, cell 5, line 3"
    remedy: str = ""  # a way to supply it, other than an override
    holed: str = ""  # a text, with `HOLE` for each part that is not known
    options: tuple[Any, ...] = field(default=(), repr=False)  # where it is one of several values
    minuend: int | None = None  # where it is this number less something unknown

    @property
    def text(self) -> str:
        """The known parts of a text."""
        return self.holed.replace(HOLE, "")

    @property
    def bare(self) -> "UnknownValue":
        """The cause alone, for what is computed from it."""
        return UnknownValue(self.source, self.place, self.remedy)

    def describe(self, key: str) -> str:
        """The cause and the remedy, to follow "KEY depends on"."""
        other = f", or {self.remedy}" if self.remedy else ""
        cause = f"`{self.source}` ({self.place}), which is not known without running it"
        return f"{cause}; give the override {key}=VALUE{other}"


@dataclass(frozen=True)
class Name:
    """Something imported, by its dotted name; or a name that nothing defines, as in a pasted cell."""

    name: str
    place: str = field(compare=False)


@dataclass(eq=False, repr=False)
class Call:
    """A call to a library, and the object that it gives. A script's own subclass has its base's name."""

    name: str  # "trl.GRPOConfig"; for a method, "trl.GRPOTrainer().train"
    args: list[Any]
    kwargs: PlacedDict
    place: str
    source: str = ""
    receiver: Any = None  # what it is a method of
    condition: UnknownValue | None = None  # the undecidable test under which it is made
    assigned: PlacedDict = field(default_factory=PlacedDict)  # attributes set afterwards, by dotted path
    own_class: "OwnClass | None" = None
    from_flags: bool = False  # a parser made it from the command line

    def __repr__(self) -> str:
        return f"<{self.name} at {self.place}>"

    @property
    def function(self) -> str:
        """The last part of the name."""
        return self.name.rpartition(".")[2]

    def named(self, *endings: str) -> bool:
        """Whether the name ends in one of these, such as `FastLanguageModel.from_pretrained`."""
        return f".{self.name}".endswith(tuple(f".{ending}" for ending in endings))

    def arguments(self, *positional: str) -> PlacedDict:
        """All by name, given the names of the positional ones, with later assignments on top."""
        found = PlacedDict(zip(positional, self.args, strict=False))
        found.places = dict.fromkeys(found, self.place)
        for table in (self.kwargs, self.assigned):
            for key, value in table.items():
                found.put(key, value, table.places.get(key, self.place))
        return found


@dataclass(frozen=True)
class Part:
    """An attribute or item of what a call gives: `model` in `model, tokenizer = load()` has the path `0`."""

    call: Call
    path: str


class ParsedCode(NamedTuple):
    """A file or a cell."""

    name: str  # "train.py", "grpo.ipynb, cell 5"
    tree: ast.Module
    lines: list[bytes]


@dataclass(eq=False, repr=False)
class Scope:
    variables: dict[str, Any]
    parent: "Scope | None" = None
    outer: set[str] = field(default_factory=set)  # declared `global` or `nonlocal`

    def chain(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


@dataclass(eq=False, repr=False)
class OwnFunction:
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scope: Scope
    code: ParsedCode
    defaults: dict[str, Any]
    decorators: list[Any] = field(default_factory=list)
    owner: "OwnClass | None" = None
    bound: tuple[Any, ...] = ()

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "lambda")

    @property
    def written(self) -> bytes:
        return b"\n".join(self.code.lines[self.node.lineno - 1 : self.node.end_lineno])


@dataclass(eq=False, repr=False)
class OwnClass:
    name: str
    place: str
    members: dict[str, Any]
    fields: dict[str, str]  # with their annotations
    lineage: list["OwnClass"]  # itself, then the script's own classes that it derives from
    base: str  # the library's class that it derives from, if any
    places: dict[str, str]


class ShellText(NamedTuple):
    """A `!` line, a `%%bash` cell, or a command given to `subprocess`."""

    text: str
    code: str  # as in `ParsedCode.name`
    line: int


@dataclass(frozen=True)
class Program:
    name: str
    calls: tuple[Call, ...] = ()  # in order; a call comes after those that give its arguments
    variables: Mapping[str, Any] = field(default_factory=dict)  # the module's, at its end
    imports: frozenset[str] = frozenset()  # the top-level packages
    environment: Mapping[str, str] = field(default_factory=dict)  # `os.environ` at its end
    commands: tuple[ShellText, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)  # what it writes, by path
    notes: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()  # a sentence on each piece of code that could not be read
    taken: frozenset[str] = frozenset()  # the variables and flags that `forced` has set

    def find(self, *endings: str) -> list[Call]:
        """The calls whose names end in one of these."""
        return [call for call in self.calls if call.named(*endings)]


def call_behind(value: Any) -> Call | None:
    """The call that gave a value, or the tuple that it was unpacked from."""
    if isinstance(value, Part) and value.path.isdecimal():
        return value.call
    return value if isinstance(value, Call) else None


def cause_of(value: Any) -> UnknownValue:
    """Why something that is no plain value is not known."""
    if isinstance(value, UnknownValue):
        return value
    if isinstance(value, Part):
        return UnknownValue(f"{value.call.source}.{value.path}", value.call.place)
    if isinstance(value, Call):
        return UnknownValue(value.source or value.name, value.place)
    if isinstance(value, OwnFunction):
        return UnknownValue(value.name, f"{value.code.name}, line {value.node.lineno}")
    return UnknownValue(getattr(value, "name", "a method"), getattr(value, "place", "the script"))


def survey(value: Any) -> tuple[UnknownValue | None, int]:
    """The first thing in a value that is not plain, and its size. Sharing makes a few lists a huge tree."""
    pending, items, characters, containers = [value], 0, 0, 0
    while pending:
        each = pending.pop()
        if isinstance(each, str):
            characters += len(each)
        elif isinstance(each, dict | list | tuple):
            items, containers = items + len(each), containers + 1
            pending += [*each, *each.values()] if isinstance(each, dict) else reversed(each)
        elif not isinstance(each, SCALARS):
            return cause_of(each), items
        if items > MAX_ITEMS or characters > MAX_TEXT or containers > _MAX_CONTAINERS:
            return UnknownValue("a very large value", "the script"), items
    return None, items + characters // 64


def unknown_in(value: Any) -> UnknownValue | None:
    """None if the value is plain throughout."""
    return survey(value)[0]
