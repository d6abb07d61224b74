"""From a request to the job that runs, what it needs on disk, and what its launcher is told."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from vrambench.catalog.versions import installed_version
from vrambench.errors import InputError
from vrambench.frameworks.launching.launcher import AS_A_COMMAND, LaunchContext, launcher_of
from vrambench.frameworks.launching.random_model import model_folder, write_model
from vrambench.frameworks.marks import MARKS_VARIABLE, RUN_VARIABLE
from vrambench.measure.layout import MARKS, WORK
from vrambench.measure.machine import Machine, usable_cpus
from vrambench.measure.prompts import HUB_SOURCES, Prompts, write_prompts
from vrambench.measure.request import SYNTHETIC, Request
from vrambench.spec import Job, Lengths, Profile, Versions


def is_random(request: Request) -> bool:
    """Whether the model is made up from its shape."""
    return request.random_weights or (request.device == "cpu" and not request.keep_model)


def writes_weights(request: Request, job: Job) -> bool:
    """Whether random weights go to disk before the run."""
    return is_random(request) and request.device == "gpu" and launcher_of(job.framework).needs_checkpoint(job)


def data_of(request: Request, job: Job) -> str | None:
    """The prompts that are prepared: those asked for; else, for real weights on a GPU, those of the user's
    own command (None) or of the job's workload; else synthetic ones."""
    if is_random(request) and request.data not in (None, SYNTHETIC):
        raise InputError(
            f"--data {request.data} needs a real model's tokenizer. "
            "Leave out --random-weights, and with --device cpu give --model."
        )
    if request.data or is_random(request) or request.device == "cpu":
        return request.data or SYNTHETIC
    if request.command:
        return None
    workload, forced = job.lengths.workload, job.lengths.forced_response
    return workload if workload in HUB_SOURCES and not forced else SYNTHETIC


def job_to_run(request: Request, machine: Machine | None) -> Job | None:
    """The request's job with the device, versions, steps and lengths that it will really have."""
    if (job := request.job) is None:
        return None
    launcher = launcher_of(job.framework)
    device = machine.device(job.device, any_size=request.any_gpu) if machine else job.device
    if request.device == "cpu":
        job = launcher.rehearsal(job, device, keep_model=request.keep_model)
    elif job.trainer is None or not job.rollout.colocated:
        raise InputError(
            "only a job that trains and generates on the same GPUs can be launched for you. "
            f"Measure any other as a command: {AS_A_COMMAND}"
        )
    planned = job.versions
    now: dict[str, Any] = {name: installed_version(name) or version for name, version in planned.items()}
    others = planned.others and tuple((name, now.pop(name, version)) for name, version in planned.others)
    return replace(
        job,
        device=device,
        versions=Versions(**now, others=others),
        schedule=replace(job.schedule, steps=request.steps),
        lengths=_lengths_with(data_of(request, job), job.lengths),
    )


def _lengths_with(data: str | None, lengths: Lengths) -> Lengths:
    if data == SYNTHETIC:
        prompt, response = lengths.max_prompt, lengths.forced_response or lengths.max_response
        return Lengths(prompt, response, None, Profile(prompt, response, prompt, 0), response)
    if data is None or data == lengths.workload:
        return lengths
    return replace(lengths, workload=data if data in HUB_SOURCES else None, profile=None)


def prompts_of(request: Request, job: Job) -> Prompts | None:
    """The prompts to prepare; None where the job brings its own."""
    data = data_of(request, job)
    if data is None or job.trainer is None:
        return None
    tokenizer = None if is_random(request) else job.model.name
    rows, columns = job.trainer.batch_size * request.steps, launcher_of(job.framework).prompt_columns
    return Prompts(data, rows, job.lengths.max_prompt, tokenizer, columns)


def prepare(request: Request, job: Job, note: Callable[[str], object]) -> None:
    """Put the model and the prompts into the cache, unless they are there."""
    if is_random(request):
        write_model(job.model, note, weights=writes_weights(request, job))
    if prompts := prompts_of(request, job):
        write_prompts(prompts, note)


def marking_variables(run_id: str, folder: Path) -> dict[str, str]:
    """What a process needs to mark its stages."""
    return {RUN_VARIABLE: run_id, MARKS_VARIABLE: str(folder / MARKS)}


def launch_context(
    request: Request, job: Job, machine: Machine | None, run_id: str, folder: Path, scratch: Path, port: int
) -> LaunchContext:
    """What a launcher is told of an attempt on this machine."""
    prompts = prompts_of(request, job)
    return LaunchContext(
        job=job,
        command=request.command,
        unknown=request.unknown,
        seed=request.seed,
        model=model_folder(job.model, weights=writes_weights(request, job)) if is_random(request) else None,
        prompts=prompts.path if prompts else None,
        marking=marking_variables(run_id, folder),
        work=folder / WORK,
        scratch=scratch,
        port=port,
        cpus=usable_cpus(),
        here=True,
        drivers=machine.drivers if machine else None,
        variables=os.environ | request.variables,
    )
