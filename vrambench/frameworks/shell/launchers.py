"""Programs that only start another program."""

from dataclasses import replace

from vrambench.frameworks.shell.result import Command


def unwrap(command: Command) -> Command:
    """The command that the launchers in front of it would start."""
    for index, word in enumerate(command.words):
        if word.text.startswith(("python", "trl")):
            return replace(command, words=command.words[index:])
    return command
