"""The commands that start verl and TRL for a measurement."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from vrambench.catalog.versions import release_of
from vrambench.config.hydra_syntax import format_value, parse_value, split_override
from vrambench.errors import InputError, MissingRequirementError
from vrambench.frameworks.marks import MARKS_VARIABLE, RUN_VARIABLE
from vrambench.measure import reward
from vrambench.measure.host import usable_cpus
from vrambench.measure.layout import MARKS, WORK
from vrambench.spec import Job

RAY_CPUS = "ray_kwargs.ray_init.num_cpus"
_STORAGE_UNITS = "transfer_queue.backend.SimpleStorage.num_data_storage_units"
_PLUGIN = "vrambench.frameworks.verl.plugin"
_QUIET: dict[str, str | None] = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_PORT": None,  # with one fixed port, a job's own servers collide
}


@dataclass(frozen=True, slots=True)
class Places:
    """What one attempt has to itself."""

    run_id: str
    folder: Path
    scratch: Path
    port: int
    cpus: int | None = None  # None: those that may be used here


@dataclass(frozen=True, slots=True)
class Ingredients:
    """A path of None leaves the job's own model or prompts."""

    model: Path | None
    prompts: Path | None
    seed: int | None
    steps: int


@dataclass(frozen=True, slots=True)
class Launch:
    """A variable of None is unset."""

    command: tuple[str, ...]
    variables: dict[str, str | None] = field(default_factory=dict)
    data: str | None = None
    random_weights: bool = False


def verl_option(command: Sequence[str], key: str) -> object:
    """The value that a command's last override of a key gives it; None if there is none."""
    for prefix, name, value in filter(None, map(split_override, reversed(command))):
        if name == key and prefix != "~":
            with suppress(ValueError):
                return parse_value(value)
    return None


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


def verl_launch(job: Job, own: tuple[str, ...], ingredients: Ingredients, places: Places) -> Launch:
    """The user's own command, or one made from the job, with what a measurement changes at its end."""
    from vrambench.frameworks.verl import entry_point, launch_arguments

    release = release_of(job.versions.verl)
    if release < (0, 6, 1):
        raise MissingRequirementError(
            f"verl {job.versions.verl} loads no plugins, so its stages cannot be marked. Upgrade it, "
            "or measure the script as a command: vrambench measure -- bash train.sh"
        )
    variables = {**_QUIET, "HYDRA_FULL_ERROR": "1", "TRITON_CACHE_DIR": str(places.scratch / "triton")}
    shared = {RUN_VARIABLE: places.run_id, MARKS_VARIABLE: str(places.folder / MARKS)}
    discovers = os.environ.get("VERL_USE_EXTERNAL_PLUGINS", "auto").strip().lower() == "auto"
    if release < (0, 9) or not discovers or not entry_points(group="verl.plugins", value=_PLUGIN):
        modules = (os.environ.get("VERL_USE_EXTERNAL_MODULES"), _PLUGIN)
        shared["VERL_USE_EXTERNAL_MODULES"] = ",".join(filter(None, modules))
    settings = _verl_settings(job, ingredients, places, release)
    if job.nodes == 1:
        variables |= {"RAY_ADDRESS": "local", "RAY_TMPDIR": str(places.scratch)}
        settings |= {"ray_kwargs.ray_init.address": "local", "ray_kwargs.ray_init.include_dashboard": False}
        # By itself Ray counts the whole node's CPUs, whatever Slurm allows, and may count too few.
        if verl_option(own, RAY_CPUS) is None:
            settings[RAY_CPUS] = max(places.cpus or usable_cpus(), ray_cpus(job, own))
    else:
        # The workers of a running cluster do not inherit our environment.
        variables |= {"RAY_ADDRESS": os.environ.get("RAY_ADDRESS", "auto")}
        settings |= {f"ray_kwargs.ray_init.runtime_env.env_vars.{k}": v for k, v in shared.items()}
    start = own or (sys.executable, "-m", entry_point(job), *launch_arguments(job))
    kept = (word for word in start if word.partition("=")[0].lstrip("+") not in settings)
    ours = (f"++{key}={format_value(value)}" for key, value in settings.items())
    return Launch((*kept, *ours), {**variables, **shared})


