"""One GPU."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Speed(NamedTuple):
    """A card's peak rates, each in one direction. They are no part of a job: `catalog.devices.speed_of`."""

    tflops: float  # dense bf16
    memory_gb_s: float
    link_gb_s: float  # to the node's other GPUs; 0: they are reached over PCIe
    host_gb_s: float
    recalled: bool = False  # not checked against a source


@dataclass(frozen=True, slots=True)
class Device:
    """`capacity_mib` is what nvidia-smi shows. `usable_mib` is torch's total, which vLLM budgets
    against; the driver keeps the difference, and NVML counts it as used."""

    name: str
    capacity_mib: int
    usable_mib: int
    vendor: Literal["nvidia", "amd", "cpu"] = "nvidia"
