"""From a script's text to the commands that it would run."""

import re
import shlex
from collections.abc import Mapping, Sequence

from vrambench.frameworks.shell.result import Command, Script, Word


def evaluate_script(text: str, name: str, env: Mapping[str, str] = {}, arguments: Sequence[str] = ()) -> Script:
    """The commands of a script of literal words."""
    lines = re.sub(r"\\[ \t]*(#.*)?\n", " ", text).splitlines()
    split = [(number, shlex.split(line, comments=True)) for number, line in enumerate(lines, 1)]
    return Script(tuple(Command(tuple(Word(w, n) for w in words), n) for n, words in split if words))
