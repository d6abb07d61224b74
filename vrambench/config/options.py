"""A framework's options: the user's settings over the defaults, with references resolved."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from vrambench.config.hydra_syntax import format_value, parse_value
from vrambench.config.settings import COMMAND_LINE, Setting, Unparsed
from vrambench.config.values import canonical, is_unset, optional
from vrambench.errors import InputError

T = TypeVar("T")

_REFERENCE = re.compile(r"\$\{([^${}]*)\}")
_MAX_REFERENCES = 200
_MAX_LENGTH = 10_000


class Options:
    """Reads values, and records for a `Reading` the defaults used, the spellings and what is left out."""

    def __init__(
        self,
        given: Mapping[str, Setting],
        defaults: Mapping[str, Any],
        owner: str,
        noted: Collection[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.given = given
        self.defaults = defaults
        self.owner = owner  # "verl 0.9.1"
        self.assumed: dict[str, str] = {}
        self.spelling: dict[str, str] = {}
        self.unmodelled: list[str] = []
        self.savings: list[str] = []
        self._noted = noted  # the paths whose defaults matter enough to be stated
        self.environment = environment or {}  # of the launch: --env, and what the script exports
        self._references = 0

    def has(self, key: str) -> bool:
        """Whether the user gave the option a value other than null."""
        return key in self.given and not is_unset(self.given[key].value)

    def overridden(self, key: str) -> bool:
        """Whether the option's value comes from the command line, not from the file."""
        return self.has(key) and self.given[key].place == COMMAND_LINE

    def latest(self, *keys: str) -> str | None:
        """Of several spellings, the one that the user gave last."""
        present = [key for key in keys if self.has(key)]
        return max(present, key=list(self.given).index) if len(present) > 1 else next(iter(present), None)

    def origin(self, key: str) -> str:
        """The option that decides this one: itself, or the one that it follows by default."""
        default = self.defaults.get(key)
        follows = key not in self.given and isinstance(default, str) and _REFERENCE.fullmatch(default)
        return self.origin(follows[1]) if follows else key

    def get(self, key: str, convert: Callable[[Any], T]) -> T:
        """The value of an option on which memory depends."""
        key = self.origin(key)
        self._references = 0
        value = self._value(key)
        try:
            return convert(value)
        except ValueError as expected:
            raise self.error(key, f"is {value!r:.60}, but must be {expected}.") from None

    def peek(self, key: str, convert: Callable[[Any], T], otherwise: T) -> T:
        """The value of an option that the forecast can do without."""
        try:
            return self.get(key, convert)
        except InputError:
            return otherwise

    def value(self, key: str, convert: Callable[[Any], T], otherwise: T) -> T:
        """The same, with `otherwise` for null too."""
        found = self.peek(key, optional(convert), None) if key in self.given or key in self.defaults else None
        return otherwise if found is None else found

    def take(self, path: str, key: str, convert: Callable[[Any], T]) -> T:
        """The value for the job's field at `path`, recording its spelling and any default behind it."""
        value = self.get(key, convert)
        key = self.spelling[path] = self.origin(key)
        if key not in self.given and path in self._noted:
            default = format_value(self.defaults.get(key))
            self.assumed[path] = f"{key}={default}, the default of {self.owner}."
        return value

    def leave_out(self, key: str, what: str) -> None:
        """Name an option with which the job could take more memory than is forecast."""
        self.unmodelled.append(f"{self.stated(key)}: {what}")

    def note_saving(self, key: str, what: str) -> None:
        """Name an option with which the job takes less than is forecast."""
        self.assume(key, what)
        self.savings.append(self.assumed[f"option.{key}"])

    def assume(self, key: str, what: str) -> None:
        """Name an option that is not modelled, and is taken to leave the forecast as it is."""
        self.assumed[f"option.{key}"] = f"{self.stated(key)}: {what}"

    def stated(self, key: str) -> str:
        """`key=value`, as it enters a job's id."""
        written = self.given[key].value if key in self.given else self.defaults.get(key)
        return canonical(key, self.peek(key, lambda same: same, written))

    def error(self, key: str, problem: str) -> InputError:
        """An error that names the option and where it was given."""
        place = f"{self.given[key].place}: " if key in self.given else ""
        return InputError(f"{place}{key} {problem}")

    def _value(self, key: str) -> Any:
        setting = self.given.get(key)
        if setting is None:
            return self._resolved(self.defaults.get(key), key)
        if setting.unknown:
            raise self.error(key, f"depends on {setting.unknown}.")
        if not isinstance(setting.value, Unparsed):
            return self._resolved(setting.value, key)
        try:
            value = parse_value(str(setting.value))
        except ValueError as reason:
            raise self.error(key, f"is {setting.value!r:.60}, and {reason}; give one plain value.") from None
        return self._resolved(value, key)

    def _resolved(self, value: Any, key: str) -> Any:
        while isinstance(value, str) and (found := _REFERENCE.search(value)):
            self._references += 1
            if self._references > _MAX_REFERENCES or len(value) > _MAX_LENGTH:
                raise self.error(key, "refers to itself, or to too many other options; give a plain value.")
            target = self._target(found[1], key)
            if found[0] == value:
                return target
            value = f"{value[: found.start()]}{target}{value[found.end() :]}"
        return value

    def _target(self, reference: str, key: str) -> Any:
        """What OmegaConf's `${name}`, `${oc.select:name,default}` or `${oc.env:NAME,default}` stands for."""
        resolver, colon, arguments = reference.partition(":")
        name, comma, default = (part.strip() for part in (arguments if colon else reference).partition(","))
        remedy = "write the value in its place"
        if resolver == "oc.env":
            if name in self.environment:
                return self.environment[name]
            remedy = f"set it with --env {name}=VALUE"
        elif colon and resolver != "oc.select":
            comma = ""
        elif (name := _absolute(name, key)) in self.given or name in self.defaults:
            return self._value(name)
        if not comma:
            raise self.error(key, f"refers to ${{{reference:.80}}}, which is not known; {remedy}.")
        return default.strip("'\"")


@dataclass(frozen=True)
class Config:
    """One set of a framework's options, in one release."""

    options: Options
    release: tuple[int, ...]

    @property
    def model_key(self) -> str:
        """The option that names the model."""
        return "model"


def _absolute(name: str, key: str) -> str:
    """Each leading dot goes up one level from `key`."""
    levels = len(name) - len(name.lstrip("."))
    return ".".join([*key.split(".")[:-levels], name[levels:]]) if levels else name
