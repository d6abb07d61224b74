"""Reads a bash script as bash would, without running any of it."""

from vrambench.shell.launchers import unwrap
from vrambench.shell.result import Command, Launcher, Script, Unknown, UnknownKind, Word
from vrambench.shell.script import evaluate_script
from vrambench.shell.words import ShellSyntaxError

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
