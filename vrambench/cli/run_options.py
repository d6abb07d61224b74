"""What the commands that launch runs share."""

import re
from collections.abc import Mapping
from enum import StrEnum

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


def spread_values(words: list[str], several: Mapping[str, str], aliases: Mapping[str, str]) -> list[str]:
    """`--seed 1,2` and `--seed 1 2` as `--seed=1 --seed=2`, since Typer reads only that."""
    spread: list[str] = []
    option, awaited = "", False
    for word in words:
        name, equals, value = word.partition("=")
        if (name := aliases.get(name, name)) in several and not awaited:
            option, awaited = name, not equals
        elif option and (awaited or re.fullmatch(several[option], word)):
            value, awaited = word, False
        else:
            option, value = "", ""
            spread.append(word)
        spread += [f"{option}={part.strip()}" for part in value.split(",") if part.strip()]
    return [*spread, *([option] if awaited else [])]
