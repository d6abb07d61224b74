"""From a request to the job that runs, what it needs on disk, and its command."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from vrambench.catalog.versions import installed_version
from vrambench.errors import InputError, MissingRequirementError
from vrambench.measure.commands import Ingredients, Launch, Places, trl_launch, verl_launch
from vrambench.measure.machine import Machine
from vrambench.measure.prompts import Prompts, write_prompts
from vrambench.measure.random_model import model_folder, needs_checkpoint, write_model
from vrambench.measure.rehearsal import rehearsal_job
from vrambench.measure.request import SYNTHETIC, Request
from vrambench.measure.sources import HUB_SOURCES
from vrambench.spec import Job, Lengths, Profile, Versions


def missing_requirements(request: Request) -> list[str]:
    """Sentences on what keeps a request from starting on any node. `preflight` also checks this one."""
    from vrambench.measure.preflight import preflight  # which plans the launch with this module

    return [str(it) for it in preflight(request, sbatch={}).problems if it.stops and it.check != "slurm"]


def check_requirements(request: Request) -> None:
    """Refuse a request that cannot start on any node."""
    if missing := missing_requirements(request):
        raise MissingRequirementError("\n".join(missing))


def is_random(request: Request) -> bool:
    """Whether the model is made up from its shape."""
    return request.random_weights or (request.device == "cpu" and not request.keep_model)


def writes_weights(request: Request, job: Job) -> bool:
    """Whether random weights go to disk before the run."""
    return is_random(request) and request.device == "gpu" and needs_checkpoint(job)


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
    device = machine.device(job.device, any_size=request.any_gpu) if machine else job.device
    if request.device == "cpu":
        job = rehearsal_job(job, device, keep_model=request.keep_model)
    elif job.trainer is None or not job.rollout.colocated:
        raise InputError(
            "only a job that trains and generates on the same GPUs can be launched for you. "
            "Measure any other as a command: vrambench measure -- COMMAND"
        )
    versions = {
        name: planned and (installed_version(name) or planned)
        for name, planned in (
            ("verl", job.versions.verl),
            ("trl", job.versions.trl),
            ("vllm", job.versions.vllm),
        )
    }
    return replace(
        job,
        device=device,
        versions=Versions(**versions),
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
    return Prompts(data, job.trainer.batch_size * request.steps, job.lengths.max_prompt, tokenizer)


def prepare(request: Request, job: Job, note: Callable[[str], object]) -> None:
    """Put the model and the prompts into the cache, unless they are there."""
    if is_random(request):
        write_model(job.model, note, weights=writes_weights(request, job))
    if prompts := prompts_of(request, job):
        write_prompts(prompts, note)


def plan_launch(request: Request, job: Job | None, places: Places) -> Launch:
    """The exact command. Nothing is written, so this also serves a dry run."""
    if job is None:
        return Launch(request.command)
    prompts, random = prompts_of(request, job), is_random(request)
    ingredients = Ingredients(
        model=model_folder(job.model, weights=writes_weights(request, job)) if random else None,
        prompts=prompts.path if prompts else None,
        seed=request.seed,
        steps=request.steps,
    )
    if job.framework == "trl":
        launch = trl_launch(job, ingredients, places)
    else:
        launch = verl_launch(job, request.command, ingredients, places)
    data = Path(prompts.data).name if prompts else None
    return replace(launch, data=data, random_weights=random)
