"""From what a user typed to requests: one for each combination, each with a folder of its own."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from vrambench.catalog import study
from vrambench.catalog.devices import parse_memory_mib
from vrambench.catalog.versions import installed_version
from vrambench.errors import InputError
from vrambench.files.text import read_text
from vrambench.frameworks.inputs import JobRequest
from vrambench.frameworks.launching.launcher import STUDY_FRAMEWORK, launcher_of
from vrambench.frameworks.launching.user_command import launch_of
from vrambench.frameworks.overrides import inputs_of
from vrambench.frameworks.request import read_job
from vrambench.measure.gpus.base import DeviceError, Gpu
from vrambench.measure.gpus.visible import find_driver, visible_gpus
from vrambench.measure.launch import is_random
from vrambench.measure.request import SYNTHETIC, Request
from vrambench.measure.secrets import hide, secret_values
from vrambench.memory.behaviour import FRAMEWORKS
from vrambench.spec import DEFAULT_MARGIN_MIB, Reading

DEFAULT_OUTPUT = Path("runs")
DEFAULT_LEVEL = "c2"


@dataclass(frozen=True, slots=True)
class RunGrid:
    """A job, or else a plain command, and the axes to vary. An empty axis is left at its default."""

    job: JobRequest
    command: tuple[str, ...] | None = None
    configs: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    workloads: tuple[str, ...] = ()
    gpus: tuple[int, ...] = ()
    seeds: tuple[int, ...] = ()
    output: Path | None = None
    here: bool = True  # whether the runs are for this machine's GPUs


def requests_of(grid: RunGrid, **settings: Any) -> list[Request]:
    """The requests, seeds innermost. `settings` are fields of `Request` that all share."""
    unseeded = _job_requests(grid, settings) if grid.command is None else _plain_requests(grid, settings)
    requests = [
        request if seed is None else replace(request, seed=seed, output=request.output / f"seed-{seed}")
        for request, seed in product(unseeded, grid.seeds or (None,))
    ]
    return list({(request.output, request.id): request for request in requests}.values())


def _job_requests(grid: RunGrid, settings: dict[str, Any]) -> Iterator[Request]:
    asked = replace(grid.job, env={**os.environ, **grid.job.env})
    if asked.source == "-":  # standard input can be read only once
        asked = replace(asked, text=read_text("-"))
    on_cpu = settings.get("device") == "cpu"
    axes = (grid.models or (None,), grid.workloads or (None,), grid.configs or (None,), grid.gpus or (None,))
    for model, workload, config, gpus in product(*axes):
        synthetic = (workload or "").lower() == SYNTHETIC
        one = replace(asked, model=model, workload=None if synthetic else workload, config=config, gpus=gpus)
        reading, label = read_for_measuring(one, local=grid.here and not on_cpu)
        job = reading.job
        own: dict[str, Any] = {
            "keep_model": on_cpu and bool(model),
            "any_gpu": not (one.gpu or one.gpu_memory),
        }
        if synthetic:
            own["data"] = settings.get("data") or SYNTHETIC
        parts = (Path(job.model.name).name, workload or job.lengths.workload, f"{job.gpus}gpu")
        name = (
            folder_name("rehearsal", label, model and parts[0], workload, gpus)
            if on_cpu
            else folder_name(label, *parts)
        )
        request = request_for(reading, (grid.output or DEFAULT_OUTPUT) / name, **settings | own)
        yield replace(request, variables={**grid.job.env, **request.variables})


def _plain_requests(grid: RunGrid, settings: dict[str, Any]) -> Iterator[Request]:
    asked = grid.job
    if not grid.command:
        raise InputError("no command follows --. Write it like: vrambench measure -- python train.py")
    of_jobs = {
        str(asked.source): asked.source,
        "".join(asked.overrides[:1]): asked.overrides,
        "--config": grid.configs,
        "--model": grid.models,
        "--workload": grid.workloads,
        "--gpu": asked.gpu or asked.gpu_memory,
        "--framework": asked.framework,
        "--data": settings.get("data"),
        "--random-weights": settings.get("random_weights"),
    }
    for name in filter(of_jobs.get, of_jobs):
        raise InputError(f"{name} describes a job, and the command after -- is run as it is. Give only one.")
    script = next((word for word in grid.command if word.endswith((".py", ".sh"))), grid.command[0])
    output = grid.output or DEFAULT_OUTPUT / folder_name(Path(script).stem)
    margin = DEFAULT_MARGIN_MIB if asked.margin is None else parse_memory_mib(str(asked.margin), gib_below=0)
    for gpus in grid.gpus or (None,):
        own = output / f"{gpus}gpu" if len(grid.gpus) > 1 else output
        yield Request(
            own, None, grid.command, gpus=gpus, margin_mib=margin, variables=dict(asked.env), **settings
        )


def folder_name(*parts: object) -> str:
    """Some words as a name that any file system takes."""
    words = "-".join(map(str, filter(None, parts))).lower()
    return re.sub(r"[^a-z0-9._]+", "-", words).strip("-.")[:100] or "run"


def read_for_measuring(asked: JobRequest, *, local: bool) -> tuple[Reading, str]:
    """The job and a short name for it. Without a file it is a level of the study, on the installed libraries
    and, if `local`, on the visible GPUs; where there are none, on the study's."""
    for package, named in asked.versions.items():
        _require_installed(package, named, package)
    gpus = _gpus_here(asked) if local else []
    if not (asked.gpu or asked.gpu_memory):
        smallest = min(gpus, key=lambda gpu: gpu.capacity_mib, default=None)
        asked = replace(asked, gpu=study.DEFAULT_GPU)
        asked = replace(asked, gpu=smallest.name, gpu_memory=smallest.capacity_mib) if smallest else asked
    if asked.source is not None:
        reading = read_job(replace(asked, runs_here=True))
        _require_installed(reading.job.framework, asked.framework_version, "framework")
        return reading, Path(asked.source).stem
    level = asked.config or DEFAULT_LEVEL
    asked = replace(asked, config=level, gpus=asked.gpus or len(gpus) or None)
    framework = (asked.framework or STUDY_FRAMEWORK).strip().lower()
    _require_installed(framework, asked.framework_version, "framework")
    label = level if framework == STUDY_FRAMEWORK else f"{framework}-{level}"
    return launcher_of(framework).read_level(asked), label


def _require_installed(package: str, named: str | None, flag: str) -> None:
    if named and (installed := installed_version(package)) and named != installed:
        raise InputError(f"a run uses the installed {package}, {installed}. Leave out --{flag}-version.")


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
