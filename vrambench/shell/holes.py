"""Unknown stretches of a value. Each is one private-use character, which survives splitting and `eval`."""

import re
from collections.abc import Iterable
from dataclasses import replace

from vrambench.shell.limits import Budget
from vrambench.shell.result import Unknown, UnknownKind, Word

_FIRST, _LAST = 0x100000, 0x10FFFD
HOLE = re.compile(f"[{chr(_FIRST)}-{chr(_LAST)}]")


def has_hole(text: str) -> bool:
    return not text.isascii() and HOLE.search(text) is not None


def known_part(text: str) -> str:
    return text if text.isascii() else HOLE.sub("", text)


def only_holes(text: str) -> bool:
    return bool(text) and not known_part(text)


def without_holes(text: str) -> str:
    """Text from outside, with any character that would pass for a hole replaced."""
    return text if text.isascii() else HOLE.sub("\ufffd", text)


def placeholder_variable(source: str) -> str | None:
    """`<model path>` is filled by `--env model_path=…`."""
    return "_".join(re.findall(r"[A-Za-z]\w*", source, re.ASCII)) or None


class Holes:
    """A soft hole is a variable that nothing sets: empty to a test or a default, unknown in an argument."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._characters: dict[tuple[Unknown, bool], str] = {}
        self._meanings: dict[str, tuple[Unknown, bool]] = {}

    def make(self, unknown: Unknown, soft: bool = False) -> str:
        key = (unknown, soft)
        if key not in self._characters:
            if _FIRST + len(self._characters) > _LAST:
                raise self._budget.exhausted()
            self._characters[key] = chr(_FIRST + len(self._characters))
            self._meanings[self._characters[key]] = key
        return self._characters[key]

    def meanings(self, text: str) -> dict[str, tuple[Unknown, bool]]:
        """Each hole in the text, with its cause and whether it is soft."""
        if text.isascii():
            return {}
        self._budget.spend(len(text) // 32)
        return {hole: self._meanings[hole] for hole in dict.fromkeys(HOLE.findall(text))}

    def causes(self, text: str) -> tuple[Unknown, ...]:
        return tuple(dict.fromkeys(unknown for unknown, _ in self.meanings(text).values()))

    def derived(self, texts: Iterable[str]) -> str:
        """A wholly unknown value computed from these; empty if they are all known."""
        return "".join(self.make(unknown) for unknown in self.causes("".join(texts)))

    def named(self, text: str, variable: str) -> str:
        """The value of a variable, with that variable as the way to fill holes that had none of their own."""
        for hole, (unknown, soft) in self.meanings(text).items():
            inline = unknown.kind is UnknownKind.PLACEHOLDER and (
                unknown.variable == placeholder_variable(unknown.source)
            )
            if unknown.variable is None or inline:
                text = text.replace(hole, self.make(replace(unknown, variable=variable), soft))
        return text

    def word(self, text: str, line: int) -> Word:
        return Word(text, line) if text.isascii() else Word(known_part(text), line, self.causes(text))
