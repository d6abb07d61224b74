"""The devices, CPUs, memory and software that a job gets here, within any container or allocation."""

import os
import platform
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import ceil
from pathlib import Path

import psutil

from vrambench._version import __version__
from vrambench.catalog.devices import resolve_device
from vrambench.catalog.versions import installed_version
from vrambench.errors import InputError
from vrambench.frameworks.launching.variables import RECORDED_LIBRARIES, STORED_VARIABLES
from vrambench.measure.gpus.base import MIB, Gpu
from vrambench.measure.gpus.visible import find_driver, visible_gpus
from vrambench.measure.record import Environment
from vrambench.measure.request import Request
from vrambench.spec import Device
from vrambench.spec.forecast import gib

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
                f"the job is for {planned.name} ({gib(planned.capacity_mib)} GiB), and the GPU here is "
                f"{gpu.name} ({gib(gpu.capacity_mib)} GiB). Run it on that GPU, or leave out --gpu."
            )
        if not off_mib:
            return planned
        return resolve_device(gpu.name, gpu.capacity_mib)[0]


def find_machine(request: Request) -> Machine:
    """The first of the visible GPUs, as many as the request needs on one node."""
    if request.device == "cpu":
        # The host's memory in the place of a GPU's.
        return Machine((Gpu("host", "CPU", 0, psutil.virtual_memory().total // MIB, "host"),), {})
    driver, job = find_driver(), request.job
    count = job.gpus // job.nodes if job else request.gpus
    gpus = visible_gpus(driver.gpus(), os.environ | request.variables, count)
    return Machine(tuple(gpus), driver.versions())


def _limits(controller: str, *names: str, root: Path) -> Iterator[list[int]]:
    """The numbers in some files of each control group around this process, of version 1 or 2. A container
    sees its own group at the top, where the walk upwards ends."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                folder = root / "sys/fs/cgroup" / (controllers and controller) / group
                with suppress(OSError, ValueError):  # absent, or "max"
                    numbers = [int(word) for name in names for word in (folder / name).read_text().split()]
                    if numbers and min(numbers) > 0:
                        yield numbers


def usable_cpus(root: Path = Path("/")) -> int:
    """The least of the process's affinity and its groups' quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    files = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    quotas = [numbers for names in files for numbers in _limits("cpu", *names, root=root)]
    return min([cores, *(ceil(quota / period) for quota, period in quotas)])


def usable_memory_mib(root: Path = Path("/")) -> int:
    """The least of the machine's memory and its groups' limits."""
    files = ("memory.max", "memory.limit_in_bytes")
    limits = [numbers[0] for name in files for numbers in _limits("memory", name, root=root)]
    return min([psutil.virtual_memory().total, *limits]) // MIB


def describe_environment(
    variables: Mapping[str, str], drivers: dict[str, str], libraries: Iterable[str] = ()
) -> Environment:
    """This machine, with the job's libraries and those of its variables that bear on memory."""
    found = {
        name: version for name in (*RECORDED_LIBRARIES, *libraries) if (version := installed_version(name))
    }
    return Environment(
        hostname=platform.node(),
        platform=f"{platform.system()} {platform.release()} {platform.machine()}",
        python=platform.python_version(),
        cpus=psutil.cpu_count() or 1,
        host_memory_mib=psutil.virtual_memory().total // MIB,
        drivers=drivers,
        libraries={"vrambench": __version__, **found},
        variables={name: variables[name] for name in sorted(STORED_VARIABLES & variables.keys())},
    )
