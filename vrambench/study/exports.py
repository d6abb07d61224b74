"""A design is public, so it holds the values of only those variables that bear on memory."""

import os
import re
from dataclasses import replace
from pathlib import Path

from vrambench.errors import InputError
from vrambench.frameworks.launching.variables import JOB_VARIABLES
from vrambench.measure.secrets import SHORTEST_SECRET, hide_in_command
from vrambench.study.design import NamedJob, Protocol
from vrambench.study.layout import PROTOCOL

_FOR_RAY = re.compile(r"\+*[\w.]*env_vars\.(\w+)=")
_SETTING = re.compile(r"-?[\d.]{1,7}|true|false", re.IGNORECASE)


def without_private_variables(named: NamedJob, notes: list[str]) -> NamedJob:
    """The job with only the names of its other variables. Adds to `notes`, and refuses a secret option."""
    variables = named.variables or {}
    # An option that reads a number from a variable would otherwise run with another than was predicted.
    read = set(re.findall(r"oc\.env:\s*(\w+)", " ".join(named.command)))
    kept = {
        name: value
        for name, value in variables.items()
        if name in JOB_VARIABLES or (name in read and _SETTING.fullmatch(value))
    }
    for_ray = {
        word: match[1]
        for word in named.command
        if (match := _FOR_RAY.match(word)) and match[1] not in JOB_VARIABLES
    }
    command = tuple(word for word in named.command if word not in for_ray)
    for word, shown in zip(command, hide_in_command(command, {**os.environ, **variables}), strict=True):
        if shown != word:
            raise InputError(
                f"{shown} holds a secret or a variable's value, and a design is public. "
                "Export it where you run the study, and give the option as ${oc.env:NAME}."
            )
    left = sorted({*(named.inherits or ()), *for_ray.values(), *variables} - kept.keys())
    note = f"{', '.join(left)} stay out of the design. Export those that the job needs where you run it."
    notes += [note] * bool(left and note not in notes)
    return replace(named, command=command, variables=kept or None, inherits=tuple(left) or None)


def refuse_secrets(protocol: Protocol, folder: Path) -> None:
    """A design that was edited, or written by an earlier version, may hold what must not be sealed."""
    for named in protocol.jobs:
        for name, value in (named.variables or {}).items():
            if name not in JOB_VARIABLES and len(value) >= SHORTEST_SECRET:
                raise InputError(
                    f"{folder / PROTOCOL} holds the value of {name}, which may be a secret, and a seal is "
                    "public. Remove it and export it where you run the study, or take a copy without such "
                    f"variables: vrambench protocol new NEW_DIR --from {folder}"
                )
        without_private_variables(named, [])


def unset_variables(protocol: Protocol) -> list[str]:
    """The variables that the jobs take from this shell, and that it lacks. The runner chooses the GPUs."""
    names = {name for named in protocol.jobs for name in named.inherits or ()}
    return sorted(name for name in names - os.environ.keys() if not name.endswith("_VISIBLE_DEVICES"))
