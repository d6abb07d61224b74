"""Takes off what a page, a terminal or a notebook puts around a file. Every line keeps its number."""

import json
import re
import shlex
from contextlib import suppress

_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}[A-Za-z]|\[[0-9;]{1,5}m(?=[( ]|ray::)")
_FENCE = re.compile(r"[ \t>]{0,8}(?:```|~~~)[`~]{0,5}[ \t]?([\w+-]{0,20})[^`]{0,80}")
_NUMBERED = re.compile(r"[ \t]{0,8}(\d{1,6})(?:[ ]?[:|│→][ ]?|\t| |(?!\d))")
_PROMPT = re.compile(r"(?m)^(?:\([\w.-]{1,40}\) )?(?:[\w.-]{1,40}@[\w.-]{1,60}:\S{0,200}[$#]|\$) (?=\S)")
_LOOKALIKES = {"\u00a0": " ", "\u202f": " ", "\u200b": "", "\ufeff": "", "\x1a": ""}
_CURLY = {"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'"}
_COMMAND = re.compile(r"(?m)^[ \t]*+(?:python[\d.]* |trl grpo |accelerate launch )(?:.*\\[ \t]*\n)*+.*")
_ASSIGNMENT = re.compile(r"(?m)^[ \t]*+(?:(?:export )?\w++=|(?:source|\.) \S)")
_MAX_BLOCKS = 20
_MAX_PASTED_LINES = 100_000
_LOGICAL_LINE = re.compile(r"(?:[^\n\\]++|\\[ \t]*+\n|\\.?)*+\n?")
_IS_CELL = re.compile(r"(?m)^[ \t]*+(?:![A-Za-z]|%%?(?:bash|sh|shell|env|cd|pip|capture|time)\b)")
_SHELL_CELL = re.compile(r"%%(?:bash|sh|shell)\b")
_ENV = re.compile(
    r"""%env (\w+)[= ] *(\S*)$|os\.environ\[["'](\w+)["']\] *= *["']([^"'\\]*)["']\s*(?:#.*)?$"""
)
_ASSIGNED = re.compile(
    r"""(\w+) *[-+*/]?=(?!=) *(?:([\d.e-]+|True|False)|["']([^"'\\]*)["']|.+?)\s*(?:#.*)?$"""
)
_BRACED = re.compile(r"(?<![${])\{([^{}:\n]{1,80})\}")
_NEW_CELL = "# %%"


def plain_texts(text: str) -> list[str]:
    """The texts to try in turn: a Markdown page's fenced blocks one by one, else the whole."""
    text = _COLOUR.sub("", text.replace("\r\n", "\n"))
    for odd, plain in (_LOOKALIKES if "'" in text or '"' in text else _LOOKALIKES | _CURLY).items():
        text = text.replace(odd, plain)
    if text.count("\n") > _MAX_PASTED_LINES:
        return [text]
    blocks = [_without_prompts(_without_numbers(block)) for block in _blocks(_without_numbers(text))]
    return [plain for block in blocks for plain in (*(_cell_texts(block) or ()), block)]


def command_in_prose(text: str) -> str | None:
    """The first command, under its own line number, unless variables before it may give it values."""
    found = _COMMAND.search(text)
    if found is None or ("$" in found[0] and _ASSIGNMENT.search(text, 0, found.start())):
        return None
    return "\n" * text.count("\n", 0, found.start()) + found[0]


def _without_prompts(text: str) -> str:
    return _PROMPT.sub("", text) if "$ " in text or "@" in text else text


def _blocks(text: str) -> list[str]:
    if text.startswith("#!") or ("```" not in text and "~~~" not in text):
        return [text]
    lines = text.split("\n")
    fences = [
        n for n, line in enumerate(lines) if ("```" in line or "~~~" in line) and _FENCE.fullmatch(line)
    ]
    spans = list(zip(fences[0::2], [*fences[1::2], len(lines)], strict=False))[:_MAX_BLOCKS]
    blocks = ["\n" * (start + 1) + _dedented(lines[start], lines[start + 1 : end]) for start, end in spans]
    # A lone fence may as well close a block whose opening was not copied.
    return ["\n".join(lines[: fences[0]]), *blocks] if len(fences) == 1 else blocks or [text]


def _dedented(fence: str, lines: list[str]) -> str:
    margin = fence[: len(fence) - len(fence.lstrip(" \t>"))]
    return "\n".join(line.removeprefix(margin) for line in lines)


def _without_numbers(text: str) -> str:
    """Line numbers count up by one, on every line that is not blank."""
    if not _NUMBERED.match(text.lstrip("\n")):
        return text
    lines = text.split("\n")
    expected = None
    for index, line in enumerate(lines):
        if not line.strip():
            continue
        found = _NUMBERED.match(line)
        if found is None or int(found[1]) != (expected or int(found[1])):
            return text
        expected = int(found[1]) + 1
        lines[index] = line[found.end() :]
    return "\n".join(lines)


def _cell_texts(text: str) -> list[str] | None:
    """A cell's or a whole notebook's commands as a script, then its Python; None for any other text."""
    notebook = _code_of(text)
    if notebook is None and (text.lstrip().startswith(("#!", "{")) or not _IS_CELL.search(text[:200_000])):
        return None
    shell, python, in_shell_cell = [], [], False
    for line in _LOGICAL_LINE.findall(notebook or text):
        code, blank = line.strip(), "\n" * line.count("\n")
        in_shell_cell = (in_shell_cell and code != _NEW_CELL) or bool(_SHELL_CELL.match(code))
        if in_shell_cell:
            shell.append(blank if code.startswith("%%") else line)
        elif code.startswith("!"):
            # IPython joins continued lines with a space, and fills in Python's `{name}`.
            command = re.sub(r"\\[ \t]*\n", " \\\\\n", line.lstrip()[1:])
            shell.append(_BRACED.sub(_filled, command))
        else:
            shell.append(_as_shell(code, indented=line[:1].isspace()) + blank)
        python.append(blank if in_shell_cell or code.startswith(("!", "%")) else line)
    return ["".join(shell), "".join(python)]


def _code_of(text: str) -> str | None:
    if '"nbformat"' in text and text.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError, KeyError, TypeError):
            cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
            return f"\n{_NEW_CELL}\n".join("".join(cell["source"]) for cell in cells)
    return None


def _filled(found: re.Match[str]) -> str:
    return f"${{{found[1]}}}" if found[1].isidentifier() else found[0]


def _as_shell(code: str, indented: bool) -> str:
    """The variables that a line of Python gives to later commands. What is computed stays unknown."""
    if code.startswith("%cd "):
        return f"cd {shlex.quote(code[4:].strip())}"
    if len(code) > 1000:
        return ""
    if found := _ENV.match(code):
        return f"export {found[1] or found[3]}={shlex.quote(found[2] or found[4] or '')}"
    if found := _ASSIGNED.match(code):
        is_plain = not indented and (found[2] or found[3]) and re.match(r"\w+ *=", code)
        return f"{found[1]}={shlex.quote(found[2] or found[3]) if is_plain else '$(python)'}"
    return ""
