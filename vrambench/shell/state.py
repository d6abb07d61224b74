"""Everything that a shell remembers while it reads a script."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

from vrambench.shell.holes import Holes
from vrambench.shell.limits import Budget
from vrambench.shell.result import Command, Launcher, Notes, Unknown, UnknownKind, excerpt
from vrambench.shell.syntax import Statement

# An exit status, or the condition that keeps it from being known.
Status: TypeAlias = int | Unknown
_Execute: TypeAlias = Callable[["Shell", Statement], None]


class Variable(NamedTuple):
    """Never changed in place. A plain value is the element "0"; `flags` are `declare`'s letters."""

    elements: Mapping[str, str] = {}
    flags: frozenset[str] = frozenset()
    line: int = 0
    # Holes, where an array's length, and so the place of each element, hangs on an undecidable condition.
    doubt: str = ""


class ShellState:
    """What a subshell, or one side of an undecidable condition, gets a copy of."""

    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}
        self.functions: Mapping[str, Statement] = {}
        # For each function under way, the variables that its locals hide.
        self.hidden: tuple[Mapping[str, Variable | None], ...] = ()
        self.arguments: tuple[str, ...] = ()
        self.status: Status = 0
        self.export_all = False
        self.folder = ""  # where `cd` has led
        # Standard input, if it is known, and standard output, if something will read it.
        self.input: str | None = None
        self.output: str | None = None


class Leave(Exception):
    """`exit`, `return`, `break` or `continue` on its way out; the status is in the state."""

    def __init__(self, keyword: str, line: int, loops: int = 1) -> None:
        self.keyword, self.line, self.loops = keyword, line, loops


class Departure(NamedTuple):
    """A way out that was taken on one side of an undecidable condition, until the two sides meet again."""

    leave: Leave
    state: ShellState
    condition: Unknown
    guard: bool


class Shell:
    def __init__(
        self, budget: Budget, notes: Notes, env: Mapping[str, str], execute: _Execute, folder: Path | None
    ) -> None:
        self.folder = folder  # the script's own; without it, no file is read
        self.unread = Notes()
        self.start_up_file = ""
        self.background = False
        self.running: tuple[str, ...] = (budget.name,)  # the scripts under way, outermost first
        self.followed: list[str] = []
        self.budget, self.notes, self.env = budget, notes, env
        self.run = partial(execute, self)
        self.holes = Holes(budget)
        self.state = ShellState()
        self.commands: list[Command] = []
        self.departures: list[Departure] = []
        self.conditions: tuple[Unknown, ...] = ()
        self.launchers: tuple[Launcher, ...] = ()
        self.substitution: str | None = None
        self.testing = False
        self.loops = 0
        self.sourced_unread = False
        self.device_probes = 0
        # Variables that tests found empty, and those among them that the script refuses to run without.
        self.found_empty: list[str] = []
        self.required: set[str] = set()
        self.env_unread = set(env)
        self.option_positions: dict[tuple[int, str], int] = {}
        self.exported_unset: set[str] = set()
        self.element_lines: dict[str, int] = {}
        self.written_files: dict[str, str] = {}

    @property
    def line(self) -> int:
        return self.budget.line

    def snapshot(self) -> ShellState:
        self.budget.spend(1 + len(self.state.variables) // 100)
        copy = ShellState()
        vars(copy).update(vars(self.state), variables=dict(self.state.variables))
        return copy

    def write(self, text: str) -> None:
        if self.state.output is not None:
            self.budget.spend(characters=len(text) + len(self.state.output) // 16)
            self.state.output += text

    def unknown_output(self, source: str) -> str:
        """A hole for what a program prints, named after the substitution that collects it."""
        return self.holes.make(
            Unknown(UnknownKind.SUBSTITUTION, None, excerpt(self.substitution or source), self.line)
        )

    def undecidable(self, source: str, depends_on: str = "") -> Unknown:
        """A condition. If it hangs on one variable alone, setting that variable decides it."""
        variables = {unknown.variable for unknown in self.holes.causes(depends_on)}
        variable = variables.pop() if len(variables) == 1 else None
        return Unknown(UnknownKind.CONDITION, variable, excerpt(source), self.line)

    @contextmanager
    def within(self, **settings: object) -> Iterator[None]:
        """Change attributes of the shell for a while."""
        before = {name: getattr(self, name) for name in settings}
        vars(self).update(settings)
        try:
            yield
        finally:
            vars(self).update(before)

    def subshell(self, action: Callable[[], None], capture: bool = False) -> str:
        """Do something on a copy of the state. Its status remains, and its output if that is captured."""
        outer, line = self.state, self.line
        self.state = self.snapshot()
        if capture:
            self.state.output = ""
        departures: list[Departure] = []
        with self.within(departures=departures, loops=0), suppress(Leave):
            action()
        inner = self.state
        self.state, self.budget.line = outer, line
        output, outer.status = inner.output, inner.status
        for departure in departures:
            if departure.state.status != inner.status:
                outer.status = departure.condition
            if output is not None and departure.state.output != inner.output and not departure.guard:
                output = self.holes.make(departure.condition)
        if not capture:
            outer.output = output
        return output or ""
