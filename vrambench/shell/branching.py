"""Following both sides of a condition, and passing the checks that a script makes before it starts."""

from collections.abc import Callable

from vrambench.shell.merging import merge
from vrambench.shell.result import Unknown
from vrambench.shell.state import Departure, Leave, Shell, State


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


def _outcome(shell: Shell, side: Callable[[], None], status: int) -> tuple[State, Leave | None]:
    shell.state.status = status
    try:
        side()
    except Leave as leave:
        return shell.state, leave
    return shell.state, None


def _abruptness(state: State, leave: Leave | None) -> tuple[int, bool]:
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
