"""The shipped constants, fitted again to the bundled release and compared with those on file."""

import math
from collections.abc import Iterator
from pathlib import Path

from vrambench.dataset.load import load_dataset
from vrambench.errors import InputError
from vrambench.files.locations import bundled
from vrambench.files.schema import read_json
from vrambench.fitting.fit import fit_constants
from vrambench.fitting.profiles import SHIPPED
from vrambench.memory.constants import PRIORS, SHIPPED_FILE, Constants

# Solvers stop at slightly different points on different processors and library builds.
_TOLERANCE = 0.02  # of a constant's prior spread
_SCALE_TOLERANCE = 0.02


def refit() -> Constants:
    """The constants that the bundled release gives today."""
    return fit_constants(load_dataset().runs, SHIPPED)


def checkout_file() -> Path:
    """The shipped constants' file, which may be written only in a checkout."""
    if not bundled("pyproject.toml").is_file():
        raise InputError(
            "this vrambench is installed, and its own constants are not to be written over. "
            "Give --output FILE, or run this in a checkout."
        )
    return bundled(*SHIPPED_FILE)


def differences(path: Path, fitted: Constants) -> list[str]:
    """Each way in which the constants in a file are not these."""
    document = read_json(path)
    if not isinstance(document, dict) or not {"name", "stacks", "coverage"} <= document.keys():
        raise InputError(f"{path} holds no constants; `vrambench calibrate --shipped --output` writes them.")
    return list(_differences(Constants.from_dict(document, str(path)), fitted))


def _differences(stored: Constants, fitted: Constants) -> Iterator[str]:
    if (stored.name, stored.coverage) != (fitted.name, fitted.coverage):
        yield "the name or the coverage differs"
    for vendor in sorted(stored.stacks.keys() | fitted.stacks.keys()):
        old, new = stored.stacks.get(vendor), fitted.stacks.get(vendor)
        if (
            not old
            or not new
            or (old.runs, old.software, old.values.keys()) != (new.runs, new.software, new.values.keys())
        ):
            yield f"{vendor}: other runs were fitted, or other constants"
            continue
        if not math.isclose(old.interval_scale, new.interval_scale, rel_tol=_SCALE_TOLERANCE):
            yield f"{vendor}.interval_scale: stored {old.interval_scale}, fitted {new.interval_scale}"
        for name, value in new.values.items():
            if abs(old.values[name] - value) > _TOLERANCE * PRIORS[name].spread:
                yield f"{vendor}.{name}: stored {old.values[name]}, fitted {value}"
