"""Tells a misspelt memory option from an option that is merely not known here."""

from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches

_ALIKE = 0.86
_SAME_SECTION = 0.88
_DISTINCTIVE_LENGTH = 9  # shorter names, such as `path` or `dtype`, recur in unrelated sections


def near_miss(key: str, known: Iterable[str]) -> str | None:
    """The known dotted name that `key` misspells or puts in the wrong section, if there is one."""
    section, _, name = key[:200].rpartition(".")
    by_name: dict[str, list[str]] = {}
    for candidate in known:
        by_name.setdefault(candidate.rpartition(".")[2], []).append(candidate)
    names = [name] if name in by_name else get_close_matches(name.lower(), by_name, n=4, cutoff=_ALIKE)
    candidates = [
        candidate
        for near in names
        for candidate in by_name[near]
        if len(near) >= _DISTINCTIVE_LENGTH
        or _likeness(section, candidate.rpartition(".")[0]) >= _SAME_SECTION
    ]
    if not section and name in by_name:
        return next(iter(candidates), None)
    return max(candidates, key=lambda candidate: _likeness(key[:200], candidate), default=None)


def _likeness(first: str, second: str) -> float:
    return SequenceMatcher(None, first, second).ratio()
