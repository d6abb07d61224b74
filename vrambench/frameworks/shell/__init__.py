"""Reads a bash script as bash would, without running any of it."""

from vrambench.frameworks.shell.cursor import ShellSyntaxError
from vrambench.frameworks.shell.launchers import unwrap
from vrambench.frameworks.shell.result import Command, Launcher, Script, Unknown, UnknownKind, Word
from vrambench.frameworks.shell.script import evaluate_script

__all__ = [
    "Command",
    "Launcher",
    "Script",
    "ShellSyntaxError",
    "Unknown",
    "UnknownKind",
    "Word",
    "evaluate_script",
    "unwrap",
]
