"""Whether the job's settings are accepted, and its model and prompts can be had."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeGuard

from vrambench.catalog.hub import is_hub_id
from vrambench.errors import InputError
from vrambench.measure.checks.problem import Planned, Problem
from vrambench.measure.launch import is_random, prompts_of
from vrambench.measure.request import SYNTHETIC
from vrambench.measure.sources import HUB_SOURCES, cached_files, file_chats, hub_fault

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
# verl opens both, whether or not it validates.
_DATA_DEFAULTS = {
    "data.train_files": "~/data/rlhf/gsm8k/train.parquet",
    "data.val_files": "~/data/rlhf/gsm8k/test.parquet",
}


def refusals(planned: Planned) -> tuple[str, ...]:
    """Those of the reading behind a request. A study keeps only the command, which is then read again."""
    request, job = planned.request, planned.job
    if request.refusals is not None or job.framework != "verl" or not request.command:
        return request.refusals or ()
    from vrambench.frameworks.request import JobRequest, read_job

    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in request.variables.items())
    with suppress(InputError):  # an entry point that is not known to be verl's
        asked = JobRequest(
            text=exports + shlex.join(("python", *request.command[1:])),
            gpu=job.device.name,
            gpu_memory=job.device.capacity_mib,
            verl_version=job.versions.verl,
            vllm_version=job.versions.vllm,
        )
        return read_job(asked).refusals
    return ()


def settings(planned: Planned) -> Iterator[Problem]:
    return map(Problem, refusals(planned))


def _is_plain_path(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and "://" not in value and "${" not in value


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises on an unknown user)


def _model_name(planned: Planned) -> str | None:
    """None for random weights, and where only verl can tell."""
    job = planned.job
    name = planned.option("actor_rollout_ref.model.path") if job.framework == "verl" else job.model.name
    return name if _is_plain_path(name) and not is_random(planned.request) else None


def hub_model(planned: Planned) -> str | None:
    """The model that the job will have to download."""
    name = _model_name(planned)
    if name is None or not is_hub_id(name) or Path(name).exists():
        return None
    return None if any(cached_files(name, pattern, "model") for pattern in _WEIGHTS) else name


def model(planned: Planned) -> Iterator[Problem]:
    here = planned.sbatch is None  # a compute node may have folders that this one lacks
    instead = "or give --random-weights, which downloads nothing."
    if name := hub_model(planned):
        fix = f"Run `hf download {name}` where the Hub answers, {instead}"
        if fault := hub_fault(name, "model"):
            yield Problem(f"{name} is not in the Hub's cache, and cannot be fetched ({fault}).", fix)
        elif not here:
            yield Problem(
                f"{name} is not downloaded, and compute nodes may lack a network.", fix, stops=False
            )
    name = _model_name(planned) or ""
    is_folder = name.startswith(("/", "~", ".")) or (name and os.path.exists(name))  # noqa: PTH110
    if is_folder and not any(any(_path(name).glob(pattern)) for pattern in _WEIGHTS):
        yield Problem(f"{name} holds no weights.", f"Name the model's folder with --model, {instead}", here)


def data(planned: Planned) -> Iterator[Problem]:
    prompts = prompts_of(planned.request, planned.job)
    if prompts is None:
        yield from _own_data(planned)
    elif prompts.data == SYNTHETIC or prompts.path.is_file():
        return
    elif source := HUB_SOURCES.get(prompts.data):
        name = source.repository
        if not cached_files(name, source.files, "dataset") and (fault := hub_fault(name, "dataset")):
            yield Problem(
                f"the data set {name} is not in the Hub's cache, and cannot be fetched ({fault}).",
                "Give --data synthetic or --data FILE.parquet.",
            )
    else:
        try:
            if next(file_chats(Path(prompts.data)), None) is None:
                yield Problem(f"{prompts.data} has no prompts.", "Give another --data.")
        except InputError as error:
            yield Problem(str(error))


def _own_data(planned: Planned) -> Iterator[Problem]:
    command = planned.request.command
    stock = "verl.trainer.main_ppo" in command and not any(
        word.startswith("-c") or "--config" in word for word in command
    )
    for key, default in _DATA_DEFAULTS.items():
        given = planned.option(key) or (default if stock else [])
        names = given if isinstance(given, list) else [given]
        absent = [name for name in names if _is_plain_path(name) and not os.path.exists(_path(name))]  # noqa: PTH110
        if absent and not any(f"{key} depends on" in line for line in planned.request.unknown):
            yield Problem(
                f"{key} names {', '.join(absent)}, which is not there from {Path.cwd()}.",
                "Start where the script would, correct it, or give --data synthetic.",
                stops=planned.sbatch is None,
            )
