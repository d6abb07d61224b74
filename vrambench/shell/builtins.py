"""The shell's own commands that change its state. Each takes its arguments and source, and gives a status."""

import re
from collections.abc import Callable, Sequence

from vrambench.shell import arithmetic, assignments, variables
from vrambench.shell.conditions import test_command
from vrambench.shell.fields import Origin, gaps, split_fields
from vrambench.shell.holes import has_hole, only_holes
from vrambench.shell.state import Leave, Shell, Status

_COUNT = re.compile("-?[0-9]{1,9}")
Builtin = Callable[[Shell, Sequence[str], str], Status]


def truth_of(shell: Shell, expression: str, source: str) -> Status:
    value = arithmetic.calculate(shell, expression)
    return int(value == 0) if isinstance(value, int) else shell.undecidable(source, value)


def _leave(keyword: str) -> Builtin:
    def leave(shell: Shell, arguments: Sequence[str], source: str) -> Status:
        number = int(arguments[0]) if arguments and _COUNT.fullmatch(arguments[0]) else None
        if keyword in ("break", "continue"):
            shell.state.status = 0
            if not shell.loops:
                return 0
            raise Leave(keyword, shell.line, max(1, min(number or 1, shell.loops)))
        if arguments:
            shell.state.status = shell.undecidable(source, arguments[0]) if number is None else number % 256
        raise Leave(keyword, shell.line)

    return leave


def _set(shell: Shell, arguments: Sequence[str], source: str) -> Status:
    for index, argument in enumerate(arguments):
        named = index > 0 and arguments[index - 1].endswith("o")
        if argument == "--" or not (named or argument.startswith(("-", "+"))):
            shell.state.arguments = tuple(arguments[index + (argument == "--") :])
            break
        if argument == "allexport" or (not named and "a" in argument):
            shell.state.export_all = arguments[index - named].startswith("-")
    return 0


def _shift(shell: Shell, arguments: Sequence[str], source: str) -> Status:
    count = int(arguments[0]) if arguments and _COUNT.fullmatch(arguments[0]) else 1
    if not 0 <= count <= len(shell.state.arguments):
        return 1
    shell.budget.spend(len(shell.state.arguments) // 100)
    shell.state.arguments = shell.state.arguments[count:]
    return 0


def _options(arguments: Sequence[str], with_value: str) -> tuple[dict[str, str], list[str]]:
    """Single-letter options, and the operands after them."""
    options, rest = {}, list(arguments[::-1])
    while rest and rest[-1].startswith("-"):
        letters = rest.pop()[1:]
        for index, letter in enumerate(letters):
            options[letter] = ""
            if letter in with_value:
                options[letter] = letters[index + 1 :] or (rest.pop() if rest else "")
                break
    return options, rest[::-1]


def _read(shell: Shell, arguments: Sequence[str], source: str) -> Status:
    options, names = _options(arguments, "adinNptu")
    text = None if options.keys() & set("nNu") else shell.state.input
    delimiter = options.get("d", "\n")[:1] or "\0"
    unknown = text is None or only_holes(text.strip())
    line, ended, rest = (shell.unknown_output(source) if text is None else text).partition(delimiter)
    if not unknown:
        shell.state.input = rest
    shell.budget.spend(line.count("\\"), characters=len(text or ""))
    if "r" not in options:
        line = re.sub(r"(?s)\\\n|\\(.)", r"\1", line)
    separators = variables.separators(shell)
    if "a" in options:
        variables.store_list(
            shell, options["a"], split_fields(shell.budget, [(line, Origin.EXPANDED)], separators)
        )
    elif not names:
        variables.assign(shell, "REPLY", line)
    else:
        line = line.strip("".join(set(separators) & set(" \t\n")))
        fields = gaps(separators).split(line, len(names) - 1) if len(names) > 1 else [line]
        for name, field in zip(names, fields + [shell.holes.derived([line])] * len(names), strict=False):
            variables.assign(shell, name, field)
    return shell.undecidable(source) if unknown else int(not ended)


def _mapfile(shell: Shell, arguments: Sequence[str], source: str) -> Status:
    options, names = _options(arguments, "dnOsuCc")
    known = shell.state.input if options.keys() <= {"t"} else None
    text = shell.unknown_output(source) if known is None else known
    shell.budget.spend(text.count("\n"), characters=len(text))
    lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    variables.store_list(
        shell, [*names, "MAPFILE"][0], [x.rstrip("\n") if "t" in options else x for x in lines]
    )
    return 0


def _getopts(shell: Shell, arguments: Sequence[str], source: str) -> Status:
    if len(arguments) < 2:
        return 2
    letters, name, words = arguments[0], arguments[1], arguments[2:] or shell.state.arguments
    counter = variables.value_of(shell, "OPTIND") or ""
    index = max(1, int(counter)) if _COUNT.fullmatch(counter) else 1
    word = words[index - 1] if index <= len(words) else ""
    if word == "--" or not re.match("-.", word) or has_hole(word[:2]):
        variables.assign(shell, "OPTIND", str(index + (word == "--")))
        return 1
    # Bash remembers its place inside a cluster such as -ab out of the script's sight.
    position = shell.option_positions.pop((index, word), 1)
    letter, value = word[position], word[position + 1 :]
    if letter == ":" or letter + ":" not in letters:
        if value:
            shell.option_positions[index, word] = position + 1
        index += not value
        letter, value = (letter, "") if letter in letters.replace(":", "") else ("?", letter)
    elif value or index < len(words):
        value, index = (value, index + 1) if value else (words[index], index + 2)
    else:
        letter, value, index = ":" if letters.startswith(":") else "?", letter, index + 1
    for variable, text in ((name, letter), ("OPTARG", value), ("OPTIND", str(index))):
        variables.assign(shell, variable, text)
    return 0


BUILTINS: dict[str, Builtin] = {
    **{keyword: _leave(keyword) for keyword in ("exit", "return", "break", "continue")},
    **dict.fromkeys((":", "true"), lambda *_: 0),
    "false": lambda *_: 1,
    "[": lambda shell, words, source: test_command(shell, words[:-1], source) if "]" in words[-1:] else 2,
    "test": test_command,
    "set": _set,
    "shift": _shift,
    "unset": assignments.unset,
    "let": lambda shell, words, source: [1, *(truth_of(shell, word, source) for word in words)][-1],
    "read": _read,
    "mapfile": _mapfile,
    "readarray": _mapfile,
    "getopts": _getopts,
}
