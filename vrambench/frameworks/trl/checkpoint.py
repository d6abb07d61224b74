"""The settings that transformers saves in a checkpoint."""

import json
import pickle
import zipfile
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

from vrambench.config.documents import MAX_BYTES
from vrambench.errors import InputError
from vrambench.files.text import read_text

_ADAPTER = {
    "base_model_name_or_path": "model_name_or_path",
    "r": "lora_r",
    "target_modules": "lora_target_modules",
}


class _Inert:
    """Stands in for every class and function that a pickle names, so that none is imported or called."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Inert", (_Inert,), {})


def saved_settings(folder: Path) -> dict[str, Any]:
    """`training_args.bin`, with the model and the adapter beside it; empty without that file."""
    path = folder / "training_args.bin"
    if not path.is_file():
        return {}
    try:
        with zipfile.ZipFile(path) as archive:  # as `torch.save` writes it
            name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            with archive.open(name) as stream:
                state = dict(_InertUnpickler(BytesIO(stream.read(MAX_BYTES))).load().state)
    except Exception as error:  # A damaged pickle may raise anything.
        raise InputError(
            f"{path} cannot be read ({type(error).__name__}). Give the run's configuration."
        ) from None
    settings = {key: _plain(value) for key, value in state.items() if not str(key).startswith("_")}
    settings = {key: value for key, value in settings.items() if value is not None}
    with suppress(AttributeError, KeyError, TypeError):
        settings["num_processes"] = state["distributed_state"].state["num_processes"]
    if (folder / "config.json").is_file():
        settings["model_name_or_path"] = str(folder)
    with suppress(InputError, ValueError, KeyError, TypeError):
        adapter = json.loads(read_text(folder / "adapter_config.json", MAX_BYTES))
        settings |= {option: adapter[key] for key, option in _ADAPTER.items()} | {"use_peft": True}
    return settings


def _plain(value: Any, depth: int = 0) -> Any:
    """An enum's member is made from its value. Other objects hold no setting."""
    if depth > 5:
        return None
    if isinstance(value, _Inert):
        arguments = getattr(value, "arguments", ())
        return arguments[-1] if arguments and isinstance(arguments[-1], str) else None
    if isinstance(value, dict):
        return {str(key): _plain(item, depth + 1) for key, item in list(value.items())[:100]}
    return [_plain(item, depth + 1) for item in value[:100]] if isinstance(value, list | tuple) else value
