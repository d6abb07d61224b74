"""What a framework supplies, so that reading and rewriting a job work the same way for each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from vrambench.frameworks.inputs import Inputs
from vrambench.frameworks.settings import Setting, Source
from vrambench.frameworks.trl import config as trl_config
from vrambench.frameworks.trl import leftovers as trl_leftovers
from vrambench.frameworks.trl import reader as trl_reader
from vrambench.frameworks.trl import writer as trl_writer
from vrambench.frameworks.verl import config, leftovers, reader, refusals, writer
from vrambench.spec import Job

C = TypeVar("C")  # the framework's view of the settings; it has `options` and `model_key`


@dataclass(frozen=True)
class Dialect(Generic[C]):
    config_of: Callable[[Source, tuple[Setting, ...], str | None], C]
    read: Callable[[Inputs], tuple[Job, C]]
    name_leftovers: Callable[[Job, C, bool], None]
    refusals: Callable[[Job, C], dict[str, str]]
    options_for: Callable[[Job, C], dict[str, dict[str, Any]]]
    spelt: Callable[[str, Any, C], str | None]
    derived: tuple[str, ...] = ()  # fields that follow from others and have no option of their own


DIALECTS: dict[str, Dialect[Any]] = {
    "verl": Dialect(
        config.config_of,
        reader.read,
        leftovers.name_leftovers,
        refusals.refusals,
        writer.options_for,
        writer.spelt,
    ),
    "trl": Dialect(
        trl_config.config_of,
        trl_reader.read,
        trl_leftovers.name_leftovers,
        trl_leftovers.refusals,
        trl_writer.options_for,
        trl_writer.spelt,
        trl_writer.DERIVED,
    ),
}
