"""Measured runs, from wherever they are kept."""

from collections.abc import Collection
from functools import cache
from os import PathLike
from pathlib import Path

from vrambench.dataset.model import Dataset
from vrambench.dataset.stored import INDEX, read_stored
from vrambench.errors import InputError
from vrambench.files.locations import bundled

Source = str | PathLike[str] | None

BUNDLED_RELEASE = "rlvrambench"


def locate(source: Source) -> Path:
    """The folder or file that a source stands for: a path, or else a pulled repository's name."""
    path = bundled("releases", BUNDLED_RELEASE) if source is None else Path(source).expanduser()
    if not path.exists():
        from vrambench.dataset.hub import pulled_release

        if pulled := pulled_release(str(source)):
            return pulled
        raise InputError(f"{path}: no such folder. Leave out --data to use the bundled measurements.")
    return path


def load_dataset(source: Source = None, *, only: Collection[str] | None = None) -> Dataset:
    """The bundled release, or that of a release folder, a published RLVRAMBench folder or a run table.

    With `only`, configurations with other ids may be left out, to save time.
    """
    if source is None and only is None:
        return _bundled()
    path = locate(source)
    if (path / INDEX).is_file():
        return read_stored(path, only)

    from vrambench.dataset.outcomes import read_panel
    from vrambench.dataset.published import Published, read_published

    if not path.is_dir():
        return read_panel(path)
    if published := Published.find(path):
        return read_published(published)
    raise InputError(
        f"{path} holds no measurements: it has neither a release's {INDEX} nor the published "
        "configurations.csv. Give such a folder, or leave out --data to use the bundled measurements."
    )


@cache
def _bundled() -> Dataset:
    return read_stored(locate(None))
