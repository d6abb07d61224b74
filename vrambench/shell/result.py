"""What reading a script gives: the commands that it would run, and what was assumed or could not be known."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from vrambench.errors import first_few


class UnknownKind(StrEnum):
    SUBSTITUTION = "command substitution"
    UNSET = "unset variable"
    PLACEHOLDER = "placeholder"
    CONDITION = "undecidable condition"


class IncludedLine(int):
    """The number of a line in another file than the script itself, which messages then name."""

    file: str

    @classmethod
    def of(cls, number: int, file: str) -> "IncludedLine":
        line = cls(number)
        line.file = file
        return line

    def __str__(self) -> str:
        return f"{int(self)} of {self.file}"


@dataclass(frozen=True)
class Unknown:
    """Something that only running the script, or its author, could tell."""

    kind: UnknownKind
    variable: str | None
    """What to set with `--env NAME=VALUE`; None where the value passes through no variable."""
    source: str
    """As the script spells it: `$(nproc)`, `$HOME`, `<model>`, `[ -f x ]`."""
    line: int

    def describe(self) -> str:
        """The cause and the remedy, to follow "X depends on"."""
        cause = f"the {self.kind} {self.source} on line {self.line}"
        if self.variable is None:
            return f"{cause}; write the value in its place"
        return f"{cause}; set it with --env {self.variable}=VALUE"


@dataclass(frozen=True)
class Word:
    """One argument after expansion. With `unknown`, `text` holds the known parts alone."""

    text: str
    line: int
    unknown: tuple[Unknown, ...] = ()


@dataclass(frozen=True)
class Launcher:
    """A program that only starts another, with its own arguments: `torchrun --nproc_per_node 8`."""

    name: str
    arguments: tuple[Word, ...] = ()

    def option(self, *names: str) -> Word | None:
        """The last value of any of these options, given as `--name value` or `--name=value`."""
        wanted = {name.replace("_", "-") for name in names}
        found = None
        for index, word in enumerate(self.arguments):
            name, equals, value = word.text.partition("=")
            if name.replace("_", "-") not in wanted:
                continue
            if equals:
                found = Word(value, word.line, word.unknown)
            elif index + 1 < len(self.arguments):
                found = self.arguments[index + 1]
        return found


@dataclass(frozen=True)
class Command:
    """A simple command. Lines of `key=value` with no program make one command of just those words."""

    words: tuple[Word, ...]
    line: int
    environment: Mapping[str, Word] = field(default_factory=dict)
    """The exported variables and those assigned in front of the command."""
    launchers: tuple[Launcher, ...] = ()
    """What `unwrap` took off, outermost first."""
    conditions: tuple[Unknown, ...] = ()
    """The undecidable conditions under which it runs; empty if it runs for certain."""


@dataclass(frozen=True)
class Script:
    commands: tuple[Command, ...]
    notes: tuple[str, ...] = ()
    """A sentence on each thing that was assumed."""
    unread: tuple[str, ...] = ()
    """A sentence on each file or generated text that may hold settings, and could not be read."""


class Notes:
    """Notes of one kind share a sentence, so that a loop or a long script cannot flood the output."""

    def __init__(self) -> None:
        self._subjects: dict[str, dict[object, None]] = {}

    def gather(self, sentence: str, subject: object) -> None:
        """Add a subject to the sentence, which has `{}` where its subjects go."""
        self._subjects.setdefault(sentence, {})[subject] = None

    def add(self, sentence: str) -> None:
        self._subjects.setdefault(sentence, {})

    def sentences(self) -> tuple[str, ...]:
        return tuple(
            sentence.replace("{}", first_few(subjects, 8)) if subjects else sentence
            for sentence, subjects in self._subjects.items()
        )


def excerpt(source: str) -> str:
    """A piece of the script, short enough to quote in a message."""
    flat = " ".join(source[:200].replace("\\\n", " ").split())
    return flat if len(flat) <= 70 else flat[:69] + "…"
