"""The configuration file that a verl command names with `--config-name`."""

from collections.abc import Sequence
from pathlib import Path

from vrambench.errors import InputError
from vrambench.frameworks.documents import load_mapping, nearby_file
from vrambench.frameworks.settings import Setting, Source, flatten
from vrambench.frameworks.shell import Launcher, Word

_STANDARD = ("ppo_trainer", "generation", "fully_async_ppo_trainer", "one_step_off_ppo_trainer")
_MAX_PARENTS = 5


def hydra_file_settings(
    arguments: Sequence[Word], source: Source, name: str
) -> tuple[list[Setting], list[str]]:
    """The file's settings, which lie under the overrides, and a sentence if it could not be read."""
    flags = Launcher("hydra", tuple(arguments))
    named = flags.option("--config-name", "-cn")
    if named is None or (stem := named.text.removesuffix(".yaml")) in _STANDARD:
        return [], []
    if "megatron" in stem:
        raise InputError(f"{name}, line {named.line}: {stem} trains with Megatron; only FSDP is modelled.")
    stated = flags.option("--config-path", "-cp", "--config-dir", "-cd")
    folder = (stated.text.lstrip("/") if stated.unknown else stated.text) if stated else "config"
    beside_entry = Path(source.entry.removesuffix(".py").replace(".", "/")).parent / folder
    for candidate in (folder, beside_entry, "config"):
        if not named.unknown and (path := nearby_file(str(Path(candidate, f"{stem}.yaml")), source.folder)):
            return _with_parents(path, _MAX_PARENTS), []
    return [], [
        f"--config-name {stem:.80}: the file is not here, so verl's defaults take the place of its own."
    ]


def _with_parents(path: Path, levels: int) -> list[Setting]:
    """A file's settings, over those of the first file beside it that its `defaults` list names."""
    document = load_mapping(path)
    listed = document.pop("defaults", None)
    names = [item for item in listed if isinstance(item, str)] if isinstance(listed, list) else []
    if any("megatron" in item for item in names):
        raise InputError(f"{path} trains with Megatron; only FSDP is modelled.")
    parents = (
        nearby_file(f"{path.parent / item}.yaml", path.parent) for item in names if item not in _STANDARD
    )
    parent = next(filter(None, parents), None) if levels else None
    return (_with_parents(parent, levels - 1) if parent else []) + flatten(document, str(path))
