"""Reading a user's job in order to run it here, and the request that runs what was read."""

import os
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vrambench.catalog import study
from vrambench.catalog.versions import installed_version, resolve_versions
from vrambench.config.hydra_syntax import format_value
from vrambench.errors import InputError
from vrambench.frameworks.launch import launch_of
from vrambench.frameworks.overrides import inputs_of
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.frameworks.trl import launch_config, launch_shape
from vrambench.measure.gpus.base import DeviceError, Gpu
from vrambench.measure.gpus.visible import find_driver, visible_gpus
from vrambench.measure.launch import is_random
from vrambench.measure.request import SYNTHETIC, Request
from vrambench.measure.secrets import hide, secret_values
from vrambench.spec import Reading, Versions

DEFAULT_LEVEL = "c2"
# A measurement sets these itself, or they only label it, so a script may leave them to the shell.
_NOT_NEEDED = ("experiment_name", "project_name", "default_local_dir", "default_hdfs_dir", "trainer.logger")
_TRL_NOTE = (
    "TRL's trainer is run with the job's settings, on prepared prompts and an arbitrary reward. "
    "For a script's own data and rewards, measure it as a command, after --."
)
_OF_DATA = ("data.train_files", "data.val_files")


def read_for_measuring(asked: JobRequest, *, local: bool) -> tuple[Reading, str]:
    """The job and a short name for it. Without a file it is a level of the study, on the installed libraries
    and, if `local`, on the visible GPUs; where there are none, on the study's."""
    for package in ("verl", "trl", "vllm"):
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
    if (asked.framework or "").strip().lower() == "trl":
        return read_job(_level_on_trl(asked)), f"trl-{level}"
    versions, notes = resolve_versions("verl", Versions(verl=asked.verl_version, vllm=asked.vllm_version))
    reading = read_job(replace(asked, verl_version=versions.verl, vllm_version=versions.vllm))
    return replace(reading, assumed=reading.assumed | notes), level


def _gpus_here(asked: JobRequest) -> list[Gpu]:
    with suppress(DeviceError):  # said later, by whatever needs them
        return visible_gpus(find_driver().gpus(), {**os.environ, **asked.env})
    return []


def _level_on_trl(asked: JobRequest) -> JobRequest:
    """A level's batches, adapters and reservation as TRL's options, with the user's overrides after them."""
    level = read_job(replace(asked, framework=None, overrides=(), trl_version=None)).job
    as_trl = level.changed({"framework": "trl", "versions": Versions(), "trainer.strategy": "ddp"})
    options = tuple(
        f"{key}={format_value(value)}"
        for key, value in (launch_config(as_trl) | launch_shape(as_trl)).items()
    )
    workload = asked.workload or study.DEFAULT_WORKLOAD
    return replace(asked, config=None, workload=workload, overrides=options + asked.overrides)


def request_for(reading: Reading, output: Path, **settings: Any) -> Request:
    """The request that runs a job as it was read: a verl job through the user's own entry point, arguments,
    data and exported variables. `settings` are further fields of `Request`."""
    job, inputs, launch = reading.job, inputs_of(reading), launch_of(reading)
    secrets = secret_values({**os.environ, **launch.environment}, launch.command)
    notes = {"assumptions": list(reading.assumed.values()), "unmodelled": list(reading.unmodelled)}
    if job.framework == "trl":
        notes["assumptions"].append(_TRL_NOTE)
    provenance = {name: [hide(line, secrets) for line in lines] for name, lines in notes.items()}
    request = Request(output, job, **settings | {"provenance": provenance | settings.get("provenance", {})})
    if request.device == "cpu":
        return request
    exported = {name: value for name, value in launch.environment.items() if os.environ.get(name) != value}
    request = replace(request, variables=exported | request.variables, refusals=reading.refusals)
    if job.framework == "trl":
        return request
    own_data = any(word.lstrip("+").startswith(_OF_DATA[0]) for word in launch.arguments)
    if not (request.data or is_random(request)) and (inputs.workload or not own_data):
        request = replace(request, data=inputs.workload.name if inputs.workload else SYNTHETIC)
    replaced = _NOT_NEEDED + (_OF_DATA if request.data or is_random(request) else ())
    unknown = [line for line in launch.unknown if not any(f"{key} depends on" in line for key in replaced)]
    return replace(request, command=(sys.executable, *launch.command), unknown=tuple(unknown))
