"""Implementations by name: vrambench's own, those of installed plugins, and those registered from Python."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from typing import Generic, TypeVar

from vrambench.errors import InputError, suggest

T = TypeVar("T")


class Registry(Generic[T]):
    """The modules of `package` register their own, and are imported only as they are needed.

    A plugin names its object in the entry-point group `vrambench.<kind>s`.
    """

    def __init__(self, kind: str, package: str) -> None:
        self.kind, self._package = kind, package
        self._items: dict[str, T] = {}
        self._unread = self._modules()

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
            if name in self._own_modules():
                import_module(f"{self._package}.{name}")
            while name not in self._items and next(self._unread, False):
                pass
            if name not in self._items:
                known = f"{suggest(name, self._items)} The known ones are {', '.join(self.names())}."
                raise InputError(f"the {self.kind} {name!r:.60} is not modelled.{known}")
        return self._items[name]

    def names(self) -> list[str]:
        """Every known name. This imports them all."""
        while next(self._unread, False):
            pass
        return sorted(self._items)

    def _own_modules(self) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(import_module(self._package).__path__)]

    def _modules(self) -> Iterator[bool]:
        for name in self._own_modules():
            yield bool(import_module(f"{self._package}.{name}"))
        from importlib.metadata import entry_points

        for point in entry_points(group=f"vrambench.{self.kind}s"):
            try:
                self.register(point.name, point.load())
            except Exception as error:
                raise InputError(f"the plugin {point.value} cannot be loaded: {error}") from error
            yield True
