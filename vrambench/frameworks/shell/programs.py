"""Commands that the shell would start: they are recorded, and never run."""

import re
from collections.abc import Sequence
from dataclasses import replace

from vrambench.frameworks.shell import devices, slurm, utilities, variables
from vrambench.frameworks.shell.holes import known_part, only_holes
from vrambench.frameworks.shell.launchers import SHELLS, program_name, unwrap
from vrambench.frameworks.shell.notes import excerpt
from vrambench.frameworks.shell.parser import parse
from vrambench.frameworks.shell.result import Command, Launcher, Word
from vrambench.frameworks.shell.state import Shell, State, Status, Variable
from vrambench.frameworks.shell.syntax import word_set

# Steps that prepare a run, as opposed to questions: the script was written for them to succeed.
_HOUSEKEEPING = word_set(
    "cd pushd popd mkdir rm cp mv ln touch chmod tee sleep wait trap ulimit umask shopt alias module "
    "conda mamba micromamba sync clear"
)
_SILENT = _HOUSEKEEPING - {"tee", "conda", "mamba", "micromamba", "module", "ulimit", "umask", "shopt"}
_SETS_UP_TOOLS = re.compile(r"activate|conda|bashrc|profile|set_env|modules|lmod|/bin/env$")


def run_program(shell: Shell, words: Sequence[Word], source: str, line: int) -> Status:
    """The words still have their holes in their text."""
    exported = variables.exported(shell)
    shell.budget.spend(8 + len(words) + len(exported) // 2)
    environment = {name: Word(v.elements["0"], v.line or line) for name, v in exported.items()}
    command = Command(tuple(words), line, environment, shell.launchers, shell.conditions)
    if _run_inner_shell(shell, command):
        return shell.state.status
    shell.commands.append(_finished(shell, command))
    texts, name = [word.text for word in words], program_name(words[0])
    output = utilities.output_of(shell, name, texts[1:]) if shell.state.output is not None else None
    if output is not None or name in ("echo", "printf"):
        shell.write(shell.unknown_output(source) if output is None else output)
        return int(name == "expr" and output == "0\n")
    status = 0 if name in _HOUSEKEEPING else devices.probe_status(shell, texts, source)
    if shell.state.output is not None and name not in _SILENT and not status:
        shell.write(devices.probe_output(shell, texts, source) or shell.unknown_output(source) + "\n")
    return shell.undecidable(source) if status is None else status


def run_text(shell: Shell, text: str) -> None:
    """Text that the script itself has put together, for `eval` or another shell."""
    if only_holes(text.strip()):
        shell.notes.gather("The commands that line {} generates and runs cannot be known.", shell.line)
        shell.state.status = 0
        return
    with shell.budget.deeper():
        shell.run(parse(text, shell.line, shell.budget, shell.notes))


def source_file(shell: Shell, path: str) -> None:
    if path in shell.written_files:
        run_text(shell, shell.written_files[path])
        return
    shell.sourced_unread |= not _SETS_UP_TOOLS.search(path)
    shell.notes.gather("Sourced files were not read, so what they set is unknown: {}.", _shown(shell, path))
    shell.state.status = 0


def _shown(shell: Shell, path: str) -> str:
    for hole, (unknown, _) in shell.holes.meanings(path[:200]).items():
        path = path.replace(hole, unknown.source)
    return f"{excerpt(known_part(path))} (line {shell.line})"


def _finished(shell: Shell, command: Command) -> Command:
    def finish(word: Word) -> Word:
        shell.budget.spend(0, characters=len(word.text))
        return word if word.text.isascii() else shell.holes.word(word.text, word.line)

    return replace(
        command,
        words=tuple(map(finish, command.words)),
        environment={name: finish(word) for name, word in command.environment.items()},
        launchers=tuple(
            Launcher(each.name, tuple(map(finish, each.arguments))) for each in command.launchers
        ),
    )


def _run_inner_shell(shell: Shell, command: Command) -> bool:
    """Read the script that `bash -c`, `bash <<EOF` or `sbatch --wrap` is given, if this is one of them."""
    command = unwrap(command)
    name, arguments = program_name(command.words[0]), command.words[1:]
    rest: list[str] = []
    if name == "sbatch":
        wrapped = Launcher(name, arguments).option("--wrap")
        text = wrapped.text if wrapped else shell.state.input
    elif name in SHELLS:
        text, rest = _shell_script(shell, [word.text for word in arguments])
    elif name.endswith(".sh"):
        text, rest = _shell_script(shell, [word.text for word in command.words])
    else:
        return False
    if text is None:
        return False

    def run() -> None:
        output, shell.state = shell.state.output, State()
        shell.state.output, shell.state.arguments = output, tuple(rest)
        for variable, word in command.environment.items():
            shell.state.variables[variable] = Variable({"0": word.text}, frozenset("x"), word.line)
        slurm.apply_directives(shell, text)
        run_text(shell, text)

    own = Launcher(name, arguments if name == "sbatch" else ())
    with shell.within(launchers=(*command.launchers, own)):
        shell.subshell(run)
    return True


def _shell_script(shell: Shell, arguments: list[str]) -> tuple[str | None, list[str]]:
    """The text that a shell with these arguments would read, and that text's own arguments."""
    for index, argument in enumerate(arguments):
        if argument.startswith(("-", "+")) or (index and re.fullmatch(r"[-+]\w*o", arguments[index - 1])):
            continue
        if any(re.fullmatch(r"-[a-z]*c[a-z]*", option) for option in arguments[:index]):
            return argument, arguments[index + 2 :]
        text = shell.written_files.get(argument.removeprefix("./"))
        if text is None:
            shell.notes.gather("Scripts that this one starts were not read: {}.", _shown(shell, argument))
        return text, arguments[index + 1 :]
    return shell.state.input, []
