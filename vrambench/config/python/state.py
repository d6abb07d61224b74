"""What the evaluator holds as it goes, its limits, and how it takes both sides of an undecidable test."""

import ast
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, TypeVar

from vrambench.config.python.result import (
    HOLE,
    MAX_ITEMS,
    MAX_TEXT,
    SCALARS,
    SERIAL,
    Call,
    Name,
    OwnFunction,
    ParsedCode,
    Part,
    PlacedDict,
    Scope,
    ShellText,
    UnknownValue,
    cause_of,
    survey,
)
from vrambench.config.settings import Source
from vrambench.errors import InputError
from vrambench.shell import limits
from vrambench.shell.result import Notes, excerpt

T = TypeVar("T")
MISSING: Any = object()
SETS_UP = re.compile(rb"Trainer\b|GRPO|RLOO|PPO|actor_rollout_ref|from_pretrained|Config\(")
_SHARE = 5000  # steps
_SPARE_SECONDS = 2.0  # for parsing its modules, beyond a shell script's time
MAX_NUMBER = 1 << 128


class _Journal(dict[int, tuple[Any, Any]]):
    """By a container's id, it and a copy of what it held. A table that is made later has nothing to undo."""

    def __init__(self) -> None:
        super().__init__()
        self._opened = next(SERIAL)

    def lacks(self, container: Any) -> bool:
        return id(container) not in self and getattr(container, "born", 0) <= self._opened


class Raised(Exception):
    """The code raises or exits here."""


class Overrun(Exception):
    """Code that sets nothing up has used its share of the budget."""


class CodeBudget(limits.Budget):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._start += _SPARE_SECONDS
        self.share_ends: int | None = None

    @property
    def steps(self) -> int:
        return self._steps

    def spend(self, steps: int = 1, characters: int = 0) -> None:
        self._steps += steps + characters // limits.CHARACTERS_PER_STEP
        if self._steps >= self._next_check:
            super().spend(0)
        if self.share_ends is not None and self._steps > self.share_ends:
            self.share_ends = None
            raise Overrun

    def refusal(self, cause: str) -> InputError:
        return InputError(
            f"{self.name}, line {self.line}: the code {cause}. Give only the part that sets up the trainer."
        )

    @property
    def half_spent(self) -> bool:
        return self._steps > limits.MAX_STEPS // 2


