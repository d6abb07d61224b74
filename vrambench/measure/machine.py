"""The devices that a request will run on here."""

import os
from dataclasses import dataclass

import psutil

from vrambench.catalog.devices import resolve_device
from vrambench.errors import InputError
from vrambench.measure.gpus.base import MIB, Gpu
from vrambench.measure.gpus.visible import find_driver, visible_gpus
from vrambench.measure.request import Request
from vrambench.spec import Device

# Cards of one name differ a little with the driver, and by a sixteenth with ECC.
_CAPACITY_TOLERANCE = 0.07


@dataclass(frozen=True, slots=True)
class Machine:
    """This node's share of a run."""

    gpus: tuple[Gpu, ...]
    drivers: dict[str, str]

    def device(self, planned: Device, *, any_size: bool) -> Device:
        """The real device in the place of a planned one, which as a rule must be of much the same size."""
        gpu = min(self.gpus, key=lambda gpu: gpu.capacity_mib)
        if gpu.source == "host":
            return Device(gpu.name, gpu.capacity_mib, gpu.capacity_mib, "cpu")
        off_mib = abs(gpu.capacity_mib - planned.capacity_mib)
        if not any_size and off_mib > _CAPACITY_TOLERANCE * planned.capacity_mib:
            raise InputError(
                f"the job is for {planned.name} ({planned.capacity_mib:,} MiB), and the GPU here is "
                f"{gpu.name} ({gpu.capacity_mib:,} MiB). Run it on that GPU, or leave out --gpu."
            )
        if not off_mib:
            return planned
        return resolve_device(gpu.name, gpu.capacity_mib)[0]


def host_machine() -> Machine:
    """The host's memory in the place of a GPU's."""
    return Machine((Gpu("host", "CPU", 0, psutil.virtual_memory().total // MIB, "host"),), {})


def find_machine(request: Request) -> Machine:
    """The first of the visible GPUs, as many as the request needs on one node."""
    if request.device == "cpu":
        return host_machine()
    driver, job = find_driver(), request.job
    count = job.gpus // job.nodes if job else request.gpus
    return Machine(
        tuple(visible_gpus(driver.gpus(), os.environ | request.variables, count)), driver.versions()
    )
