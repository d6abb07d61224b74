"""What a framework supplies, so that reading and rewriting a job work the same way for each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

from vrambench.config.settings import Setting, Source
from vrambench.frameworks.inputs import Inputs
from vrambench.spec import Job

C = TypeVar("C")  # the framework's view of the settings; it has `options` and `model_key`


@dataclass(frozen=True)
class Dialect(Generic[C]):
    config_of: Callable[[Source, tuple[Setting, ...], str | None], C]
    read: Callable[[Inputs], tuple[Job, C]]
    name_leftovers: Callable[[Job, C, bool], None]
    options_for: Callable[[Job, C], dict[str, dict[str, Any]]]
    spelt: Callable[[str, Any, C], str | None]
    derived: tuple[str, ...] = ()  # fields that follow from others and have no option of their own


@cache
def dialect_of(framework: str) -> Dialect[Any]:
    """The dialect of `verl` or `trl`. The other one is not imported."""
    return _verl() if framework == "verl" else _trl()


def _verl() -> Dialect[Any]:
    from vrambench.frameworks.verl import config, leftovers, reader, writer

    reading = (config.config_of, reader.read, leftovers.name_leftovers)
    return Dialect(*reading, writer.options_for, writer.spelt)


def _trl() -> Dialect[Any]:
    from vrambench.frameworks.trl import config, leftovers, reader, writer

    reading = (config.config_of, reader.read, leftovers.name_leftovers)
    return Dialect(*reading, writer.options_for, writer.spelt, writer.DERIVED)
