"""Finds the training command in a shell script, and takes its settings."""

import re
from collections.abc import Sequence
from dataclasses import replace

from vrambench.config.documents import load_json, load_mapping
from vrambench.config.pasted import command_in_prose
from vrambench.config.settings import VERL_KEY, Context, Framework, Setting, Source, flatten, setting_from
from vrambench.errors import InputError, first_few
from vrambench.files.locations import nearby_file
from vrambench.frameworks.host_limit import host_limit
from vrambench.shell import (
    Command,
    Script,
    ShellSyntaxError,
    UnknownKind,
    Word,
    evaluate_script,
    unwrap,
)

_VERL_ENTRY = re.compile(r"main_(?:ppo|dapo|generation)|fully_async_main")
_OTHER_TRAINER = re.compile(
    r"sft_trainer|openrlhf|^swift$|^axolotl|^llamafactory|^trl (?:sft|dpo|kto|reward|ppo|rloo)$"
)
_TRL_ENTRY = re.compile(r"^trl grpo$|grpo", re.IGNORECASE)
_TRL_FLAG = re.compile(
    r"--(?:num.generations|max.completion.length|use.vllm|vllm.\w+|per.device.train.batch.size)"
)
_DISTRIBUTING = ("accelerate", "torchrun", "deepspeed")


def read_script(text: str, context: Context) -> Source | None:
    """The settings of the first job that the script starts; None if it starts none.

    The sentences around a pasted command are no bash, and their apostrophes may swallow it.
    """
    command = None if text.lstrip().startswith("#!") else command_in_prose(text)
    try:
        source = _first_job(text, context)
    except ShellSyntaxError:
        if command is None:
            raise
        source = None
    return _first_job(command, context) if command and source is None else source


def _first_job(text: str, context: Context) -> Source | None:
    name, env, folder = context.name, context.env, context.folder
    script = evaluate_script(text, name, env, folder=folder)
    commands = [unwrap(command) for command in script.commands if command.words]
    jobs = [(command, framework) for command in commands if (framework := _framework(command))]
    if not jobs:
        _explain(commands, script, name)
        return None
    training = [job for job in jobs if "main_generation" not in _split(job[0])[0]] or jobs
    command, framework = training[0]
    entry, arguments = _split(command)
    known = {key: word.text for key, word in command.environment.items() if not word.unknown}
    source = Source(
        framework, (), entry, command, False, script.notes, script.unread, {**env, **known}, folder
    )
    source = _with_ray_variables(replace(source, host_limit=host_limit(command, commands)), command)
    source = (
        _verl(source, arguments, context) if framework == "verl" else _trl(source, command, arguments, name)
    )
    left_out = []
    if entry.endswith(".sh"):
        left_out.append(
            f"{entry:.80} (line {command.line}) was not read, so the options that it adds are not counted."
        )
    if len(training) > 1:
        others = first_few(sorted({other.line for other, _ in training[1:]}))
        left_out.append(
            f"{name} starts more jobs (line {others}); only the first, on line {command.line}, is read."
        )
    notes = [
        f"The job on line {command.line} runs only if {cause.source} allows."
        for cause in command.conditions[:1]
    ]
    return replace(source, notes=(*source.notes, *notes), unmodelled=(*source.unmodelled, *left_out))


def _with_ray_variables(source: Source, command: Command) -> Source:
    """The `env_vars` of `ray job submit --runtime-env`."""
    for launcher in command.launchers:
        file, inline = launcher.option("--runtime-env"), launcher.option("--runtime-env-json")
        document = None
        if inline and not inline.unknown:
            document = load_json(inline.text, f"--runtime-env-json on line {inline.line}")
        elif file and (
            path := nearby_file(file.text.lstrip("/") if file.unknown else file.text, source.folder)
        ):
            document = load_mapping(path)
        elif given := file or inline:
            note = (
                f"Ray's runtime environment on line {given.line} is not read; give its variables with --env."
            )
            source = replace(source, notes=(*source.notes, note))
        if isinstance(document, dict) and isinstance(variables := document.get("env_vars"), dict):
            added = {str(key): str(value) for key, value in variables.items()}
            source = replace(source, environment={**source.environment, **added})
    return source


