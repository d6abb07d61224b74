"""The settings in a log: Hydra's list of overrides, and the configuration that verl prints."""

import ast
import re
from typing import Any

from vrambench.config.documents import literal, parse_python
from vrambench.config.settings import Setting, Source, flatten, setting_from

_OVERRIDES = re.compile(r"overrides: ?\[")
_STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_LISTED = re.compile(rf"\s*({_STRING})\s*,?")
_DUMP = re.compile(r"\{'actor_rollout_ref': ")
_WORKER = re.compile(r"\([\w.:-]{1,80} pid=\d+[^)]{0,80}\) ?")
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\[\]{}()]""")
_CONTINUATION = re.compile(r"""\s*(?:['"\[{]|(?:-?\d[\d.e+-]*|None|True|False|)[,\]})]+\s*$)""")
_ENDED = re.compile(r"""(?:,|[^:\s{\[] ?['"])\s*$""")  # as `pprint` ends a line
_REPEATED = re.compile(r" ?\[repeated \d+x across cluster\].*")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_MAX_DUMP_LINES = 10_000
_MAX_DUMP_LENGTH = 1_000_000
_MAX_MATCHES = 20


def read_log(text: str, name: str) -> Source | None:
    """The configuration that verl printed, with the overrides that Hydra listed on top."""
    dump, complete = _dump(text, name)
    listed, whole = _listed(text, name)
    if not dump and not listed:
        return None
    cut = f"log=incomplete: {name} is cut off; the settings that it lacks are taken as defaults."
    return Source("verl", (*dump, *listed), ran=True, unmodelled=() if complete or whole else (cut,))


def _find(pattern: re.Pattern[str], text: str) -> tuple[re.Match[str], str, int] | None:
    """The first match outside a comment, what stands before it on its line, and that line's number."""
    for found, _ in zip(pattern.finditer(text), range(_MAX_MATCHES), strict=False):
        before = text[text.rfind("\n", 0, found.start()) + 1 : found.start()]
        if not before.lstrip().startswith("#"):
            return found, before, text.count("\n", 0, found.start()) + 1
    return None


def _listed(text: str, name: str) -> tuple[list[Setting], bool]:
    if (hit := _find(_OVERRIDES, text)) is None:
        return [], False
    at = hit[0].end()
    settings: list[Setting] = []
    while (item := _LISTED.match(text, at)) and len(settings) < _MAX_DUMP_LINES:
        at = item.end()
        if setting := setting_from(str(_evaluated(item[1])), f"{name}, line {hit[2]}"):
            settings.append(setting)
    return settings, bool(settings) and text[at : at + 100].lstrip().startswith("]")


def _dump(text: str, name: str) -> tuple[list[Setting], bool]:
    if (hit := _find(_DUMP, text)) is None:
        return [], False
    found, before, number = hit
    worker = _WORKER.search(before)
    first, *rest = text[found.start() : found.start() + _MAX_DUMP_LENGTH].split("\n", _MAX_DUMP_LINES)[
        :_MAX_DUMP_LINES
    ]
    kept: list[str] = []
    closers: list[str] = []
    earlier: list[str] = []  # the closers before the last line
    # Other workers write between the lines of the dump, and even at their ends.
    for whole in [first, *(_after(line, worker[0].strip() if worker else "", before) for line in rest)]:
        line = _WORKER.split(_REPEATED.sub("", whole))[0]
        if worker and kept and not _ENDED.search(kept[-1]):  # Ray forwards a line that is half written.
            line, closers = kept.pop() + line.removeprefix(" "), earlier
        elif not _CONTINUATION.match(line):
            continue
        kept.append(line)
        earlier = closers.copy()
        for token in _TOKEN.findall(line):
            if token in _CLOSERS:
                closers.append(_CLOSERS[token])
            elif token in _CLOSERS.values() and closers:
                closers.pop()
        if not closers:
            break
    document = _evaluated("\n".join(kept) + "".join(reversed(closers)))
    if document is None:  # cut within its last line
        document, closers = _evaluated("\n".join(kept[:-1]) + "".join(reversed(earlier))), ["}"]
    settings = flatten(document, f"{name}, from line {number}") if isinstance(document, dict) else []
    return settings, bool(settings) and not closers


def _after(line: str, worker: str, before: str) -> str:
    """A line without the worker's name, or else without a prefix as long as the first line's."""
    return line.partition(worker)[2] if worker else line[len(before) :]


def _evaluated(text: str) -> Any:
    tree = parse_python(text)
    return literal(tree.body[0].value) if tree and tree.body and isinstance(tree.body[0], ast.Expr) else None
