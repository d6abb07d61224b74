"""Finds the training command in a shell script, with its variables and the host memory that it asks for."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from math import ceil

from vrambench.config.documents import load_json, load_mapping
from vrambench.config.pasted import command_in_prose
from vrambench.config.settings import HostLimit, Source, named_text
from vrambench.config.values import canonical
from vrambench.errors import InputError, first_few
from vrambench.files.locations import nearby_file
from vrambench.frameworks.base import detect, framework_named, hinted
from vrambench.frameworks.foreign import foreign_to, refusal
from vrambench.shell import Command, Launcher, Script, ShellSyntaxError, Word, evaluate_script, unwrap
from vrambench.shell.launchers import SHELLS, program_name, size_mib, slurm_variables

_WITH_SUBCOMMANDS = ("trl", "swift", "megatron", "tune", "axolotl", "llamafactory-cli", "lmf")
_TRAINS_NOTHING = re.compile(
    r"(?:swift|megatron)(?: |[./]cli[./])(?:rollout|deploy|infer|export|eval|sample|app)\b"
)
_UTILITIES = ("echo", "printf", "sed", "grep", "cat", "tee", "mkdir")
_SLURM = ("sbatch", "salloc", "srun")
_MEMORY = ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_GPU", "SLURM_MEM_PER_CPU")


def read_script(text: str, file: Source) -> Source | None:
    """The settings of the first job that the script starts; None if it starts none.

    The sentences around a pasted command are no bash, and their apostrophes may swallow it.
    """
    command = None if text.lstrip().startswith("#!") else command_in_prose(text)
    try:
        source = _first_job(text, file)
    except ShellSyntaxError:
        if command is None:
            raise
        source = None
    return _first_job(command, file) if command and source is None else source


def _first_job(text: str, file: Source) -> Source | None:
    script = evaluate_script(text, file.name, file.environment, folder=file.folder)
    commands = [unwrap(command) for command in script.commands if command.words]
    jobs = [(command, job) for command in commands if (job := _as_job(command, file))]
    if not jobs:
        _explain(commands, script, file)
        return None
    training = [job for job in jobs if "main_generation" not in job[1].entry] or jobs
    command, source = training[0]
    training[1:] = [job for job in training[1:] if not _is_other_node(job[0], command)]
    known = {key: word.text for key, word in command.environment.items() if not word.unknown}
    source = replace(
        source,
        environment={**file.environment, **known, **(source.environment if source.from_code else {})},
        host_limit=_host_limit(command, commands),
    )
    source = source.extended((), script.notes, (f"script=incomplete: {part}" for part in script.unread))
    if not source.from_code:
        source = _without_dots(_with_ray_variables(source, command))
        source = framework_named(source.framework or "").read_command(source)
    source = framework_named(source.framework or "").read_companions(source, commands)
    left_out = []
    if source.entry.endswith(".sh"):
        why = f"line {command.line} starts it, but it was not read, so its options are not counted."
        left_out.append(f"{canonical('script', source.entry)}: {why}")
    if len(training) > 1:
        others = first_few(sorted({other.line for other, _ in training[1:]}))
        why = (
            f"{file.name} starts more jobs (line {others}); only the first, on line {command.line}, is read."
        )
        left_out.append(f"jobs={len(training)}: {why}")
    notes = (
        f"The job on line {command.line} runs only if {cause.source} allows."
        for cause in command.conditions[:1]
    )
    return source.extended((), notes, left_out)


def _without_dots(source: Source) -> Source:
    """Among a pasted command's flags, `...` stands for more of them, and is no value of the one before."""
    dots = [word for word in source.arguments if word.text in ("...", "…")]
    if not dots or any(re.match(r"[+~]*\w+\.[\w.]+=", word.text) for word in source.arguments):
        return source
    why = f"line {dots[0].line} leaves some out with `...`; they are taken at their defaults."
    kept = tuple(word for word in source.arguments if word.text not in ("...", "…"))
    return replace(source, arguments=kept).extended(unmodelled=[f"arguments=unknown: {why}"])


def _is_other_node(command: Command, first: Command) -> bool:
    """Whether a script lists the same command again, for another node of the same job."""
    ranks = [each.environment.get("NODE_RANK") for each in (command, first)]
    same = [word.text for word in command.words] == [word.text for word in first.words]
    return same and len({rank.text for rank in ranks if rank}) == 2


def _with_ray_variables(source: Source, command: Command) -> Source:
    """The `env_vars` of `ray job submit --runtime-env`."""
    for launcher in command.launchers:
        file, inline = launcher.option("--runtime-env"), launcher.option("--runtime-env-json")
        document = _known_parts(inline) if inline else None
        if inline and not inline.unknown:
            document = load_json(inline.text, f"--runtime-env-json on line {inline.line}")
        elif file and (
            path := nearby_file(file.text.lstrip("/") if file.unknown else file.text, source.folder)
        ):
            document = load_mapping(path)
        elif not document and (given := file or inline):
            note = (
                f"Ray's runtime environment on line {given.line} is not read; give its variables with --env."
            )
            source = source.extended(notes=[note])
        if isinstance(document, dict) and isinstance(variables := document.get("env_vars"), dict):
            added = {str(key): str(value) for key, value in variables.items()}
            source = replace(source, environment={**source.environment, **added})
    return source


def _known_parts(word: Word) -> object:
    """Of JSON whose unknown parts lie within its strings, and so are empty."""
    with suppress(InputError):
        return load_json(word.text, "") if word.unknown and word.text.startswith("{") else None
    return None


