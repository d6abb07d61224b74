"""What the sampler needs of a vendor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from vrambench.errors import MissingRequirementError

MIB = 2**20

Source = Literal["nvml", "amdsmi", "sysfs", "host"]


class DeviceError(MissingRequirementError):
    """A vendor's error, as ours: the driver is absent, or a device no longer answers."""


@dataclass(frozen=True, slots=True)
class Gpu:
    """One device. In a rehearsal the host stands in its place, with the source `host`."""

    uuid: str
    name: str
    index: int
    capacity_mib: int  # 0 where the driver does not tell: under MIG, and for memory shared with the host
    source: Source
    reserved_mib: int | None = None  # by the driver, and counted as used
    mig: bool = False
    node: int = 0


class Driver(Protocol):
    """One way to read devices. Every method raises `DeviceError` and nothing else."""

    def gpus(self) -> list[Gpu]:
        """Every device, in the order of the indices that jobs use."""

    def versions(self) -> dict[str, str]:
        """The driver's versions, by name."""

    def reader(self, gpu: Gpu) -> Callable[[], int]:
        """A quick function that gives the bytes in use, those that the driver reserves included."""

    def processes(self, gpu: Gpu) -> dict[int, int | None]:
        """Bytes by process id, as far as the driver tells."""


def whole_mib(size_bytes: int) -> int:
    """Rounded up, so that rounding never brings a peak within the margin."""
    return -(-size_bytes // MIB)
