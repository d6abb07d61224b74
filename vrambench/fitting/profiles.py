"""Local profiles: constants calibrated on a user's own runs, kept together with those runs."""

import re
from dataclasses import dataclass
from pathlib import Path

from vrambench.errors import InputError, suggest
from vrambench.files.atomic import write_json
from vrambench.files.locations import data_dir
from vrambench.files.schema import read_json
from vrambench.memory.constants import Constants, shipped
from vrambench.spec import Run, codec

DEFAULT = "default"
SHIPPED = "shipped"  # in place of a profile's name: use none


@dataclass(frozen=True, slots=True)
class LocalProfile:
    """The runs are kept so that later ones can be folded in without counting any twice."""

    constants: Constants
    runs: tuple[Run, ...]


def profile_path(name: str) -> Path:
    """Where a profile lives. A name that ends in `.json` is a path."""
    if name.lower().endswith(".json"):
        return Path(name).expanduser()
    if name == SHIPPED or not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise InputError(
            f"{name!r} cannot name a profile; use letters, digits and dashes, or a path ending in .json."
        )
    return data_dir() / "profiles" / f"{name}.json"


def constants_for(profile: str | None) -> Constants:
    """The constants of a named profile; with no name, of the default one if the user has made it."""
    if profile == SHIPPED:
        return shipped()
    path = profile_path(profile or DEFAULT)
    if not path.exists():
        if profile is None:
            return shipped()
        near = suggest(profile, [SHIPPED, *(other.stem for other in path.parent.glob("*.json"))])
        raise InputError(f"there is no profile {profile!r} ({path}).{near} `vrambench calibrate` makes one.")
    return _decoded(path, with_runs=False).constants


def load_profile(name: str) -> LocalProfile | None:
    """A profile with its runs, if it exists."""
    path = profile_path(name)
    return _decoded(path, with_runs=True) if path.exists() else None


def _decoded(path: Path, *, with_runs: bool) -> LocalProfile:
    # The schema's validator takes longer to import than a whole forecast takes; the codec checks types too.
    document = read_json(path, "profile" if with_runs else None)
    try:
        if document["format_version"] != 1:
            raise KeyError("format_version")
        constants = Constants.from_dict(document, str(path))
        runs = codec.decode(tuple[Run, ...], document["runs"], f"{path}: runs") if with_runs else ()
    except (KeyError, TypeError):
        read_json(path, "profile")
        raise
    return LocalProfile(constants, runs)


def save_profile(name: str, profile: LocalProfile) -> Path:
    """Write a profile, whole or not at all."""
    path = profile_path(name)
    write_json(path, profile.constants.to_dict() | {"runs": codec.encode(profile.runs)})
    return path
