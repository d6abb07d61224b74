"""Text copied from a terminal, turned back into a script. Every line keeps its number."""

import re
from collections.abc import Sequence
from dataclasses import replace

from vrambench.shell.limits import Budget
from vrambench.shell.result import Command

_PROMPT = re.compile(
    r"\n[ \t]{0,20}+(?:\([\w.-]{1,60}+\) ){0,3}+"
    r"(?:\[?[\w.-]{1,60}+@[\w.-]{1,80}+[: ][^\n$#%]{0,200}+[$#%]"
    r"|bash-[\d.]{1,9}[$#]|[$%\u276f])[ \u00a0](?=\S)"
)
_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,30}[A-Za-z]")
_CONTINUED = re.compile(r"(\\ *\n)> ")
_LOGICAL_LINE = re.compile(r"(?:[^\n\\]++|\\[ \t]*+\n|\\.)*+")
_LINE_END = re.compile(r"('[^']*+'|\\.|\\ *\n)|\n", re.DOTALL)  # the group is what stays as it is
_TRACED = re.compile(r"\n[ \t]{0,20}\++ (?=\S)")
_TRACED_COMMAND = re.compile(
    r"\n[ \t]{0,20}\++ (?:\w+=|export |set [-+]|"
    r"(?:\S{0,200}/)?(?:python[\d.]*|torchrun|accelerate|ray|srun|trl|uv) )"
)
# Bash quotes what it traces, and a quoted word may span lines. Settings on later lines were wrapped there.
_TRACED_LINE = re.compile(r"(?:[^\n'\\]++|'[^']*+'?|\\.|\n(?=[ \t]*+'?\+{0,2}\w++\.[\w.]++=))*+", re.DOTALL)
# Control flow is traced as it is written, and what it runs is traced again afterwards.
_NOT_REPLAYED = re.compile(
    r"(?:for|case|select|exit|return|break|continue|eval|source|\.|\[\[|\(\(|'\['|shift|read)(?!\S)"
    r"|(?:\w+ ){0,3}\w+\+?=\("
)
_SETTING = re.compile(r"[+~]{0,2}[A-Za-z_]\w*\.[\w.@/-]+=|\+{1,2}[A-Za-z_][\w@/]*=|--[a-z]")


def visible(text: str, budget: Budget) -> str:
    """Without colour codes, zero-width characters or carriage returns."""
    budget.spend(text.count("\x1b") // 16)
    text = _COLOUR.sub("", text)
    return text.replace("\ufeff", "").replace("\u200b", "").replace("\r\n", "\n")


def traced_commands(text: str, budget: Budget) -> str | None:
    """The commands in `set -x` output, without what they printed; None if the text is not such output."""
    if "+ " not in text or text.startswith("#!"):
        return None
    if not _TRACED.match("\n" + text[:1000].lstrip("\n")) and not _TRACED_COMMAND.search("\n" + text):
        return None
    return _marked_lines(text, _TRACED, _TRACED_LINE, budget)


def without_prompts(text: str, budget: Budget) -> str | None:
    """None if the text has no prompt, or starts as a script does."""
    if text.startswith("#!") or not _PROMPT.search("\n" + text[:20_000]):
        return None
    budget.spend(text.count("\n") // 8)
    return _CONTINUED.sub(r"\1", _PROMPT.sub("\n", "\n" + text))[1:]


def prompted_commands(text: str, budget: Budget) -> str:
    """Only what was typed at a prompt."""
    return _marked_lines(_CONTINUED.sub(r"\1", text), _PROMPT, _LOGICAL_LINE, budget)


def _marked_lines(text: str, mark: re.Pattern[str], line: re.Pattern[str], budget: Budget) -> str:
    text = "\n" + text
    kept, position = [], 0
    while found := mark.search(text, position):
        budget.spend(4)
        command = line.match(text, found.end())
        assert command
        budget.spend(len(command[0]) // 16)
        kept.append("\n" * text.count("\n", position, found.end()))
        skipped = mark is _TRACED and _NOT_REPLAYED.match(command[0])
        rejoined = _LINE_END.sub(lambda match: match[1] or " \\\n", command[0])
        kept.append("\n" * command[0].count("\n") if skipped else rejoined)
        position = command.end()
    return "".join(kept)[1:]


def join_fragments(commands: Sequence[Command]) -> list[Command]:
    """Consecutive lines of settings with no program in front are one list of settings."""
    groups: list[list[Command]] = []
    for command in commands:
        if groups and _is_fragment(command) and _is_fragment(groups[-1][0]):
            groups[-1].append(command)
        else:
            groups.append([command])
    return [replace(group[0], words=tuple(word for each in group for word in each.words)) for group in groups]


def _is_fragment(command: Command) -> bool:
    return bool(_SETTING.match(command.words[0].text)) and not command.conditions
