"""The machine and software of a run."""

import platform
from collections.abc import Mapping

import psutil

from vrambench._version import __version__
from vrambench.catalog.versions import installed_version
from vrambench.measure.gpus.base import MIB
from vrambench.measure.record import Environment
from vrambench.measure.variables import stored_variables

_LIBRARIES = (
    "accelerate amdsmi deepspeed flash-attn flashinfer-python liger-kernel nvidia-ml-py nvidia-nccl-cu12 "
    "nvidia-nccl-cu13 peft ray torch transformers triton trl verl vllm"
)


def describe_environment(variables: Mapping[str, str], drivers: dict[str, str]) -> Environment:
    """This machine, with those of the job's variables that bear on memory."""
    libraries = {name: version for name in _LIBRARIES.split() if (version := installed_version(name))}
    return Environment(
        hostname=platform.node(),
        platform=f"{platform.system()} {platform.release()} {platform.machine()}",
        python=platform.python_version(),
        cpus=psutil.cpu_count() or 1,
        host_memory_mib=psutil.virtual_memory().total // MIB,
        drivers=drivers,
        libraries={"vrambench": __version__, **libraries},
        variables=stored_variables(variables),
    )
