"""Programs that only start another program, and the variables that they set for it."""

import re
from collections.abc import Sequence
from dataclasses import replace

from vrambench.shell.limits import MAX_DEPTH
from vrambench.shell.result import Command, Launcher, Word
from vrambench.shell.syntax import word_set

SHELLS = frozenset({"bash", "sh", "zsh", "dash"})
_CONTAINERS = ("docker", "podman", "apptainer", "singularity")
_PLAIN = (
    "srun salloc sbatch nohup env time timeout stdbuf exec sudo nice ionice setsid taskset numactl "
    "unbuffer mpirun mpiexec torchrun deepspeed uvx"
)
# Each launcher, with the subcommands under which it starts something.
_LAUNCHERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_PLAIN.split(), ()),
    **dict.fromkeys(("uv", "conda", "mamba", "micromamba", "poetry", "pixi", "pdm", "pipenv"), ("run",)),
    **dict.fromkeys(_CONTAINERS, ("exec", "run")),
    "ray": ("job",),
    "accelerate": ("launch",),
    "nsys": ("profile",),
}
_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
}
# These take a Python file or module, with no interpreter in front of it.
_RUN_PYTHON = frozenset({"torchrun", "accelerate", "deepspeed", "uv"})
# Options whose value is a name of the user's choice, which may look like a program's.
_NAMING = word_set(
    "-n -p -J -w --name --prefix --python --job-name --partition --with --from --extra --group --workdir "
    "--chdir --cwd --project --directory --working-dir --container-name"
)
_TRL_COMMANDS = word_set("grpo rloo sft dpo kto reward ppo vllm-serve")
_PYTHON = re.compile(r"python[0-9.]*")
_SETTING = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SIZE = r"([0-9]{1,9}(?:\.[0-9]{1,3})?(?:[KMGTkmgt]i?[Bb]?)?)"
# From "Output environment variables" in sbatch's manual.
_SLURM_VARIABLES = {
    r"(?:--nodes[= ]|-N ?)([0-9]+)": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    r"--gpus-per-node[= ]((?:[\w-]+:)?[0-9]+)": ("SLURM_GPUS_PER_NODE",),
    r"(?:--gpus-per-node[= ]|--gres[= ]gpu:)(?:[\w-]+:)?([0-9]+)": ("SLURM_GPUS_ON_NODE",),
    r"(?:--gpus[= ]|-G ?)(?:[\w-]+:)?([0-9]+)": ("SLURM_GPUS",),
    r"(?:--ntasks[= ]|-n ?)([0-9]+)": ("SLURM_NTASKS",),
    r"--ntasks-per-node[= ]([0-9]+)": ("SLURM_NTASKS_PER_NODE",),
    r"(?:--cpus-per-task[= ]|-c ?)([0-9]+)": ("SLURM_CPUS_PER_TASK",),
    r"--cpus-per-gpu[= ]([0-9]+)": ("SLURM_CPUS_PER_GPU",),
    rf"--mem[= ] *{_SIZE}": ("SLURM_MEM_PER_NODE",),
    rf"--mem-per-gpu[= ] *{_SIZE}": ("SLURM_MEM_PER_GPU",),
    rf"--mem-per-cpu[= ] *{_SIZE}": ("SLURM_MEM_PER_CPU",),
}


def unwrap(command: Command) -> Command:
    """The Python, `trl` or shell command that the launchers in front of it start.

    The launchers go to `launchers`, and the variables that they set to `environment`. `torchrun x.py`
    becomes `python x.py`. `evaluate_script` has already replaced `bash -c "…"` by the commands inside.
    """
    for _ in range(MAX_DEPTH):
        if (inner := _unwrap_one(command)) is None:
            break
        command = inner
    return command


def program_name(word: Word) -> str:
    return word.text.rpartition("/")[2]


