"""Assignments, and the commands that declare and remove variables."""

import re
from collections.abc import Sequence

from vrambench.shell import arithmetic, files, variables
from vrambench.shell.expansion import expand_fields, expand_text
from vrambench.shell.holes import has_hole
from vrambench.shell.state import Shell, Variable
from vrambench.shell.syntax import Assignment, RawWord

_DECLARED = re.compile(r"([A-Za-z_]\w*)(?:(\+?)=(.*))?", re.ASCII | re.DOTALL)
_Elements = list[tuple[str | None, str]]  # each after its subscript, if it gives one
_IMPLIED_FLAGS = {"export": "x", "readonly": "r"}


def perform(shell: Shell, assignment: Assignment) -> None:
    name, value = assignment.name, assignment.value
    if isinstance(value, list):
        _assign_array(shell, name, _expand_elements(shell, value), assignment.append)
        return
    shell.budget.line = value.line
    text = _value(shell, name, value)
    if assignment.subscript is None:
        _assign_plain(shell, name, text, assignment.append)
        return
    key = arithmetic.element_key(shell, name, expand_text(shell, assignment.subscript))
    before = (arithmetic.element(shell, name, key) or "") if assignment.append else ""
    arithmetic.set_element(shell, name, key, before + text)


def _value(shell: Shell, name: str, word: RawWord) -> str:
    """`--env` wins over the assumed answer of a device probe, as over anything else that is unknown."""
    probes = shell.device_probes
    text = expand_text(shell, word)
    return shell.env.get(name, text) if shell.device_probes > probes else text


def _assign_plain(shell: Shell, name: str, text: str, append: bool) -> None:
    before = (variables.value_of(shell, name) or "") if append else ""
    shell.budget.spend(characters=len(before))
    if "i" in variables.lookup(shell, name).flags:
        variables.assign(shell, name, str(arithmetic.calculate(shell, f"{before or 0}+({text or 0})")))
    else:
        variables.assign(shell, name, before + text)


def _expand_elements(shell: Shell, elements: list[Assignment]) -> _Elements:
    expanded: _Elements = []
    for element in elements:
        assert isinstance(element.value, RawWord)
        if element.subscript:
            expanded.append((expand_text(shell, element.subscript), expand_text(shell, element.value)))
            continue
        for field in expand_fields(shell, element.value):
            shell.element_lines.setdefault(field, element.value.line)
            expanded.append((None, field))
    return expanded


def _assign_array(shell: Shell, name: str, values: _Elements, append: bool) -> None:
    variable = variables.lookup(shell, name)
    elements = dict(variable.elements) if append else {}
    if variable.doubt and not append:
        shell.state.variables[variables.resolve(shell, name)] = variable._replace(doubt="")
    if "A" in variable.flags:
        plain = [value for key, value in values if key is None]
        elements.update(zip(plain[::2], [*plain[1::2], ""], strict=False))
        elements.update((key, value) for key, value in values if key is not None)
        variables.store(shell, name, elements)
        return
    index = int(next(reversed(elements), -1)) + 1
    for subscript, value in values:
        given = index if subscript is None else arithmetic.calculate(shell, subscript)
        index, value = (given, value) if isinstance(given, int) else (index, given)
        elements[str(index)] = value
        index += 1
    variables.store(shell, name, dict(sorted(elements.items(), key=lambda item: int(item[0]))), "a")


def declare(shell: Shell, command: str, words: Sequence[RawWord | Assignment]) -> None:
    """`declare`, `local`, `export` and `readonly`. Every value is expanded before any is assigned."""
    added, removed = _IMPLIED_FLAGS.get(command, ""), ""
    targets: list[tuple[str, bool, str | _Elements | None]] = []
    for word in words:
        if not isinstance(word, Assignment):
            for field in expand_fields(shell, word):
                if declared := _DECLARED.fullmatch(field):
                    targets.append((declared[1], bool(declared[2]), declared[3]))
                elif has_hole(variables.settle(shell, field)) and not field.startswith("-"):
                    files.miss(shell, field, "Variables that the script generates cannot be known: {}.")
                added += field[1:] if field.startswith("-") else ""
                removed += field[1:] if field.startswith("+") else ""
        elif word.subscript:
            perform(shell, word)
        elif isinstance(word.value, list):
            targets.append((word.name, word.append, _expand_elements(shell, word.value)))
        else:
            targets.append((word.name, word.append, _value(shell, word.name, word.value)))
    if command == "export" and "n" in added:
        added, removed = "", "x"
    if set(added) & set("fFp"):
        return
    for name, append, value in targets:
        if command not in _IMPLIED_FLAGS and "g" not in added:
            variables.make_local(shell, name)
        _declare_one(shell, name, append, value, added, removed)


def _declare_one(
    shell: Shell, name: str, append: bool, value: str | _Elements | None, added: str, removed: str
) -> None:
    if value is None and name not in shell.state.variables and set(added) & set("xr"):
        # `export X` gives X no value, so it is still a variable that nothing sets.
        shell.exported_unset.add(name)
        return
    if "n" in added:
        shell.state.variables.pop(name, None)
    before = shell.state.variables.get(name, Variable())
    early = added.replace("r", "").replace("n", "")
    variables.set_flags(shell, name, early.replace("A", "") if before.elements else early, removed)
    if isinstance(value, list):
        if "A" in added and not append and "r" not in before.flags:
            shell.state.variables[name] = Variable(flags=before.flags.union(early) - {"a"})
        _assign_array(shell, name, value, append)
    elif value is not None:
        _assign_plain(shell, name, value, append)
    variables.set_flags(shell, name, "".join(set(added) & set("rn")))


def unset(shell: Shell, arguments: Sequence[str], source: str) -> int:
    state = shell.state
    for argument in arguments:
        name, bracket, subscript = argument.partition("[")
        variable = variables.lookup(shell, name)
        if "-f" in arguments[:1]:
            shell.budget.spend(len(state.functions) // 16)
            state.functions = {other: body for other, body in state.functions.items() if other != name}
        elif bracket and subscript not in ("@]", "*]"):
            key = arithmetic.element_key(shell, name, subscript[:-1])
            variables.store(shell, name, {k: v for k, v in variable.elements.items() if k != key})
        elif variables.NAME.fullmatch(name) and "r" not in variable.flags:
            # Kept, with no value: the script itself has made it empty.
            state.variables[variables.resolve(shell, name)] = Variable()
    return 0
