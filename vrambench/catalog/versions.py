"""Library versions, as numbers that compare and as they are installed."""

import re
from functools import lru_cache

Release = tuple[int, ...]

TITLES = {"verl": "verl", "trl": "TRL", "vllm": "vLLM", "sglang": "SGLang"}


@lru_cache(maxsize=256)
def release_of(version: str | None) -> Release:
    """The leading numbers of a version; the newest behaviour if it is not known."""
    found = re.match(r"v?(\d+(?:\.\d+)*)", version or "")
    return tuple(int(part) for part in found[1].split(".")) if found else (999,)


def installed_version(package: str) -> str | None:
    """The version of a package in this environment, found without importing it."""
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
