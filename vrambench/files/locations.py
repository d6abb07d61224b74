"""Where the bundled data, the user's own files and the files that a script names live."""

import os
from contextlib import suppress
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent


def bundled(*parts: str) -> Path:
    """A path in `baselines`, `protocols`, `releases` or `tasks`: beside the package in a checkout,
    inside it in a wheel."""
    installed = _PACKAGE / "_data"
    return (installed if installed.is_dir() else _PACKAGE.parent).joinpath(*parts)


def cache_dir() -> Path:
    """The folder for what can be fetched again."""
    return _user_dir("XDG_CACHE_HOME", ".cache", "cache")


def data_dir() -> Path:
    """The folder for what the user made, such as calibration profiles."""
    return _user_dir("XDG_DATA_HOME", ".local/share", "data")


def nearby_file(name: str, folder: Path) -> Path | None:
    """A file that a script names: from the working folder, else from the script's folder or one above it."""
    with suppress(OSError, RuntimeError, ValueError):
        path = Path(name).expanduser()
        bases = (Path(), folder, *folder.absolute().parents[:3])
        return next((base / path for base in bases if (base / path).is_file()), None)
    return None


def _user_dir(variable: str, default: str, name: str) -> Path:
    if home := os.environ.get("VRAMBENCH_HOME"):
        return Path(home) / name
    return Path(os.environ.get(variable) or Path.home() / default) / "vrambench"
