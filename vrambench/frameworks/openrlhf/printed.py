"""The arguments that OpenRLHF prints as it starts (`cli/train_ppo_ray.py`). They are parsed, never run."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from vrambench.config.settings import Setting, Source
from vrambench.frameworks.openrlhf.config import BY_SPELLING, FLAGS

_LINE = re.compile(r"(?m)(?:Namespace\(ref_num_nodes=|namespace\(ref=namespace\().{0,100000}\)")


def read_log(text: str, name: str) -> Source | None:
    """What is switched off or unset is as if it had not been given."""
    if (found := _LINE.search(text)) is None:
        return None
    try:
        values = dict(_members(ast.parse(found[0], mode="eval").body, ""))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
    place = f"{name}, line {text.count(chr(10), 0, found.start()) + 1}"
    given = (Setting(key, value, place) for key, value in values.items() if _is_given(key, value))
    return Source("openrlhf", tuple(given), ran=True)


def _members(node: ast.expr, section: str) -> Iterator[tuple[str, Any]]:
    for each in node.keywords if isinstance(node, ast.Call) else ():
        if isinstance(each.value, ast.Call):
            yield from _members(each.value, f"{section}{each.arg}.")
        else:
            is_infinite = isinstance(each.value, ast.Name)  # `inf` or `nan`
            yield f"{section}{each.arg}", None if is_infinite else ast.literal_eval(each.value)


def _is_given(key: str, value: Any) -> bool:
    if value is False and key in BY_SPELLING:
        return FLAGS[BY_SPELLING[key]].default is True
    return value is not None and value is not False
