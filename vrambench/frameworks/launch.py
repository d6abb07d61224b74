"""The user's own command, as it was evaluated, for running the job that was read."""

import re
from dataclasses import dataclass
from typing import Any

from vrambench.config.hydra_syntax import format_value
from vrambench.config.settings import Setting, Unparsed, merged
from vrambench.frameworks.dialects import dialect_of
from vrambench.frameworks.inputs import Inputs
from vrambench.frameworks.overrides import inputs_of
from vrambench.frameworks.verl import entry_point
from vrambench.spec import Job, Reading


@dataclass(frozen=True, slots=True)
class Launch:
    """`arguments` follow the entry point, and include what flags and overrides changed."""

    entry: str  # a module, the path of a script, or `trl grpo`
    arguments: tuple[str, ...]
    environment: dict[str, str]  # what the script exports
    unknown: tuple[str, ...]  # a sentence on each argument or variable whose value is not known

    @property
    def command(self) -> tuple[str, ...]:
        """What to put after the Python interpreter."""
        if self.entry == "trl grpo":
            return ("-m", "trl.scripts.grpo", *self.arguments)
        return (*(() if self.entry.endswith(".py") else ("-m",)), self.entry, *self.arguments)


def launch_of(reading: Reading) -> Launch:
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
    entry = "" if source.entry.endswith(".sh") else source.entry
    if job.framework == "trl":
        flags = [word for setting in merged(settings).values() for word in _flag(setting)]
        return Launch(entry or "trl grpo", tuple(flags), environment, tuple(unknown))
    words = [word.text for word in source.command.words] if source.command else []
    hydra = [
        part
        for word, after in zip(words, [*words[1:], ""], strict=False)
        if re.match(r"--config-|-c[npd]$", word)
        for part in ([word] if "=" in word else [word, after])
    ]
    arguments = (*hydra, *map(_override, settings))
    return Launch(entry or entry_point(job), arguments, environment, tuple(unknown))


def _by_flags(inputs: Inputs, job: Job) -> list[Setting]:
    """The settings that flags, or the reader's assumptions, put in the place of the file's."""
    dialect = dialect_of(job.framework)
    config = dialect.read(inputs)[1]
    options, written = config.options, dialect.options_for(job, config)
    paths = [
        "gpus",
        "lengths.max_prompt",
        "lengths.max_response",
        "rollout.engine",
        "rollout.tensor_parallel",
    ]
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


def _override(setting: Setting) -> str:
    """`++` sets a key of a configuration file whether or not verl's own has it."""
    if isinstance(setting.value, Unparsed):
        return f"{setting.prefix}{setting.key}" + ("" if setting.prefix == "~" else f"={setting.value}")
    return f"++{setting.key}={format_value(setting.value)}"


def _flag(setting: Setting) -> list[str]:
    if setting.value is None or setting.key == "config":
        return []
    values = setting.value if isinstance(setting.value, list) else [setting.value]
    return [f"--{setting.key}", *map(str, values)]
