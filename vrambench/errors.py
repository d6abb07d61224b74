"""The errors that a user can cause. The command line prints them as one message and exits with 2."""

from collections.abc import Iterable
from difflib import get_close_matches


class VrambenchError(Exception):
    """Base of every error that vrambench raises on purpose."""


class InputError(VrambenchError, ValueError):
    """A file, flag or value is wrong. The message says where, what, and what to do."""


class MissingRequirementError(VrambenchError):
    """A package, program or device is absent. The message says how to get it."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known spellings, with a leading space; empty if none is near."""
    spellings = {candidate.lower(): candidate for candidate in known}
    near = get_close_matches(name.lower(), spellings, n=3, cutoff=0.55)
    return f" Did you mean {' or '.join(spellings[key] for key in near)}?" if near else ""


def first_few(items: Iterable[object], limit: int = 5) -> str:
    """The first offenders of a long list, and how many more there are."""
    listed = [str(item) for item in items]
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more
