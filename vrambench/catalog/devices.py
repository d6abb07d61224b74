"""GPUs by name, by memory size, or as found in this machine."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from vrambench.catalog.local_gpus import visible_cards
from vrambench.errors import InputError, MissingRequirementError, suggest
from vrambench.spec import Device
from vrambench.spec.device import Speed

Resolved = tuple[Device, tuple[str, ...]]


class _Gpu(NamedTuple):
    """An entry of devices.json: one version of a product."""

    name: str
    gb: Sequence[int] = ()  # on the box; none for a card of which only nvidia-smi's total is at hand
    capacity_mib: int = 0
    usable_mib: int = 0
    vendor: Literal["nvidia", "amd"] = "nvidia"
    memory_of: str | None = None  # the card whose totals stand in for its own
    speed: Sequence[float] = ()
    recalled: bool = False


_GPUS = [_Gpu(**gpu) for gpu in json.loads(Path(__file__).with_suffix(".json").read_bytes())["gpus"]]
DEVICES = {
    gpu.name: Device(gpu.name, gpu.capacity_mib, gpu.usable_mib, gpu.vendor)
    for gpu in _GPUS
    if gpu.usable_mib
}
NAMES = tuple(gpu.name for gpu in _GPUS)  # every card that --gpu takes
_SPEEDS = {gpu.name: Speed._make((*gpu.speed, gpu.recalled)) for gpu in _GPUS if gpu.speed}
_PRODUCTS: dict[str, list[_Gpu]] = {}
for _gpu in _GPUS:
    _PRODUCTS.setdefault(_gpu.name.partition("-")[0], []).append(_gpu)
_SIZE = re.compile(r"(?<![a-z0-9.])(\d{1,3}) ?g(?:i?b)?(?![a-z0-9])")
_FILLER = re.compile(
    r"nvidia|geforce|tesla|amd|instinct|rtx|generation|blackwell|server|workstation|edition|tensor ?core"
    r"|gpu|sxm\d?|hbm\de?|oam|[^a-z0-9]"
)
_PCIE = re.compile(r"pci-?e")
_AMD = re.compile(r"amd|radeon|instinct|gfx\d|(?<![a-wyz])mi[-_ ]?\d\d", re.IGNORECASE)  # 8xMI355X too
_MEMORY = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(?:i?b?))?", re.IGNORECASE | re.ASCII)
_MIB_PER_UNIT = {"k": 2**-10, "m": 1, "g": 2**10, "t": 2**20}
_CAPACITY_RANGE_MIB = range(1024, 2**22)


def parse_memory_mib(text: str, *, gib_below: float = 1024) -> int:
    """MiB from `80GB`, `24GiB`, `81559MiB` or a bare number, which is GiB below `gib_below` and else MiB.

    GB means GiB, as it does on the box of a GPU or a memory module.
    """
    found = _MEMORY.fullmatch(re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", text.strip()))
    if found is None or len(found[1]) > 15:
        raise InputError(f"{text!r:.60} is not a memory size; write it like 80GB, 24GiB or 81559MiB.")
    number = float(found[1])
    unit = found[2] or ("g" if number < gib_below else "m")
    return round(number * _MIB_PER_UNIT[unit.lower()])


def local_gpu_count() -> int:
    """How many GPUs a job started here would see; 0 if there is none."""
    return len(visible_cards())


def resolve_device(name: str | None, memory_mib: int | None = None) -> Resolved:
    """The GPU that a name stands for, and sentences on what was assumed to get there.

    `memory_mib` picks among a product's versions, or sets the capacity. With neither, it is the local card.
    """
    if memory_mib is not None and memory_mib not in _CAPACITY_RANGE_MIB:
        raise InputError(f"no GPU has {memory_mib:,} MiB of memory; write the size like 80GB or 81559MiB.")
    if name is None:
        return (
            _local_device() if memory_mib is None else _sized(f"{memory_mib / 1024:.4g} GiB GPU", memory_mib)
        )
    product, named_gb = _parse_name(name)
    if product is None:
        if memory_mib is not None:
            return _sized(name.strip() or "GPU", memory_mib)
        near = suggest(_SIZE.sub("", name.lower()), _PRODUCTS) or f" Known: {', '.join(DEVICES)}."
        raise InputError(f"unknown GPU {name!r:.80}.{near} For any other card, give --gpu-memory, like 32GB.")
    if memory_mib is None and named_gb is not None:
        memory_mib = named_gb * 1024
    usual, *others = _PRODUCTS[product]
    if not usual.gb:
        rounded_up = memory_mib is None or 0 <= memory_mib - usual.capacity_mib <= 1024  # as on the box
        return _sized(product, usual.capacity_mib if rounded_up else memory_mib or usual.capacity_mib)
    if memory_mib is not None:
        return _version(product, memory_mib)
    device, notes = _version(product, usual.gb[0] * 1024)
    taken = f"{product} is taken as the {usual.gb[0]} GB version"
    return device, (*notes, *(f"{taken}; the other is --gpu {product}-{gpu.gb[0]}GB." for gpu in others))


@lru_cache(maxsize=256)
def speed_of(device: Device) -> Speed | None:
    """The rates of the card that a device is named for; None if it is known by its memory alone."""
    if device.name not in _SPEEDS and device.capacity_mib in _CAPACITY_RANGE_MIB:
        device = resolve_device(device.name, device.capacity_mib)[0]  # as a driver spells it
    return _SPEEDS.get(device.name)


def shows_total(device: Device, total_mib: int) -> bool:
    """Whether torch may print this total for the card. One far from it is another version's, or a slice's."""
    return 0.95 * device.capacity_mib < total_mib <= device.capacity_mib


def device_with_total(usable_mib: int) -> Device:
    """The known card for which torch prints about this total, or else a card made to measure."""
    nearest = min(DEVICES.values(), key=lambda device: abs(device.usable_mib - usable_mib))
    if abs(nearest.usable_mib - usable_mib) <= usable_mib / 150:
        return nearest
    return Device(f"{usable_mib / 1024:.4g} GiB GPU", usable_mib + _reserved_mib(usable_mib), usable_mib)


def _reserved_mib(capacity_mib: int) -> int:
    """The drivers of the known cards keep 430 to 490 MiB up to 48 GB, and 480 to 880 beyond."""
    return 480 if capacity_mib <= 49152 else 720


def _key(name: str) -> str:
    return _FILLER.sub("", name.lower())


def _parse_name(name: str) -> tuple[str | None, int | None]:
    """The product in a name such as `NVIDIA A100-SXM4-40GB`, and the gigabytes that it states."""
    products = {_key(product): product for product in _PRODUCTS}
    text = name.lower().replace("_", "-")

    def product(text: str) -> str | None:
        """A PCIe board is the usual product, unless it has an entry of its own."""
        plain = _key(_PCIE.sub("", text))
        return products.get(plain + "pcie" * bool(_PCIE.search(text))) or products.get(plain)

    if found := product(text):
        return found, None
    if size := _SIZE.search(text) or re.search(r"(?:[- ]|(?<=00))([1-9]\d\d?)(?:gb?)?$", text):
        return product(text[: size.start()] + text[size.end() :]), int(size[1]) or None
    return None, None


def _version(product: str, memory_mib: int) -> Resolved:
    for gpu in _PRODUCTS[product]:
        known = DEVICES[gpu.memory_of or gpu.name]
        if memory_mib != known.capacity_mib and memory_mib / 1024 not in gpu.gb:
            continue
        if gpu.memory_of:
            note = f"{gpu.name} is taken to have the memory of the {known.name}, {known.capacity_mib:,} MiB."
            return replace(known, name=gpu.name), (note,)
        die = f"An {product} is two devices of {gpu.gb[0]} GB; the forecast and the GPU count are per device."
        return known, (die,) if memory_mib > 1.5 * known.capacity_mib else ()
    return _sized(f"{product}-{memory_mib / 1024:.4g}GB", memory_mib)


def _sized(name: str, capacity_mib: int) -> Resolved:
    if _AMD.search(name):
        return Device(name, capacity_mib, capacity_mib, "amd"), ()
    reserved_mib = _reserved_mib(capacity_mib)
    note = f"{name}: {capacity_mib:,} MiB as nvidia-smi shows it, of which the driver keeps {reserved_mib}."
    return Device(name, capacity_mib, capacity_mib - reserved_mib), (note,)


def _local_device() -> Resolved:
    cards = visible_cards()
    if not cards:
        raise MissingRequirementError(
            "no GPU was named and none is visible on this machine. "
            "Give --gpu, like --gpu H100, or --gpu-memory, like --gpu-memory 24GB."
        )
    card = min(cards, key=lambda card: card.capacity_mib)
    which = "this machine's" if len({card.capacity_mib for card in cards}) == 1 else "this machine's smallest"
    note = f"The GPU is {which}: {card.name}, {card.capacity_mib:,} MiB. Name another with --gpu."
    device, _ = resolve_device(card.name, card.capacity_mib)
    if device.name not in DEVICES:
        device = replace(device, name=card.name)
    usable_mib = device.usable_mib if card.reserved_mib is None else card.capacity_mib - card.reserved_mib
    return Device(device.name, card.capacity_mib, min(usable_mib, card.capacity_mib), card.vendor), (note,)
