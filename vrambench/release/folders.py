"""A folder that is replaced whole or not at all, even if the process is killed."""

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from vrambench.errors import InputError
from vrambench.measure.isolation import locked

_WORKSPACE = ".vrambench-draft"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # renameat2(2)


@dataclass(frozen=True, slots=True)
class Draft:
    """`folder` will take the target's place; `scratch` is thrown away."""

    folder: Path
    scratch: Path


def contents(folder: Path) -> list[str]:
    """Every file below a folder, by its relative name. A draft that a killed writer left is not one."""
    names = []
    for parent, inner, files in os.walk(folder):
        inner[:] = [name for name in inner if not name.endswith(_WORKSPACE)]
        links = [name for name in inner if Path(parent, name).is_symlink()]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in (*files, *links)]
    return sorted(names)


@contextmanager
def replacing_folder(given: Path) -> Iterator[Draft]:
    """An empty folder whose content takes the place of `given` once the block ends without an error."""
    try:
        target = given.resolve()
        if target.exists() and not target.is_dir():
            raise InputError(f"{given} is a file; name a folder.")
        target.parent.mkdir(parents=True, exist_ok=True)
        fixed = target.is_dir() and _cannot_move(target)
        if fixed and contents(target):
            raise InputError(
                f"{given} cannot be replaced in one step: it holds the current folder, is a mount point, or "
                "lies in a read-only folder. Name a new or an empty folder."
            )
        workspace = target / _WORKSPACE if fixed else target.with_name(f".{target.name}{_WORKSPACE}")
        with _workspace(workspace, target):
            draft = Draft(workspace / "new", workspace / "scratch")
            draft.folder.mkdir()
            draft.scratch.mkdir()
            yield draft
            _flush(draft.folder)
            if fixed:
                for path in list(draft.folder.iterdir()):
                    path.replace(target / path.name)
            else:
                _swap(draft.folder, target, workspace / "old")
    except OSError as error:
        culprit = f" ({error.filename})" if error.filename else ""
        raise InputError(f"{given} cannot be written: {error.strerror or error}{culprit}.") from error


def _cannot_move(folder: Path) -> bool:
    return Path.cwd().is_relative_to(folder) or folder.is_mount() or not os.access(folder.parent, os.W_OK)


@contextmanager
def _workspace(workspace: Path, target: Path) -> Iterator[None]:
    """Its name is fixed, so that the next writer clears up after one that was killed."""

    def busy() -> None:
        raise InputError(f"another process is writing {target}. Wait for it to end.")

    workspace.mkdir(exist_ok=True)
    with locked(workspace / "lock", busy):
        try:
            _restore(workspace / "old", target)
            for name in ("new", "scratch", "old"):
                shutil.rmtree(workspace / name, ignore_errors=True)
            yield
        finally:
            _restore(workspace / "old", target)
            shutil.rmtree(workspace, ignore_errors=True)


def _restore(old: Path, target: Path) -> None:
    if old.is_dir() and not target.exists():
        old.rename(target)


def _flush(folder: Path) -> None:
    """Only the top level: unpacked evidence can be had again, and has thousands of files."""
    for path in (*folder.iterdir(), *folder.glob("tasks/*")):
        if path.is_file():
            with path.open("rb") as stream:
                os.fsync(stream.fileno())


def _swap(new: Path, target: Path, old: Path) -> None:
    if target.exists():
        if _exchange(new, target):
            return
        target.rename(old)
    new.rename(target)


def _exchange(one: Path, other: Path) -> bool:
    """Linux swaps two folders in one step, on most local file systems."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and not rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE)
