"""What code does outside itself: the files that it reads and writes, and the commands that it starts."""

import ast
import json
import posixpath
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vrambench.config.documents import load_json, load_yaml, parse_python
from vrambench.config.python.cells import PYTHON_CELLS, CodeCell, parse_cell
from vrambench.config.python.result import (
    HOLE,
    MAX_TEXT,
    SCALARS,
    Call,
    PlacedDict,
    ShellText,
    UnknownValue,
    cause_of,
)
from vrambench.config.python.state import MISSING
from vrambench.config.settings import named_text
from vrambench.errors import InputError

if TYPE_CHECKING:
    from vrambench.config.python.objects import Objects

_STARTS = re.compile(r"subprocess\.(?:run|call|check_call|check_output|Popen)|os\.(?:system|popen)")
_LOADS = re.compile(r"(?:json|yaml|(?:omegaconf\.)?OmegaConf)\.(?:safe_|full_)?loads?")
_CONFIGURATION = (".json", ".yaml", ".yml")
_FILLED = re.compile(r"\{\{|\}\}|\$?\{([^{}\n]{1,200})\}|\$([A-Za-z_]\w*)")
_SHELL_CELLS = ("%%bash", "%%sh", "%%shell", "%%script", "%%system", "%%sx")
_HOLE = "$(python)"  # what the shell's reader takes as unknown


def call(state: "Objects", name: str, args: Sequence[Any], kwargs: PlacedDict) -> Any:
    if _STARTS.fullmatch(name) and (args or "args" in kwargs):
        _start(state, args[0] if args else kwargs["args"], kwargs.get("env"))
    elif _LOADS.fullmatch(name) and args:
        return _loaded(state, args[0], is_path="OmegaConf" in name)
    elif name in ("json.dump", "yaml.dump", "yaml.safe_dump") and len(args) > 1 and isinstance(args[1], Call):
        return of_file(state, args[1], "write", [state.computed(json.dumps, args[0])])
    elif name == "get_ipython":
        return state.record("get_ipython.open", [], PlacedDict())
    return MISSING


def of_file(state: "Objects", opened: Call, name: str, args: Sequence[Any]) -> Any:
    """Also the calls to `get_ipython()` in a notebook that was exported as a script."""
    path = opened.args[0] if opened.args else None
    match name, args:
        case "system" | "getoutput", [str(command)]:
            return magic(state, "!", command, "")
        case "run_line_magic" | "run_cell_magic", [str(kind), str(line), *cell] if not state.opaque(cell):
            return magic(state, "%" * (1 + len(cell)) + kind, line, str(cell[0]) if cell else "")
        case "write", [text] if isinstance(path, str):
            written = opened.assigned.get("written", "") + text if isinstance(text, str) else None
            opened.assigned["written"] = state.files[posixpath.normpath(path)] = (written or "")[:MAX_TEXT]
            return None
        case "read", [] if isinstance(path, str) and path.endswith(_CONFIGURATION):
            return (_read(state, path) or (None, MISSING))[1]
    return MISSING


def _read(state: "Objects", path: str) -> tuple[str, str] | None:
    state.budget.spend(200)
    found = named_text(path, replace(state.file, files=state.files))
    state.budget.spend(characters=len(found[1]) * 8 if found else 0)
    return found


def _loaded(state: "Objects", given: Any, is_path: bool) -> Any:
    name, text = state.place(), given
    if isinstance(given, Call) and given.named("open") and given.args:
        given, is_path = given.args[0], True
    if is_path:
        path = given.text.lstrip("/") if isinstance(given, UnknownValue) else given
        if not (isinstance(path, str) and path.endswith(_CONFIGURATION) and (found := _read(state, path))):
            remedy = f"put {path:.80} beside the script" if isinstance(path, str) and path else ""
            return state.unknown(remedy=remedy or (given.remedy if isinstance(given, UnknownValue) else ""))
        name, text = found
    return document(state, text, name) if isinstance(text, str) else cause_of(text)


