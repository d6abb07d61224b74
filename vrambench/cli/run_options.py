"""What the commands that launch runs share."""

import re
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

import typer

# The options of a grid, and what a further value looks like after a space.
GRID = {
    "--seed": r"[\d,]+",
    "--gpus": r"[\d,]+",
    "--config": r"(?i)(c\d+,?)+",
    "--workload": r"(?i)((gsm8k|math|synthetic|code[-_]standard|code[-_]heavy[-_]tail),?)+",
    "--model": ",",
}


class RunDevice(StrEnum):
    """What a run samples."""

    GPU = "gpu"
    CPU = "cpu"


class Where(StrEnum):
    """Where runs go."""

    LOCAL = "local"
    SLURM = "slurm"


def option(text: str, panel: str, *names: str, **more: Any) -> Any:
    """An option under a heading of the help."""
    return typer.Option(*names, help=text, rich_help_panel=panel, **more)


def spread_values(words: list[str], several: Mapping[str, str], aliases: Mapping[str, str]) -> list[str]:
    """`--seed 1,2` and `--seed 1 2` as `--seed=1 --seed=2`, since Typer reads only that."""
    spread: list[str] = []
    flag, awaited = "", False
    for word in words:
        name, equals, value = word.partition("=")
        if (name := aliases.get(name, name)) in several and not awaited:
            flag, awaited = name, not equals
        elif flag and (awaited or re.fullmatch(several[flag], word)):
            value, awaited = word, False
        else:
            flag, value = "", ""
            spread.append(word)
        spread += [f"{flag}={part.strip()}" for part in value.split(",") if part.strip()]
    return [*spread, *([flag] if awaited else [])]
