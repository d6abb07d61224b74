"""JSON, YAML and Python literals, with limits on what a small file may expand to."""

import ast
import json
import re
import warnings
from pathlib import Path
from typing import Any

from vrambench.config.hydra_syntax import MAX_DEPTH
from vrambench.errors import InputError
from vrambench.files.text import read_text

MAX_BYTES = 10_000_000
_MAX_VALUES = 50_000
_MAX_SCALAR_LENGTH = 100_000
_MAX_PYTHON_LENGTH = 500_000


def load_mapping(path: Path) -> dict[Any, Any]:
    """The settings in a JSON or YAML file that another file names."""
    return mapping_in(str(path), read_text(path, MAX_BYTES))


def mapping_in(name: str, text: str) -> dict[Any, Any]:
    """The same, from its text."""
    document = load_json(text, name) if text.lstrip().startswith("{") else load_yaml(text, name)[0]
    if not isinstance(document, dict):
        raise InputError(f"{name} holds no settings; it should be a mapping of names to values.")
    return document


def load_json(text: str, name: str) -> Any:
    """A JSON document. Comments, trailing commas and Python's spelling of one are read too."""
    try:
        return json.loads(text)
    except RecursionError:
        raise _too_deep(name) from None
    except ValueError as error:
        line, reason = getattr(error, "lineno", 1), getattr(error, "msg", "a number is too long")
    tree = parse_python(re.sub(r"(?m)(?:^|(?<=[\s,]))//[^\"\n]{0,500}$", "", text).strip())
    if tree and len(tree.body) == 1 and isinstance(tree.body[0], ast.Expr):
        return literal(tree.body[0].value)
    raise InputError(f"{name}, line {line}: not valid JSON ({reason}). Is the file complete?")


def parse_python(text: str) -> ast.Module | None:
    """The syntax tree of Python source; None if it is not Python."""
    if len(text) > _MAX_PYTHON_LENGTH:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def literal(node: ast.expr) -> Any:
    """The value of a literal. What is no literal, such as `inf` or an object's repr, stays text."""
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {str(literal(key)): literal(value) for key, value in pairs if key is not None}
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        return node.id if isinstance(node, ast.Name) else f"<{type(node).__name__}>"


def load_yaml(text: str, name: str) -> tuple[Any, dict[str, int]]:
    """The first document of a YAML file, and the line of each dotted key."""
    import yaml

    class Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
        """Reads a value under an unknown tag as null, and builds no object."""

    Loader.add_constructor(None, lambda loader, node: None)
    try:
        _check_size(yaml.parse(text, Loader), name)
        loader = Loader(text)
        root = loader.get_node() if loader.check_node() else None
        return (None, {}) if root is None else (loader.construct_document(root), _lines(root, ""))
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{name}, line {mark.line + 1}" if mark else name
        reason = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise InputError(f"{place}: not valid YAML ({reason:.100}).") from None


def _check_size(events: Any, name: str) -> None:
    """Count the values and levels that the document would have with every alias written out."""
    total = 0
    anchors: dict[str, tuple[int, int]] = {}
    open_nodes: list[tuple[str, int]] = []
    deepest = [0]
    for event in events:
        kind = type(event).__name__
        if kind == "DocumentEndEvent":
            return
        if kind in ("MappingStartEvent", "SequenceStartEvent"):
            anchors[event.anchor] = (_MAX_VALUES, 0)  # an alias within its own anchor never ends
            open_nodes.append((event.anchor, total))
            deepest.append(len(open_nodes))
        elif kind in ("MappingEndEvent", "SequenceEndEvent"):
            (anchor, before), depth = open_nodes.pop(), deepest.pop()
            anchors[anchor] = (total - before, depth - len(open_nodes))
            deepest[-1] = max(deepest[-1], depth)
        elif kind == "AliasEvent":
            size, levels = anchors.get(event.anchor, (1, 0))
            total += size
            deepest[-1] = max(deepest[-1], len(open_nodes) + levels)
        elif len(getattr(event, "value", "")) > _MAX_SCALAR_LENGTH:
            raise InputError(
                f"{name}, line {event.start_mark.line + 1}: the value is too long for a setting."
            )
        total += 1
        if deepest[-1] > MAX_DEPTH:
            raise _too_deep(name)
        if total > _MAX_VALUES:
            raise InputError(
                f"{name} holds more than {_MAX_VALUES:,} values once its aliases are expanded; "
                "it is not a configuration."
            )


def _lines(node: Any, prefix: str) -> dict[str, int]:
    lines: dict[str, int] = {}
    for key, value in node.value if node.id == "mapping" else ():
        name = f"{prefix}{key.value!s:.200}"
        lines[name] = key.start_mark.line + 1
        lines |= _lines(value, f"{name}.")
    return lines


def _too_deep(name: str) -> InputError:
    return InputError(f"{name} is nested more than {MAX_DEPTH} levels deep; it is not a configuration.")
