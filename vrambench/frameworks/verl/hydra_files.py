"""The configuration file that a verl command starts from: by `--config-name`, else its entry point's own."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vrambench.config.documents import MAX_BYTES
from vrambench.config.hydra_defaults import ConfigFile, config_file, load
from vrambench.config.settings import Source
from vrambench.config.values import canonical
from vrambench.errors import InputError, first_few
from vrambench.files.locations import nearby_file
from vrambench.files.text import read_text
from vrambench.frameworks.verl.defaults import VERL_ENTRY, implied_by, is_verls_own
from vrambench.shell import Launcher, Word

_OWN_WORKER = re.compile(r"(?m)^[ \t]*+from (?!verl\b)[\w.]{1,200} import [\w, ]{0,200}?\b(\w{0,80}Worker)\b")


def with_config_file(source: Source) -> Source:
    """The source with the file under its settings, or with a sentence on why it has none."""
    code = _entry_code(source)
    flags, declared, name = Launcher("hydra", source.arguments), _declared(code), source.name
    if workers := sorted(set(_OWN_WORKER.findall(code))):
        note = f"{source.entry} brings its own {first_few(workers)}, whose code is not read"
        source = source.extended(notes=[f"{note}; it is taken to use memory as verl's workers do."])
    named = flags.option("--config-name", "-cn")
    stem = (named.text if named else declared.get("name", "ppo_trainer")).removesuffix(".yaml")
    path = (
        None if named and named.unknown else config_file(stem, _folders(flags, declared.get("path"), source))
    )
    if path and not (_is_packaged(str(path.parent)) and is_verls_own(stem, name)):
        others = _named(flags.option("--config-dir", "-cd"), source.folder)
        root = path.parents[stem.count("/")] if not stem.startswith(("/", ".")) else path.parent
        source = replace(source, base=ConfigFile(load(path), [root, *others]))
        return source.extended(notes=[f"The options lie over those of {path}."])
    source = replace(source, settings=(*implied_by(stem, name), *source.settings))
    if not is_verls_own(stem, f"{name}, line {named.line}" if named else name) or (named and named.unknown):
        why = "the file is not here, so verl's defaults take the place of its own."
        return source.extended(unmodelled=[f"{canonical('--config-name', stem)}: {why}"])
    stated = flags.option("--config-path", "-cp")
    if stated and (stated.unknown or stated.text.startswith("/")) and not _is_packaged(stated.text):
        why = f"{stem}.yaml is not here, in {stated.text:.80}, so verl's own is taken."
        return source.extended(unmodelled=[f"{canonical('--config-path', stated.text)}: {why}"])
    if source.entry and not VERL_ENTRY.search(source.entry):
        return source.extended(notes=[f"{source.entry} is read with the defaults of verl.trainer.main_ppo."])
    return source


def _entry_file(source: Source) -> Path | None:
    if not source.entry or source.entry.endswith(".sh") or VERL_ENTRY.search(source.entry):
        return None
    file = source.entry if source.entry.endswith(".py") else source.entry.replace(".", "/") + ".py"
    # A package may be checked out under another name, as verl's `recipe` is on its own.
    inner = file.lstrip("/").partition("/")[2]
    names = (file, file.lstrip("/"), *([inner] if "/" in inner else []))
    return next(filter(None, (nearby_file(name, source.folder) for name in names)), None)


def _entry_code(source: Source) -> str:
    """The text of an entry point of the user's own."""
    with suppress(InputError):
        if path := _entry_file(source):
            return read_text(path, MAX_BYTES)
    return ""


def _declared(code: str) -> dict[str, str]:
    """The `config_path` and `config_name` of `@hydra.main`."""
    call = re.search(r"@hydra\.main\([^)]{0,500}", code)
    return dict(re.findall(r"""config_(path|name) *= *["']([^"']*)["']""", call[0])) if call else {}


def _folders(flags: Launcher, declared: str | None, source: Source) -> list[Path]:
    """Hydra takes a relative `--config-path` from the entry point's folder, and `--config-dir` from here."""
    stated, entry = flags.option("--config-path", "-cp"), _entry_file(source)
    named = flags.option("--config-name", "-cn")
    path = stated or Word(declared or "config", 0)
    is_relative = not (path.unknown or path.text.startswith("/"))
    folders = [entry.parent / path.text] if entry and is_relative else []
    if is_relative and VERL_ENTRY.search(source.entry):
        folders += _named(Word(f"verl/trainer/{path.text}", 0), source.folder)
    # A file under one of verl's own names is the job's only if the command leads to it.
    if named and not named.text.startswith("ppo_"):
        folders += _named(path, source.folder) + _named(Word("config", 0), source.folder) + [source.folder]
    elif not is_relative or path.text.strip("./") != "config":
        folders += _named(path, source.folder)
    folders += _named(flags.option("--config-dir", "-cd"), source.folder)
    return folders


def _named(word: Word | None, folder: Path) -> list[Path]:
    """Where a folder that the script names may be, if the script is run from here or from near its own."""
    if word is None:
        return []
    text = word.text.lstrip("/") if word.unknown else word.text
    bases = (folder, Path()) if word.unknown else (Path(), folder)
    return [base / text for base in (*bases, *folder.absolute().parents[:3])]


def _is_packaged(folder: str) -> bool:
    return re.search(r"verl/(?:trainer|experimental/\w+)/config/?$", folder) is not None
