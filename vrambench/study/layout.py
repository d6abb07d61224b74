"""The files in a study's folder."""

import os
from collections.abc import Iterator
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path

from vrambench.errors import InputError, suggest
from vrambench.files.locations import bundled

PROTOCOL = "protocol.json"
SEAL = "seal.json"
SEALED = "sealed"  # everything that the seal covers
SEALED_PROTOCOL = f"{SEALED}/{PROTOCOL}"
MATRIX = f"{SEALED}/matrix.json"
LEDGER = "ledger.jsonl"
HEAD = "head.json"
RUNS = "runs"
TIMESTAMPS = "timestamps"
RESULTS = "results.json"
LOCK = ".lock"  # held while the study is sealed or run
AFTER_SEALING = (SEAL, SEALED, LEDGER, HEAD, TIMESTAMPS, RESULTS)

Place = str | PathLike[str]

_PACKAGE = Path(__file__).resolve().parent.parent


def predictions_file(predictor: str) -> str:
    """Where a predictor's sealed predictions are, within the study."""
    return f"{SEALED}/predictions/{predictor}.jsonl"


def shipped_studies() -> dict[str, Path]:
    """The designs that come with vrambench, by name."""
    return {path.parent.name: path.parent for path in sorted(bundled("protocols").glob(f"*/{PROTOCOL}"))}


def locate(place: Place) -> Path:
    """The study at a path, else the shipped one of that name."""
    path = Path(place).expanduser()
    folder = path.parent if path.name in (PROTOCOL, SEAL) else path
    if any(os.path.lexists(folder / name) for name in (PROTOCOL, SEAL)):
        return folder
    shipped = shipped_studies()
    name = folder.as_posix().removeprefix("protocols/")
    name = name if name in shipped else name.replace("-", "_")
    if name in shipped and not os.path.lexists(folder):
        return shipped[name]
    raise InputError(
        f"{path} is not a study: there is no {folder / PROTOCOL}.{suggest(name, shipped)} "
        f"Make one with: vrambench protocol new {folder}"
    )


def own_study(place: Place) -> Path:
    """A study that may be written to. A shipped one is that only when named by its path in a checkout."""
    folder = locate(place)
    if not os.path.lexists(Path(place).expanduser()) or _in_package(folder):
        raise InputError(
            f"{place} comes with vrambench and is left as it is. "
            f"Work on a copy: vrambench protocol new DIR --from {folder.name}"
        )
    return folder


def refuse_in_package(folder: Path) -> None:
    """Nothing is ever written inside the installed package."""
    if _in_package(folder):
        raise InputError(f"{folder} is inside the installed package. Give a folder of your own.")


def _in_package(folder: Path) -> bool:
    return folder.resolve().is_relative_to(_PACKAGE)


def files_under(folder: Path, top: str = "") -> Iterator[str]:
    """The files at any depth of `folder/top`, by their path from `folder`. Hidden ones, such as locks and
    what a file manager leaves, are no part of a study."""
    for place, inner, names in os.walk(folder / top):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        links = [name for name in inner if Path(place, name).is_symlink()]
        for name in sorted(names + links):
            if not name.startswith("."):
                yield Path(place, name).relative_to(folder).as_posix()


def now_utc() -> str:
    """The time, as a study's files hold it."""
    return datetime.now(UTC).isoformat(timespec="microseconds")
