"""Commands that the shell would start: they are recorded, and never run."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from os.path import realpath

from vrambench.shell import devices, files, utilities, variables
from vrambench.shell.branching import run_to_return
from vrambench.shell.holes import only_holes
from vrambench.shell.launchers import SHELLS, program_name, slurm_variables, unwrap
from vrambench.shell.parser import parse
from vrambench.shell.result import Command, IncludedLine, Launcher, Notes, Word, excerpt
from vrambench.shell.state import Shell, ShellState, Status, Variable
from vrambench.shell.syntax import word_set
from vrambench.shell.words import ShellSyntaxError

# Steps that prepare a run, as opposed to questions: the script was written for them to succeed.
_HOUSEKEEPING = word_set(
    "cd pushd popd mkdir rm cp mv ln touch chmod tee sleep wait trap ulimit umask shopt alias module "
    "conda mamba micromamba sync clear"
)
_SILENT = _HOUSEKEEPING - {"tee", "conda", "mamba", "micromamba", "module", "ulimit", "umask", "shopt"}
_LAUNCHES = re.compile(r"actor_rollout_ref|main_ppo|grpo|\w\.sh\b", re.IGNORECASE)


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
    if name in ("cd", "pushd", "popd"):
        files.change_folder(shell, texts[1:])
    elif name in ("pwd", "realpath", "readlink"):
        output = files.printed_path(shell, name, texts[1:])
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
        if variables.settle(shell, text).strip():
            files.miss(
                shell, text, "Commands that the script generates are not known, nor what they set: {}."
            )
        shell.state.status = 0
        return
    with shell.budget.deeper():
        shell.run(parse(text, shell.line, shell.budget, shell.notes))


def source_file(shell: Shell, arguments: Sequence[str]) -> None:
    """`source FILE [ARGUMENTS]`: the file's text is read in this shell, up to any `return`."""
    path = "".join(arguments[:1])
    shell.state.status = 0
    if (written := shell.written_files.get(path.removeprefix("./"))) is not None:
        run_text(shell, written)
        return
    line, body = shell.line, None
    if file := None if files.sets_up_tools(shell, path) else files.read(shell, path):
        with suppress(ShellSyntaxError):
            body = parse(file.text, IncludedLine.of(1, file.name), shell.budget, shell.notes)
    shell.budget.line = line
    if file is None or body is None:
        files.miss(
            shell, path, "Sourced files are not here, or cannot be read, so what they set is not counted: {}."
        )
        return
    shell.notes.gather("Sourced files were read: {}.", file.name)
    outer = shell.state.arguments
    before = {"BASH_SOURCE": shell.state.variables.get("BASH_SOURCE")}
    shell.state.variables["BASH_SOURCE"] = Variable({"0": file.name})
    shell.state.arguments = tuple(arguments[1:]) or outer
    try:
        run_to_return(shell, body)
    finally:
        variables.restore(shell, before)
        shell.budget.line = line
        if arguments[1:]:
            shell.state.arguments = outer


def apply_directives(shell: Shell, text: str) -> None:
    """Set what Slurm would from a batch script's `#SBATCH` lines."""
    # Slurm stops looking at the first command.
    header = re.match(r"(?:\s++|#[^\n]*+)*+", text[:20_000])
    options = " ".join(re.findall(r"(?m)^[ \t]*#SBATCH([^#\n]*)", header[0])) if header else ""
    for name, value in slurm_variables(options).items() if options else ():
        if name not in shell.env:
            variables.store(shell, name, {"0": value}, "x")
            shell.notes.gather("Taken from the #SBATCH lines: {}.", f"{name}={value}")


def _finished(shell: Shell, command: Command) -> Command:
    def finish(word: Word) -> Word:
        shell.budget.spend(0, characters=len(word.text))
        return shell.holes.word(word.text, word.line)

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
    file = ""
    if name == "sbatch":
        wrapped = Launcher(name, arguments).option("--wrap")
        text = wrapped.text if wrapped else shell.state.input
    elif name in SHELLS:
        text, rest, file = _shell_script(shell, [word.text for word in arguments])
    elif name.endswith(".sh"):
        text, rest, file = _shell_script(shell, [word.text for word in command.words])
    else:
        return False
    if text is None:
        return False

    def run() -> None:
        outer, shell.state = shell.state, ShellState()
        shell.state.output, shell.state.folder = outer.output, outer.folder
        shell.state.arguments = tuple(rest)
        if file:
            shell.budget.line = IncludedLine.of(1, file)
            shell.state.variables |= dict.fromkeys(("0", "BASH_SOURCE"), Variable({"0": file}))
        for variable, word in command.environment.items():
            shell.state.variables[variable] = Variable({"0": word.text}, frozenset("x"), word.line)
        if not file or any(launcher.name == "sbatch" for launcher in command.launchers):
            apply_directives(shell, text)
        run_text(shell, text)

    own = Launcher(name, arguments if name == "sbatch" else ())
    with shell.within(launchers=(*command.launchers, own), running=(*shell.running, file)):
        shell.subshell(run)
    return True


def _is_worth_following(shell: Shell, file: files.File) -> bool:
    """If it may start the job. One that resubmits itself is read once, and a sweep twice."""
    if realpath(file.name) in map(realpath, shell.running) or shell.followed.count(file.name) > 1:
        return False
    line = shell.line
    try:
        return bool(_LAUNCHES.search(file.text) and parse(file.text, 1, shell.budget, Notes()))
    except ShellSyntaxError:
        return False
    finally:
        shell.budget.line = line


def _shell_script(shell: Shell, arguments: list[str]) -> tuple[str | None, list[str], str]:
    """The text that a shell with these arguments would read, that text's own arguments, and its file."""
    for index, argument in enumerate(arguments):
        if argument.startswith(("-", "+")) or (index and re.fullmatch(r"[-+]\w*o", arguments[index - 1])):
            continue
        if any(re.fullmatch(r"-[a-z]*c[a-z]*", option) for option in arguments[:index]):
            return argument, arguments[index + 2 :], ""
        if (text := shell.written_files.get(argument.removeprefix("./"))) is not None:
            return text, arguments[index + 1 :], ""
        if (file := files.read(shell, argument)) and _is_worth_following(shell, file):
            shell.followed.append(file.name)
            shell.notes.gather("Scripts that this one starts were read: {}.", file.name)
            return file.text, arguments[index + 1 :], file.name
        subject = f"{excerpt(files.shown(shell, argument))} (line {shell.line})"
        shell.notes.gather("Scripts that this one starts were not read: {}.", subject)
        return None, [], ""
    return shell.state.input, [], ""
