"""A colour and a marker for each of several methods."""

from collections.abc import Iterable
from itertools import cycle
from typing import NamedTuple


class Pen(NamedTuple):
    """`sign` is the marker as a character, for the key."""

    colour: str
    marker: str
    sign: str


_PENS = (
    Pen("#c98a00", "v", "\N{BLACK DOWN-POINTING TRIANGLE}"),
    Pen("#cc79a7", "^", "\N{BLACK UP-POINTING TRIANGLE}"),
    Pen("#8a8a8a", "s", "\N{BLACK SQUARE}"),
    Pen("#009e73", "D", "\N{BLACK DIAMOND}"),
    Pen("#1f86cf", "*", "\N{BLACK STAR}"),
    Pen("#8f6fd0", "<", "\N{BLACK LEFT-POINTING TRIANGLE}"),
    Pen("#d55e00", "P", "\N{HEAVY GREEK CROSS}"),
)


def pens_for(names: Iterable[str]) -> dict[str, Pen]:
    """A pen for each name, in the order in which they first come."""
    return dict(zip(dict.fromkeys(names), cycle(_PENS), strict=False))