def _split(command: Command) -> tuple[str, Sequence[Word]]:
    """The module, script or framework's subcommand that is started, and its arguments."""
    words = command.words
    program = words[0].text.rpartition("/")[2]
    if (program in _WITH_SUBCOMMANDS or hinted(program) == [program]) and len(words) > 1:
        return f"{program} {words[1].text}", words[2:]
    for index, word in enumerate(words[:6]):
        if word.text.endswith((".py", ".sh")) or (index and words[index - 1].text == "-m"):
            return word.text, words[index + 1 :]
        if "=" in word.text or word.text.startswith("--"):
            return "", words[index:]
    return "", words


def _started(command: Command, file: Source) -> Source | None:
    """The command as a source, if it may start a program with options."""
    entry, arguments = _split(command)
    has_options = any("=" in word.text or word.text.startswith("--") for word in arguments)
    if _TRAINS_NOTHING.search(entry):
        return None
    if command.words[0].text.rpartition("/")[2] in _UTILITIES or not (entry or has_options):
        return None
    return replace(file, entry=entry, command=command, arguments=tuple(arguments))


def _as_job(command: Command, file: Source) -> Source | None:
    """The command as a source, if it starts a framework's job."""
    source = _started(command, file)
    if source and (built := _built_by_python(source)):
        return built
    if source is None or (framework := detect(source, file.framework)) is None or foreign_to(source):
        return None
    return replace(source, framework=framework)


def _built_by_python(source: Source) -> Source | None:
    """The job of a Python file that the command starts, where that file is here and builds a trainer."""
    if not source.entry.endswith(".py") or any(
        "actor_rollout_ref." in word.text for word in source.arguments
    ):
        return None
    found = named_text(source.entry, source) or named_text(source.entry.lstrip("/"), source)
    if found is None or not re.search(r"\b(?:trl|unsloth)\b|GRPO", found[1]):
        return None
    from vrambench.frameworks.programs import read_started

    return read_started(source, *found)


def _runs(command: Command, script: str) -> bool:
    """Whether a command starts a script, and does not just name it, as `dirname` and `cp` do."""
    before = takewhile(lambda word: word.text != script, command.words)
    programs = [program_name(word) for word in before]
    return not programs or not programs[0] or bool({*SHELLS, *_SLURM, "qsub", "bsub"}.intersection(programs))


def _explain(commands: list[Command], script: Script, file: Source) -> None:
    name = file.name
    for command in commands:
        if (source := _started(command, file)) and (title := foreign_to(source)):
            raise refusal(f"{name}, line {command.line}", title)
    for command in commands:
        entry, place = _split(command)[0], f"{name}, line {command.line}"
        if entry.endswith(".sh") and _runs(command, entry) and entry != name:
            raise InputError(f"{place} starts {entry}. Give that script, and its variables with --env.")
    if stopped := [note for note in script.notes if "stops" in note]:
        raise InputError(
            f"{name} starts no job. {' '.join(stopped)} Set its variables with --env NAME=VALUE."
        )
    if script.unread:
        raise InputError(f"{name} starts no job by itself. {script.unread[0]}")


def _host_limit(job: Command, commands: Sequence[Command]) -> HostLimit | None:
    """The limit on the job's workers. In a Ray cluster they run in the step of `ray start`, not the job's."""
    ray = next((command for command in commands if "ray start" in _text(command)), None)
    launchers = [launcher for launcher in job.launchers if not ray or launcher.name != "srun"]
    if ray:
        launchers += [*ray.launchers, Launcher(ray.words[0].text, ray.words[1:])]
    stated = {name: word.text for name, word in job.environment.items() if not word.unknown}
    for launcher in launchers:
        if launcher.name in _SLURM:
            own = slurm_variables(" ".join("?" if word.unknown else word.text for word in launcher.arguments))
            if own.keys() & _MEMORY:
                stated = {name: value for name, value in stated.items() if name not in _MEMORY}
            stated |= own
        elif launcher.name in ("docker", "podman") and (size := launcher.option("--memory", "-m")):
            with suppress(ValueError):
                if size.text[-1:].isalpha() and (mib := size_mib(size.text)):
                    return HostLimit(mib, f"{launcher.name}'s --memory={size.text}")
    counts = {
        name.removeprefix("SLURM_"): int(value)
        for name, value in stated.items()
        if name.startswith("SLURM_") and re.fullmatch("[0-9]{1,12}", value)
    }
    return _of_slurm(counts)


def _text(command: Command) -> str:
    return " ".join(word.text for word in command.words[:60]) if command.words[0].text != "echo" else ""


def _of_slurm(counts: dict[str, int]) -> HostLimit | None:
    """`--mem=0` asks for all that a node has."""
    if mib := counts.get("MEM_PER_NODE"):
        return HostLimit(mib, "Slurm's --mem")
    nodes = counts.get("NNODES") or 1
    gpus = counts.get("GPUS_ON_NODE") or ceil(counts.get("GPUS", 0) / nodes)
    if mib := counts.get("MEM_PER_GPU"):
        return HostLimit(mib, "Slurm's --mem-per-gpu", per_gpu=True, gpus=gpus)
    if not (mib := counts.get("MEM_PER_CPU")):
        return None
    if cpus := counts.get("CPUS_PER_GPU"):
        return HostLimit(mib * cpus, f"Slurm's --mem-per-cpu for {cpus} CPUs a GPU", per_gpu=True, gpus=gpus)
    tasks = counts.get("NTASKS_PER_NODE") or ceil(counts.get("NTASKS", 1) / nodes)
    cpus = max(1, tasks * counts.get("CPUS_PER_TASK", 1))
    return HostLimit(mib * cpus, f"Slurm's --mem-per-cpu for {cpus} CPU(s)")
