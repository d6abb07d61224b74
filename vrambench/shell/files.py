"""The other files that a script sources or starts: how they are found, and what follows if they are not."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vrambench.errors import InputError
from vrambench.files.locations import nearby_file
from vrambench.files.text import read_text
from vrambench.shell import pasted
from vrambench.shell.holes import HOLE, has_hole, known_part, without_holes
from vrambench.shell.result import excerpt
from vrambench.shell.state import Shell

MAX_BYTES = 1_000_000
_LONGEST_PATH = 70  # in a message
# These choose the programs that run, and say nothing of a job.
_TOOL_SETUP = re.compile(
    r"(?:^|/)(?:de)?activate$|/bin/(?:activate[\w.-]*|env)$|/\.cargo/env$|/profile\.d/|^/etc/(?:profile|bash)"
    r"|(?:^|/)(?:conda|(?:micro)?mamba|nvm)\.sh$|/init/(?:ba|z)?sh$|/spack/setup-env\.sh$"
    r"|/setvars\.sh$|/Ascend/"
    r"|\b(?:conda|mamba|micromamba|pyenv|pixi|brew|spack|modulecmd|lmod|ssh-agent)\S* "
    r"(?:shell|init|load|bash|-s)"
)
_START_UP = re.compile(r"(?:^|/)\.(?:bashrc|bash_profile|profile|zshrc|zshenv)$")
_SETTINGS_FILE = re.compile(r"(?:env|rc|\.(?:sh|bash|conf|cfg|inc|vars))(?:\.\w+)?$")


class File(NamedTuple):
    name: str
    text: str


def sets_up_tools(shell: Shell, path: str) -> bool:
    return bool(_TOOL_SETUP.search(shown(shell, path)) or _START_UP.search(path))


def read(shell: Shell, path: str) -> File | None:
    """A regular text file within the limit, else None."""
    if found := _find(shell, path):
        with suppress(InputError):
            text = without_holes(read_text(found, MAX_BYTES, stored=True))
            shell.budget.spend(100, characters=len(text))
            return File(without_holes(str(found)), pasted.visible(text, shell.budget))
    return None


def holds_settings(shell: Shell, path: str) -> bool:
    """For `[ -f x.env ] && . x.env`. Of other files, such as a run's output, this machine tells nothing."""
    return bool(_SETTINGS_FILE.search(path) and not sets_up_tools(shell, path) and _find(shell, path))


def _find(shell: Shell, path: str) -> Path | None:
    """Where bash would find it from here, else from the script's folder, which stands for an unknown one."""
    if shell.folder is None or len(path) > 4096:
        return None
    shell.budget.spend(20)
    for candidate in dict.fromkeys((os.path.join(shell.state.folder, path), path)):  # noqa: PTH118
        *unknown, known = HOLE.split(candidate)
        if unknown and not known.startswith("/"):
            continue
        beside = nearby_file(str(shell.folder / known.lstrip("/")), shell.folder) if unknown else None
        if found := beside or nearby_file(known.lstrip("/") if unknown else known, shell.folder):
            return found
    return None


def change_folder(shell: Shell, arguments: list[str]) -> None:
    target = next((word for word in arguments if not word.startswith("-")), "")
    if not target or target.startswith("~"):
        target = shell.unknown_output("cd") + target[1:]
    joined = target if has_hole(target[:1]) else os.path.join(shell.state.folder, target)  # noqa: PTH118
    shell.state.folder = joined if len(joined) < 4096 else shell.unknown_output("cd")


def printed_path(shell: Shell, program: str, arguments: list[str]) -> str | None:
    """What `pwd` prints after a `cd`, and `realpath` of a file that is here: a script's own folder."""
    operands = [word for word in arguments if not word.startswith("-")]
    if shell.folder is None or not (shell.state.folder if program == "pwd" else len(operands) == 1):
        return None
    path = os.path.join(shell.state.folder, *operands)  # noqa: PTH118
    if has_hole(path) or not os.path.exists(path):  # noqa: PTH110
        return None
    return without_holes(os.path.realpath(path)) + "\n"


def miss(shell: Shell, text: str, sentence: str) -> None:
    """Record settings that were not read. `text` is a file's path, or the unknown text itself."""
    name = shown(shell, text)
    if len(name) > _LONGEST_PATH and " " not in name:  # a path's end says the most
        name = "…" + name[1 - _LONGEST_PATH :]
    subject = f"{excerpt(name)} (line {shell.line})"
    if not sets_up_tools(shell, text):
        shell.sourced_unread = True
        shell.unread.gather(sentence, subject)
        return
    if _START_UP.search(text):
        shell.start_up_file = subject
    shell.notes.gather("Taken to set up tools, and none of the job's options: {}.", subject)


def shown(shell: Shell, text: str) -> str:
    """With each hole as the script spells it."""
    text = text[:300]
    for hole, (unknown, _) in shell.holes.meanings(text).items():
        text = text.replace(hole, unknown.source)
    return known_part(text)
