"""The user's own command, as it was evaluated, for running the job that was read."""

from dataclasses import dataclass
from typing import Any

from vrambench.config.settings import Setting, merged
from vrambench.frameworks.base import framework_named
from vrambench.frameworks.inputs import Inputs
from vrambench.frameworks.launching.launcher import launcher_of
from vrambench.frameworks.overrides import inputs_of
from vrambench.spec import Job, Reading


@dataclass(frozen=True, slots=True)
class UserCommand:
    """`arguments` follow the entry point, and include what flags and overrides changed."""

    entry: str  # a module, or the path of a script
    arguments: tuple[str, ...]
    environment: dict[str, str]  # what the script exports
    unknown: tuple[str, ...]  # a sentence on each argument or variable whose value is not known

    @property
    def command(self) -> tuple[str, ...]:
        """What to put after the Python interpreter."""
        return (*(() if self.entry.endswith(".py") else ("-m",)), self.entry, *self.arguments)


def launch_of(reading: Reading) -> UserCommand:
    """The entry point, every argument and the exported environment of the job that was read."""
    inputs, job = inputs_of(reading), reading.job
    source = inputs.source
    exported = source.command.environment if source.command else {}
    settings = (*source.settings, *inputs.overrides, *_by_flags(inputs, job))
    unknown = [f"{s.place}: {s.key} depends on {s.unknown}." for s in merged(settings).values() if s.unknown]
    unknown += [
        f"{name} depends on {word.unknown[0].describe()}." for name, word in exported.items() if word.unknown
    ]
    environment = {name: word.text for name, word in exported.items() if not word.unknown}
    entry, *arguments = launcher_of(job.framework).command_line(job, source, settings)
    return UserCommand(entry, tuple(arguments), environment, tuple(unknown))


def _by_flags(inputs: Inputs, job: Job) -> list[Setting]:
    """The settings that flags, or the reader's assumptions, put in the place of the file's."""
    framework = framework_named(job.framework)
    config = framework.read(inputs)[1]
    options, written = config.options, framework.options_for(job, config)
    paths = ["gpus", "lengths.max_prompt", "lengths.max_response"]
    paths += ["rollout.engine", "rollout.tensor_parallel"]
    paths += ["rollout.max_model_len"] if inputs.study else []
    paths += [path for path in options.assumed if path.endswith(("micro_batch", "critic.model"))]
    if inputs.named_model and job.trainer and job.trainer.critic and job.trainer.critic.model is None:
        paths.append("trainer.critic.model")
    values: dict[str, Any] = {key: value for path in paths for key, value in written.get(path, {}).items()}
    if inputs.named_model or not options.has(config.model_key):
        values[config.model_key] = inputs.named_model or job.model.name
    return [
        Setting(key, value, "a flag")
        for key, value in values.items()
        if str(options.peek(key, lambda same: same, None)) != str(value)
    ]
