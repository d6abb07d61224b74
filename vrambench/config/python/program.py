"""From the text of a script or a notebook to the calls that it would make."""

import ast
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from vrambench.config.hydra_syntax import parse_value
from vrambench.config.python import parsers
from vrambench.config.python.cells import cells_of, parse_cell
from vrambench.config.python.result import Program, Table
from vrambench.config.python.state import Stop
from vrambench.config.python.statements import Evaluator
from vrambench.config.settings import Source
from vrambench.errors import InputError

_SETS_UP = re.compile(rb"Trainer\b|GRPO|RLOO|PPO|actor_rollout_ref|from_pretrained|Config\(")
_MAX_ENTRIES = 8


def evaluate_python(text: str, file: Source, forced: Collection[str] = ()) -> Program:
    """The calls that the code would make to libraries, in order; nothing is run or imported.

    `file` has its name, its folder, its environment, the flags after its name (`arguments`) and the name of
    the script that gives those (`entry`). An override or a variable of the environment stands in for a
    variable of its name whose value cannot be known; those that `forced` names also replace a known one.
    """
    given = {**file.environment, **{setting.key: setting.value for setting in file.overrides}}
    cells, codes, errors = cells_of(text, file.name), [], []
    for cell in cells:
        try:
            codes.append(parse_cell(cell))
        except InputError:
            if len(cells) == 1 or _SETS_UP.search(cell.text.encode(errors="replace")):
                raise
            errors.append(cell.name.rpartition(", ")[2])
    state = Evaluator(file, {name: _parsed(value) for name, value in given.items()}, forced)
    for name in errors:
        state.notes.gather("Skipped, as not valid Python: {}.", name)
    try:
        for code in codes:
            if place := state.run_code(code, state.scope):
                state.notes.gather("The code stops at {}.", place)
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


def _parsed(value: Any) -> Any:
    with suppress(ValueError):
        value = parse_value(str(value))
    return Table(value) if isinstance(value, dict) else value


def _enter_functions(state: Evaluator) -> None:
    """Where the code builds no trainer by itself, a launcher or the user calls the function that does."""
    own = [each for each in state.functions if each.scope is state.scope and each.owner is None]
    waiting = [each for each in own if each.name == "main" or _SETS_UP.search(each.written)][-_MAX_ENTRIES:]
    used = {node.id for each in waiting for node in ast.walk(each.node) if isinstance(node, ast.Name)}
    for function in sorted(waiting, key=lambda each: (each.name != "main", each.name in used)):
        if any(re.search(r"(?:O|Ray\w+)Trainer$|^run_ppo$|^VERL$", call.function) for call in state.calls):
            return
        if function.node not in state.called:
            state.code, state.node = function.code, function.node
            state.notes.gather(
                "Nothing in the file calls {}; it is read with its defaults.", f"{function.name}()"
            )
            with suppress(Stop):
                takes_flags = function.node.args.args or function.node.args.kwonlyargs
                result = (
                    parsers.with_flags(state, function) if takes_flags else state.call(function, [], Table())
                )
                state.scope.variables[f"{function.name}()"] = result
