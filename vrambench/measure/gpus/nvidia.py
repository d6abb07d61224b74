"""NVIDIA devices, through NVML."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from vrambench.catalog.local_gpus import total_bytes
from vrambench.measure.gpus.base import MIB, DeviceError, Gpu


class Nvml:
    """A `Driver`. Beyond memory and identity, whatever an old driver lacks is left unknown."""

    def __init__(self) -> None:
        _call(pynvml.nvmlInit)
        self._handles: dict[str, Any] = {}
        self._gpus: list[Gpu] = []
        for index in range(_call(pynvml.nvmlDeviceGetCount)):
            try:
                self._add(index)
            except DeviceError as error:
                # CUDA skips such a device too, so later indices no longer name the same cards.
                raise DeviceError(f"GPU {index} does not answer ({error}); check nvidia-smi") from None

    def _add(self, index: int) -> None:
        handle = _call(pynvml.nvmlDeviceGetHandleByIndex, index)
        mode = _optional(pynvml.nvmlDeviceGetMigMode, handle)
        mig = bool(mode and mode[0])
        second = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
        gpu = Gpu(
            uuid=_call(pynvml.nvmlDeviceGetUUID, handle),
            name=_optional(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
            index=index,
            # The parent of MIG instances shows its memory only to a privileged user.
            capacity_mib=0 if mig else _call(total_bytes, handle) // MIB,
            source="nvml",
            reserved_mib=second.reserved // MIB if second else None,
            mig=mig,
        )
        self._handles[gpu.uuid] = handle
        self._gpus.append(gpu)

    def gpus(self) -> list[Gpu]:
        return self._gpus

    def versions(self) -> dict[str, str]:
        cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion)
        handles = self._handles.values()
        levels = filter(None, (_optional(pynvml.nvmlDeviceGetCudaComputeCapability, it) for it in handles))
        found = {
            "compute_capability": ".".join(map(str, max(levels, default=()))),
            "nvidia": _optional(pynvml.nvmlSystemGetDriverVersion),
            "cuda": cuda and f"{cuda // 1000}.{cuda % 1000 // 10}",
        }
        return {name: version for name, version in found.items() if version}

    def reader(self, gpu: Gpu) -> Callable[[], int]:
        if gpu.uuid not in self._handles:
            raise DeviceError(f"{gpu.uuid} is no longer listed")
        handle, memory_of = self._handles[gpu.uuid], pynvml.nvmlDeviceGetMemoryInfo

        def used_bytes() -> int:
            # This is `used` of NVML's first version, which the study read: it counts reserved memory.
            memory = _call(memory_of, handle)
            return int(memory.total - memory.free)

        return used_bytes

    def processes(self, gpu: Gpu) -> dict[int, int | None]:
        listings = (pynvml.nvmlDeviceGetGraphicsRunningProcesses, pynvml.nvmlDeviceGetComputeRunningProcesses)
        return {
            process.pid: process.usedGpuMemory
            for listing in listings
            for process in _optional(listing, self._handles[gpu.uuid]) or ()
        }


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        words = f"NVML error {error.value}"
        with suppress(pynvml.NVMLError):  # the binding asks the library for the text of an unknown code
            words = str(error)
        raise DeviceError(words) from None


def _optional(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):
        return None
