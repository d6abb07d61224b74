"""Local profiles: constants calibrated on a user's own runs, kept together with those runs."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from vrambench._version import __version__
from vrambench.errors import InputError, suggest
from vrambench.files.atomic import json_text, write_json
from vrambench.files.locations import data_dir
from vrambench.files.optional import needing
from vrambench.files.schema import check, read_json
from vrambench.memory.constants import Constants, shipped
from vrambench.spec import Run, codec

DEFAULT = "default"
SHIPPED = "shipped"  # in place of a profile's name: use none

_FORMAT_VERSION = 1
_MOST = 1e9  # no constant is larger, in MiB or as a factor
_MOST_SPREAD = 10  # of a time's logarithm


@dataclass(frozen=True, slots=True)
class LocalProfile:
    """The runs are kept so that later ones can be folded in without counting any twice."""

    constants: Constants
    runs: tuple[Run, ...]


def profile_path(name: str) -> Path:
    """Where a profile lives. A name that ends in `.json` is a path."""
    if _is_path(name):
        return Path(name).expanduser()
    if name == SHIPPED:
        raise InputError(f"{SHIPPED!r} stands for the bundled constants; give your profile another name.")
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise InputError(
            f"{name!r:.80} cannot name a profile; use letters, digits and dashes, or a path ending in .json."
        )
    return data_dir() / "profiles" / f"{name}.json"


def profile_names() -> list[str]:
    """The user's named profiles."""
    return sorted(path.stem for path in profile_path(DEFAULT).parent.glob("[!.]*.json"))


def constants_for(profile: str | None) -> Constants:
    """The constants of a named profile; with no name, of the default one if the user has made it."""
    name = chosen_name(profile)
    return shipped() if name is None else _open(name, with_runs=False).constants


def chosen_name(profile: str | None) -> str | None:
    """The profile that `--profile` stands for; None for the shipped constants."""
    if profile is None:
        return DEFAULT if profile_path(DEFAULT).exists() else None
    return None if profile == SHIPPED else profile


def load_profile(name: str) -> LocalProfile:
    """A profile with its runs."""
    return _open(name, with_runs=True)


def fit_profile(name: str, runs: Iterable[Run]) -> LocalProfile:
    """The shipped constants, calibrated on these runs, whatever their order."""
    with needing(f"fitting the profile {name} to its runs"):
        from vrambench.fitting.calibration import calibrate
        from vrambench.fitting.learning import learn
        from vrambench.fitting.logged_times import learn_logged_times

    encoded = codec.encode(sorted(runs, key=lambda run: (run.run_id, run.job.id, run.state)))
    ordered = codec.decode(tuple[Run, ...], encoded, "runs")  # as they will be when the profile is opened
    constants = learn(ordered, calibrate(ordered, shipped(), name))
    return LocalProfile(learn_logged_times(ordered, constants), ordered)


def save_profile(name: str, profile: LocalProfile) -> Path:
    """Write a profile, whole or not at all."""
    path = profile_path(name)
    constants = replace(profile.constants, name=path.stem)  # a file may be shared, and its folder need not be
    write_json(path, constants.to_dict() | {"base": _base(), "runs": codec.encode(profile.runs)})
    return path


def remove_profile(name: str) -> Path:
    """Delete a profile. A named one may be damaged; a file given by its path must be a profile."""
    path = _existing(name)
    if _is_path(name):
        read_json(path, "profile")
    try:
        path.unlink()
    except OSError as error:
        raise InputError(f"{path} cannot be removed: {error.strerror}.") from None
    return path


def _is_path(name: str) -> bool:
    return name.lower().endswith(".json")


def _base() -> str:
    """What a profile was fitted on top of. Under other terms or constants its own would be wrong."""
    return f"{__version__}+{sha256(json_text(shipped().to_dict()).encode()).hexdigest()[:16]}"


def _existing(name: str) -> Path:
    path = profile_path(name)
    if not path.exists():
        near = suggest(name, [SHIPPED, *profile_names()])
        raise InputError(f"there is no profile {name!r} ({path}).{near} `vrambench calibrate` makes one.")
    return path


def _open(name: str, *, with_runs: bool) -> LocalProfile:
    """A profile from another release of vrambench is fitted again to its runs, and a named one rewritten."""
    path = _existing(name)
    try:
        document = read_json(path)
        constants = _current_constants(document, path)
        if constants and not with_runs:
            return LocalProfile(replace(constants, name=name), ())
        check(document, "profile", str(path))
        runs = codec.decode(tuple[Run, ...], document["runs"], f"{path}: runs")
    except InputError as error:
        remedy = f" `vrambench calibrate --remove --profile {name}` deletes it."
        raise InputError(f"{str(error).rstrip('.')}.{'' if _is_path(name) else remedy}") from None
    if constants:
        return LocalProfile(replace(constants, name=name), runs)
    profile = fit_profile(name, runs)
    if not _is_path(name):
        with suppress(InputError):
            save_profile(name, profile)
    return profile


def _current_constants(document: Any, path: Path) -> Constants | None:
    """Without the schema, whose validator takes longer to import than a forecast takes to make."""
    if not isinstance(document, dict) or not {"name", "stacks", "coverage"} <= document.keys():
        return None
    if (document.get("format_version"), document.get("base")) != (_FORMAT_VERSION, _base()):
        return None
    constants = Constants.from_dict(document, str(path))
    sound = all(
        0 < stack.interval_scale <= _MOST and all(0 <= value <= _MOST for value in stack.values.values())
        for stack in constants.stacks.values()
    )
    sound &= all(
        0 <= fit.spread <= _MOST_SPREAD
        and all(1 / _MOST**2 < value <= _MOST for value in fit.values.values())
        for fit in (constants.time or {}).values()
    )
    return constants if sound and constants.stacks else None
