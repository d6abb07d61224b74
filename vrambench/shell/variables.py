"""Reading and setting variables, and what becomes of those that nothing sets."""

import re
from collections.abc import Mapping

from vrambench.shell.holes import has_hole
from vrambench.shell.limits import MAX_DEPTH
from vrambench.shell.result import Unknown, UnknownKind
from vrambench.shell.state import Shell, Variable
from vrambench.shell.syntax import word_set

NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# Set wherever a script runs, to a value that only that machine knows.
_AMBIENT = word_set(
    "HOME PWD OLDPWD USER LOGNAME PATH HOSTNAME SHELL UID EUID PPID RANDOM SECONDS OSTYPE HOSTTYPE "
    "BASHPID BASH_VERSION BASH_VERSINFO PIPESTATUS $ ! -"
)
_SCHEDULERS = ("SLURM_", "PBS_", "OMPI_", "LSB_")
_NO_OPTION = re.compile(
    r"^(?:PS1|PYTHONPATH|LD_\w+|(?:WANDB|HF|NCCL|RAY|MASTER|SLURM|PROJECT|EXP(?:ERIMENT)?)_\w+)$"
    r"|(?:DIR|HOME|FILES?|KEY|TOKEN|PORT|SEED)$",
    re.IGNORECASE,
)
_UNSET = Variable()


def resolve(shell: Shell, name: str) -> str:
    """The variable that a name stands for, through any `declare -n`."""
    for _ in range(MAX_DEPTH):
        variable = shell.state.variables.get(name, _UNSET)
        if "n" not in variable.flags or "0" not in variable.elements:
            return name
        name = variable.elements["0"]
    raise shell.budget.too_deep()


def lookup(shell: Shell, name: str) -> Variable:
    return shell.state.variables.get(resolve(shell, name), _UNSET)


def value_of(shell: Shell, name: str) -> str | None:
    """The value of a plain, positional or special parameter; None if it is unset."""
    state = shell.state
    if name == "#":
        if _is_required(shell, name):
            return _unset_hole(shell, name, soft=False)
        if shell.testing and not state.hidden:
            shell.found_empty.append("#")
        return str(len(state.arguments))
    if name == "?":
        return str(state.status) if isinstance(state.status, int) else shell.holes.make(state.status)
    if name.isdigit() and int(name):
        value = state.arguments[int(name) - 1] if int(name) <= len(state.arguments) else None
    else:
        shell.env_unread.discard(name)
        value = lookup(shell, name).elements.get("0")
    if (not value and _is_required(shell, name)) or (value is None and name in _AMBIENT):
        return _unset_hole(shell, name, soft=False)
    return value


def value_or_hole(shell: Shell, name: str) -> str:
    value = value_of(shell, name)
    if value is None and name not in shell.state.variables:
        return _unset_hole(shell, name, soft=not (shell.sourced_unread or name.startswith(_SCHEDULERS)))
    if not value and shell.testing:
        shell.found_empty.append(name)
    return value or ""


def insist(shell: Shell, name: str) -> str:
    """The value of a variable without which the script stops."""
    value = value_or_hole(shell, name)
    if value and not has_hole(value):
        return value
    if _is_global(shell, name):
        shell.required.add(name)
    hardened = {
        ord(hole): shell.holes.make(cause) for hole, (cause, _) in shell.holes.meanings(value).items()
    }
    return value.translate(hardened) or _unset_hole(shell, name, soft=False)


def _is_global(shell: Shell, name: str) -> bool:
    """Inside a function, `$1` and `$#` are the function's and say nothing of the script's."""
    return not shell.state.hidden or bool(NAME.fullmatch(name))


def _is_required(shell: Shell, name: str) -> bool:
    return name in shell.required and _is_global(shell, name)


def _unset_hole(shell: Shell, name: str, soft: bool) -> str:
    variable = name if NAME.fullmatch(name) else None
    return shell.holes.make(Unknown(UnknownKind.UNSET, variable, f"${name}", shell.line), soft)


def assume_unset(shell: Shell, name: str) -> None:
    if NAME.fullmatch(name) and name not in shell.state.variables:
        shell.notes.gather("Taken as unset when the script starts: {}. --env NAME=VALUE sets one.", name)
        if shell.start_up_file and not _NO_OPTION.search(name):
            shell.unread.gather(
                f"{shell.start_up_file} is not read and may set {{}}; give each with --env.", name
            )
    elif name.isdigit() and _is_global(shell, name):
        shell.notes.gather("The script was taken to be started without these arguments: {}.", f"${name}")


def settle(shell: Shell, text: str) -> str:
    """The text as a test sees it: variables that nothing sets are empty, unless the script requires them."""
    for hole, (unknown, soft) in shell.holes.meanings(text).items():
        name = unknown.source[1:]
        if soft and name not in shell.required:
            text = text.replace(hole, "")
            assume_unset(shell, name)
            if shell.testing:
                shell.found_empty.append(name)
    return text


def store(shell: Shell, name: str, elements: Mapping[str, str], flags: str = "") -> None:
    name = resolve(shell, name)
    before = shell.state.variables.get(name, _UNSET)
    if "r" not in before.flags:
        shell.budget.spend(1 + len(elements) // 16)
        flags += "x" if shell.state.export_all or name in shell.exported_unset else ""
        shell.state.variables[name] = Variable(elements, before.flags.union(flags), shell.line, before.doubt)


def store_list(shell: Shell, name: str, values: list[str]) -> None:
    store(shell, name, {str(index): value for index, value in enumerate(values)}, "a")


def assign(shell: Shell, name: str, value: str) -> None:
    """Set a plain value. `--env` stands in for one that cannot be known."""
    variable = lookup(shell, name)
    if has_hole(value):
        value = shell.env[name] if name in shell.env else shell.holes.named(value, name)
    elif name in shell.env_unread and value != shell.env[name] and not shell.conditions:
        shell.notes.gather("The script sets these itself, so --env does not change them: {}.", name)
    if "l" in variable.flags or "u" in variable.flags:
        value = value.lower() if "l" in variable.flags else value.upper()
    store(shell, name, {**variable.elements, "0": value})


def set_flags(shell: Shell, name: str, added: str, removed: str = "") -> None:
    variable = shell.state.variables.get(name, _UNSET)
    shell.state.variables[name] = variable._replace(flags=variable.flags.union(added).difference(removed))


def make_local(shell: Shell, name: str) -> None:
    state = shell.state
    if state.hidden and name not in state.hidden[-1]:
        outer = state.variables.get(name)
        shell.budget.spend(len(state.hidden[-1]) // 100)
        state.hidden = (*state.hidden[:-1], {**state.hidden[-1], name: outer})
        state.variables[name] = Variable(flags=(outer or _UNSET).flags & {"x"})


def restore(shell: Shell, hidden: Mapping[str, Variable | None]) -> None:
    for name, variable in hidden.items():
        if variable is None:
            shell.state.variables.pop(name, None)
        else:
            shell.state.variables[name] = variable


def exported(shell: Shell) -> dict[str, Variable]:
    shell.budget.spend(len(shell.state.variables) // 32)
    return {
        name: variable
        for name, variable in shell.state.variables.items()
        if "x" in variable.flags and "0" in variable.elements and "a" not in variable.flags
    }


def separators(shell: Shell) -> str:
    return lookup(shell, "IFS").elements.get("0", " \t\n")
