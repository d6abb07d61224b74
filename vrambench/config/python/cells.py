"""From a file, a notebook or a pasted cell to syntax trees. IPython's own syntax becomes calls."""

import ast
import json
import re
import textwrap
import warnings
from functools import partial
from typing import NamedTuple

from vrambench.config.python.result import ParsedCode
from vrambench.errors import InputError

MAX_LENGTH = 1_000_000
ELIDED = "__elided__"  # a keyword argument in the place of a pasted call's `...`
MAGIC = "__magic__"  # called with a magic's name, the rest of its line, and its cell

_PROMPT = re.compile(r"[ \t]*(?:>>>|\.\.\.:?|In ?\[[\d *]*\]:)(?: |$)")
_FIRST_PROMPT = re.compile(r"(?m)^[ \t]*+(?:>>>|In ?\[[\d *]*\]:)(?: |$)")
_LINE_MAGIC = re.compile(
    r"([ \t]*)(?:(\w+ *= *)?(!!?|%[A-Za-z]\w*)(?!=)(.*)|\??\??[\w.]+\?\??\s*)", re.DOTALL
)
_CELL_MAGIC = re.compile(r"[ \t]*%%(\w+)(.*)")
PYTHON_CELLS = ("capture", "time", "timeit", "prun", "wandb", "python", "python3")
_BARE_COMMAND = re.compile(
    r"([ \t]*)((?:pip3?|conda|uv) (?:install|pip|uninstall) .*|(?:cd|ls) [\w/.~-]+\s*)"
)
_NEW_CELL = re.compile(r"(?m)^(?=# ?%%|%%\w)")
_SENTENCE = re.compile(r"(?:[A-Z][a-z']*+|i|my|the|and|then)[ ,:][^=(]*")
_F_STRING = re.compile(r"""\bf(["'])[^{\n]*+\{.*\1""")
_DOTS = re.compile(r"([,(](?:\s++|#[^\n]*+)*+)(?:\.\.\.|…),?(?=(?:\s++|#[^\n]*+)*+(?:\)|\w++ *+=))")
_MAX_MAGICS, _MAX_REPAIRED = 20, 50_000


class CodeCell(NamedTuple):
    name: str
    text: str
    first_line: int = 1


def cells_of(text: str, name: str) -> list[CodeCell]:
    """A notebook's cells are numbered from 1, text cells included."""
    if not is_notebook(text):
        return _pasted(text, name)
    try:
        document = json.loads(text, strict=False)
        cells = document["cells"] if "cells" in document else document["worksheets"][0]["cells"]
        return [
            CodeCell(f"{name}, cell {number}", "".join(cell.get("source") or cell.get("input") or ""))
            for number, cell in enumerate(cells, 1)
            if cell["cell_type"] == "code"
        ]
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name}, line {error.lineno}: not valid JSON ({error.msg}). Is the file complete?"
        ) from None
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        raise InputError(f"{name} is no notebook that Jupyter would open. Save it again.") from None


def is_notebook(text: str) -> bool:
    return text.lstrip().startswith("{") and '"cell_type"' in text


def is_code(text: str) -> bool:
    """Whether a text with no other sign of it is Python: it calls, defines or assigns a collection."""
    try:
        trees = [parse_cell(cell).tree for cell in _pasted(text, "")]
    except InputError:
        return False
    lines = [line for tree in trees for line in tree.body]
    is_yaml = any(isinstance(line, ast.AnnAssign) and line.value is None for line in lines)
    return not is_yaml and any(
        not isinstance(line, ast.Assign | ast.Expr)
        or any(isinstance(node, ast.Call) for node in ast.walk(line))
        or (
            isinstance(line, ast.Assign)
            and isinstance(line.targets[0], ast.Name)
            and _is_collection(line.value)
        )
        for line in lines
    )


def _is_collection(node: ast.expr) -> bool:
    """`targets=[q_proj,v_proj]` is an override."""
    texts = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
    return any("=" in str(text) or (isinstance(node, ast.Dict) and len(node.keys) > 0) for text in texts)


def _pasted(text: str, name: str) -> list[CodeCell]:
    """Without prompts and their output. Several cells may have been pasted one under another."""
    if _FIRST_PROMPT.match(text.lstrip("\n")):
        lines = [(_PROMPT.match(line), line) for line in text.split("\n")]
        continued = any(found and "..." in found[0] for found, _ in lines)
        text = "\n".join(line[found.end() :] if found else "" if continued else line for found, line in lines)
    if not re.search(r"(?m)^%%\w", text) or isinstance(_parse(text), ast.Module):
        return [CodeCell(name, text)]
    cells, line = [], 1
    for piece in _NEW_CELL.split(text, 500):
        cells.append(CodeCell(name, piece, line))
        line += piece.count("\n")
    return cells


