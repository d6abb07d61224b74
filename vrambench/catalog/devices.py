"""GPUs by name."""

from vrambench.errors import InputError, suggest
from vrambench.spec import Device

DEVICES = {
    device.name: device
    for device in (Device("A100-40GB", 40960, 40468), Device("MI250X", 65520, 65520, "amd"))
}
_ALIASES = {"NVIDIA A100-SXM4-40GB": "A100-40GB", "AMD Instinct MI250X": "MI250X"}


def resolve_device(name: str | None, memory_mib: int | None = None) -> tuple[Device, tuple[str, ...]]:
    """The GPU that a name stands for, and sentences on what was assumed to get there."""
    known = _ALIASES.get(name or "", name or "")
    if known not in DEVICES:
        raise InputError(f"unknown GPU {name!r}.{suggest(known, DEVICES)}")
    return DEVICES[known], ()
