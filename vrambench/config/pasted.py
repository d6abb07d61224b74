"""Takes off what a page, a terminal or a notebook puts around a file. Every line keeps its number."""

import re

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
_IS_CELL = re.compile(
    r"(?m)^[ \t]*+(?:![A-Za-z]|%%?(?:bash|sh|shell|env|cd|pip|capture|time|writefile|run)\b)"
)
_IMPORT = re.compile(
    r"""(?:\s++|#[^\n]*+|\"\"\"(?s:.*?)\"\"\")*+(?:import [\w., ]++(?:[;#\n]|$)|from [\w.]++ import )"""
)
_CODE = re.compile(r"""\w\(|= *[\[{]""")


def plain_texts(text: str) -> list[str]:
    """The texts to try in turn: a Markdown page's fenced blocks one by one, else the whole."""
    text = _COLOUR.sub("", text.replace("\r\n", "\n"))
    for odd, plain in (_LOOKALIKES if "'" in text or '"' in text else _LOOKALIKES | _CURLY).items():
        text = text.replace(odd, plain)
    if text.count("\n") > _MAX_PASTED_LINES:
        return [text]
    if _IMPORT.match(text) or text.lstrip().startswith("{"):  # whose own texts may hold fences and prompts
        return [text]
    return [_without_prompts(_without_numbers(block)) for block in _blocks(_without_numbers(text))]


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


def is_python(text: str, name: str) -> bool:
    """Whether a text is a script, a notebook or a cell. Bash's variables and YAML's keys parse as one too."""
    start = text.lstrip()
    if start.startswith("#!"):
        return "python" in start.partition("\n")[0] or start.startswith("#!/usr/bin/env -S uv")
    if start.startswith("{"):
        return '"cell_type"' in text
    if name.endswith(".py") or _IS_CELL.search(text[:200_000]):
        return True
    if _IMPORT.match(start):
        return True
    if not _CODE.search(text[:200_000]) or "\n_n_gpu=" in text:
        return False
    from vrambench.config.python.cells import is_code

    return is_code(text)
