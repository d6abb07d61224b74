"""From a script's text to the commands that it would run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from vrambench.errors import InputError
from vrambench.shell import pasted, programs
from vrambench.shell.holes import without_holes
from vrambench.shell.limits import MAX_BYTES, Budget
from vrambench.shell.parser import parse
from vrambench.shell.result import Command, Notes, Script
from vrambench.shell.state import Leave, Shell, Variable
from vrambench.shell.statements import execute
from vrambench.shell.syntax import Statement
from vrambench.shell.words import ShellSyntaxError


def evaluate_script(
    text: str,
    name: str,
    env: Mapping[str, str] = {},
    arguments: Sequence[str] = (),
    folder: Path | None = None,
) -> Script:
    """The programs that bash would start, in order; nothing is run, and no real variable is read.

    `name` is for messages and `$0`. `env` is the whole environment that the script starts with; it also
    stands in for any assignment whose value cannot be known. `arguments` are `$1`, `$2` and so on.
    With the script's `folder`, the files that it sources and the launch scripts that it starts are read too.
    """
    if len(text) > MAX_BYTES or len(text.encode(errors="replace")) > MAX_BYTES:
        raise InputError(f"{name} is larger than {MAX_BYTES / 1e6:.0f} MB, too large for a launch script.")
    budget, notes = Budget(name), Notes()
    text = pasted.visible(without_holes(text), budget)
    shell = Shell(budget, notes, {key: without_holes(value) for key, value in env.items()}, execute, folder)
    own = dict.fromkeys(("0", "BASH_SOURCE"), without_holes(name)) | {"OPTIND": "1", "IFS": " \t\n"}
    shell.state.variables = {key: Variable({"0": value}) for key, value in own.items()}
    shell.state.variables |= {key: Variable({"0": value}, frozenset("x")) for key, value in shell.env.items()}
    shell.state.arguments = tuple(map(without_holes, arguments))
    programs.apply_directives(shell, text)
    try:
        shell.run(_parse_pasted(text, budget, notes))
    except Leave as leave:
        if isinstance(shell.state.status, int) and shell.state.status != 0:
            notes.add(f"The script stops with status {shell.state.status} on line {leave.line}.")
    except RecursionError:
        raise budget.too_deep() from None
    commands = tuple(pasted.join_fragments(_without_repeats(shell.commands)))
    return Script(commands, notes.sentences(), shell.unread.sentences())


def _parse_pasted(text: str, budget: Budget, notes: Notes) -> Statement:
    if (traced := pasted.traced_commands(text, budget)) is not None:
        notes.add("The text was read as `set -x` output: only the lines that start with + count.")
        return parse(traced, 1, budget, notes)
    if (plain := pasted.without_prompts(text, budget)) is None:
        return parse(text, 1, budget, notes)
    try:
        # After `$ cat train.sh` the script is in the lines with no prompt.
        return parse(plain, 1, budget, notes)
    except ShellSyntaxError:
        notes.add("Only the lines typed at a prompt were read; the others were taken as output.")
        return parse(pasted.prompted_commands(text, budget), 1, budget, notes)


def _without_repeats(commands: Sequence[Command]) -> list[Command]:
    """`a && b || c` reaches c on two paths, but would run it once."""
    kept: list[Command] = []
    for command in commands:
        in_doubt = kept and kept[-1].conditions and command.conditions
        if not (in_doubt and (kept[-1].words, kept[-1].environment) == (command.words, command.environment)):
            kept.append(command)
    return kept
