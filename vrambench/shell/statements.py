"""Runs statements: lists, pipelines, branches and loops, down to the simple command and what it names."""

from collections.abc import Callable, Sequence
from functools import partial

from vrambench.shell import assignments, conditions, programs, syntax, utilities, variables
from vrambench.shell.branching import fork, past_usage_checks, rejoin, run_to_return
from vrambench.shell.builtins import BUILTINS, truth_of
from vrambench.shell.expansion import expand_fields, expand_pattern, expand_text
from vrambench.shell.holes import only_holes
from vrambench.shell.parser import DECLARATIONS
from vrambench.shell.result import Unknown, Word
from vrambench.shell.state import Leave, Shell, Status
from vrambench.shell.syntax import RawWord, Statement

# Two turns show which variables a retry changes. A polling loop may still count its way out.
_RETRIES, _POLLS = 2, 30


def execute(shell: Shell, statement: Statement) -> None:
    """Leaves the statement's status in the shell's state."""
    shell.budget.spend()
    match statement:
        case syntax.Simple():
            _run_simple(shell, statement)
        case syntax.Redirected():
            _run_redirected(shell, statement)
        case syntax.Block(statements):
            _set_status(shell, shell.state.status if statements else 0)
            for inner in statements:
                execute(shell, inner)
        case syntax.Conditional():
            shell.budget.line = statement.line
            _set_status(shell, conditions.test_conditional(shell, statement))
        case syntax.Calculation(expression):
            shell.budget.line = expression.line
            _set_status(shell, truth_of(shell, expand_text(shell, expression), f"(({expression.source}))"))
        case syntax.Chain(links):
            past_usage_checks(shell, partial(_chain, shell, links, 0))
        case syntax.If(branches):
            past_usage_checks(shell, partial(_if, shell, branches, 0))
        case syntax.CaseClause():
            past_usage_checks(shell, partial(_case, shell, statement))
        case syntax.Pipeline(stages):
            _pipeline(shell, stages)
        case syntax.Negation(body):
            execute(shell, body)
            if isinstance(shell.state.status, int):
                _set_status(shell, int(shell.state.status == 0))
        case syntax.Subshell(body, background):
            with shell.within(background=shell.background or background):
                shell.subshell(partial(execute, shell, body))
        case syntax.While():
            _loop(shell, partial(_while, shell, statement))
        case syntax.For():
            _loop(shell, partial(_for, shell, statement))
        case syntax.Function(name, body):
            shell.budget.spend(len(shell.state.functions) // 100)
            shell.state.functions = {**shell.state.functions, name: body}
            _set_status(shell, 0)


def _set_status(shell: Shell, status: Status) -> None:
    shell.state.status = status


def _test(shell: Shell, statement: Statement) -> Status:
    with shell.within(testing=True):
        execute(shell, statement)
    return shell.state.status


def _chain(shell: Shell, links: Sequence[tuple[str, Statement]], start: int) -> None:
    for index in range(start, len(links)):
        operator, statement = links[index]
        status = shell.state.status
        if operator and not isinstance(status, int):
            rest = partial(_chain, shell, links, index)
            fork(shell, status, rest, rest)
            return
        if not operator or (status == 0) == (operator == "&&"):
            (_test if index + 1 < len(links) else execute)(shell, statement)


def _if(shell: Shell, branches: Sequence[tuple[Statement, Statement]], start: int) -> None:
    for index in range(start, len(branches)):
        condition, body = branches[index]
        status = 0 if condition == syntax.NOTHING else _test(shell, condition)
        if not isinstance(status, int):
            fork(shell, status, partial(execute, shell, body), partial(_if, shell, branches, index + 1))
            return
        if status == 0:
            execute(shell, body)
            return
    _set_status(shell, 0)


def _case(shell: Shell, statement: syntax.CaseClause) -> None:
    shell.budget.line = line = statement.subject.line
    with shell.within(testing=True):
        subject = variables.settle(shell, expand_text(shell, statement.subject))
    items = statement.items

    def choose(start: int) -> None:
        for index in range(start, len(items)):
            truths = [
                conditions.compare(shell, subject, expand_pattern(shell, p)) for p in items[index].patterns
            ]
            if True in truths:
                enter(index)
                return
            if doubts := "".join(truth for truth in truths if isinstance(truth, str)):
                shell.budget.line = line
                condition = shell.undecidable(f"case {statement.subject.source}", doubts)
                fork(shell, condition, partial(enter, index), partial(choose, index + 1))
                return
        _set_status(shell, 0)

    def enter(index: int) -> None:
        execute(shell, items[index].body)
        if items[index].ending == ";&" and index + 1 < len(items):
            enter(index + 1)
        elif items[index].ending == ";;&":
            choose(index + 1)

    choose(0)


def _pipeline(shell: Shell, stages: Sequence[Statement]) -> None:
    def run(stage: Statement, text: str | None) -> None:
        shell.state.input = text
        execute(shell, stage)

    text = shell.state.input
    for stage in stages[:-1]:
        text = shell.subshell(partial(run, stage, text), capture=True)
    shell.subshell(partial(run, stages[-1], text))


def _loop(shell: Shell, turns: Callable[[], None]) -> None:
    departures = len(shell.departures)
    try:
        with shell.within(loops=shell.loops + 1):
            turns()
    except Leave as leave:
        if leave.keyword not in ("break", "continue"):
            raise
        if leave.loops > 1:
            raise Leave(leave.keyword, leave.line, leave.loops - 1) from None
    finally:
        rejoin(shell, departures, "break")


def _turn(shell: Shell, body: Statement, step: Statement = syntax.NOTHING) -> None:
    departures = len(shell.departures)
    try:
        execute(shell, body)
    except Leave as leave:
        if leave.keyword != "continue" or leave.loops > 1:
            raise
    rejoin(shell, departures, "continue")
    if step != syntax.NOTHING:
        execute(shell, step)


def _while(shell: Shell, loop: syntax.While) -> None:
    """`while true` is left early where it retries until something undecidable, or polls with `sleep`.

    In the background any loop is left after a few turns, since the script does not wait for it.
    """
    endless, retries, polls = _always_true(loop.condition), 0, 0
    last: Status = 0
    commands = len(shell.commands)
    while (status := _test(shell, loop.condition)) == 0:
        departures = len(shell.departures)
        _turn(shell, loop.body, loop.step)
        last = shell.state.status
        retries += len(shell.departures) > departures
        polls += shell.background or any(each.words[0].text == "sleep" for each in shell.commands[commands:])
        commands = len(shell.commands)
        if (endless and retries == _RETRIES) or ((endless or shell.background) and polls == _POLLS):
            shell.notes.gather("A loop with no known end was left after a few turns (line {}).", shell.line)
            return
    if isinstance(status, int):
        _set_status(shell, last)
    else:
        _any_number_of_turns(shell, status, partial(_turn, shell, loop.body, loop.step))


def _any_number_of_turns(shell: Shell, condition: Unknown, turn: Callable[[], None]) -> None:
    """The second turn spreads what the first made unknown; its commands would only be repeats."""
    fork(shell, condition, turn, partial(_set_status, shell, 0))
    commands = len(shell.commands)
    fork(shell, condition, turn, partial(_set_status, shell, 0))
    del shell.commands[commands:]


def _always_true(condition: Statement) -> bool:
    if isinstance(condition, syntax.Calculation):
        return condition.expression.source.strip() == "1"
    if isinstance(condition, syntax.Simple | syntax.Conditional):
        if condition.source.startswith("sleep "):
            return True
        return "$" not in condition.source and not condition.source.startswith(("read", "getopts", "IFS"))
    return condition == syntax.NOTHING


def _for(shell: Shell, loop: syntax.For) -> None:
    values = []
    for word in loop.words:
        wildcard = any(isinstance(p, syntax.Text) and not p.quoted and "*" in p.text for p in word.parts)
        fields = expand_fields(shell, word)
        values += [shell.holes.make(shell.undecidable(word.source))] if wildcard else fields

    def turn(value: str) -> None:
        variables.assign(shell, loop.name, value)
        _turn(shell, loop.body)

    _set_status(shell, 0)
    for value in values[: _POLLS if shell.background else None]:
        if only_holes(value) and loop.name not in shell.env:
            _any_number_of_turns(shell, shell.undecidable(f"for {loop.name}", value), partial(turn, value))
        else:
            turn(value)


def _run_simple(shell: Shell, command: syntax.Simple) -> None:
    shell.budget.line = command.line
    first = command.words[0] if command.words else None
    if isinstance(first, RawWord) and first.source in DECLARATIONS:
        assignments.declare(shell, first.source, command.words[1:])
        shell.state.status = 0
        return
    words = []
    for raw in (raw for raw in command.words if isinstance(raw, RawWord)):
        # An option that comes out of an array keeps the line on which it was written.
        lines = {} if all(isinstance(part, syntax.Text) for part in raw.parts) else shell.element_lines
        words += [Word(field, lines.get(field, raw.line)) for field in expand_fields(shell, raw)]
    if not words:
        for assignment in command.assignments:
            assignments.perform(shell, assignment)
        # The status is that of the last substitution, if there is one.
        values = (each.value for each in command.assignments if isinstance(each.value, RawWord))
        if not any(isinstance(part, syntax.Substitution) for value in values for part in value.parts):
            shell.state.status = 0
        return
    before = {each.name: shell.state.variables.get(each.name) for each in command.assignments}
    for assignment in command.assignments:
        assignments.perform(shell, assignment)
        variables.set_flags(shell, assignment.name, "x")
    shell.budget.line = command.line
    try:
        _dispatch(shell, words, command)
    finally:
        variables.restore(shell, before)


def _dispatch(shell: Shell, words: list[Word], command: syntax.Simple) -> None:
    name, *arguments = (word.text for word in words)
    if name in shell.state.functions:
        _call(shell, shell.state.functions[name], arguments)
        return
    if name in ("command", "builtin") and arguments and not arguments[0].startswith("-"):
        words, (name, *arguments) = words[1:], arguments
    if name in BUILTINS:
        shell.state.status = BUILTINS[name](shell, arguments, command.source)
    elif name == "eval":
        programs.run_text(shell, " ".join(arguments))
    elif name in ("source", "."):
        programs.source_file(shell, arguments[1:] if arguments[:1] == ["--"] else arguments)
    elif name == "printf" and len(arguments) > 2 and arguments[0] == "-v":
        text = utilities.output_of(shell, name, arguments[2:])
        variables.assign(shell, arguments[1], shell.unknown_output(command.source) if text is None else text)
        shell.state.status = 0
    elif name == "exec" and not arguments:
        shell.state.status = 0
    else:
        status = programs.run_program(shell, words, command.source, command.line)
        shell.state.status = 0 if name == "exec" else status
        if name == "exec":
            raise Leave("exit", command.line)


def _call(shell: Shell, body: Statement, arguments: Sequence[str]) -> None:
    outer = shell.state.arguments
    shell.state.arguments, shell.state.hidden = tuple(arguments), (*shell.state.hidden, {})
    try:
        with shell.within(loops=0):
            run_to_return(shell, body)
    finally:
        variables.restore(shell, shell.state.hidden[-1])
        shell.state.arguments, shell.state.hidden = outer, shell.state.hidden[:-1]


def _run_redirected(shell: Shell, statement: syntax.Redirected) -> None:
    """No file is touched. What the script writes to one is remembered, in case it reads or runs it later."""
    outer_input, outer_output = shell.state.input, shell.state.output
    reads, path, append = False, None, False
    for redirection in statement.redirections:
        operator, target = redirection.operator, expand_text(shell, redirection.target)
        if operator.startswith("<") and redirection.descriptor in ("", "0"):
            reads = True
            if operator in ("<&", "<>"):
                shell.state.input = None
            elif operator == "<" and not redirection.target.source.startswith("<("):
                shell.state.input = shell.written_files.get(target.removeprefix("./"))
            else:
                shell.state.input = target + ("" if operator in ("<<", "<<-") else "\n")
        elif ">" in operator and redirection.descriptor in ("", "1") and (operator, target) != (">&", "1"):
            path, append = target.removeprefix("./"), operator.endswith(">>")
            shell.state.output = ""
    try:
        body = statement.body
        if reads and isinstance(body, syntax.Simple) and not body.words and not body.assignments:
            # `$(< file)`
            shell.write(shell.state.input or shell.unknown_output(body.source))
        shell.run(body)
    finally:
        if reads:
            shell.state.input = outer_input
        if path is not None:
            _remember(shell, path, shell.state.output or "", append)
            shell.state.output = outer_output


def _remember(shell: Shell, path: str, text: str, append: bool) -> None:
    before = shell.written_files.pop(path, None)
    unsure = shell.conditions or only_holes(text.strip()) or (append and before is None)
    if unsure or path.startswith("/dev/"):
        return
    text = (before or "") + text if append else text
    shell.budget.spend(characters=len(text) // 16)
    shell.written_files[path] = text
