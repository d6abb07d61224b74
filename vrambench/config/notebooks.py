"""The shell commands in a notebook or a cell, and its Python without those. Lines keep their numbers."""

import json
import re
import shlex
from contextlib import suppress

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


def cell_texts(text: str) -> list[str] | None:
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
