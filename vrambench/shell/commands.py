"""One simple command: its assignments and redirections, and the function, builtin or program it names."""

from collections.abc import Sequence

from vrambench.shell import assignments, programs, utilities, variables
from vrambench.shell.branching import rejoin
from vrambench.shell.builtins import BUILTINS
from vrambench.shell.expansion import expand_fields, expand_text
from vrambench.shell.holes import only_holes
from vrambench.shell.parser import DECLARATIONS
from vrambench.shell.result import Word
from vrambench.shell.state import Leave, Shell
from vrambench.shell.syntax import RawWord, Redirected, Simple, Statement, Substitution, Text


def run_simple(shell: Shell, command: Simple) -> None:
    shell.budget.line = command.line
    first = command.words[0] if command.words else None
    if isinstance(first, RawWord) and first.source in DECLARATIONS:
        assignments.declare(shell, first.source, command.words[1:])
        shell.state.status = 0
        return
    words = [word for raw in command.words if isinstance(raw, RawWord) for word in _words(shell, raw)]
    if not words:
        for assignment in command.assignments:
            assignments.perform(shell, assignment)
        # The status is that of the last substitution, if there is one.
        values = (each.value for each in command.assignments if isinstance(each.value, RawWord))
        if not any(isinstance(part, Substitution) for value in values for part in value.parts):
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


def _words(shell: Shell, raw: RawWord) -> list[Word]:
    """An option that comes out of an array keeps the line on which it was written."""
    lines = {} if all(isinstance(part, Text) for part in raw.parts) else shell.element_lines
    return [Word(field, lines.get(field, raw.line)) for field in expand_fields(shell, raw)]


def _dispatch(shell: Shell, words: list[Word], command: Simple) -> None:
    name, *arguments = (word.text for word in words)
    if name in shell.state.functions:
        _call(shell, shell.state.functions[name], arguments)
        return
    if name in ("command", "builtin") and arguments and not arguments[0].startswith("-"):
        words, (name, *arguments) = words[1:], arguments
    if name in BUILTINS:
        status = BUILTINS[name](shell, arguments, command.source)
        shell.state.status = status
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
    outer, departures = shell.state.arguments, len(shell.departures)
    shell.state.arguments, shell.state.hidden = tuple(arguments), (*shell.state.hidden, {})
    try:
        with shell.budget.deeper(), shell.within(loops=0):
            shell.run(body)
    except Leave as leave:
        if leave.keyword != "return":
            raise
    finally:
        rejoin(shell, departures, "return")
        variables.restore(shell, shell.state.hidden[-1])
        shell.state.arguments, shell.state.hidden = outer, shell.state.hidden[:-1]


def run_redirected(shell: Shell, statement: Redirected) -> None:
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
        if reads and isinstance(body, Simple) and not body.words and not body.assignments:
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
    if (
        shell.conditions
        or path.startswith("/dev/")
        or only_holes(text.strip())
        or (append and before is None)
    ):
        return
    text = (before or "") + text if append else text
    shell.budget.spend(characters=len(text) // 16)
    shell.written_files[path] = text
