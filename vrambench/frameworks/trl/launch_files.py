"""The accelerate and DeepSpeed files that a TRL job names."""

import re
from pathlib import Path
from typing import Any

from vrambench.config.documents import load_mapping
from vrambench.config.settings import Setting, flatten
from vrambench.files.locations import nearby_file

_ZERO = {f"zero{stage}": {"distributed_type": "DEEPSPEED", "zero_stage": stage} for stage in (1, 2, 3)}
_FSDP = {f"fsdp{version}": {"distributed_type": "FSDP", "fsdp_version": version} for version in (1, 2)}
_STRATEGIES: dict[str, dict[str, Any]] = {**_ZERO, **_FSDP, "multi_gpu": {"distributed_type": "MULTI_GPU"}}
# The files that TRL ships (`accelerate_configs`), which `--accelerate_config` takes by name.
PRESETS = {name: values | {"num_processes": 8} for name, values in _STRATEGIES.items()} | {
    "single_gpu": {"distributed_type": "NO", "num_processes": 1}
}


def launch_settings(
    name: str, setting: Setting, folder: Path, notes: list[str], unread: list[str]
) -> list[Setting]:
    """The settings of the file that the option `name` points to. A missing file is judged by its name."""
    text = str(setting.value).strip("'\"")
    if name == "accelerate_config" and text in PRESETS:
        return flatten(PRESETS[text], setting.place)
    if not setting.unknown and (path := nearby_file(text, folder)):
        return flatten(load_mapping(path), str(path))
    stem = text.rpartition("/")[2].lower()
    zero, fsdp = re.search(r"(?:zero|stage|(?<![a-z])z)[-_]?([123])", stem), re.search(r"fsdp[-_]?(2?)", stem)
    guess = f"zero{zero[1]}" if zero else f"fsdp{fsdp[1] or 1}" if fsdp else None
    if guess is None:
        unread.append(
            f"{setting.key}={text:.80}: the file is not here, so its strategy and offloads are ignored."
        )
        return []
    notes.append(f"{text:.80} is not here; by its name it is taken as {guess}, without offload.")
    if not re.fullmatch(r"(?:deepspeed_)?(?:zero[123]|fsdp[12])\.yaml", stem):  # as in TRL's examples
        unread.append(f"{setting.key}={text:.80}: the file is not here, so its other settings are ignored.")
    return flatten(_STRATEGIES[guess], setting.place)
