"""The GPUs of this machine that a job started here would see."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from vrambench.errors import MissingRequirementError

UNIFIED = "{name} shares its memory with the host, and NVML does not report how much of it is in use."
DRM = Path("/sys/class/drm")
# A processor's built-in graphics also appear under DRM, with a small carve-out of host memory.
_SMALLEST_AMD_CARD_MIB = 4097


class Card(NamedTuple):
    """A GPU as its driver describes it. `reserved_mib` is `None` where the driver does not say."""

    name: str
    capacity_mib: int
    reserved_mib: int | None
    vendor: Literal["nvidia", "amd"]
    uuid: str = ""


def visible_cards() -> list[Card]:
    """The NVIDIA cards, else the AMD cards, that the `*_VISIBLE_DEVICES` variables leave in view."""
    if cards := _nvidia_cards():
        cards = _select(cards, os.environ.get("CUDA_VISIBLE_DEVICES"))
        if cards and not any(card.capacity_mib for card in cards):
            raise MissingRequirementError(
                f"{UNIFIED.format(name=cards[0].name)} Give --gpus, and with --gpu-memory the memory that "
                "is left beside the job's host memory."
            )
        return [card for card in cards if card.capacity_mib]
    # HIP counts within what the ROCm runtime shows it.
    cards = _select(_amd_cards(), os.environ.get("ROCR_VISIBLE_DEVICES"))
    return _select(cards, os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES")))


def _select(cards: Sequence[Card], listed: str | None) -> list[Card]:
    """As in CUDA, the list ends at its first entry that names no card."""
    if listed is None:
        return list(cards)
    chosen: list[Card] = []
    for entry in (part.strip() for part in listed.split(",")):
        if entry.isdecimal():
            found = cards[int(entry) : int(entry) + 1]
        else:
            found = [card for card in cards if entry and card.uuid.startswith(entry)]
        if len(found) != 1:
            break
        chosen += found
    return chosen


def _nvidia_cards() -> list[Card]:
    try:
        import pynvml
    except ImportError:
        return []
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [_nvidia_card(pynvml, handle) for handle in handles]
    except pynvml.NVMLError:
        return []
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _nvidia_card(nvml: Any, handle: Any) -> Card:
    try:
        reserved_mib = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2).reserved >> 20
    except nvml.NVMLError:  # Drivers before 510 have only the first version of the call.
        reserved_mib = None
    capacity_mib = total_bytes(handle) >> 20
    name, uuid = nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetUUID(handle)
    return Card(name, capacity_mib, reserved_mib, "nvidia", uuid)


def total_bytes(handle: Any) -> int:
    """An NVML device's memory; 0 for one that has none of its own, such as GB10 and Jetson."""
    import pynvml

    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except pynvml.NVMLError_NotSupported:
        return 0


def _amd_cards() -> list[Card]:
    folders = {total.parent.resolve() for total in DRM.glob("card*/device/mem_info_vram_total")}
    cards = []
    for folder in sorted(folders):  # PCI order, which is ROCm's
        total = _attribute(folder, "mem_info_vram_total")
        if total.isdecimal() and int(total) >> 20 >= _SMALLEST_AMD_CARD_MIB:
            name, uuid = _attribute(folder, "product_name"), _attribute(folder, "unique_id")
            cards.append(Card(name or "AMD GPU", int(total) >> 20, 0, "amd", f"GPU-{uuid}"))
    return cards


def _attribute(folder: Path, name: str) -> str:
    try:
        return (folder / name).read_text(errors="replace").strip()
    except OSError:
        return ""
