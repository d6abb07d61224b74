"""Models by name, path or Hub id."""

import os
from difflib import get_close_matches
from pathlib import Path

from vrambench.catalog import hub, registry
from vrambench.catalog.model_config import shape_from_config
from vrambench.errors import InputError, MissingRequirementError, VrambenchError
from vrambench.files.schema import parse_json
from vrambench.files.text import read_text
from vrambench.spec import ModelShape

Resolved = tuple[ModelShape, tuple[str, ...]]


def resolve_model(name: str) -> Resolved:
    """The shape that a name or path stands for, and sentences on what was assumed to get there.

    In order: a file or folder here, a bundled model of that name, the Hub, a bundled model that it is
    a tuned copy of.
    """
    return _resolve(name.strip(), follow_adapter=True)


def _resolve(name: str, *, follow_adapter: bool) -> Resolved:
    if not name:
        raise InputError("the model's name is empty; give a Hub id, a folder or a config.json.")
    if config := local_file(name, "config.json") or _existing_file(name):
        return shape_from_config(_read_json(config), name, str(config)), ()
    if follow_adapter and (adapter := local_file(name, "adapter_config.json")):
        return _adapter_base(adapter)
    if name in registry.entries():
        return registry.bundled_shape(name), ()
    if known := registry.same_model(name):
        return registry.bundled_shape(known), (f"The model {name} is taken as {known}.",)
    hub_id = _hub_id(name)
    reason = "it is not bundled, and no config.json lies there"
    refusal: type[VrambenchError] = InputError
    if hub_id is not None:
        try:
            document, origin = hub.hub_config(hub_id)
        except hub.HubError as error:
            reason = f"it is not bundled, and {error}"
        except MissingRequirementError as error:
            reason, refusal = f"it is not bundled, and {str(error).rstrip('.')}", MissingRequirementError
        else:
            shape = shape_from_config(document, hub_id, f"the config.json of {hub_id}")
            return shape, (f"The shape of {hub_id} is read from {origin}.",)
    if parent := registry.parent_model(name):
        return registry.bundled_shape(parent), (f"The model {name} is taken to have the shape of {parent}.",)
    if copy := registry.quantized_copy(name):
        return copy[1], (f"By its name, {name} is taken as {copy[0]} with every layer quantised.",)
    if copy := registry.unquantized_copy(name):
        return copy[1], (f"By its name, {name} is taken as {copy[0]} in 16 bits.",)
    raise refusal(
        f"unknown model {name!r:.200}: {reason}.{_near(name)} "
        "Give --model with its Hub id, its folder or its config.json."
    )


def local_file(name: str, file_name: str) -> Path | None:
    """A file in the model folder `name`, which may be verl's checkpoint or a folder of the Hub's cache."""
    for inner in ("", "huggingface", "actor/huggingface"):
        if path := _existing_file(f"{name}/{inner}/{file_name}"):
            return path
    return hub.snapshot_file(Path(os.path.expanduser(name)), file_name)  # noqa: PTH111


def _existing_file(name: str) -> Path | None:
    # Unlike pathlib's, these two do not raise on a name that no file could have.
    path = os.path.expanduser(name)  # noqa: PTH111
    return Path(path) if os.path.isfile(path) else None  # noqa: PTH113


def _read_json(path: Path) -> object:
    return parse_json(read_text(path, hub.CONFIG_MAX_BYTES, stored=True), str(path))


def _adapter_base(path: Path) -> Resolved:
    document = _read_json(path)
    base = document.get("base_model_name_or_path") if isinstance(document, dict) else None
    if not isinstance(base, str):
        raise InputError(f"{path} does not name its base model; give that with --model.")
    shape, notes = _resolve(base, follow_adapter=False)
    return shape, (f"{path.parent} holds an adapter; the model is its base, {base}.", *notes)


def _hub_id(name: str) -> str | None:
    cached = [part for part in name.split("/") if part.startswith("models--")]
    if cached:
        name = cached[-1].removeprefix("models--").replace("--", "/")
    name = name.removeprefix("https://huggingface.co/").removeprefix("hf://").rstrip("/")
    return name if hub.is_hub_id(name) and not name.endswith(".json") and not Path(name).is_dir() else None


def _near(name: str) -> str:
    """Compared without the owner, which a path does not have."""
    ids = {hub_id.partition("/")[2].lower(): hub_id for hub_id in registry.entries()}
    near = get_close_matches(registry.folder_name(name).lower()[:200], ids, n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(ids[key] for key in near)}?" if near else ""
