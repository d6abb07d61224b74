"""Will this RL training job fit on my GPUs? Forecast it, measure it, and score the forecasters."""

from importlib import import_module
from typing import Any

from vrambench._version import __version__
from vrambench.errors import VrambenchError

# Resolved on first use, so that importing the package inside a trainer costs nothing.
_LAZY = {
    "stage": "vrambench.frameworks.marks",
    "predict": "vrambench.api.predict",
    "plan": "vrambench.api.plan",
    "evaluate": "vrambench.api.evaluate",
    "load_dataset": "vrambench.api.load_dataset",
}

__all__ = ["VrambenchError", "__version__"]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'vrambench' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
