"""GPUs by name, by memory size, or as found in this machine."""

import re
from dataclasses import replace

from vrambench.catalog.local_gpus import visible_cards
from vrambench.errors import InputError, MissingRequirementError, suggest
from vrambench.spec import Device

Resolved = tuple[Device, tuple[str, ...]]

# Totals as nvidia-smi and torch print them in public logs. Torch's varies a little between machines:
# the A100-40GB has the figure of the RLVRAMBench study, the others the lowest seen with default ECC.
DEVICES = {
    device.name: device
    for device in (
        Device("A100-40GB", 40960, 40468),
        Device("A100-80GB", 81920, 81039),
        Device("H100-80GB", 81559, 81080),
        Device("H200", 143771, 143053),
        Device("H20", 97871, 97285),
        Device("B200", 183359, 182630),
        Device("L40S", 46068, 45589),
        Device("L4", 23034, 22563),
        Device("A10G", 23028, 22587),
        Device("RTX 3090", 24576, 24146),
        Device("RTX 4090", 24564, 24078),
        Device("RTX 5090", 32607, 32123),
        Device("RTX A6000", 49140, 48676),
        Device("MI250X", 65520, 65520, "amd"),
        Device("MI300X", 196592, 196592, "amd"),
    )
}

# Each product's versions, smallest first: the gigabytes on the box, and the card above with that memory.
_PRODUCTS = {
    "A100": {40: "A100-40GB", 80: "A100-80GB"},
    "A800": {40: "A100-40GB", 80: "A100-80GB"},
    "H100": {80: "H100-80GB"},
    "H800": {80: "H100-80GB"},
    "H200": {141: "H200"},
    "H20": {96: "H20", 141: "H200"},
    "GH200": {96: "H20", 144: "H200"},
    "B200": {180: "B200", 192: "B200"},
    "L40S": {48: "L40S"},
    "L40": {48: "L40S"},
    "L20": {48: "L40S"},
    "A40": {48: "L40S"},
    "L4": {24: "L4"},
    "A10G": {24: "A10G"},
    "A10": {24: "A10G"},
    "RTX 3090": {24: "RTX 3090"},
    "RTX 4090": {24: "RTX 4090"},
    "RTX 5090": {32: "RTX 5090"},
    "RTX A5000": {24: "RTX 4090"},
    "RTX A6000": {48: "RTX A6000"},
    "RTX 6000 Ada": {48: "RTX A6000"},
    "RTX PRO 6000": {96: "H20"},
    "MI210": {64: "MI250X"},
    "MI250": {64: "MI250X", 128: "MI250X"},
    "MI250X": {64: "MI250X", 128: "MI250X"},
    "MI300X": {192: "MI300X"},
}
# Cards for which only nvidia-smi's total is at hand.
_TOTALS_MIB = {"H100 NVL": 95830, "A30": 24576, "T4": 15360, "V100": 16384}
_USUAL_GB = {"A800": 80}
_SIZE = re.compile(r"(?<![a-z0-9.])(\d{1,3}) ?g(?:i?b)?(?![a-z0-9])")
_FILLER = re.compile(
    r"nvidia|geforce|tesla|amd|instinct|rtx|generation|blackwell|server|workstation|edition|tensor ?core"
    r"|gpu|sxm\d?|pci-?e|hbm\de?|oam|[^a-z0-9]"
)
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
        near = (
            suggest(_SIZE.sub("", name.lower()), [*_PRODUCTS, *_TOTALS_MIB])
            or f" Known: {', '.join(DEVICES)}."
        )
        raise InputError(f"unknown GPU {name!r:.80}.{near} For any other card, give --gpu-memory, like 32GB.")
    if memory_mib is None and named_gb is not None:
        memory_mib = named_gb * 1024
    if product in _TOTALS_MIB:
        total_mib = _TOTALS_MIB[product]
        rounded_up = memory_mib is None or 0 <= memory_mib - total_mib <= 1024  # as on the box
        return _sized(product, total_mib if rounded_up else memory_mib or total_mib)
    return _usual_version(product) if memory_mib is None else _version(product, memory_mib)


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
    products = {_key(product): product for product in (*_PRODUCTS, *_TOTALS_MIB)}
    text = name.lower().replace("_", "-")
    if _key(text) in products:
        return products[_key(text)], None
    if size := _SIZE.search(text) or re.search(r"(?:[- ]|(?<=00))([1-9]\d\d?)(?:gb?)?$", text):
        return products.get(_key(text[: size.start()] + text[size.end() :])), int(size[1]) or None
    return None, None


def _usual_version(product: str) -> Resolved:
    versions = _PRODUCTS[product]
    gb = _USUAL_GB.get(product, min(versions))
    device, notes = _version(product, gb * 1024)
    for other, card in versions.items():
        if card != versions[gb]:
            notes += (f"{product} is taken as the {gb} GB version; the other is --gpu {product}-{other}GB.",)
    return device, notes


def _version(product: str, memory_mib: int) -> Resolved:
    versions = _PRODUCTS[product]
    for gb, card in versions.items():
        known = DEVICES[card]
        if memory_mib not in (gb * 1024, known.capacity_mib):
            continue
        if card.partition("-")[0] == product:
            die = "An MI250X is two devices of 64 GB; the forecast and the GPU count are per device."
            return known, (die,) if gb * 1024 > 1.5 * known.capacity_mib else ()
        name = f"{product}-{gb}GB" if len(set(versions.values())) > 1 else product
        note = f"{name} is taken to have the memory of the {card}, {known.capacity_mib:,} MiB."
        return replace(known, name=name), (note,)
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
