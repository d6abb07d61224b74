"""What a user wants to vary, and the jobs that this makes of their own scripts."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from vrambench.config.documents import MAX_BYTES
from vrambench.errors import InputError
from vrambench.files.text import read_text
from vrambench.frameworks.launching.user_command import launch_of
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.measure.jobs import request_for
from vrambench.spec import Versions
from vrambench.study.design import Measuring, NamedJob
from vrambench.study.exports import without_private_variables
from vrambench.study.matrix import short_names, slug


@dataclass(frozen=True, slots=True)
class Axes:
    """What the user wants to vary. An empty axis is left at its default, or as the script has it."""

    scripts: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    models: tuple[str, ...] = ()
    workloads: tuple[str, ...] = ()
    levels: tuple[str, ...] = ()
    gpus: tuple[int, ...] = ()
    gpu: str | None = None
    versions: Versions = field(default_factory=Versions)


def script_jobs(axes: Axes, measuring: Measuring, notes: list[str]) -> Iterator[NamedJob]:
    """Each script, read as `measure` reads it, for every model, workload and GPU count. Adds to `notes`."""
    if axes.levels:
        raise InputError("--config names the RLVRAMBench launcher's settings; give either that or scripts.")
    names = {script: slug(Path(script).stem)[:40] or "job" for script in axes.scripts}
    if len(set(names.values())) < len(names):
        names = {script: f"{name}-{number}" for number, (script, name) in enumerate(names.items(), 1)}
    models = short_names(list(axes.models))
    texts = {script: read_text(script, MAX_BYTES) for script in names}
    base = JobRequest(
        overrides=axes.overrides,
        env={**os.environ, **axes.variables},
        gpu=axes.gpu,
        verl_version=axes.versions.verl,
        trl_version=axes.versions.trl,
        vllm_version=axes.versions.vllm,
    )
    for script, model, workload, gpus in product(
        names, axes.models or (None,), axes.workloads or (None,), axes.gpus or (None,)
    ):
        text = texts[script]
        reading = read_job(replace(base, source=script, text=text, model=model, workload=workload, gpus=gpus))
        notes += (f"Not modelled: {option}" for option in reading.unmodelled)
        notes += (why for key, why in reading.assumed.items() if key.startswith(("refused.", "versions.")))
        parts = (names[script], model and models[model], workload and reading.job.lengths.workload)
        request = request_for(reading, Path(), data=measuring.data, random_weights=measuring.random_weights)
        if unknown := "".join(f"\n  {line}" for line in request.unknown):
            raise InputError(f"a design needs the whole command, and some of it is unknown:{unknown}")
        exports = {  # what the script sets, without what it only inherits from this shell
            name: value
            for name, value in launch_of(reading).environment.items()
            if os.environ.get(name) != value or re.search(rf"\b{re.escape(name)}=", text)
        }
        name, arm = "-".join(filter(None, parts)), f"{gpus}gpu" if axes.gpus[1:] else None
        data = None if measuring.data else request.data
        named = NamedJob(name, reading.job, arm, request.command[1:], exports, data)
        yield without_private_variables(named, notes)
