"""What verl needs before it can start: its packages, flash-attn, Ray's CPUs and its data."""

import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from vrambench.catalog.versions import release_of
from vrambench.config.hydra_syntax import parse_value, split_override
from vrambench.frameworks.launching.launcher import Launch, LaunchContext, Problem
from vrambench.frameworks.launching.software import software_checks
from vrambench.spec import Job

RAY_CPUS = "ray_kwargs.ray_init.num_cpus"
_STORAGE_UNITS = "transfer_queue.backend.SimpleStorage.num_data_storage_units"
# verl opens both, whether or not it validates.
DATA_DEFAULTS = {
    "data.train_files": "~/data/rlhf/gsm8k/train.parquet",
    "data.val_files": "~/data/rlhf/gsm8k/test.parquet",
}
_ATTENTION = "actor_rollout_ref.model.override_config.attn_implementation"
_GET_FLASH_ATTN = (
    "pip install flash-attn==2.8.3 --no-build-isolation --no-cache-dir (PyPI has no wheel, so this may "
    "compile it, which needs the nvcc of PyTorch's CUDA version)"
)
_IMPORT_S = 120


def verl_checks(context: LaunchContext, launch: Launch) -> dict[str, Iterable[Problem]]:
    """By the name of each check."""
    needed = ["verl", "ray"]
    if uses_transfer_queue(context.job, launch.command):  # verl's base install leaves these out
        needed += ["transfer_queue", "cachetools", "fastapi", "uvicorn"]
    install = "'.' 'verl[sglang]'" if context.job.rollout.engine == "sglang" else "'.[verl]'"
    return software_checks(context, launch, needed, install, compiles=True) | {
        "flash_attn": _flash_attn(context.job, launch.command),
        "cpus": _cpus(context),
        "data": () if context.prompts else _own_data(context, launch.command),
    }


def verl_option(command: Sequence[str], key: str) -> object:
    """The value that a command's last override of a key gives it; None if there is none."""
    for prefix, name, value in filter(None, map(split_override, reversed(command))):
        if name == key and prefix != "~":
            with suppress(ValueError):
                return parse_value(value)
    return None


def plain_path(value: object) -> str | None:
    """None for what only verl can resolve."""
    return value if isinstance(value, str) and "://" not in value and "${" not in value else None


def uses_transfer_queue(job: Job, command: Sequence[str]) -> bool:
    """Whether verl runs its V1 trainer."""
    return release_of(job.versions.verl) >= (0, 9) and verl_option(command, "trainer.use_v1") is not False


def ray_cpus(job: Job, command: Sequence[str]) -> int:
    """The CPUs with which one node could hold all that verl reserves in Ray. They are only counted, so
    Ray may be told of more than there are."""
    per_gpu = 3 if release_of(job.versions.verl) >= (0, 7) else 1  # `max_colocate_count`
    units = verl_option(command, _STORAGE_UNITS)
    queue = (units if isinstance(units, int) else 8) if uses_transfer_queue(job, command) else 0
    return per_gpu * (job.gpus // job.nodes) + queue + 1  # TransferQueue's controller, or the task runner


def _cpus(context: LaunchContext) -> Iterator[Problem]:
    job, there = context.job, context.cpus
    needed, own = ray_cpus(job, context.command), verl_option(context.command, RAY_CPUS)
    wants = f"verl reserves {needed} CPUs in Ray, which waits for them without end"
    if job.nodes > 1 and context.here:
        if there < needed and "SLURM_JOB_ID" not in os.environ:
            fix = f"If it stalls, start each node with: ray start --num-cpus={needed}"
            yield Problem(f"{wants}, and this node has {there}.", fix, stops=False)
    elif isinstance(own, int) and own < needed:
        yield Problem(f"{wants}, and {RAY_CPUS} is {own}.", f"Add: {RAY_CPUS}={needed}")
    elif there < needed:
        fix = f"Ray is told that it has {own or needed}, so the job starts, but more CPUs would speed it up."
        yield Problem(f"{wants}, and the job has {there}.", fix, stops=False)


def _own_data(context: LaunchContext, launched: Sequence[str]) -> Iterator[Problem]:
    command = context.command
    stock = "verl.trainer.main_ppo" in command and not any(
        word.startswith("-c") or "--config" in word for word in command
    )
    for key, default in DATA_DEFAULTS.items():
        given = verl_option(launched, key) or (default if stock else [])
        names = given if isinstance(given, list) else [given]
        paths = filter(None, map(plain_path, names))
        absent = [path for path in paths if not os.path.exists(os.path.expanduser(path))]  # noqa: PTH110, PTH111
        if absent and not any(f"{key} depends on" in line for line in context.unknown):
            yield Problem(
                f"{key} names {', '.join(absent)}, which is not there from {Path.cwd()}.",
                "Start where the script would, correct it, or give --data synthetic.",
                stops=context.here,
            )


@cache
def flash_attn_fault() -> str | None:
    """It is imported for real, because a build for another PyTorch installs and then fails to load."""
    if find_spec("flash_attn") is None:
        return "is not installed"
    command = [sys.executable, "-P", "-c", "import flash_attn"]
    with suppress(subprocess.TimeoutExpired):
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_IMPORT_S, check=False)
        if done.returncode:
            said = "".join(done.stderr.strip().splitlines()[-1:])[:300] or f"status {done.returncode}"
            return f"does not import ({said}); uninstall it first"
    return None


def _flash_attn(job: Job, command: Sequence[str]) -> Iterator[Problem]:
    if (trainer := job.trainer) is None:
        return
    release = release_of(job.versions.verl)
    asked = verl_option(command, _ATTENTION) or ("flash_attention_2" if trainer.flash_attention else None)
    unpads = (0, 8) <= release < (0, 9, 1) and not uses_transfer_queue(job, command)
    without: list[str] = []
    if trainer.critic:  # `load_valuehead_model` in `utils/model.py`
        why = "verl loads a critic with flash-attn, whatever attn_implementation says"
    elif unpads:  # `utils/attention_utils.py` has a fallback from 0.9.1
        why = f"verl {job.versions.verl} strips padding with flash-attn, whatever is set"
    elif asked == "flash_attention_2" or (trainer.remove_padding and release < (0, 8)):
        why = "verl trains with flash-attn by default"
        without = [f"++{_ATTENTION}=sdpa", "actor_rollout_ref.model.use_remove_padding=False"]
    else:
        return
    if fault := flash_attn_fault():
        fix = f"Get it with: {_GET_FLASH_ATTN}."
        if without and trainer.sequence_parallel == 1:  # Ulysses works only through flash-attn
            fix += f" Or run without it, which takes more memory, by adding: {' '.join(without)}"
        # transformers 5 fetches a prebuilt one from the Hub if `kernels` is installed.
        fetched = release >= (0, 9) and not unpads and not find_spec("flash_attn") and find_spec("kernels")
        yield Problem(f"{why}, and it {fault}.", fix, stops=not fetched)
