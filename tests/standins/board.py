"""The table of devices behind the NVML stand-in. Jobs under test import it to "allocate" memory."""

import mmap
import os
import subprocess
from pathlib import Path

MIB = 2**20
_FIELDS = {"total": 0, "used": 1, "reserved": 2, "lost": 3, "mig": 4, "pids": 5, "sizes": 9}
_HEAD, _DEVICE, _DEVICES = 2, 13, 8


def build_library(folder: Path) -> Path:
    """Compile the stand-in into a folder for `LD_LIBRARY_PATH`."""
    source = Path(__file__).with_name("nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


class Board:
    """By default, the one that `NVML_STANDIN_STATE` names."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or Path(os.environ["NVML_STANDIN_STATE"])
        with self.path.open("r+b") as stream:
            self._cells = memoryview(mmap.mmap(stream.fileno(), 0)).cast("Q")

    @classmethod
    def create(cls, path: Path, count: int = 2, total_mib: int = 40960, reserved_mib: int = 500) -> "Board":
        path.write_bytes(bytes(8 * (_HEAD + _DEVICES * _DEVICE)))
        board = cls(path)
        # UUIDs of its own, so that tests that run at once do not wait for each other's devices.
        board._cells[0], board._cells[1] = count, int.from_bytes(os.urandom(6))
        for device in range(count):
            board.set(device, "total", total_mib * MIB)
            board.set(device, "reserved", reserved_mib * MIB)
        return board

    def uuid(self, device: int) -> str:
        return f"GPU-{device}000cafe-0000-0000-0000-{self._cells[1]:012x}"

    def set(self, device: int, field: str, value: int, slot: int = 0) -> None:
        self._cells[_HEAD + device * _DEVICE + _FIELDS[field] + slot] = value

    def use(self, mib: int, device: int = 0) -> None:
        """Set the memory in use, beyond what the driver reserves."""
        self.set(device, "used", mib * MIB)

    def list_process(self, pid: int, mib: int | None, device: int = 0, slot: int = 0) -> None:
        """A size of None is one that the driver does not know."""
        self.set(device, "sizes", 2**64 - 1 if mib is None else mib * MIB, slot)
        self.set(device, "pids", pid, slot)
