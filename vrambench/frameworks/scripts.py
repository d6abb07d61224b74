"""Finds the training command in a shell script, and takes its settings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from vrambench.errors import InputError, first_few
from vrambench.frameworks.documents import load_mapping, nearby_file
from vrambench.frameworks.pasted import command_in_prose
from vrambench.frameworks.settings import VERL_KEY, Framework, Setting, Source, flatten, setting_from
from vrambench.frameworks.shell import Command, ShellSyntaxError, UnknownKind, Word, evaluate_script, unwrap

_VERL_ENTRY = re.compile(r"main_(?:ppo|dapo|generation)|fully_async_main")
_OTHER_TRAINER = re.compile(
    r"sft_trainer|openrlhf|^swift$|^axolotl|^llamafactory|^trl (?:sft|dpo|kto|reward|ppo|rloo)$"
)
_TRL_ENTRY = re.compile(r"^trl grpo$|grpo", re.IGNORECASE)
_TRL_FLAG = re.compile(
    r"--(?:num.generations|max.completion.length|use.vllm|vllm.\w+|per.device.train.batch.size)"
)
_DISTRIBUTING = ("accelerate", "torchrun", "deepspeed")
_ALLOCATOR = re.compile(r"PYTORCH_\w*ALLOC_CONF|PYTORCH_NO_CUDA_MEMORY_CACHING")


def read_script(text: str, name: str, env: Mapping[str, str], folder: Path) -> Source | None:
    """The settings of the first job that the script starts; None if it starts none.

    The sentences around a pasted command are no bash, and their apostrophes may swallow it.
    """
    command = None if text.lstrip().startswith("#!") else command_in_prose(text)
    try:
        source = _first_job(text, name, env, folder)
    except ShellSyntaxError:
        if command is None:
            raise
        source = None
    return _first_job(command, name, env, folder) if command and source is None else source


def _first_job(text: str, name: str, env: Mapping[str, str], folder: Path) -> Source | None:
    script = evaluate_script(text, name, env)
    commands = [unwrap(command) for command in script.commands if command.words]
    jobs = [(command, framework) for command in commands if (framework := _framework(command))]
    if not jobs:
        _explain(commands, script.notes, name)
        return None
    training = [job for job in jobs if "main_generation" not in _split(job[0])[0]] or jobs
    command, framework = training[0]
    entry, arguments = _split(command)
    known = {key: word.text for key, word in command.environment.items() if not word.unknown}
    source = Source(framework, (), entry, command, False, script.notes, (), {**env, **known}, folder)
    source = _verl(source, arguments, name) if framework == "verl" else _trl(source, command, arguments, name)
    left_out = [
        f"{key}={value}: the allocator is modelled at its defaults."
        for key, value in known.items()
        if _ALLOCATOR.fullmatch(key) and value
    ]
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


def _explain(commands: list[Command], notes: tuple[str, ...], name: str) -> None:
    for command in commands:
        entry = _split(command)[0]
        place = f"{name}, line {command.line}"
        if _OTHER_TRAINER.search(entry):
            raise InputError(f"{place}: {entry} is not modelled; verl's RL trainers and TRL's GRPO are.")
        if entry.endswith(".sh"):
            raise InputError(f"{place} starts {entry}. Give that script, and its variables with --env.")
    if stopped := [note for note in notes if "stops" in note]:
        raise InputError(
            f"{name} starts no job. {' '.join(stopped)} Set its variables with --env NAME=VALUE."
        )


def _verl(source: Source, arguments: Sequence[Word], name: str) -> Source:
    from vrambench.frameworks.verl.hydra_files import hydra_file_settings

    settings: list[Setting] = []
    notes, unmodelled = list(source.notes), []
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
    below, unread = hydra_file_settings(arguments, source, name)
    if source.entry and not re.search(r"verl[./]trainer[./]main_", source.entry) and not below:
        notes.append(f"{source.entry} is read with the defaults of verl.trainer.main_ppo.")
    return replace(
        source, settings=(*below, *settings), notes=tuple(notes), unmodelled=(*unmodelled, *unread)
    )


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
