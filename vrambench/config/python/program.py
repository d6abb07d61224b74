"""From the text of a script or a notebook to the calls that it would make."""

import ast
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from vrambench.config.hydra_syntax import parse_value
from vrambench.config.python import parsers
from vrambench.config.python.cells import CodeCell, cells_of, parse_cell
from vrambench.config.python.result import PlacedDict, Program, UnknownValue
from vrambench.config.python.state import SETS_UP, Raised
from vrambench.config.python.statements import Evaluator
from vrambench.config.settings import Source
from vrambench.errors import InputError

_MAX_ENTRIES = 8


def evaluate_python(text: str, file: Source, forced: Collection[str] = ()) -> Program:
    """The calls that the code would make to libraries, in order; nothing is run or imported.

    `file` has its name, its folder, its environment, the flags after its name (`arguments`) and the name of
    the script that gives those (`entry`). An override or a variable of the environment stands in for a
    variable of its name whose value cannot be known; those that `forced` names also replace a known one.
    """
    given = {**file.environment, **{setting.key: setting.value for setting in file.overrides}}
    state = Evaluator(file, {name: _parsed(value) for name, value in given.items()}, forced)
    cells = cells_of(text, file.name)
    try:
        for cell in cells:
            _run_cell(state, cell, is_whole=len(cells) == 1)
        _enter_functions(state)
    except RecursionError:
        raise state.budget.too_deep() from None
    if file.arguments and not state.read_flags:
        state.unread.add(f"{file.name} is given flags, and reads them in no way that is known here.")
    environment = {key: value for key, value in state.environment.items() if isinstance(value, str)}
    return Program(
        file.name,
        tuple(state.calls),
        state.scope.variables,
        frozenset(state.imports),
        {str(key): value for key, value in environment.items()},
        tuple(state.commands),
        state.files,
        state.notes.sentences(),
        state.unread.sentences(),
        frozenset(state.taken),
    )


def _run_cell(state: Evaluator, cell: CodeCell, is_whole: bool) -> None:
    """A notebook goes on after a cell that fails, but what that cell was to set is not known."""
    state.budget.name, state.budget.line = cell.name, 1
    state.budget.spend(10, len(cell.text))
    try:
        code = parse_cell(cell)
    except InputError:
        if is_whole or (SETS_UP.search(cell.text.encode(errors="replace")) and not _has_trainer(state)):
            raise
        state.notes.gather("Skipped, as not valid Python: {}.", cell.name)
        for name in re.findall(r"(?m)^[ \t]*+(\w+) *=", cell.text):
            state.bind(name, UnknownValue(name, cell.name, "mend that cell"))
        return
    if place := state.run_code(code, state.scope):
        state.notes.gather("The code stops at {}.", place)


def _has_trainer(state: Evaluator) -> bool:
    return any(re.search(r"(?:O|Ray\w+)Trainer$|^run_ppo$|^VERL$", call.function) for call in state.calls)


def _parsed(value: Any) -> Any:
    with suppress(ValueError):
        value = parse_value(str(value))
    return PlacedDict(value) if isinstance(value, dict) else value


def _enter_functions(state: Evaluator) -> None:
    """Where the code builds no trainer by itself, a launcher or the user calls the function that does."""
    own = [each for each in state.functions if each.scope is state.scope and each.owner is None]
    waiting = [each for each in own if each.name == "main" or SETS_UP.search(each.written)][-_MAX_ENTRIES:]
    used = {node.id for each in waiting for node in ast.walk(each.node) if isinstance(node, ast.Name)}
    for function in sorted(waiting, key=lambda each: (each.name != "main", each.name in used)):
        if _has_trainer(state):
            return
        if function.node not in state.called:
            state.code, state.node = function.code, function.node
            state.notes.gather(
                "Nothing in the file calls {}; it is read with its defaults.", f"{function.name}()"
            )
            with suppress(Raised):
                takes_flags = function.node.args.args or function.node.args.kwonlyargs
                result = (
                    parsers.with_flags(state, function)
                    if takes_flags
                    else state.call(function, [], PlacedDict())
                )
                state.scope.variables[f"{function.name}()"] = result
