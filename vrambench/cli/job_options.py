"""The arguments and options that describe a job, declared once for every command that takes one."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from vrambench.config.hydra_syntax import split_override
from vrambench.errors import InputError
from vrambench.frameworks.inputs import JobRequest

Command = Callable[..., None]

PYTHON_FILES = (".py", ".ipynb")
_PANEL = "The job"


def _option(name: str, metavar: str | None, help_: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help_, rich_help_panel=_PANEL, show_default=False)


def job_request(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE] [KEY=VALUE]...",
            help="A script, notebook, configuration or log (- for standard input), then "
            "overrides. A Python script's own flags go after --.",
            show_default=False,
        ),
    ] = None,
    gpu: Annotated[str | None, _option("--gpu", "NAME", "Such as H100 or 4090; else this machine's.")] = None,
    gpu_memory: Annotated[str | None, _option("--gpu-memory", "SIZE", "One GPU's memory: 32GB.")] = None,
    gpus: Annotated[int | None, _option("--gpus", "N", "The number of GPUs, over all nodes.")] = None,
    model: Annotated[str | None, _option("--model", "ID|DIR", "A Hub id, folder or config.json.")] = None,
    config: Annotated[str | None, _option("--config", "cN", "A level of the study, c0 to c5.")] = None,
    workload: Annotated[str | None, _option("--workload", "NAME", "Known lengths, such as gsm8k.")] = None,
    framework: Annotated[
        str | None, _option("--framework", "NAME", "Such as verl or trl; else detected.")
    ] = None,
    verl_version: Annotated[
        str | None, _option("--verl-version", "X", "Else installed, else current.")
    ] = None,
    trl_version: Annotated[str | None, _option("--trl-version", "X", "Else installed, else current.")] = None,
    vllm_version: Annotated[
        str | None, _option("--vllm-version", "X", "Else installed, else the usual.")
    ] = None,
    sglang_version: Annotated[
        str | None, _option("--sglang-version", "X", "Else installed, else the usual.")
    ] = None,
    framework_version: Annotated[str | None, _option("--framework-version", "X", "Of any framework.")] = None,
    host_memory: Annotated[str | None, _option("--host-memory", "SIZE", "One node's RAM: 512GB.")] = None,
    already_used: Annotated[
        str | None, _option("--already-used", "SIZE", "What others hold on each GPU: 3GB, or MiB.")
    ] = None,
    margin: Annotated[str | None, _option("--margin", "SIZE", "Room to keep free; else 2048 MiB.")] = None,
    env: Annotated[list[str] | None, _option("--env", "NAME=VALUE", "Set a variable of the script.")] = None,
    generation_only: Annotated[
        bool, _option("--generation-only", None, "The rollout, with no trainer.")
    ] = False,
) -> JobRequest:
    """The request that the command line makes."""
    flags: dict[str, Any] = dict(locals(), env=dict(map(_variable, env or [])))
    own, script = _own_and_script(flags.pop("arguments") or [])
    source, overrides = _file_and_overrides(own)
    if config and source and source.endswith(PYTHON_FILES):  # TrlParser's, and no level of the study
        script, flags["config"] = ["--config", config, *script], None
    return JobRequest(source, overrides=overrides, script_flags=tuple(script), **flags)


def with_job_options(command: Command) -> Command:
    """Give a command the job's arguments and options in the place of its parameter `request`.

    A parameter of the command's own wins over the job's of the same name.
    """
    own = inspect.signature(command).parameters
    shared = {name: p for name, p in inspect.signature(job_request).parameters.items() if name not in own}
    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, declared in own.items()
        for parameter in (shared.values() if name == "request" else [declared])
    ]

    @wraps(command)
    def wrapper(**values: Any) -> None:
        request = job_request(**{name: values.pop(name) for name in shared})
        command(request=request, **values)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _own_and_script(arguments: list[str]) -> tuple[list[str], list[str]]:
    """After a Python script's name, its flags and their values. Overrides may stand among them."""
    own: list[str] = []
    script: list[str] = []
    for argument in arguments:
        is_flag = argument.startswith("-") and argument != "-"
        follows = script or any(each.endswith(PYTHON_FILES) and not _is_override(each) for each in own)
        (script if is_flag or (follows and not _is_override(argument)) else own).append(argument)
    return own, script


def _file_and_overrides(arguments: list[str]) -> tuple[str | None, tuple[str, ...]]:
    files = [argument for argument in arguments if not _is_override(argument)]
    if len(files) > 1:
        raise InputError(f"{files[1]!r:.80} is neither the one file, {files[0]!r:.80}, nor KEY=VALUE.")
    return next(iter(files), None), tuple(argument for argument in arguments if argument not in files)


def _is_override(argument: str) -> bool:
    """A path such as `runs/lr=1e-6/train.sh` is a file, if it exists."""
    if split_override(argument) is None:
        return False
    try:
        return not Path(argument).is_file()
    except (OSError, ValueError):
        return True


def _variable(text: str) -> tuple[str, str]:
    found = re.fullmatch(r"([A-Za-z_]\w*)=(.*)", text, re.DOTALL)
    if found is None:
        raise InputError(f"--env takes NAME=VALUE, not {text!r:.80}.")
    return found[1], found[2]
