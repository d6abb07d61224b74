"""Will this RL training job fit on my GPUs? Forecast it, measure it, and score the forecasters."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from vrambench._version import __version__
from vrambench.aliases import AliasFinder
from vrambench.errors import InputError, MissingRequirementError, VrambenchError

sys.meta_path.insert(0, AliasFinder())

# Resolved on first use, so that importing the package inside a trainer costs nothing.
_LAZY = {
    "evaluate": "vrambench.api.evaluate",
    "load_dataset": "vrambench.api.evaluate",
    "plan": "vrambench.api.question",
    "predict": "vrambench.api.question",
    "stage": "vrambench.frameworks.marks",
}

__all__ = [
    "InputError",
    "MissingRequirementError",
    "VrambenchError",
    "__version__",
    "evaluate",
    "load_dataset",
    "plan",
    "predict",
    "stage",
]

if TYPE_CHECKING:
    from vrambench.api.evaluate import evaluate, load_dataset
    from vrambench.api.question import plan, predict
    from vrambench.frameworks.marks import stage


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'vrambench' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
