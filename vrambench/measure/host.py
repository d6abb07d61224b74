"""The CPUs and memory that a job started here may use, within any container or Slurm allocation."""

import os
from collections.abc import Iterator
from contextlib import suppress
from math import ceil
from pathlib import Path

import psutil

from vrambench.measure.gpus.base import MIB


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
    quotas = [
        *_limits("cpu", "cpu.max", root=root),
        *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us", root=root),
    ]
    return min([cores, *(ceil(quota / period) for quota, period in quotas)])


def usable_memory_mib(root: Path = Path("/")) -> int:
    """The least of the machine's memory and its groups' limits."""
    files = ("memory.max", "memory.limit_in_bytes")
    limits = [numbers[0] for name in files for numbers in _limits("memory", name, root=root)]
    return min([psutil.virtual_memory().total, *limits]) // MIB
