"""The terminal, set up so that users' text is shown as text."""

import re

from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup or emoji codes; style with `rich.text.Text`."""
    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)


def printable(text: str) -> str:
    """Text without the control characters that a terminal would act on."""
    return _CONTROL.sub("?", text)