class EvaluatorState(ABC):
    def __init__(self, file: Source, given: Mapping[str, Any], forced: Collection[str]) -> None:
        self.file = file
        self.given = given  # by a variable's name, what stands in for a value that cannot be known
        self.forced = forced  # of those, the ones that also replace a value that is known
        self.taken: set[str] = set()
        self.budget = CodeBudget(file.name)
        self.code = ParsedCode(file.name, ast.Module([], []), [])
        self.node: Any = None  # the statement or call at hand
        self.scope = Scope({"__name__": "__main__", "__file__": file.name})
        self.environment = PlacedDict(file.environment)
        self.calls: list[Call] = []
        self.commands: list[ShellText] = []
        self.files = dict(file.files)
        self.imports: set[str] = set()
        self.modules: dict[str, Scope | None] = {}
        self.functions: list[OwnFunction] = []
        self.called: set[ast.AST] = set()
        self.stack: list[OwnFunction] = []
        self.notes, self.unread = Notes(), Notes()
        self.read_flags = False
        self.conditions: list[UnknownValue] = []
        self.trying = 0  # the `try` blocks around the statement at hand
        self._journals: list[_Journal] = []
        self._sets_up: dict[ast.AST, bool] = {}
        self._overran: set[ast.AST] = set()

    @abstractmethod
    def value(self, node: ast.expr) -> Any:
        """What an expression gives."""

    @abstractmethod
    def call(self, function: Any, args: Sequence[Any], kwargs: PlacedDict) -> Any:
        """What a call gives."""

    @abstractmethod
    def attribute(self, owner: Any, name: str) -> Any:
        """What `owner.name` gives."""

    @abstractmethod
    def assign(self, target: ast.expr, value: Any) -> None:
        """Bind the target of an assignment or a loop."""

    @abstractmethod
    def body_of(self, function: OwnFunction) -> Any:
        """What a function returns, in the scope at hand."""

    @abstractmethod
    def run_code(self, code: ParsedCode, scope: Scope) -> str | None:
        """The place at which a file or a cell raises or exits, if it does."""

    @abstractmethod
    def imported(self, name: str) -> Any:
        """What a dotted name stands for."""

    def place(self, node: Any = None) -> str:
        return f"{self.code.name}, line {getattr(node or self.node, 'lineno', 1)}"

    def spelt(self, node: Any = None) -> str:
        node = node or self.node
        if not 0 < getattr(node, "lineno", 0) <= len(self.code.lines):
            return "…"
        whole = node.end_lineno == node.lineno
        end = min(node.end_col_offset, node.col_offset + 200) if whole else node.col_offset + 200
        text = self.code.lines[node.lineno - 1][node.col_offset : end].decode(errors="replace")
        return excerpt(text if whole else f"{text}…")

    def unknown(self, node: Any = None, remedy: str = "") -> UnknownValue:
        return UnknownValue(self.spelt(node), self.place(node), remedy)

    def opaque(self, value: Any) -> UnknownValue | None:
        """Why nothing can be computed from a value; None if it is plain."""
        unknown, size = survey(value)
        self.budget.spend(size // 8)
        return unknown and unknown.bare

    def computed(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """What one of our own functions makes of plain values. What would raise is unknown."""
        if unknown := self.opaque([args, kwargs]):
            return unknown
        try:
            return self.bounded(function(*args, **kwargs))
        except (ArithmeticError, LookupError, TypeError, ValueError, AttributeError):
            return self.unknown()

    def bounded(self, value: Any) -> Any:
        if isinstance(value, str | list | tuple | dict):
            self.budget.spend(len(value) // (256 if isinstance(value, str) else 16))
            return (
                value if len(value) <= (MAX_TEXT if isinstance(value, str) else MAX_ITEMS) else self.unknown()
            )
        too_large = isinstance(value, int) and abs(value) > MAX_NUMBER
        return value if isinstance(value, SCALARS) and not too_large else self.unknown()

    def record(self, name: str, args: Sequence[Any], kwargs: PlacedDict, receiver: Any = None) -> Call:
        condition = self.conditions[0] if self.conditions else None
        self.calls.append(
            Call(name[-300:], list(args), kwargs, self.place(), self.spelt(), receiver, condition)
        )
        return self.calls[-1]

    def changing(self, container: T) -> T:
        """To be called before any change to a list, a table or a scope."""
        if isinstance(container, dict | list):
            if len(container) > MAX_ITEMS:
                raise self.budget.exhausted()
            if self._journals and self._journals[-1].lacks(container):
                self.budget.spend(len(container) // 64)
                self._journals[-1][id(container)] = (container, container.copy())
        return container

    def either(self, test: UnknownValue, *sides: Callable[[], T]) -> list[T]:
        """Take each side from the same state; what they leave different is unknown. A side that raises is
        not the one on which the job runs."""
        results, endings = [], []
        for side in sides:
            self._journals.append(_Journal())
            self.conditions.append(test)
            made, stopped = len(self.calls), False
            try:
                results.append(side())
            except Raised:
                stopped = True
                del self.calls[made:]
            finally:
                self.conditions.pop()
                journal = self._journals.pop()
                if not stopped:
                    endings.append({key: (each, each.copy()) for key, (each, _) in journal.items()})
                for container, before in journal.values():
                    _refill(container, before)
        if not results:
            raise Raised
        changed = {key: each for ending in endings for key, (each, _) in ending.items()}
        held = {
            key: [ending[key][1] if key in ending else container.copy() for ending in endings]
            for key, container in changed.items()
        }
        for key in [*changed, *changed]:  # twice, since joining two tables reads what they hold
            _refill(self.changing(changed[key]), self._joined(changed[key], held[key], test))
        return results

    def rationed(self, node: ast.stmt | ast.Lambda, action: Callable[[], T]) -> T | UnknownValue:
        """A function or a loop that sets nothing up, such as a game's solver, gets a share of the budget.

        If it needs more, its result is unknown, and so is whatever it has changed.
        """
        budget, outer = self.budget, self.budget.share_ends
        if node not in self._sets_up:
            text = b"\n".join(self.code.lines[node.lineno - 1 : node.end_lineno])
            self._sets_up[node] = bool(SETS_UP.search(text)) or b"add_argument" in text
            budget.spend(characters=len(text))
        if self._sets_up[node]:
            budget.share_ends, start = None, budget.steps
            try:
                return action()
            finally:
                budget.share_ends = outer and outer + budget.steps - start
        if outer is not None:
            return action()
        unknown, journal = self.unknown(node), _Journal()
        if node in self._overran:
            return unknown
        self._journals.append(journal)
        budget.share_ends = budget.steps + (_SHARE // 8 if budget.half_spent else _SHARE)
        try:
            return action()
        except Overrun:
            self._overran.add(node)
            for container, before in journal.values():
                _refill(container, self._joined(container, [before, container], unknown))
            return unknown
        finally:
            budget.share_ends = None
            self._journals.pop()
            for key, entry in journal.items() if self._journals else ():
                if self._journals[-1].lacks(entry[0]):
                    self._journals[-1][key] = entry

    def _joined(self, container: Any, held: list[Any], test: UnknownValue) -> Any:
        self.budget.spend(sum(map(len, held)) // 32)
        if len(held) == 1:
            return held[0]
        if isinstance(container, list):
            return self._joined_lists(held, test)
        joined = {}
        for key in {key: None for each in held for key in each}:
            values = [each.get(key, MISSING) for each in held]
            if not isinstance(
                container, PlacedDict
            ):  # a variable that one side leaves unbound is not used there
                values = [value for value in values if value is not MISSING]
            joined[key] = self.one_of(values, test)
        return joined

    def _joined_lists(self, held: list[list[Any]], test: UnknownValue) -> list[Any]:
        items = []
        for column in zip_longest(*held, fillvalue=MISSING):
            if all(item is column[0] for item in column):
                items.append(column[0])
                continue
            self.budget.spend(2)
            doubts = (doubted(item, test) for item in column if item is not MISSING)
            items += {each.holed: each for each in doubts}.values()
        return items

    def one_of(self, values: Sequence[Any], test: UnknownValue, depth: int = 0) -> Any:
        first = values[0]
        if all(value is first for value in values):
            return first
        self.budget.spend()
        if isinstance(first, (*SCALARS, Name, Part)) and all(value == first for value in values):
            return first
        if depth < 4 and all(isinstance(value, PlacedDict) for value in values):
            table = PlacedDict()
            for key, place in {key: each.places.get(key) for each in values for key in each}.items():
                options = [each.get(key, MISSING) for each in values]
                table.put(key, self.one_of(options, test, depth + 1), place or test.place)
            return table
        if depth < 4 and all(isinstance(each, list | tuple) and len(each) == len(first) for each in values):
            return type(first)(self.one_of(items, test, depth + 1) for items in zip(*values, strict=True))
        return replace(test.bare, options=tuple(None if each is MISSING else each for each in values))

    def truth(self, value: Any) -> bool | UnknownValue:
        if isinstance(value, (*SCALARS, list, tuple, dict)):
            return bool(value)
        if isinstance(value, UnknownValue):
            return bool(value.text) or value
        return is_object(value) or cause_of(value)


def is_object(value: Any) -> bool:
    """Whether something that is no plain value is certainly not None or false."""
    if isinstance(value, Call):
        made = value.function.startswith(("from_", "get_peft_", "get_quantization_", "load_dataset"))
        return made or value.function[:1].isupper() or value.own_class is not None
    return not isinstance(value, UnknownValue | Name | Part)


def doubted(item: Any, test: UnknownValue) -> UnknownValue:
    """An item that a list may or may not hold. Of `key=value` the key stays known."""
    text = item if isinstance(item, str) else getattr(item, "text", "")
    key, equals, _ = text.partition("=")
    return replace(
        test.bare, holed=key + equals + HOLE if equals or text.startswith("--") else "", options=(item,)
    )


def _refill(container: Any, content: Any) -> None:
    if isinstance(container, list):
        container[:] = content
    elif content is not container:
        container.clear()
        container.update(content)
