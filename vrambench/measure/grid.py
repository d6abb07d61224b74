"""From what a user typed to requests: one for each combination, each with a folder of its own."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from vrambench.catalog.devices import parse_memory_mib
from vrambench.errors import InputError
from vrambench.files.text import read_text
from vrambench.frameworks.inputs import JobRequest
from vrambench.measure.request import SYNTHETIC, Request
from vrambench.spec import DEFAULT_MARGIN_MIB

DEFAULT_OUTPUT = Path("runs")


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
    from vrambench.measure.jobs import read_for_measuring, request_for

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
