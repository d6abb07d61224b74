"""Implementations by name: vrambench's own, those of installed plugins, and those registered from Python."""

import pkgutil
from functools import cached_property
from importlib import import_module
from typing import Any, Generic, TypeVar

from vrambench.errors import InputError, suggest

T = TypeVar("T")


class Registry(Generic[T]):
    """The modules of `package` register their own, and are imported only as they are needed.

    A plugin names its object in the entry-point group `vrambench.<kind>s`.
    """

    def __init__(self, kind: str, package: str) -> None:
        self.kind, self._package = kind, package
        self._items: dict[str, T] = {}
        self._broken: dict[str, str] = {}

    def register(self, name: str, item: T) -> T:
        """Make `item` known under a name that is still free."""
        if self._items.setdefault(name, item) is not item:
            raise InputError(f"the {self.kind} {name!r} is registered already.")
        return item

    def unregister(self, name: str) -> None:
        """Forget a name."""
        del self._items[name]

    def __getitem__(self, name: str) -> T:
        if name not in self._items:
            self._load(name)
        if name not in self._items:
            known = f"{suggest(str(name), self._items)} The known ones are {', '.join(sorted(self._items))}."
            raise InputError(
                self._broken.get(name) or f"the {self.kind} {name!r:.60} is not modelled.{known}"
            )
        return self._items[name]

    def names(self) -> list[str]:
        """Every known name. This imports them all."""
        self._load(None)
        return sorted(self._items)

    def _load(self, wanted: str | None) -> None:
        """Import until `wanted` is registered, starting with the module of that name."""
        for name in sorted(self._modules, key=lambda name: name != wanted):
            import_module(f"{self._package}.{name}")
            if wanted in self._items:
                return
        while self._unloaded_plugins:
            point = self._unloaded_plugins.pop(0)
            try:
                self.register(point.name, point.load())
            except Exception as error:  # it must not cost the user the other libraries
                self._broken[point.name] = f"the plugin {point.value} cannot be loaded: {error}"

    @cached_property
    def _modules(self) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(import_module(self._package).__path__)]

    @cached_property
    def _unloaded_plugins(self) -> list[Any]:
        from importlib.metadata import entry_points

        return list(entry_points(group=f"vrambench.{self.kind}s"))