def _unwrap_one(command: Command) -> Command | None:
    words = command.words
    if not words:
        return None
    if words[0].unknown and not words[0].text and len(words) > 1:
        # `$PYTHON -m module` and `$LAUNCHER python …`, where the variable is unknown.
        if _is_python_operand(words, 1):
            return replace(command, words=(replace(words[0], text="python"), *words[1:]))
        return replace(command, words=words[1:]) if _starts_program("", words, 1) else None
    name, start = program_name(words[0]), 1
    if _PYTHON.fullmatch(name):
        start = next((i + 2 for i, word in enumerate(words[:4]) if word.text == "-m"), len(words))
        name = _MODULES.get(words[start - 1].text, "")
        if not name:
            return None
    elif not _is_launcher(words, 0):
        return None
    end = next((index for index in range(start, len(words)) if _starts_program(name, words, index)), None)
    if end is None:
        return None
    own, inner = words[start:end], words[end:]
    if inner[0].text in ("-m", "--module"):
        # The flag only says what the first operand is; more of the launcher's options may come between.
        names = (i for i in range(1, len(inner)) if re.fullmatch(r"[A-Za-z_][\w.]*", inner[i].text))
        module = next((i for i in names if i == 1 or "." in inner[i].text), 1)
        own, inner = own + inner[1:module], (Word("-m", inner[0].line), *inner[module:])
    if name in _RUN_PYTHON and (inner[0].text == "-m" or inner[0].text.endswith(".py")):
        inner = (Word("python", inner[0].line), *inner)
    return replace(
        command,
        words=inner,
        environment={**command.environment, **_settings(name, own)},
        launchers=(*command.launchers, Launcher(name, own)),
    )


def _is_python_operand(words: Sequence[Word], index: int) -> bool:
    text = next((word.text for word in words[index : index + 2] if word.text != "-u"), "")
    return text == "-m" or text.endswith(".py")


def _is_launcher(words: Sequence[Word], index: int) -> bool:
    if (subcommands := _LAUNCHERS.get(program_name(words[index]))) is None:
        return False
    return not subcommands or any(word.text in subcommands for word in words[index + 1 : index + 4])


def _starts_program(launcher: str, words: Sequence[Word], index: int) -> bool:
    """Launchers have too many options to list, so the program is found by its own name."""
    word, previous = words[index], words[index - 1].text
    name = program_name(word)
    if launcher in _RUN_PYTHON and word.text in ("-m", "--module"):
        return True
    if (previous in _NAMING and launcher != "time") or re.search("^-|[=:]", word.text):
        return False
    if launcher in _CONTAINERS and name == "exec":
        return False
    if name == "trl":
        return any(following.text in _TRL_COMMANDS for following in words[index + 1 : index + 2])
    if word.unknown and not word.text:
        may_be_python = launcher not in _RUN_PYTHON and not previous.startswith("-")
        return may_be_python and _is_python_operand(words, index + 1)
    interprets = bool(_PYTHON.fullmatch(name)) or name in SHELLS
    return interprets or name.endswith((".py", ".sh")) or _is_launcher(words, index)


def _settings(launcher: str, arguments: Sequence[Word]) -> dict[str, Word]:
    settings = {}
    for index, word in enumerate(arguments):
        text, option = word.text, arguments[index - 1].text if index else ""
        if text.startswith(("--env=", "--export=")):
            option, _, text = text.partition("=")
        if launcher in ("env", "sudo") or option in ("-e", "-x", "--env", "--export"):
            for item in re.split(r",(?=\w+=)", text) if option == "--export" else [text]:
                if setting := _SETTING.fullmatch(item):
                    settings[setting[1]] = replace(word, text=setting[2])
    return settings


def size_mib(text: str) -> int:
    """Slurm's sizes are in powers of 1,024, and in MiB without a suffix."""
    found = re.fullmatch(_SIZE, text)
    if found is None:
        raise ValueError(text)
    digits = text.rstrip("KMGTkmgtiBb")
    return int(float(digits) * 1024.0 ** ("KMGT".index((text[len(digits) :] or "M")[0].upper()) - 1))


def slurm_variables(options: str) -> dict[str, str]:
    """What Slurm would set for these options of `sbatch`, `salloc` or `srun`."""
    options = " " + re.sub("[\"']", "", options)
    found: dict[str, str] = {}
    for pattern, names in _SLURM_VARIABLES.items():
        for value in re.findall(rf"\s{pattern}(?!\S)", options)[-1:]:
            found |= dict.fromkeys(names, str(size_mib(value)) if "--mem" in pattern else value)
    return found
