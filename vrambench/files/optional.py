"""Libraries that only some inputs need. A browser has none of them, and still forecasts and plans."""

from collections.abc import Iterator
from contextlib import contextmanager

from vrambench.errors import MissingRequirementError


@contextmanager
def needing(purpose: str) -> Iterator[None]:
    """Around imports: an absent library becomes an error that says what wanted it."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "a library").partition(".")[0]
        raise MissingRequirementError(
            f"{purpose} needs {package}, which is not installed here. `pip install vrambench` brings it."
        ) from None
