"""What a timeline is made of.

Every term is linear in at most one fitted constant. A job's timeline is therefore built once, from physics
alone, and fitting is a small piecewise-linear problem.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vrambench.spec import Stage

MIB = float(1 << 20)
ELEMENT_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
PINNED_ROUNDING = 1.4  # PyTorch's pinned allocator rounds each tensor up to a power of two

EXACT = ""  # in place of a constant's name: the term follows from the libraries' source

# Freed blocks that the working process itself still holds. NVML counts them, but PyTorch hands them back
# and retries before it gives up, so they can fill a GPU and never overflow it.
CACHE = "allocator_cache"

Term = tuple[str, float, str]  # name, MiB when the constant is 1, the constant's name
Terms = list[Term]


class Moment(NamedTuple):
    """What one device holds at an instant when memory use may be at its highest."""

    stage: Stage
    terms: Terms
    only_asked: bool = False  # an engine's admission check: the memory must be free, but is not taken


def as_cache(terms: Iterable[Term]) -> Terms:
    """The same memory once it is freed, and before the allocator returns it."""
    return [(CACHE, mib, constant) for _, mib, constant in terms]


def amounts_mib(terms: Iterable[Term], constants: Mapping[str, float]) -> dict[str, float]:
    """MiB by name. `constants` maps `EXACT` to 1."""
    amounts: dict[str, float] = {}
    for name, mib, constant in terms:
        amounts[name] = amounts.get(name, 0.0) + mib * constants[constant]
    return amounts
