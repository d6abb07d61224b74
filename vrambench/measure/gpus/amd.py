"""AMD devices, through amdsmi or the kernel's own files."""

from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from vrambench.measure.gpus.base import MIB, DeviceError, Gpu


class AmdSmi:
    """A `Driver` for ROCm 6.4 and later, which tell a device's HIP index."""

    def __init__(self) -> None:
        try:
            with redirect_stdout(None):  # it prints its complaints, which would spoil --json
                import amdsmi
        except Exception as error:  # it binds ROCm's library as it is imported, and fails in many ways
            raise DeviceError(f"amdsmi cannot be loaded: {error}") from None
        self._library = amdsmi
        self._call("init")
        try:
            self._handles = {self._describe(handle): handle for handle in self._call("get_processor_handles")}
        except (AttributeError, KeyError, TypeError, ValueError) as error:  # such as "N/A" for a number
            raise DeviceError(f"amdsmi does not describe its devices: {error!r}") from None

    def _call(self, name: str, *arguments: Any) -> Any:
        try:
            return getattr(self._library, f"amdsmi_{name}")(*arguments)
        except (self._library.AmdSmiException, AttributeError) as error:
            raise DeviceError(" ".join(str(error).split())) from None

    def _describe(self, handle: Any) -> Gpu:
        names = self._call("get_gpu_enumeration_info", handle)
        name = self._call("get_gpu_asic_info", handle)["market_name"]
        total = self._call("get_gpu_memory_total", handle, self._library.AmdSmiMemoryType.VRAM)
        return Gpu(names["hip_uuid"], name, int(names["hip_id"]), total // MIB, "amdsmi")

    def _handle(self, gpu: Gpu) -> Any:
        for known, handle in self._handles.items():
            if (known.uuid, known.index) == (gpu.uuid, gpu.index):
                return handle
        raise DeviceError(f"{gpu.uuid} is no longer listed")

    def gpus(self) -> list[Gpu]:
        return sorted(self._handles, key=lambda gpu: gpu.index)

    def versions(self) -> dict[str, str]:
        with suppress(DeviceError, StopIteration):
            first = next(iter(self._handles.values()))
            return {"amdgpu": self._call("get_gpu_driver_info", first)["driver_version"]}
        return {}

    def reader(self, gpu: Gpu) -> Callable[[], int]:
        handle, vram = self._handle(gpu), self._library.AmdSmiMemoryType.VRAM
        return lambda: int(self._call("get_gpu_memory_usage", handle, vram))

    def processes(self, gpu: Gpu) -> dict[int, int | None]:
        with suppress(DeviceError):
            listed = self._call("get_gpu_process_list", self._handle(gpu))
            return {process["pid"]: process["memory_usage"]["vram_mem"] for process in listed}
        return {}


class Sysfs:
    """A `Driver` that reads `mem_info_vram_used`, as the study did. ROCm numbers its devices in the order
    of the kernel's compute topology, and not in that of the cards."""

    def __init__(self, root: Path = Path("/sys")) -> None:
        self._root = root
        self._gpus: list[Gpu] = []
        self._places: dict[str, tuple[Path, str]] = {}
        nodes = (root / "class/kfd/kfd/topology/nodes").glob("[0-9]*")
        for node in sorted(nodes, key=lambda node: int(node.name)):
            # A container or a scheduler hides the devices of other jobs by making their files unreadable.
            with suppress(DeviceError, KeyError):
                self._add(node)

    def _add(self, node: Path) -> None:
        properties = dict(line.split(" ", 1) for line in _read(node / "properties").splitlines())
        if properties["simd_count"] == "0":
            return
        card = self._root / f"class/drm/renderD{properties['drm_render_minor']}/device"
        kernel_id = _read(node / "gpu_id")
        uuid = f"GPU-{int(properties.get('unique_id', 0)) or int(kernel_id):016x}"
        name = "AMD GPU"
        with suppress(DeviceError):
            name = _read(card / "product_name") or name
        capacity_mib = int(_read(card / "mem_info_vram_total")) // MIB
        self._places[uuid] = (card, kernel_id)
        self._gpus.append(Gpu(uuid, name, len(self._gpus), capacity_mib, "sysfs"))

    def gpus(self) -> list[Gpu]:
        return self._gpus

    def versions(self) -> dict[str, str]:
        with suppress(DeviceError):
            return {"amdgpu": _read(self._root / "module/amdgpu/version")}
        return {}

    def reader(self, gpu: Gpu) -> Callable[[], int]:
        if gpu.uuid not in self._places:
            raise DeviceError(f"{gpu.uuid} is no longer listed")
        used = self._places[gpu.uuid][0] / "mem_info_vram_used"
        return lambda: int(_read(used))

    def processes(self, gpu: Gpu) -> dict[int, int | None]:
        found: dict[int, int | None] = {}
        for path in (self._root / "class/kfd/kfd/proc").glob(f"[0-9]*/vram_{self._places[gpu.uuid][1]}"):
            with suppress(DeviceError):
                if size_bytes := int(_read(path)):
                    found[int(path.parent.name)] = size_bytes
        return found


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError as error:
        raise DeviceError(f"{path}: {error.strerror}") from None