def parse_cell(cell: CodeCell) -> ParsedCode:
    """Raises `InputError` if it is not Python."""
    if len(cell.text) > MAX_LENGTH:
        raise InputError(f"{cell.name} is larger than {MAX_LENGTH / 1e6:.0f} MB, too large for a script.")
    text = "\n" * (cell.first_line - 1) + cell.text.replace("\r\n", "\n").replace("\r", "\n")
    is_pasted = not re.search(r"\.py$|, cell \d+$", cell.name)
    if is_pasted and len(text) < _MAX_REPAIRED and ("..." in text or "…" in text):
        text = _DOTS.sub(rf"\1{ELIDED}=True,", text)
    tree = first = _parse(text)
    for attempt in (_dedented, _with_magics, partial(_repaired, is_pasted=is_pasted), _first_line_cut):
        if isinstance(tree, ast.Module):
            break
        first, text = tree, attempt(text)
        tree = _parse(text)
    if isinstance(tree, ast.Module):
        return ParsedCode(cell.name, tree, text.encode(errors="replace").split(b"\n"))
    line, reason = getattr(first, "lineno", None) or 1, getattr(first, "msg", "it is nested too deeply")
    raise InputError(f"{cell.name}, line {line}: not valid Python ({reason:.100}). Is it complete?")


def _repaired(text: str, is_pasted: bool) -> str:
    """Without the sentences around pasted code, and the f-strings that only a later Python parses."""
    lines = text.split("\n")
    for _ in range(_MAX_MAGICS if len(text) < _MAX_REPAIRED else 0):
        error = _parse("\n".join(lines))
        if not isinstance(error, SyntaxError) or not 0 < (error.lineno or 0) <= len(lines):
            break
        line = lines[index := (error.lineno or 0) - 1]
        is_prose = is_pasted and _SENTENCE.fullmatch(line)
        repaired = "" if is_prose else _F_STRING.sub('f"{an_f_string}"', line[:2000])
        if repaired == line or len(line) > 2000:
            break
        lines[index] = repaired
    return "\n".join(lines)


def _parse(text: str) -> ast.Module | Exception:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return error


def _dedented(text: str) -> str:
    """By its first line of code: a comment or a long text may start further left."""
    first = re.search(r"(?m)^([ \t]*+)[^#\s]", text)
    return re.sub(f"(?m)^{first[1]}", "", text) if first and first[1] else text


def _first_line_cut(text: str) -> str:
    """A selection often starts at the first word, and leaves that line's indentation behind."""
    head, _, rest = text.lstrip("\n").partition("\n")
    return "\n" * (len(text) - len(text.lstrip("\n"))) + f"{head}\n{textwrap.dedent(rest)}"


def _with_magics(text: str) -> str:
    """Every line keeps its number. A line in a text or in brackets may start with `%` and be no magic."""
    lines = text.split("\n")
    for index, line in enumerate(lines):
        if found := _CELL_MAGIC.match(line):
            if found[1] not in PYTHON_CELLS:
                body = "\n".join(lines[index + 1 :])
                return "\n" * index + f"{MAGIC}({'%%' + found[1]!r}, {found[2].strip()!r}, {body!r})"
            lines[index] = ""
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    # The parser finds the first few; a cell with more has them all replaced at once.
    for _ in range(_MAX_MAGICS if len(text) < 20_000 else 0):
        error = _parse("\n".join(lines))
        if not isinstance(error, SyntaxError):
            return "\n".join(lines)
        if not (0 < (error.lineno or 0) <= len(lines) and _replace_magic(lines, (error.lineno or 0) - 1)):
            break
    for index in range(len(lines)):
        _replace_magic(lines, index)
    return "\n".join(lines)


def _replace_magic(lines: list[str], index: int) -> bool:
    if bare := _BARE_COMMAND.fullmatch(lines[index]):
        lines[index] = f"{bare[1]}{'%' if bare[2].startswith('cd') else '!'}{bare[2]}"
    if not (found := _LINE_MAGIC.fullmatch(lines[index])):
        return False
    parts, end = [found[4] or ""], index
    while parts[-1].rstrip().endswith("\\") and end + 1 < len(lines):
        end += 1
        parts[-1] = parts[-1].rstrip()[:-1]
        parts.append(lines[end])
        lines[end] = ""
    rest = " \\\n".join(parts).strip()  # IPython joins them with a space
    if found[3] == "%time" and end == index:
        lines[index] = f"{found[1]}{found[2] or ''}{rest}"
    else:
        lines[index] = f"{found[1]}{found[2] or ''}{MAGIC}({found[3] or '?'!r}, {rest!r}, '')"
    return True