def document(state: "Objects", text: str, name: str) -> Any:
    """A YAML or JSON text as a value whose keys know their lines."""
    state.budget.spend(len(text) // 32)
    if state.budget.half_spent or len(text) > MAX_TEXT:
        return state.unknown()
    try:
        found, lines = (load_json(text, name), {}) if text.lstrip().startswith("{") else load_yaml(text, name)
    except InputError:
        if name.endswith(_CONFIGURATION):
            raise
        return state.unknown()

    def converted(value: Any, path: str) -> Any:
        state.budget.spend()
        if not isinstance(value, dict):
            plain = value if isinstance(value, SCALARS) else str(value)
            return [converted(item, "?") for item in value] if isinstance(value, list) else plain
        table = PlacedDict()
        for key, item in value.items():
            line = lines.get(f"{path}{key}") if name.endswith(_CONFIGURATION) else None
            table.put(key, converted(item, f"{path}{key}."), f"{name}, line {line}" if line else name)
        return table

    return converted(found, "")


def _word(state: "Objects", value: Any) -> str:
    text = state.computed(str, value) if not isinstance(value, UnknownValue) else value
    if isinstance(text, str):
        return shlex.quote(text)
    return _HOLE.join(part and shlex.quote(part) for part in (text.holed or HOLE).split(HOLE))


def _start(state: "Objects", command: Any, environment: Any) -> None:
    if isinstance(command, list | tuple):
        text = " ".join(_word(state, word) for word in command)
    elif isinstance(command, UnknownValue):
        text = command.holed.replace(HOLE, _HOLE)
    else:
        text = command if isinstance(command, str) else ""
    _emit(state, text, environment if isinstance(environment, PlacedDict) else state.environment)


def _emit(state: "Objects", text: str, environment: PlacedDict, offset: int = 0) -> None:
    exports = "".join(
        f"export {name}={_word(state, value)}; ".replace("\n", " ")
        for name, value in environment.items()
        if isinstance(name, str) and name.isidentifier() and value is not state.file.environment.get(name)
    )
    state.budget.spend(10, len(text) + len(exports))
    line = getattr(state.node, "lineno", 1) + offset
    state.commands += [ShellText(each, state.code.name, line) for each in (exports, text) if each]


def magic(state: "Objects", kind: str, line: str, cell: str) -> Any:
    if kind in ("!", "!!", "%sx", "%system", "%cd", "%run", "%pip"):
        program = {"%cd": "cd ", "%run": "python ", "%pip": "pip "}.get(kind, "")
        _emit(state, program + _filled(state, line), state.environment)
    elif kind[2:] in PYTHON_CELLS and cell:  # as an exported notebook spells them
        state.budget.spend(20, 8 * len(cell))
        state.run_code(parse_cell(CodeCell(state.code.name, cell, state.node.lineno)), state.scope)
    elif kind in _SHELL_CELLS:
        _emit(state, cell, state.environment, 1)
    elif kind in ("%%writefile", "%%file") and line.split():
        path = posixpath.normpath(_filled(state, line).split()[-1].strip("'\""))
        before = state.files.get(path, "") if {"-a", "--append"} & set(line.split()) else ""
        state.budget.spend(characters=len(before) + len(cell))
        state.files[path] = f"{before}{cell}\n"
    elif kind in ("%env", "%set_env") and (found := re.fullmatch(r"(\w+)[= ] *(.*)", _filled(state, line))):
        value = state.unknown() if _HOLE in found[2] else found[2].strip("'\"")
        state.store(state.environment, found[1], value, state.place())
    return state.unknown()


def _filled(state: "Objects", text: str) -> str:
    """IPython puts Python's values for `{expression}` and `$name`. A name that it lacks is the shell's."""
    node, pieces, end = state.node, [], 0
    for found in _FILLED.finditer(text):
        tree = parse_python((found[1] or found[2] or "").strip())
        first = tree.body[0] if tree and len(tree.body) == 1 else None
        piece = found[0][0] if found[0] in ("{{", "}}") else found[0]
        if isinstance(first, ast.Expr):
            names = [each.id for each in ast.walk(first) if isinstance(each, ast.Name)]
            if any(name in scope.variables for name in names for scope in state.scope.chain()):
                for each in ast.walk(first):
                    ast.copy_location(each, node)
                value = state.computed(str, state.value(first.value))
                # The shell's reader then asks for the variable by its name.
                hole = f"${{{names[0]}}}" if isinstance(first.value, ast.Name) else _HOLE
                piece = value if isinstance(value, str) else hole
                if not isinstance(value, str) and hole != _HOLE:
                    state.commands.append(ShellText(f"{names[0]}={_HOLE}", state.code.name, node.lineno))
        state.budget.spend(5, len(piece))
        pieces += [text[end : found.start()], piece]
        end = found.end()
    state.node = node
    return "".join([*pieces, text[end:]])