def _verl_settings(
    job: Job, ingredients: Ingredients, places: Places, release: tuple[int, ...]
) -> dict[str, Any]:
    """A trial must not resume from the user's checkpoints, write over them, or report to their dashboards."""
    settings: dict[str, Any] = {
        "trainer.total_training_steps": ingredients.steps,
        "trainer.total_epochs": ingredients.steps,
        "trainer.critic_warmup": 0,  # or the actor would not be updated in so few steps
        "trainer.resume_mode": "disable",
        "trainer.default_local_dir": str(places.folder / WORK / "checkpoints"),
        "trainer.default_hdfs_dir": None,
        "trainer.rollout_data_dir": None,
        "trainer.validation_data_dir": None,
        "trainer.logger": "console",
        "hydra.run.dir": str(places.scratch / "hydra"),
    }
    if ingredients.model:
        settings["actor_rollout_ref.model.path"] = str(ingredients.model)
        if job.trainer and job.trainer.critic and not job.trainer.critic.model:
            settings |= dict.fromkeys(
                ("critic.model.path", "critic.model.tokenizer_path"), str(ingredients.model)
            )
    if ingredients.prompts:
        section = "reward." if release >= (0, 7, 1) else ""
        settings |= {
            "data.train_files": str(ingredients.prompts),
            "data.val_files": str(ingredients.prompts),
            "data.prompt_key": "prompt",
            "data.shuffle": False,
            "data.dataloader_num_workers": 0,
            f"{section}custom_reward_function.path": reward.__file__,
            f"{section}custom_reward_function.name": reward.compute_score.__name__,
        }
    if forced := job.lengths.forced_response:
        settings |= {"data.max_response_length": forced, "actor_rollout_ref.rollout.ignore_eos": True}
    if ingredients.seed is not None:
        seeds = ["data.seed"]
        if release >= (0, 9):
            parts = (
                "actor.data_loader_seed",
                "actor.fsdp_config.seed",
                "ref.fsdp_config.seed",
                "rollout.seed",
            )
            seeds += [f"actor_rollout_ref.{part}" for part in parts]
        settings |= dict.fromkeys(seeds, ingredients.seed)
    return settings


def trl_launch(job: Job, ingredients: Ingredients, places: Places) -> Launch:
    """Our own GRPO script, with the job's settings."""
    from vrambench.frameworks.trl import launch_config

    if job.nodes > 1:
        raise InputError("a TRL job is launched on one node only. Give --gpus for one node, or use verl.")
    on_cpu, samples = job.device.vendor == "cpu", job.rollout.samples
    settings = dict(launch_config(job)) | {
        "model_name_or_path": str(ingredients.model or job.model.name),
        "dataset_name": str(ingredients.prompts),
        "output_dir": str(places.folder / WORK),
        "max_steps": ingredients.steps,
        "save_strategy": "steps" if job.schedule.checkpoint else "no",
        "eval_strategy": "steps" if job.schedule.validation else "no",
        "save_steps": ingredients.steps,
        "eval_steps": ingredients.steps,
        "per_device_eval_batch_size": samples * max(1, 8 // samples),  # TRL's 8, in whole groups
        "logging_steps": 1,
        "report_to": "none",
        "shuffle_dataset": False,
        "use_cpu": on_cpu,
    }
    if ingredients.seed is not None:
        settings["seed"] = ingredients.seed
    ranks = ["-m", "torch.distributed.run", f"--nproc-per-node={job.gpus}", f"--master-port={places.port}"]
    command = (sys.executable, *(ranks if job.gpus > 1 else ()), "-m", "vrambench.frameworks.trl.train")
    variables = {
        **_QUIET,
        "MASTER_PORT": str(places.port),
        "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR") or str(places.scratch / "triton"),
    }
    if on_cpu:
        variables["OMP_NUM_THREADS"] = "1"  # on so little work, threads mostly wait for each other
    return Launch((*command, json.dumps(settings)), variables)
