"""Launching verl for a measurement."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.metadata import entry_points
from typing import Any

from vrambench.catalog.versions import release_of
from vrambench.config.hydra_syntax import format_value
from vrambench.config.settings import Setting, Source, Unparsed
from vrambench.errors import MissingRequirementError
from vrambench.frameworks.inputs import JobRequest
from vrambench.frameworks.launching.launcher import (
    FrameworkLauncher,
    Launch,
    LaunchContext,
    Problem,
    launcher_of,
)
from vrambench.frameworks.launching.variables import MODULE_VARIABLE, QUIET
from vrambench.frameworks.request import read_job, resolve_versions
from vrambench.frameworks.verl import entry_point, launch_arguments, reward
from vrambench.frameworks.verl.checks import (
    DATA_DEFAULTS,
    RAY_CPUS,
    plain_path,
    ray_cpus,
    verl_checks,
    verl_option,
)
from vrambench.frameworks.verl.ray_cluster import RayCluster
from vrambench.spec import Device, Job, Reading, Versions

_PLUGIN = "vrambench.frameworks.verl.plugin"


class VerlLauncher(FrameworkLauncher):
    cluster = RayCluster()
    runs_own_command = True
    data_options = tuple(DATA_DEFAULTS)
    replaced_options = (
        "experiment_name",
        "project_name",
        "default_local_dir",
        "default_hdfs_dir",
        "trainer.logger",
    )

    def launch(self, context: LaunchContext) -> Launch:
        """The user's own command, or one made from the job, with what a measurement changes at its end."""
        job, own = context.job, context.command
        release = release_of(job.versions.verl)
        if release < (0, 6, 1):
            raise MissingRequirementError(
                f"verl {job.versions.verl} loads no plugins, so its stages cannot be marked. Upgrade it, "
                "or measure the script as a command: vrambench measure -- bash train.sh"
            )
        variables = {**QUIET, "HYDRA_FULL_ERROR": "1", "TRITON_CACHE_DIR": str(context.scratch / "triton")}
        shared, settings = dict(context.marking), _settings(context, release)
        discovers = os.environ.get("VERL_USE_EXTERNAL_PLUGINS", "auto").strip().lower() == "auto"
        if release < (0, 9) or not discovers or not entry_points(group="verl.plugins", value=_PLUGIN):
            shared[MODULE_VARIABLE] = ",".join(filter(None, (os.environ.get(MODULE_VARIABLE), _PLUGIN)))
        if job.nodes == 1:
            variables |= {"RAY_ADDRESS": "local", "RAY_TMPDIR": str(context.scratch)}
            settings |= {
                "ray_kwargs.ray_init.address": "local",
                "ray_kwargs.ray_init.include_dashboard": False,
            }
            # By itself Ray counts the whole node's CPUs, whatever Slurm allows, and may count too few.
            if verl_option(own, RAY_CPUS) is None:
                settings[RAY_CPUS] = max(context.cpus, ray_cpus(job, own))
        else:
            # The workers of a running cluster do not inherit our environment.
            variables |= {"RAY_ADDRESS": os.environ.get("RAY_ADDRESS", "auto")}
            settings |= {f"ray_kwargs.ray_init.runtime_env.env_vars.{k}": v for k, v in shared.items()}
        start = own or (sys.executable, "-m", entry_point(job), *launch_arguments(job))
        kept = (word for word in start if word.partition("=")[0].lstrip("+") not in settings)
        command = (*kept, *(f"++{key}={format_value(value)}" for key, value in settings.items()))
        model = plain_path(verl_option(command, "actor_rollout_ref.model.path"))
        return Launch(command, {**variables, **shared}, model, verl_option(own, "trainer.device") != "cpu")

    def checks(self, context: LaunchContext, launch: Launch) -> dict[str, Iterable[Problem]]:
        return verl_checks(context, launch)

    def command_line(self, job: Job, source: Source, settings: Sequence[Setting]) -> Sequence[str]:
        words = [word.text for word in source.command.words] if source.command else []
        hydra = [
            part
            for word, after in zip(words, [*words[1:], ""], strict=False)
            if re.match(r"--config-|-c[npd]$", word)
            for part in ([word] if "=" in word else [word, after])
        ]
        entry = "" if source.entry.endswith(".sh") else source.entry
        return (entry or entry_point(job), *hydra, *map(_override, settings))

    def cpus(self, job: Job, command: Sequence[str]) -> int:
        return ray_cpus(job, command)

    def prompt_columns(self, index: int) -> dict[str, object]:
        reward_model = {"style": "rule", "ground_truth": ""}
        return {"data_source": "vrambench", "reward_model": reward_model, "extra_info": {"index": index}}

    def read_level(self, asked: JobRequest) -> Reading:
        named = Versions(verl=asked.verl_version or asked.framework_version, vllm=asked.vllm_version)
        versions, notes = resolve_versions("verl", named)
        reading = read_job(replace(asked, verl_version=versions.verl, vllm_version=versions.vllm))
        return replace(reading, assumed=reading.assumed | notes)

    def rehearsal(self, job: Job, host: Device, *, keep_model: bool) -> Job:
        """TRL's, since verl cannot generate without a GPU."""
        return launcher_of("trl").rehearsal(job, host, keep_model=keep_model)


def _override(setting: Setting) -> str:
    """`++` sets a key of a configuration file whether or not verl's own has it."""
    if isinstance(setting.value, Unparsed):
        return f"{setting.prefix}{setting.key}" + ("" if setting.prefix == "~" else f"={setting.value}")
    return f"++{setting.key}={format_value(setting.value)}"


def _settings(context: LaunchContext, release: tuple[int, ...]) -> dict[str, Any]:
    """A trial must not resume from the user's checkpoints, write over them, or report to their dashboards."""
    job = context.job
    settings: dict[str, Any] = {
        "trainer.total_training_steps": job.schedule.steps,
        "trainer.total_epochs": job.schedule.steps,
        "trainer.critic_warmup": 0,  # or the actor would not be updated in so few steps
        "trainer.resume_mode": "disable",
        "trainer.default_local_dir": str(context.work / "checkpoints"),
        "trainer.default_hdfs_dir": None,
        "trainer.rollout_data_dir": None,
        "trainer.validation_data_dir": None,
        "trainer.logger": "console",
        "hydra.run.dir": str(context.scratch / "hydra"),
    }
    if context.model:
        settings["actor_rollout_ref.model.path"] = str(context.model)
        if job.trainer and job.trainer.critic and not job.trainer.critic.model:
            settings |= dict.fromkeys(
                ("critic.model.path", "critic.model.tokenizer_path"), str(context.model)
            )
    if context.prompts:
        section = "reward." if release >= (0, 7, 1) else ""
        settings |= {
            "data.train_files": str(context.prompts),
            "data.val_files": str(context.prompts),
            "data.prompt_key": "prompt",
            "data.shuffle": False,
            "data.dataloader_num_workers": 0,
            f"{section}custom_reward_function.path": reward.__file__,
            f"{section}custom_reward_function.name": reward.compute_score.__name__,
        }
    if forced := job.lengths.forced_response:
        settings |= {"data.max_response_length": forced, "actor_rollout_ref.rollout.ignore_eos": True}
    if context.seed is not None:
        seeds = ["data.seed"]
        if release >= (0, 9):
            parts = (
                "actor.data_loader_seed",
                "actor.fsdp_config.seed",
                "ref.fsdp_config.seed",
                "rollout.seed",
            )
            seeds += [f"actor_rollout_ref.{part}" for part in parts]
        settings |= dict.fromkeys(seeds, context.seed)
    return settings


LAUNCHER = VerlLauncher()
