"""While a request is answered, the only files that exist are those that came with it.

The readers follow whatever a script names: `source`, `cat`, Hydra's defaults, a model's folder. So the limit
is set beneath them all, at the interpreter, and holds for a reader that is added later. It is for the whole
process, which therefore answers one request at a time and does nothing else.
"""

import errno
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from vrambench.files.locations import bundled

_READS = frozenset({"open", "os.listdir", "os.scandir"})
_REACHES_OUT = ("socket.", "subprocess.", "os.system", "os.exec", "os.posix_spawn")
_IMPORT_SYSTEM = ("importlib", "_frozen_importlib", "zipimport", "pkgutil")
_PACKAGE = Path(__file__).resolve().parents[2]
_DATA_IN_A_WHEEL = str(_PACKAGE / "_data")
_OWN_DATA = tuple(f"{folder}{os.sep}" for folder in (_PACKAGE, bundled("baselines")))

_folder: str | None = None


@contextmanager
def confined(folder: Path) -> Iterator[None]:
    """Within the block, `folder` is the working folder, every other path is absent, and no Hub is asked."""
    global _folder
    _install_hook()
    with ExitStack() as stack:
        # Or a dropped `random.py` would be imported from the working folder.
        _replace(stack, sys, "path", [entry for entry in sys.path if Path(entry).is_absolute()])
        stack.enter_context(chdir(folder))
        _replace(stack, os, "environ", os.environ | {"HF_HUB_OFFLINE": "1"})
        for name in ("stat", "lstat"):  # which raise no audit event
            _replace(stack, os, name, _checked(getattr(os, name)))
        _folder = f"{Path.cwd()}{os.sep}"
        try:
            yield
        finally:
            _folder = None


def _replace(stack: ExitStack, module: object, name: str, value: object) -> None:
    stack.callback(setattr, module, name, getattr(module, name))
    setattr(module, name, value)


@cache
def _install_hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _folder is None:
        return
    if event in _READS:
        _check(arguments[0], lambda path: path.endswith(".json") and path.startswith(_OWN_DATA))
    elif event.startswith(_REACHES_OUT) and not _importing():
        raise PermissionError(errno.EPERM, "the page opens no connection and starts no program")


def _checked(stat: Callable[..., Any]) -> Callable[..., Any]:
    def checked(path: Any, **options: Any) -> Any:
        _check(path, _DATA_IN_A_WHEEL.__eq__)
        return stat(path, **options)

    return checked


def _check(path: Any, is_own: Callable[[str], bool]) -> None:
    """A file that is out of bounds looks like one that is not there, so not even its presence shows."""
    if _folder is None or isinstance(path, int):
        return
    whole = os.path.abspath(os.fsdecode("." if path is None else path))  # noqa: PTH100
    if not (f"{whole}{os.sep}".startswith(_folder) or is_own(whole) or _importing()):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def _importing() -> bool:
    """Whether Python is looking for a module, or for a package's version. No request names those."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_IMPORT_SYSTEM):
            return True
        if module.startswith("vrambench.") and module != __name__:
            return False
        frame = frame.f_back
    return False