def _split(command: Command) -> tuple[str, Sequence[Word]]:
    """The module, script or `trl` command that is started, and its arguments."""
    words = command.words
    program = words[0].text.rpartition("/")[2]
    if program == "trl" and len(words) > 1:
        return f"trl {words[1].text}", words[2:]
    if _OTHER_TRAINER.search(program):
        return program, words[1:]
    for index, word in enumerate(words[:6]):
        if word.text.endswith((".py", ".sh")) or (index and words[index - 1].text == "-m"):
            return word.text, words[index + 1 :]
        if "=" in word.text or word.text.startswith("--"):
            return "", words[index:]
    return "", words


def _framework(command: Command) -> Framework | None:
    entry, arguments = _split(command)
    program = command.words[0].text.rpartition("/")[2]
    if _OTHER_TRAINER.search(entry) or program in ("echo", "printf", "sed", "grep", "cat", "tee", "mkdir"):
        return None
    python = program.startswith("python") or program == "trl"
    if any(VERL_KEY.match(word.text) for word in arguments) or (python and _VERL_ENTRY.search(entry)):
        return "verl"
    if any(_TRL_FLAG.match(word.text) for word in arguments) or (python and _TRL_ENTRY.search(entry)):
        return "trl" if entry != "trl vllm-serve" else None
    return None


def _explain(commands: list[Command], script: Script, name: str) -> None:
    for command in commands:
        entry = _split(command)[0]
        place = f"{name}, line {command.line}"
        if _OTHER_TRAINER.search(entry):
            raise InputError(f"{place}: {entry} is not modelled; verl's RL trainers and TRL's GRPO are.")
        if entry.endswith(".sh"):
            raise InputError(f"{place} starts {entry}. Give that script, and its variables with --env.")
    if stopped := [note for note in script.notes if "stops" in note]:
        raise InputError(
            f"{name} starts no job. {' '.join(stopped)} Set its variables with --env NAME=VALUE."
        )
    if script.unread:
        raise InputError(f"{name} starts no job by itself. {script.unread[0]}")


def _verl(source: Source, arguments: Sequence[Word], context: Context) -> Source:
    from vrambench.frameworks.verl.hydra_files import with_config_file

    name = context.name
    settings: list[Setting] = []
    notes, unmodelled = list(source.notes), list(source.unmodelled)
    for word in arguments:
        cause = word.unknown[0] if word.unknown else None
        place = f"{name}, line {word.line}"
        setting = setting_from(word.text, place, cause.describe() if cause else "")
        if setting and ".." not in setting.key and not setting.key.endswith("."):
            settings.append(setting)
        elif cause and cause.kind == UnknownKind.UNSET and not word.text:
            notes.append(f"{cause.source} on line {word.line} is taken as empty.")
        elif cause and (not word.text or "=" in word.text) and not word.text.startswith("-"):
            unmodelled.append(
                f"An argument on line {word.line} is ignored: it depends on {cause.describe()}."
            )
    source = replace(source, settings=tuple(settings), notes=tuple(notes), unmodelled=tuple(unmodelled))
    return with_config_file(source, arguments, name, context.overrides)


def _trl(source: Source, command: Command, arguments: Sequence[Word], name: str) -> Source:
    from vrambench.frameworks.trl.arguments import flag_settings

    launchers = [launcher for launcher in command.launchers if launcher.name in _DISTRIBUTING]
    settings = [setting for launcher in launchers for setting in flag_settings(launcher.arguments, name)]
    flags = flag_settings(arguments, name)
    for setting in flags:
        if setting.key == "config":
            path = None if setting.unknown else nearby_file(str(setting.value), source.folder)
            if path is None:
                why = (
                    f"depends on {setting.unknown}"
                    if setting.unknown
                    else f"names {setting.value}, which is not here"
                )
                raise InputError(
                    f"{setting.place}: --config {why}. Run from the script's own folder, or give that file."
                )
            settings = flatten(load_mapping(path), str(path)) + settings
    notes = source.notes
    if source.entry.endswith(".py"):
        notes += (f"{source.entry} is not read; it is taken to pass its flags on to GRPOConfig.",)
    return replace(source, settings=(*settings, *flags), notes=notes)
