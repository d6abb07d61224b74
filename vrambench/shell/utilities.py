"""Programs whose output follows from their arguments and input alone. None means that it does not."""

import re
import shlex
import string
from collections.abc import Callable, Sequence

from vrambench.errors import InputError
from vrambench.shell import arithmetic
from vrambench.shell.holes import has_hole
from vrambench.shell.state import Shell
from vrambench.shell.words import unescape

_FORMAT = re.compile(r"%([-+ 0#]{0,5}[0-9]{0,3}(?:\.[0-9]{1,2})?)(.?)", re.DOTALL)
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_CLASSES = {
    "[:upper:]": string.ascii_uppercase,
    "[:lower:]": string.ascii_lowercase,
    "[:space:]": string.whitespace,
}


def output_of(shell: Shell, program: str, arguments: Sequence[str]) -> str | None:
    if program in ("printf", "basename") and "--" in arguments[:1]:
        arguments = arguments[1:]
    if program in _PRINTERS:
        return _PRINTERS[program](shell, arguments)
    if program not in _FILTERS and program not in _CALCULATORS:
        return None
    text = shell.state.input if program in _FILTERS else ""
    if text is None:
        return None
    if holes := shell.holes.derived([text, *arguments]):
        return holes + "\n"
    shell.budget.spend((len(text) + sum(map(len, arguments))) // 8)
    if program in _FILTERS:
        return _FILTERS[program](shell, arguments, text)
    return _CALCULATORS[program](shell, arguments)


def _echo(shell: Shell, arguments: Sequence[str]) -> str:
    count = next((i for i, word in enumerate(arguments) if not re.fullmatch("-[neE]+", word)), len(arguments))
    flags, text = "".join(arguments[:count]), " ".join(arguments[count:])
    return (unescape(text, shell.budget) if "e" in flags else text) + ("" if "n" in flags else "\n")


def _printf(shell: Shell, arguments: Sequence[str]) -> str | None:
    if not arguments:
        return None
    template, waiting = unescape(arguments[0], shell.budget), list(arguments[:0:-1])

    def convert(match: re.Match[str]) -> str:
        shell.budget.spend(4)
        flags, kind = match.groups()
        if kind == "%":
            return "%"
        value = waiting.pop() if waiting else ""
        if kind in ("s", "b", "q"):
            value = (
                shlex.quote(value) if kind == "q" else unescape(value, shell.budget) if kind == "b" else value
            )
            return value if has_hole(value) else f"%{flags}s" % value
        if has_hole(value):
            return shell.holes.derived([value])
        return f"%{flags}{kind}" % (float(value or 0) if kind in ("f", "e", "g") else int(value or 0))

    texts: list[str] = []
    try:
        while not texts or 0 < len(waiting) < len(arguments) - 1:
            shell.budget.spend(characters=len(template))
            texts.append(_FORMAT.sub(convert, template))
    except InputError:
        raise
    except (ValueError, TypeError, OverflowError):
        return None
    return "".join(texts)


def _basename(shell: Shell, arguments: Sequence[str]) -> str | None:
    if len(arguments) not in (1, 2) or arguments[0].startswith("-") or has_hole("".join(arguments[1:])):
        return None
    name = arguments[0].rstrip("/").rpartition("/")[2] or arguments[0][:1]
    return (name.removesuffix("".join(arguments[1:])) or name) + "\n"


def _dirname(shell: Shell, arguments: Sequence[str]) -> str | None:
    if not arguments:
        return None
    folder, _, name = arguments[-1].rstrip("/").rpartition("/")
    root = "/" if arguments[-1].startswith("/") else "."
    return (shell.holes.derived([name]) or folder.rstrip("/") or root) + "\n"


def _cat(shell: Shell, arguments: Sequence[str]) -> str | None:
    if len(arguments) == 1 and arguments[0] != "-":
        return shell.written_files.get(arguments[0])
    return shell.state.input if len(arguments) < 2 else None


def _expr(shell: Shell, arguments: Sequence[str]) -> str | None:
    if not all(word in ("+", "-", "*", "/", "%", "(", ")") or _INTEGER.fullmatch(word) for word in arguments):
        return None
    decimal = (str(int(word)) if _INTEGER.fullmatch(word) else word for word in arguments)
    return f"{arithmetic.calculate(shell, ' '.join(decimal))}\n"


def _seq(shell: Shell, arguments: Sequence[str]) -> str | None:
    joint = "\n"
    if arguments and arguments[0].startswith("-s"):
        joint, *arguments = (
            arguments[1:] or [""] if arguments[0] == "-s" else [arguments[0][2:], *arguments[1:]]
        )
    if not 1 <= len(arguments) <= 3 or not all(map(_INTEGER.fullmatch, arguments)):
        return None
    *leading, last = map(int, arguments)
    first, step = [*leading, 1, 1][:2]
    if not step:
        return None
    values = range(first, last + (1 if step > 0 else -1), step)
    shell.budget.spend(len(values), characters=len(values) * len(joint))
    return joint.join(map(str, values)) + "\n" * bool(values)


def _tr(shell: Shell, arguments: Sequence[str], text: str) -> str | None:
    if len(arguments) != 2 or re.fullmatch("-[cst]+d?|-d[cs]+", arguments[0]):
        return None
    sets = []
    for argument in arguments:
        spelt = _CLASSES.get(argument) or unescape(argument, shell.budget)
        if "[:" in spelt or not spelt.isascii() or not spelt:
            return None
        sets.append(re.sub("(.)-(.)", lambda m: "".join(map(chr, range(ord(m[1]), ord(m[2]) + 1))), spelt))
    if arguments[0] == "-d":
        return text.translate(dict.fromkeys(map(ord, sets[1])))
    return text.translate(dict(zip(map(ord, sets[0]), sets[1] + sets[1][-1:] * len(sets[0]), strict=False)))


def _wc(shell: Shell, arguments: Sequence[str], text: str) -> str | None:
    count = {"-l": text.count("\n"), "-w": len(text.split()), "-c": len(text.encode())}.get(
        "".join(arguments)
    )
    return None if count is None else f"{count}\n"


def _cut(shell: Shell, arguments: Sequence[str], text: str) -> str | None:
    match = re.fullmatch(r"-d(.)-f([1-9][0-9]?)", "".join(arguments))
    if not match:
        return None
    joint, field = match[1], int(match[2])
    return "".join(
        ("".join(line.split(joint)[field - 1 : field]) if joint in line else line) + "\n"
        for line in text.splitlines()
    )


def _awk(shell: Shell, arguments: Sequence[str], text: str) -> str | None:
    """Only the count of fields, which is how scripts count CUDA_VISIBLE_DEVICES."""
    match = re.fullmatch(r"(?:-F([,:;]))?\{\s*print NF\s*\}", "".join(arguments))
    if not match:
        return None
    return "".join(f"{len(line.split(match[1])) if line else 0}\n" for line in text.splitlines())


def _bc(shell: Shell, arguments: Sequence[str], text: str) -> str | None:
    return None if arguments else _expr(shell, re.findall(r"[0-9.]+|\S", text))


_Printer = Callable[[Shell, Sequence[str]], str | None]
# These pass holes through, so that the known parts of a value stay readable.
_PRINTERS: dict[str, _Printer] = {
    "echo": _echo,
    "printf": _printf,
    "basename": _basename,
    "dirname": _dirname,
    "cat": _cat,
}
_CALCULATORS: dict[str, _Printer] = {"expr": _expr, "seq": _seq}
_FILTERS = {"tr": _tr, "wc": _wc, "cut": _cut, "awk": _awk, "bc": _bc}
