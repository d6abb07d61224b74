"""`vrambench.load_dataset`."""

from os import PathLike

from vrambench.dataset import load
from vrambench.dataset.model import Dataset


def load_dataset(source: str | PathLike[str] | None = None) -> Dataset:
    """Measured GPU runs, as `.runs` and as the labelled `.configurations` that they belong to.

    `source` is a release folder, the published RLVRAMBench folder or a run table. Without it, the bundled
    release is read, which needs no network. Raises `InputError` if the source is damaged or not one of those.
    """
    return load.load_dataset(source)
