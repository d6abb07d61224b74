"""Reading a user's job in order to run it here, and the request that runs what was read."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vrambench.catalog import study
from vrambench.catalog.versions import installed_version
from vrambench.errors import InputError
from vrambench.frameworks.launch import launch_of
from vrambench.frameworks.launching.launcher import STUDY_FRAMEWORK, launcher_of
from vrambench.frameworks.overrides import inputs_of
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.measure.gpus.base import DeviceError, Gpu
from vrambench.measure.gpus.visible import find_driver, visible_gpus
from vrambench.measure.launch import is_random
from vrambench.measure.request import SYNTHETIC, Request
from vrambench.measure.secrets import hide, secret_values
from vrambench.memory.behaviour import FRAMEWORKS
from vrambench.spec import Reading

DEFAULT_LEVEL = "c2"


def read_for_measuring(asked: JobRequest, *, local: bool) -> tuple[Reading, str]:
    """The job and a short name for it. Without a file it is a level of the study, on the installed libraries
    and, if `local`, on the visible GPUs; where there are none, on the study's."""
    for package in (name.removesuffix("_version") for name in vars(asked) if name.endswith("_version")):
        named, installed = getattr(asked, f"{package}_version"), installed_version(package)
        if named and installed and named != installed:
            raise InputError(
                f"a run uses the installed {package}, {installed}. Leave out --{package}-version."
            )
    gpus = _gpus_here(asked) if local else []
    if not (asked.gpu or asked.gpu_memory):
        smallest = min(gpus, key=lambda gpu: gpu.capacity_mib, default=None)
        asked = replace(asked, gpu=study.DEFAULT_GPU)
        asked = replace(asked, gpu=smallest.name, gpu_memory=smallest.capacity_mib) if smallest else asked
    if asked.source is not None:
        return read_job(asked), Path(asked.source).stem
    level = asked.config or DEFAULT_LEVEL
    asked = replace(asked, config=level, gpus=asked.gpus or len(gpus) or None)
    framework = (asked.framework or STUDY_FRAMEWORK).strip().lower()
    label = level if framework == STUDY_FRAMEWORK else f"{framework}-{level}"
    return launcher_of(framework).read_level(asked), label


def _gpus_here(asked: JobRequest) -> list[Gpu]:
    with suppress(DeviceError):  # said later, by whatever needs them
        return visible_gpus(find_driver().gpus(), {**os.environ, **asked.env})
    return []


def request_for(reading: Reading, output: Path, **settings: Any) -> Request:
    """The request that runs a job as it was read: where its launcher can, through the user's own entry point,
    arguments and data. `settings` are further fields of `Request`."""
    job, launcher, own = reading.job, launcher_of(reading.job.framework), launch_of(reading)
    secrets = secret_values({**os.environ, **own.environment}, own.command)

    def hidden(lines: Iterable[str]) -> list[str]:
        return [hide(line, secrets) for line in lines]

    notes = {"assumptions": hidden(reading.assumed.values()), "unmodelled": hidden(reading.unmodelled)}
    if not launcher.runs_own_command:
        notes["assumptions"].append(
            f"{FRAMEWORKS[job.framework].title}'s trainer is run with the job's settings, "
            "on prepared prompts and an arbitrary reward. "
            "For a script's own data and rewards, measure it as a command, after --."
        )
    job = job.changed({name: tuple(hidden(job.at(name))) for name in ("unmodelled", "uncounted_savings")})
    request = Request(output, job, **settings | {"provenance": notes | settings.get("provenance", {})})
    if request.device == "cpu":
        return request
    exported = {name: value for name, value in own.environment.items() if os.environ.get(name) != value}
    request = replace(request, variables=exported | request.variables, refusals=reading.refusals)
    if not launcher.runs_own_command:
        return request
    inputs = inputs_of(reading)
    if inputs.source.stored:  # its command is made from its fields
        request = replace(request, provenance=request.provenance | {"rebuilt": True})
    of_data, workload = launcher.data_options, inputs.workload
    own_data = not of_data or any(word.lstrip("+").startswith(of_data[0]) for word in own.arguments)
    if not (request.data or is_random(request)) and (workload or not own_data):
        request = replace(request, data=workload.name if workload else SYNTHETIC)
    replaced = launcher.replaced_options + (of_data if request.data or is_random(request) else ())
    unknown = [line for line in own.unknown if not any(f"{key} depends on" in line for key in replaced)]
    return replace(request, command=(sys.executable, *own.command), unknown=tuple(unknown))
