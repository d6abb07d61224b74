"""Following both sides of an undecidable condition. What they agree on stays, and the rest is unknown."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from vrambench.shell import devices
from vrambench.shell.holes import known_part
from vrambench.shell.result import Unknown
from vrambench.shell.state import Departure, Leave, Shell, ShellState, Variable
from vrambench.shell.syntax import Statement

_OPTION = re.compile(r"""["']?(?:[+~]*[A-Za-z_][\w.@/-]*=|--[\w.-]+=?)""")


def fork(shell: Shell, condition: Unknown, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    """A side that leaves is set aside as a departure, and the reading goes on with the other."""
    before = shell.snapshot()
    with shell.budget.deeper(), shell.within(conditions=(*shell.conditions, condition)):
        first = _outcome(shell, then, status=0)
        shell.state = before
        second = _outcome(shell, otherwise, status=1)
    # Go on with the side that stays, else with the one that leaves least abruptly.
    (state, leave), (other, other_leave) = sorted((first, second), key=lambda side: _abruptness(*side))
    shell.state, shell.budget.line = state, condition.line
    if other_leave is None:
        merge(shell, other, condition)
    else:
        guard = other_leave.keyword in ("exit", "return") and other.status != 0
        shell.departures.append(Departure(other_leave, other, condition, guard))
        if guard or other_leave.keyword == "exit":
            shell.notes.gather(
                "The script was taken to go on past the checks that could stop it (line {}).",
                other_leave.line,
            )
    if leave is not None:
        raise leave


def _outcome(shell: Shell, side: Callable[[], None], status: int) -> tuple[ShellState, Leave | None]:
    shell.state.status = status
    try:
        side()
    except Leave as leave:
        return shell.state, leave
    return shell.state, None


def _abruptness(state: ShellState, leave: Leave | None) -> tuple[int, bool]:
    if leave is None:
        return 0, False
    return 1 + ("continue", "break", "return", "exit").index(leave.keyword), state.status != 0


def rejoin(shell: Shell, since: int, keyword: str) -> None:
    """Merge the departures by this keyword that end here, at the end of a loop, a turn or a function."""
    recent = shell.departures[since:]
    del shell.departures[since:]
    shell.budget.spend(len(recent) // 8)
    for departure in recent:
        leave = departure.leave
        if leave.keyword != keyword:
            shell.departures.append(departure)
        elif leave.loops > 1:
            shell.departures.append(departure._replace(leave=Leave(keyword, leave.line, leave.loops - 1)))
        elif not departure.guard:
            merge(shell, departure.state, departure.condition)
        elif shell.state.status != departure.state.status:
            shell.state.status = departure.condition


def run_to_return(shell: Shell, body: Statement) -> None:
    """The body of a function or a sourced file."""
    departures = len(shell.departures)
    try:
        with shell.budget.deeper():
            shell.run(body)
    except Leave as leave:
        if leave.keyword != "return":
            raise
    finally:
        rejoin(shell, departures, "return")


def past_usage_checks(shell: Shell, action: Callable[[], None]) -> None:
    """Run a statement that branches.

    If it fails the script because a variable or argument is missing, the author expects that to be given.
    The statement is then read again, with what was missing unknown instead of empty.
    """
    before, commands, departures = shell.snapshot(), len(shell.commands), len(shell.departures)
    tested = len(shell.found_empty)
    try:
        action()
    except Leave as leave:
        missing = set(shell.found_empty[tested:]) - shell.required
        if leave.keyword != "exit" or shell.state.status == 0 or not missing:
            raise
        shell.state = before
        del shell.commands[commands:], shell.departures[departures:]
        shell.required |= missing
        try:
            past_usage_checks(shell, action)
        finally:
            shell.required.discard("#")


def blurred(word: str, hole: str) -> str:
    """A word that may not be there. An option keeps its name, so that a reader can tell if it matters."""
    option = _OPTION.match(word)
    quotes = "".join(quote for quote in "'\"" if word.count(quote) % 2)
    if option and option[0][0] in "'\"":
        return option[0] + hole + (option[0][0] if option[0][0] not in quotes else "")
    return (option[0] if option else "") + hole + quotes


def merge(shell: Shell, other: ShellState, condition: Unknown) -> None:
    """Fold another outcome into the shell's state."""
    state = shell.state
    shell.budget.spend(1 + len(state.variables) // 32)
    # A local that only one side has declared hides the same variable on both.
    state.hidden = tuple({**b, **a} for a, b in zip(state.hidden, other.hidden, strict=False))
    for name in state.variables | other.variables:
        first, second = state.variables.get(name), other.variables.get(name)
        if first is not second:
            state.variables[name] = _variable(
                shell, name, first or Variable(), second or Variable(), condition
            )
    hole = shell.holes.make(condition)
    state.functions = {**other.functions, **state.functions}
    state.arguments = tuple(_words(shell, state.arguments, other.arguments, hole))
    if state.output is not None and other.output is not None and state.output != other.output:
        state.output = _text(shell, state.output, other.output, condition) + "\n"
    if state.status != other.status:
        state.status = condition


def _variable(shell: Shell, name: str, first: Variable, second: Variable, condition: Unknown) -> Variable:
    flags = first.flags | second.flags
    doubt = first.doubt or second.doubt
    elements: Mapping[str, str]
    if first.elements == second.elements:
        elements = first.elements
    elif name in shell.env and not flags & {"a", "A"}:
        elements = {"0": shell.env[name]}
    elif "a" in flags:
        lists = list(first.elements.values()), list(second.elements.values())
        elements = {str(i): word for i, word in enumerate(_words(shell, *lists, shell.holes.make(condition)))}
        flags -= {"A"}
        if not list(first.elements) == list(second.elements) == list(elements):
            doubt = shell.holes.make(condition)
    else:
        if "A" not in flags:
            condition = replace(condition, variable=condition.variable or name)
        elements = {
            key: _text(shell, first.elements.get(key, ""), second.elements.get(key, ""), condition)
            for key in {**first.elements, **second.elements}
        }
        if "A" in flags and first.elements.keys() != second.elements.keys():
            doubt = shell.holes.make(condition)
    return Variable(elements, flags, max(first.line, second.line), doubt)


def _text(shell: Shell, first: str, second: str, condition: Unknown) -> str:
    if first == second:
        return first
    shell.budget.spend(1 + (len(first) + len(second)) // 16)
    if gpu := devices.gpu_among(shell, first, second, condition.source):
        return gpu
    hole = shell.holes.make(condition)
    if any(_OPTION.match(word) for word in (first + " " + second).split()):
        return " ".join(_words(shell, first.split(), second.split(), hole))
    folders = first.rstrip("\n").split("/"), second.rstrip("\n").split("/")
    return "/".join([hole, *_common_start(*(parts[:0:-1] for parts in folders))[::-1]])


def _words(shell: Shell, first: Sequence[str], second: Sequence[str], hole: str) -> list[str]:
    shell.budget.spend((len(first) + len(second)) // 4)
    start = _common_start(first, second)
    first, second = first[len(start) :], second[len(start) :]
    end = _common_start(first[::-1], second[::-1])[::-1]
    first, second = first[: len(first) - len(end)], second[: len(second) - len(end)]
    slots = [[known_part(blurred(word, "")) for word in side] for side in (first, second)]
    if slots[0] == slots[1]:
        middle = [a if a == b else blurred(a, hole) for a, b in zip(first, second, strict=True)]
    else:
        # A setting that both sides have is certain; a bare value is not, since its option may differ.
        shared = {word for word in set(first) & set(second) if "=" in word}
        words = [*first, *(word for word in second if word not in shared)]
        middle = [word if word in shared else blurred(word, hole) for word in words]
    return [*start, *middle, *end]


def _common_start(first: Sequence[str], second: Sequence[str]) -> list[str]:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return list(first[: next(differing, min(len(first), len(second)))])
