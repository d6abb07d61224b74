"""Reads Python, a notebook or a pasted cell into the calls that it would make, without running any of it."""

from vrambench.config.python.program import evaluate_python
from vrambench.config.python.result import (
    UNPACKED,
    Call,
    Name,
    Part,
    PlacedDict,
    Program,
    UnknownValue,
    call_behind,
    unknown_in,
)
from vrambench.config.python.settings import call_settings, settings_of

__all__ = [
    "UNPACKED",
    "Call",
    "Name",
    "Part",
    "PlacedDict",
    "Program",
    "UnknownValue",
    "call_behind",
    "call_settings",
    "evaluate_python",
    "settings_of",
    "unknown_in",
]
