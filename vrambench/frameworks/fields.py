"""The fields of a job by dotted path, and those that verl's and TRL's readers fill in the same way."""

import re
from dataclasses import fields, is_dataclass, replace
from typing import Any

from vrambench.catalog.models import resolve_model
from vrambench.catalog.workloads import Workload
from vrambench.config.options import Options
from vrambench.config.values import count, module_names
from vrambench.errors import InputError, MissingRequirementError, VrambenchError, first_few
from vrambench.spec import Job, ModelShape

Batching = tuple[int, int | None]  # a micro-batch, and the token budget that takes its place

_USUAL_NODE_GPUS = 8
_NOT_OPTIONS = ("lengths.workload", "lengths.profile")


def option_fields(job: Job) -> dict[str, Any]:
    """The fields that a framework's options decide, by dotted path."""
    found: dict[str, Any] = {"gpus": job.gpus, "nodes": job.nodes}
    for name in ("lengths", "rollout", "trainer", "schedule"):
        _collect(name, getattr(job, name), found)
    if job.residents:
        found["residents"] = len(job.residents)
        for index, each in enumerate(job.residents):
            _collect(f"residents.{index}", each, found)
    return found


def _collect(path: str, value: Any, found: dict[str, Any]) -> None:
    if path in _NOT_OPTIONS:
        return
    if is_dataclass(value) and not isinstance(value, ModelShape):
        found[path] = True
        for field in fields(value):
            _collect(f"{path}.{field.name}", getattr(value, field.name), found)
    else:
        found[path] = value


def _or_else(micro_batch: int | None, budget: int | None, inherited: Batching) -> Batching:
    return inherited if micro_batch is None and budget is None else (micro_batch or inherited[0], budget)


def explicit(job: Job) -> Job:
    """The same job, with a value in each field whose None stands for another's, and none that is idle."""
    trainer = job.trainer
    if trainer is None:
        return job
    update = (trainer.micro_batch, trainer.token_budget)
    logprob = _or_else(trainer.logprob_micro_batch, trainer.logprob_token_budget, update)
    reference = _or_else(trainer.reference_micro_batch, trainer.reference_token_budget, logprob)
    if critic := trainer.critic:
        update = (critic.micro_batch, critic.token_budget)
        forward = _or_else(critic.forward_micro_batch, critic.forward_token_budget, update)
        critic = replace(critic, forward_micro_batch=forward[0], forward_token_budget=forward[1])
    trainer = replace(
        trainer,
        mini_batch_size=trainer.mini_batch_size or trainer.batch_size,
        lora_targets=trainer.lora_targets if trainer.lora_rank else None,
        logprob_micro_batch=logprob[0],
        logprob_token_budget=logprob[1],
        reference_micro_batch=reference[0] if trainer.reference else None,
        reference_token_budget=reference[1] if trainer.reference else None,
        critic=critic,
    )
    return replace(job, trainer=trainer)


def model_at(options: Options, key: str, remedy: str = "") -> tuple[ModelShape, tuple[str, ...]]:
    """The model that an option names. A path may end in a known name though its folder is not known.

    `remedy` says how to name a model that `--model` does not.
    """
    setting = options.given[key]
    try:
        name = str(setting.value).strip("'\"") if setting.unknown else _model_name(options, key)
        if setting.unknown and not name.rpartition("/")[2].strip("."):
            raise InputError("no name is left")
        return resolve_model(name)
    except VrambenchError as error:
        if setting.unknown:
            raise options.error(
                key, f"depends on {setting.unknown}, or {remedy or 'give --model'}."
            ) from None
        if str(error).startswith(setting.place) or isinstance(error, MissingRequirementError):
            raise
        problem = str(error) + ("" if "--model" in str(error) else " Or name the model with --model.")
        if remedy:
            problem = re.sub(r"(?:Give|Or name the model with) --model.*", f"Otherwise {remedy}.", problem)
        raise type(error)(f"{setting.place}: {key}: {problem}") from None


def _model_name(options: Options, key: str) -> str:
    text = str(options.given[key].value)
    return options.get(key, str) if "${" in text else text.strip().strip("'\"")


def length_cap(options: Options, path: str, key: str, workload: Workload | None) -> int:
    """`lengths.max_prompt` or `lengths.max_response`: as given, else the workload's, else the default."""
    key = options.origin(key)
    if workload is None or options.has(key):
        return options.take(path, key, count)
    cap: int = getattr(workload, path.partition(".")[2])
    options.spelling[path] = key
    options.assumed[path] = f"{key}={cap}, the cap of the {workload.name} workload."
    return cap


def lora_targets(options: Options, key: str, model: ModelShape) -> tuple[str, ...] | None:
    """The adapted modules. Names that are no linear module of a layer are named as left out."""
    targets = options.take("trainer.lora_targets", key, module_names)
    if targets is None:
        return None
    names = tuple(target.rpartition(".")[2] for target in targets)
    plain = {name for name in names if name.isidentifier()} - {"lm_head", "embed_tokens"}
    linears = {name for name in plain if model.lora_parameters(1, (name,))}
    if not linears.intersection(names):
        options.leave_out(key, "these match no module by name, so every linear module is counted.")
        return None
    if others := [name for name in names if name not in linears]:
        options.leave_out(key, f"adapters on {first_few(others)} are not counted.")
    return names


def nodes_for(gpus: int, per_node: int | None) -> int:
    """The fewest equal nodes that hold the GPUs, keeping a cluster's `per_node` where it divides them."""
    if per_node and gpus % per_node == 0:
        return gpus // per_node
    largest = max(per_node or 0, _USUAL_NODE_GPUS)
    return gpus // next(size for size in range(min(gpus, largest), 0, -1) if gpus % size == 0)
