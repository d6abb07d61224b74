"""Which devices a job sees, and the variables that make it see exactly those."""

import re
from collections.abc import Mapping, Sequence

from vrambench.catalog.local_gpus import UNIFIED
from vrambench.errors import InputError
from vrambench.measure.gpus.base import DeviceError, Driver, Gpu, Source

_MIG = (
    "MIG is not supported: an instance's memory is not counted as a whole card's is. "
    "Name GPUs with MIG off in CUDA_VISIBLE_DEVICES."
)
_NO_GPU = (
    "no GPU was found ({why}). Install the NVIDIA driver, so that nvidia-smi works, or ROCm; in a container, "
    "pass the GPUs in. Without a GPU, --dry-run shows what would run and --device cpu rehearses it."
)


def open_driver(source: Source) -> Driver:
    """The driver behind a GPU's `source`."""
    if source == "nvml":
        from vrambench.measure.gpus.nvidia import Nvml

        return Nvml()
    from vrambench.measure.gpus.amd import AmdSmi, Sysfs

    return AmdSmi() if source == "amdsmi" else Sysfs()


def find_driver() -> Driver:
    """The first driver that has a device."""
    why = "the driver lists none"
    for source in ("nvml", "amdsmi", "sysfs"):
        try:
            driver = open_driver(source)
        except DeviceError as error:
            why = f"NVML: {error}" if source == "nvml" else why
            continue
        if driver.gpus():
            return driver
    raise DeviceError(_NO_GPU.format(why=why))


def visible_gpus(gpus: Sequence[Gpu], variables: Mapping[str, str], count: int | None = None) -> list[Gpu]:
    """The first `count` of the devices that the variables leave, in the job's order."""
    names = ["CUDA_VISIBLE_DEVICES"]
    if gpus[0].source != "nvml":
        # ROCm's runtime chooses first, and HIP chooses among what is left.
        names = [
            "ROCR_VISIBLE_DEVICES",
            "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in variables else names[0],
        ]
    left, settings = list(gpus), []
    for name in filter(variables.__contains__, names):
        left = _select(left, variables[name])
        settings.append(f"{name}={variables[name]!r}")
    under = f" under {' and '.join(settings)}" if settings else ""
    if not left:
        raise DeviceError(f"no GPU is visible{under}; this machine has {len(gpus)}. Correct or unset it.")
    if count is not None and count > len(left):
        raise InputError(f"the run needs {count} GPUs here, and sees {len(left)}{under}. Lower --gpus.")
    if any(gpu.mig for gpu in left[:count]):
        raise DeviceError(_MIG)
    for gpu in left[:count]:
        if not gpu.capacity_mib:
            raise DeviceError(
                f"{UNIFIED.format(name=gpu.name)} It cannot be measured; the driver is in order. "
                "Use a GPU with memory of its own, named in CUDA_VISIBLE_DEVICES."
            )
    return left[:count]


def _select(gpus: list[Gpu], setting: str) -> list[Gpu]:
    """As CUDA reads it: the list ends at the first entry that names no device, and a repeat empties it."""
    chosen: list[Gpu] = []
    for entry in (part.strip() for part in setting.split(",")):
        if entry.startswith("MIG-"):
            raise DeviceError(_MIG)
        if number := re.match(r"\+?([0-9]{1,9})", entry):
            named = gpus[int(number[1]) :][:1]
        else:
            named = [gpu for gpu in gpus if len(entry) > 4 and gpu.uuid.lower().startswith(entry.lower())]
        if len(named) != 1:
            break
        if named[0] in chosen:
            return []
        chosen += named
    return chosen


def pinning_variables(gpus: Sequence[Gpu]) -> dict[str, str | None]:
    """What to set, and with None to unset, so that the job runs on the devices that are sampled.

    Indices, because trainers and engines parse them as numbers; in bus order, because that is NVML's.
    """
    indices = ",".join(str(gpu.index) for gpu in gpus)
    if gpus[0].source == "host":
        return {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": None}
    if gpus[0].source == "nvml":
        # Slurm sets AMD's variables on NVIDIA nodes too, and trainers refuse them beside CUDA's.
        amd = dict.fromkeys(("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"))
        return {"CUDA_VISIBLE_DEVICES": indices, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", **amd}
    return {"HIP_VISIBLE_DEVICES": indices, "CUDA_VISIBLE_DEVICES": None, "ROCR_VISIBLE_DEVICES": None}
