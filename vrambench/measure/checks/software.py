"""Whether the installed libraries are all there, and work with each other and with the driver."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from vrambench.catalog.versions import installed_version, release_of
from vrambench.measure.checks.problem import Planned, Problem
from vrambench.measure.commands import uses_transfer_queue

_ATTENTION = "actor_rollout_ref.model.override_config.attn_implementation"
_GET_FLASH_ATTN = (
    "pip install flash-attn==2.8.3 --no-build-isolation --no-cache-dir (PyPI has no wheel, so this may "
    "compile it, which needs the nvcc of PyTorch's CUDA version)"
)
_IMPORT_S = 120
# Those whose version decides whether the others import and run.
_STACK = ("torch", "transformers", "vllm", "tensordict", "ray", "transferqueue", "accelerate", "peft")


def _reinstall(planned: Planned) -> str:
    also = " 'trl[vllm]'" if planned.job.framework == "trl" and planned.job.rollout.engine == "vllm" else ""
    return f"In vrambench's folder, run: pip install '.[{planned.job.framework}]'{also}"


def packages(planned: Planned) -> Iterator[Problem]:
    job, needed = planned.job, ["torch", "trl", "peft"]
    if job.framework == "verl":
        needed = ["torch", "verl", "ray"]
        if uses_transfer_queue(job, planned.launch.command):  # verl's base install leaves these out
            needed += ["transfer_queue", "cachetools", "fastapi", "uvicorn"]
    needed += ["vllm"] if job.rollout.engine == "vllm" else []
    if absent := [name for name in needed if find_spec(name) is None]:
        yield Problem(f"this run needs {', '.join(absent)}, not installed here.", _reinstall(planned))


def versions(planned: Planned) -> Iterator[Problem]:
    """What the libraries declare of each other. Working installations, verl's own images among them, often
    break these, so only a compiled vLLM beside another PyTorch stops the launch."""
    with_vllm = planned.job.rollout.engine == "vllm"
    for package in (planned.job.framework, *["vllm"] * with_vllm):
        for wanted in _requirements(package, "vllm" if with_vllm else ""):
            found = installed_version(wanted.name)
            if found and not wanted.specifier.contains(found, prereleases=True):
                own = installed_version(package) or ""
                pins = [release_of(pin.version)[:2] for pin in wanted.specifier if pin.operator == "=="]
                # A local version marks a build of one's own, whatever its metadata says.
                compiled = (package, wanted.name) == ("vllm", "torch") and "+" not in own and bool(pins)
                yield Problem(
                    f"{package} {own} asks for {wanted.name}{wanted.specifier}, and {found} is installed.",
                    _reinstall(planned),
                    stops=compiled and release_of(found)[:2] not in pins,
                )


def _requirements(package: str, extra: str) -> Iterator[Requirement]:
    with suppress(metadata.PackageNotFoundError):
        for line in metadata.requires(package) or ():
            with suppress(InvalidRequirement):
                wanted = Requirement(line)
                # An extra also pins what it does not need, so only its vLLM counts.
                marked = {"extra": extra if wanted.name == extra else ""}
                if wanted.name.lower() in _STACK and (not wanted.marker or wanted.marker.evaluate(marked)):
                    yield wanted


def torch_build() -> dict[str, str] | None:
    """The `cuda` or `hip` version that PyTorch was built for, read without importing it."""
    with suppress(OSError):
        if (torch := find_spec("torch")) and torch.origin:
            source = Path(torch.origin).with_name("version.py").read_text(encoding="utf-8")
            return dict(re.findall(r"^(cuda|hip)\b[^=]*= *['\"]([\d.]+)", source, re.MULTILINE))
    return None


def driver(planned: Planned) -> Iterator[Problem]:
    if not planned.on_gpus or (build := torch_build()) is None:
        return
    amd, machine = planned.job.device.vendor == "amd", planned.machine
    if not build or (machine and ("hip" in build) != amd):
        yield Problem(
            f"PyTorch {installed_version('torch')} was built without {'ROCm' if amd else 'CUDA'}.",
            "Install the build for these GPUs, as pytorch.org/get-started says.",
        )
    drivers = machine.drivers if machine else {}
    if (
        "cuda" in build.keys() & drivers.keys()
        and release_of(drivers["cuda"])[0] < release_of(build["cuda"])[0]
    ):
        yield Problem(
            f"PyTorch was built for CUDA {build['cuda']}, and the driver runs up to CUDA {drivers['cuda']}.",
            "Upgrade the driver, or install the builds of PyTorch and vLLM for its CUDA.",
        )
    level = drivers.get("compute_capability")
    if level and release_of(level) < (8,) and planned.job.rollout.engine == "vllm":
        bf16 = planned.job.rollout.dtype == "bf16"
        yield Problem(
            f"vLLM's bfloat16 and flash-attn need compute capability 8.0, and these GPUs have {level}.",
            "Use Ampere or later, or float16 with sdpa attention.",
            stops=bf16,
        )


def compiler(planned: Planned) -> Iterator[Problem]:
    """Triton builds its launchers with a C compiler as the job runs (`triton/runtime/build.py`)."""
    job, variables = planned.job, planned.variables
    if planned.sbatch is not None or not planned.on_gpus:
        return
    sure = job.framework == "verl" or job.rollout.engine == "vllm"
    names = variables.get("CC", "").split()[:1] or ["gcc", "clang"]
    if not any(shutil.which(name, path=variables.get("PATH")) for name in names):
        yield Problem("Triton needs a C compiler, and none is on the PATH.", "Install gcc, or set CC.", sure)
    folders = [sysconfig.get_path("include"), *variables.get("CPATH", "").split(os.pathsep)]
    folders += variables.get("C_INCLUDE_PATH", "").split(os.pathsep)
    if not any(Path(folder, "Python.h").is_file() for folder in folders):
        package = f"python{sysconfig.get_python_version()}-dev"
        yield Problem("Triton needs Python.h, which is not installed.", f"Install {package}.", sure)


@cache
def flash_attn_fault() -> str | None:
    """It is imported for real, because a build for another PyTorch installs and then fails to load."""
    if find_spec("flash_attn") is None:
        return "is not installed"
    command = [sys.executable, "-P", "-c", "import flash_attn"]
    with suppress(subprocess.TimeoutExpired):
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_IMPORT_S, check=False)
        if done.returncode:
            said = "".join(done.stderr.strip().splitlines()[-1:])[:300] or f"status {done.returncode}"
            return f"does not import ({said}); uninstall it first"
    return None


def flash_attn(planned: Planned) -> Iterator[Problem]:
    job, trainer = planned.job, planned.job.trainer
    if job.framework != "verl" or trainer is None:
        return
    release = release_of(job.versions.verl)
    asked = planned.option(_ATTENTION) or ("flash_attention_2" if trainer.flash_attention else None)
    unpads = (0, 8) <= release < (0, 9, 1) and not uses_transfer_queue(job, planned.launch.command)
    without: list[str] = []
    if trainer.critic:  # `load_valuehead_model` in `utils/model.py`
        why = "verl loads a critic with flash-attn, whatever attn_implementation says"
    elif unpads:  # `utils/attention_utils.py` has a fallback from 0.9.1
        why = f"verl {job.versions.verl} strips padding with flash-attn, whatever is set"
    elif asked == "flash_attention_2" or (trainer.remove_padding and release < (0, 8)):
        why = "verl trains with flash-attn by default"
        without = [f"++{_ATTENTION}=sdpa", "actor_rollout_ref.model.use_remove_padding=False"]
    else:
        return
    if fault := flash_attn_fault():
        fix = f"Get it with: {_GET_FLASH_ATTN}."
        if without and trainer.sequence_parallel == 1:  # Ulysses works only through flash-attn
            fix += f" Or run without it, which takes more memory, by adding: {' '.join(without)}"
        # transformers 5 fetches a prebuilt one from the Hub if `kernels` is installed.
        fetched = release >= (0, 9) and not unpads and not find_spec("flash_attn") and find_spec("kernels")
        yield Problem(f"{why}, and it {fault}.", fix, stops=not fetched)
