"""Whether the installed libraries are all there, and work with each other and with the driver."""

import os
import re
import shutil
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from vrambench.catalog.versions import installed_version, release_of
from vrambench.frameworks.launching.launcher import Launch, LaunchContext, Problem
from vrambench.spec import Job

# Those whose version decides whether the others import and run.
_STACK = ("torch", "transformers", "vllm", "tensordict", "ray", "transferqueue", "accelerate", "peft")


def software_checks(
    context: LaunchContext, launch: Launch, needed: list[str], install: str, *, compiles: bool
) -> dict[str, Iterable[Problem]]:
    """`needed` are the framework's modules, and `install` is what pip takes to get them. `compiles`: it is
    sure to use Triton."""
    fix, with_vllm = (
        f"In vrambench's folder, run: pip install {install}",
        context.job.rollout.engine == "vllm",
    )
    return {
        "packages": _packages(["torch", *needed, *["vllm"] * with_vllm], fix),
        "versions": _versions(context.job.framework, with_vllm, fix),
        "driver": _driver(context.job, context.drivers) if launch.on_gpus else (),
        "compiler": _compiler(context.variables, compiles or with_vllm)
        if launch.on_gpus and context.here
        else (),
    }


def _packages(needed: list[str], fix: str) -> Iterator[Problem]:
    if absent := [name for name in needed if find_spec(name) is None]:
        yield Problem(f"this run needs {', '.join(absent)}, not installed here.", fix)


def _versions(framework: str, with_vllm: bool, fix: str) -> Iterator[Problem]:
    """What the libraries declare of each other. Working installations, verl's own images among them, often
    break these, so only a compiled vLLM beside another PyTorch stops the launch."""
    for package in (framework, *["vllm"] * with_vllm):
        for wanted in _requirements(package, "vllm" if with_vllm else ""):
            found = installed_version(wanted.name)
            if found and not wanted.specifier.contains(found, prereleases=True):
                own = installed_version(package) or ""
                pins = [release_of(pin.version)[:2] for pin in wanted.specifier if pin.operator == "=="]
                # A local version marks a build of one's own, whatever its metadata says.
                compiled = (package, wanted.name) == ("vllm", "torch") and "+" not in own and bool(pins)
                yield Problem(
                    f"{package} {own} asks for {wanted.name}{wanted.specifier}, and {found} is installed.",
                    fix,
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


def _driver(job: Job, drivers: dict[str, str] | None) -> Iterator[Problem]:
    if (build := torch_build()) is None:
        return
    amd = job.device.vendor == "amd"
    if not build or (drivers is not None and ("hip" in build) != amd):
        yield Problem(
            f"PyTorch {installed_version('torch')} was built without {'ROCm' if amd else 'CUDA'}.",
            "Install the build for these GPUs, as pytorch.org/get-started says.",
        )
    drivers = drivers or {}
    if (
        "cuda" in build.keys() & drivers.keys()
        and release_of(drivers["cuda"])[0] < release_of(build["cuda"])[0]
    ):
        yield Problem(
            f"PyTorch was built for CUDA {build['cuda']}, and the driver runs up to CUDA {drivers['cuda']}.",
            "Upgrade the driver, or install the builds of PyTorch and vLLM for its CUDA.",
        )
    level = drivers.get("compute_capability")
    if level and release_of(level) < (8,) and job.rollout.engine == "vllm":
        bf16 = job.rollout.dtype == "bf16"
        yield Problem(
            f"vLLM's bfloat16 and flash-attn need compute capability 8.0, and these GPUs have {level}.",
            "Use Ampere or later, or float16 with sdpa attention.",
            stops=bf16,
        )


def _compiler(variables: dict[str, str], sure: bool) -> Iterator[Problem]:
    """Triton builds its launchers with a C compiler as the job runs (`triton/runtime/build.py`)."""
    names = variables.get("CC", "").split()[:1] or ["gcc", "clang"]
    if not any(shutil.which(name, path=variables.get("PATH")) for name in names):
        yield Problem("Triton needs a C compiler, and none is on the PATH.", "Install gcc, or set CC.", sure)
    folders = [sysconfig.get_path("include"), *variables.get("CPATH", "").split(os.pathsep)]
    folders += variables.get("C_INCLUDE_PATH", "").split(os.pathsep)
    if not any(Path(folder, "Python.h").is_file() for folder in folders):
        package = f"python{sysconfig.get_python_version()}-dev"
        yield Problem("Triton needs Python.h, which is not installed.", f"Install {package}.", sure)
