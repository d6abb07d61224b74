"""The accelerate file and the flags that a recipe is launched with, from its repository's commands."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from vrambench.config.flags import flag_settings, launcher_settings
from vrambench.config.settings import Setting, Source
from vrambench.errors import InputError, first_few
from vrambench.files.locations import nearby_file
from vrambench.files.text import read_text
from vrambench.frameworks.trl.config import keys_by_name, name_of

_LAUNCHES = ("README*.md", "*.sh", "*.slurm", "*.sbatch", "scripts/*.sh", "slurm/*", "Makefile")
_COMMAND = re.compile(r"(?:accelerate launch|torchrun|trl (?:grpo|rloo)) (?:[^\n\\`]++|\\[ \t]*+\n?)*+")
_DISTRIBUTION = ("accelerate_config", "num_processes", "nproc_per_node", "distributed_type")
_ROOT_MARKS = (".git", "pyproject.toml", "setup.py")
_DEEPEST, _MOST_FILES, _MAX_BYTES = 5, 60, 200_000


def with_launch(source: Source) -> Source:
    """A recipe says nothing of its GPUs. Pasted text has no place, so nothing is looked up for it."""
    recipe = source.folder / Path(source.name).name
    stated = keys_by_name(each.key for each in source.settings)
    with suppress(OSError, ValueError):
        if recipe.is_file() and not stated.keys() & set(_DISTRIBUTION):
            return _launched(source, recipe.resolve())
    return source


def _launched(source: Source, recipe: Path) -> Source:
    folders = _folders(recipe)
    found = {tuple((each.key, str(each.value)) for each in own): own for own in _launches(recipe, folders)}
    if len(found) == 1:
        (settings,) = found.values()
        flags = " ".join(f"--{each.key} {str(each.value).rpartition('/')[2]}" for each in settings)
        note = f"The recipe is taken to be launched as at {settings[0].place}, with {flags}."
    elif len(beside := _accelerate_files(recipe.parent, "*.y*ml")) == 1 and not found:
        settings = [Setting("config_file", str(beside[0]), source.name)]
        note = f"The recipe is taken to be launched with the accelerate file beside it, {beside[0].name}."
    else:
        near = [each for folder in folders for each in _accelerate_files(folder, "*accelerate*/*.y*ml")]
        names = first_few([each.name for each in beside + near])
        note = f"No one command launches the recipe; give accelerate_config=FILE, of {names}."
        return source.extended(notes=[note] if beside or near else [])
    other = " Name another with accelerate_config=FILE."
    return source.extended(settings, [note + other])


def _folders(recipe: Path) -> list[Path]:
    """Up to the repository's root; outside a repository, the recipe's own alone."""
    above = recipe.parents[:_DEEPEST]
    roots = (n for n, folder in enumerate(above, 1) if any((folder / mark).exists() for mark in _ROOT_MARKS))
    return list(above[: next(roots, 1)])


def _text(file: Path) -> str:
    with suppress(InputError):
        return read_text(file, _MAX_BYTES, stored=True)
    return ""


def _accelerate_files(folder: Path, pattern: str) -> list[Path]:
    files = sorted(islice(folder.glob(pattern), _MOST_FILES))
    return [file for file in files if re.search(r"(?m)^distributed_type:", _text(file))]


def _launches(recipe: Path, folders: list[Path]) -> Iterator[list[Setting]]:
    """The flags that bear on memory in each command whose `--config` is the recipe."""
    files = (file for folder in folders for pattern in _LAUNCHES for file in sorted(folder.glob(pattern)))
    for file in islice(files, _MOST_FILES):
        text = _text(file)
        for found in islice(_COMMAND.finditer(text), _MOST_FILES) if recipe.name in text else ():
            if recipe.name in found[0] and (own := _flags(found, file, recipe, folders[-1])):
                yield own


def _flags(found: re.Match[str], file: Path, recipe: Path, root: Path) -> list[Setting]:
    from vrambench.shell import evaluate_script, unwrap

    def located(setting: Setting) -> Path | None:
        paths = (folder / str(setting.value) for folder in (file.parent, root))
        return next(filter(None, (nearby_file(str(path), root) for path in paths)), None)

    with suppress(InputError, IndexError):
        lines = "\n" * found.string.count("\n", 0, found.start())
        command = unwrap(evaluate_script(lines + found[0], str(file)).commands[0])
        flags = flag_settings(command.words, str(file))
        if any(each.key == "config" and (path := located(each)) and path.samefile(recipe) for each in flags):
            own = [
                each
                for each in (*launcher_settings(command, str(file)), *flags)
                if name_of(each.key) in _DISTRIBUTION
            ]
            own = [replace(each, value=str(located(each) or each.value)) for each in own]
            # The same command's other flags win over the recipe, and may move vLLM onto the trainer's GPUs.
            own += (each for each in flags if name_of(each.key) not in (None, *_DISTRIBUTION))
            return [each for each in own if not each.unknown]
    return []
