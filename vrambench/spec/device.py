"""One GPU."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Device:
    """`capacity_mib` is what nvidia-smi shows. `usable_mib` is torch's total, which vLLM budgets
    against; the driver keeps the difference, and NVML counts it as used."""

    name: str
    capacity_mib: int
    usable_mib: int
    vendor: Literal["nvidia", "amd", "cpu"] = "nvidia"
