"""Tells by its content what a file is, and takes the settings from it.

Importing every reader would take longer than a forecast, so each is imported when a file needs it.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vrambench.config.documents import MAX_BYTES, load_json, load_yaml
from vrambench.config.pasted import is_python, plain_texts
from vrambench.config.settings import MAX_SETTINGS, Setting, Source, flatten, placed, setting_from
from vrambench.errors import InputError
from vrambench.files.text import decode
from vrambench.frameworks.base import DEFAULT, detect, framework_named, frameworks, hinted
from vrambench.frameworks.foreign import check_is_ours, foreign_to, refusal
from vrambench.memory.engines import ENGINES
from vrambench.memory.forecast import unmodelled_of
from vrambench.memory.trainers import TRAINERS
from vrambench.spec import Job

_FIRST_LINE = re.compile(r"(?m)^[ \t]*+(?!//)([^#\s].{0,300})")
_YAML_START = re.compile(r"""---|%YAML|- |\{? ?["']?[\w.+/@<-]+["']?[ \t]*:(?:\s|$)""")
_JSON_START = re.compile(r"""\{\s*(?:["'}]|//)|\[\s*(?:["'][\w+~]|[{\]]|\[\s*\[)""")
_JSON_MEMBER = re.compile(r""""[^"]+"\s*:.*,\s*$""")
_OVERRIDE_LINE = re.compile(r"[a-z_][\w.]*=\S*")
_JOB_FIELDS = {"framework", "model", "device", "lengths", "rollout"}
_TRACE = re.compile(r"(?m)^\+{1,9} .*")
# What only a run prints: Ray's prefix, a step's metrics, settings, a traceback, a traced command.
_LOG_MARK = re.compile(
    rb"pid=\d+[,)]|step:\d+ - |job with overrides|\{'actor_rollout_ref':|Traceback \(most recent"
    rb"|GRPOConfig\(\s+_n_gpu|(?:mean|'completion)_length': |(?<![^\n])\++ (?:python|ray job)"
)
_LOG_DOCUMENT = re.compile(
    rb"""\{\s*"step": ?\d+,\s*"data"|\{(?=[^\[]{0,8192}"log_history")|\{(?=.*"output_type")""", re.DOTALL
)
WANDB_FILES = ("requirements.txt", "wandb-metadata.json", "output.log", "wandb-summary.json")


def is_log(head: bytes) -> bool:
    """Whether a file that begins so was written by a run. A script may quote a log in its comments."""
    text = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    if text.startswith(b":W&B") or _LOG_DOCUMENT.match(text):
        return True
    if re.search(rb'"(?:response_length/mean|completions/mean_length)": ?["\d]', text):
        return True
    if re.match(rb'\{\s*"', text):
        return False
    before = (text[max(0, found.start() - 500) : found.start()] for found in _LOG_MARK.finditer(text))
    return any(not each.rpartition(b"\n")[2].lstrip().startswith(b"#") for each in before)


def builds_trainer(head: bytes) -> bool:
    """Whether a file is a notebook whose own code sets a trainer up."""
    if len(head) > MAX_BYTES or b'"cell_type"' not in head[:100_000]:
        return False
    from vrambench.config.python.cells import cells_of

    with suppress(InputError):
        cells = cells_of(decode(head, ""), "")
        return any(re.search(r"(?:GRPO|RLOO|PPO)\w*Config\(|Trainer\(", cell.text) for cell in cells)
    return False


def wandb_files(path: Path) -> Path | None:
    """The `files` of the Weights & Biases run that a path is, or is one of wandb's own files in."""
    if path.is_dir():
        folders = [path / "files", path, path / "latest-run" / "files"]
    elif path.suffix == ".wandb":
        folders = [path.parent / "files"] if path == wandb_binary(path.parent / "files") else []
    else:
        folders = [path.parent] if path.name in ("config.yaml", *WANDB_FILES) and path.exists() else []
    for folder in folders:
        if any(folder.glob("wandb-*.json")) or (folder.absolute().name == "files" and wandb_binary(folder)):
            return folder
    return None


def wandb_binary(files: Path) -> Path | None:
    """The run's own record, which lies beside its `files`."""
    return min((files.parent if files.name else Path("..")).glob("run-*.wandb"), default=None)


def read_source(text: str, file: Source, overrides: tuple[Setting, ...] = ()) -> Source:
    """The settings in a script, a configuration, a log, or a pasted piece of one.

    `file` has its name, folder and environment, and the framework if the user names one.
    """
    name = file.name
    if len(text) > MAX_BYTES:
        raise InputError(f"{name} is larger than {MAX_BYTES / 1e6:.0f} MB, too large for this kind of file.")
    if not text.strip():
        raise InputError(f"{name} is empty.")
    errors = []
    for plain in plain_texts(text):
        try:
            source = _read_plain(plain, replace(file, overrides=overrides))
            if source and source.base:
                source = _composed(source, file.framework, overrides)
            if source:
                check_is_ours(source, file)
        except InputError as error:
            errors.append(error)
            continue
        if source and source.framework:
            environment = {**file.environment, **source.environment}
            source = replace(source, environment=environment, folder=file.folder, name=name)
            if (
                source.framework == "trl"
                and name.endswith((".yaml", ".yml"))
                and not (source.command or source.ran)
            ):
                from vrambench.frameworks.trl.recipes import with_launch

                return with_launch(source)
            return source
    if errors:
        raise errors[0]
    raise InputError(
        f"{name} holds no {' or '.join(each.title for each in frameworks())} settings. Give a launch script, "
        "a YAML or JSON configuration, or a log that prints one."
    )


def _composed(source: Source, named: str | None, overrides: tuple[Setting, ...]) -> Source:
    """With its Hydra file under its settings. They and the overrides may choose among a group's files."""
    from vrambench.config.hydra_defaults import compose

    owner = next(each for each in frameworks(source.framework or named or DEFAULT) if each.shipped_files)
    assert source.base and owner.shipped_files
    found = compose(source.base, (*source.settings, *overrides), owner.shipped_files)
    if source.framework is None:
        own = _of_settings(found.settings, named)
        if own.framework is None and found.unread and not found.inherits:
            raise InputError(
                f"{found.unread[0].partition(': ')[2]} Put it beside {source.base.primary.name}."
            )
        source = replace(own, framework=owner.name if found.inherits else own.framework)
    else:
        source = replace(source, settings=(*found.settings, *source.settings))
    return replace(source.extended(unmodelled=found.unread), groups=found.groups, base=None)


def _read_plain(text: str, file: Source) -> Source | None:
    first, name = _FIRST_LINE.search(text), file.name
    if first is None:
        return None
    if is_python(text, name):
        from vrambench.frameworks.programs import read_program

        return read_program(text, file)
    if file.arguments:
        source = _read_plain(text, replace(file, arguments=()))
        return source and replace(source, spare_flags=file.arguments)
    if text.lstrip().startswith("#!") and "python" not in text.lstrip().partition("\n")[0]:
        return _script(text, file)
    mentioned = [*filter(None, [file.framework]), *hinted(text)]
    asked = list(map(framework_named, mentioned) if mentioned else frameworks())
    if own := next(filter(None, (framework.read_text(text, name) for framework in asked)), None):
        return own
    if _JSON_START.match(text, first.start(1)):
        body = "\n" * text.count("\n", 0, first.start(1)) + text[first.start(1) :]
        return _document(load_json(body, name), {}, file)
    if _JSON_MEMBER.match(first[1]):
        members = text.rstrip().removesuffix("}").rstrip(",\n ")
        return _document(load_json("{" + members + "}", name), {}, file)
    mark = re.compile("|".join(each.command_mark for each in asked if each.command_mark) or "(?!)")
    if traced := _traced(text, mark):
        return _script(traced, file)
    if _YAML_START.match(first[1]):
        return _yaml_or_script(text, file, mark)
    return _script(text, file) or _assignments(text, file)


def _traced(text: str, mark: re.Pattern[str]) -> str | None:
    """The `set -x` line of a log that starts the trainer, alone and under its own line number."""
    for line in () if text.lstrip().startswith("#!") else _TRACE.finditer(text):
        # An option alone may be traced as it is assigned; a mark with a space is a command itself.
        if (found := mark.search(line[0])) and (" " in found[0] or re.search(r"\bpython", line[0])):
            is_script = line[0].rstrip().endswith("\\")
            return None if is_script else "\n" * text.count("\n", 0, line.start()) + line[0]
    return None


def _script(text: str, file: Source) -> Source | None:
    from vrambench.frameworks.scripts import read_script

    return read_script(text, file)


def _yaml_or_script(text: str, file: Source, mark: re.Pattern[str]) -> Source | None:
    """A command may be pasted under a line such as `Script:`, or be the `run` of a cluster's job file."""
    lines = (line for line in text.split("\n") if not line.lstrip().startswith("#"))
    has_command = mark.search(text) and any(map(mark.search, lines))
    try:
        document, numbers = load_yaml(text, file.name)
    except InputError:
        if has_command and (source := _script(text, file)):
            return source
        raise
    if isinstance(document, dict) and isinstance(document.get("defaults"), list):
        from vrambench.config.hydra_defaults import ConfigFile, document_of

        if title := foreign_to(_document(document, numbers, file)):
            raise refusal(file.name, title)
        primary = document_of(text, file.name, document, numbers)
        # A file of a group, such as `experiment/big.yaml`, names its parents from the folder above.
        folders = [file.folder, *file.folder.absolute().parents[: 1 if primary.package else 0]]
        return Source(base=ConfigFile(primary, folders))
    source = _document(document, numbers, file)
    owner = framework_named(source.framework) if source.framework else None
    if has_command and not (owner and re.search(owner.command_mark or "(?!)", text)):
        return _script(text, file) or source
    return source


def source_of_document(document: Any, file: Source) -> Source:
    """The settings of a configuration that is already parsed."""
    return _document(document, {}, file)


def _document(document: Any, lines: dict[str, int], file: Source) -> Source:
    name = file.name
    if isinstance(document, list):  # such as Hydra's `overrides.yaml`
        listed = (setting_from(item, name) for item in document[:MAX_SETTINGS] if isinstance(item, str))
        settings = [setting for setting in listed if setting]
    elif isinstance(document, dict):
        if {"hidden_size", "model_type"} <= document.keys() and "num_generations" not in document:
            raise InputError(f"{name} describes a model, not a job; give it with --model.")
        if isinstance(job := document.get("job", document), dict) and job.keys() >= _JOB_FIELDS:
            return _stored(Job.from_dict(job, f"{name}: job"), document.get("unmodelled"), name)
        settings = [placed(setting, lines) for setting in flatten(_unwrapped(document), name)]
    else:
        settings = []
    return _of_settings(settings, file.framework)


def _stored(job: Job, listed: Any, name: str) -> Source:
    """A job, forecast or run. The first release `listed` what is unmodelled beside the job, and not in it."""
    _ = ENGINES[job.rollout.engine], job.trainer and TRAINERS[job.trainer.strategy]  # raises if unknown
    beside = (
        (str(part) for part in listed if part not in unmodelled_of(job)) if isinstance(listed, list) else ()
    )
    return framework_named(job.framework).settings_of(
        replace(job, unmodelled=(*job.unmodelled, *beside)), name
    )


def _of_settings(settings: Iterable[Setting], named: str | None) -> Source:
    """A run's saved configuration may have kept the `+` of Hydra's overrides in its keys."""
    plain = tuple(replace(s, key=s.key.lstrip("+"), prefix="+") if s.key[:1] == "+" else s for s in settings)
    # Only a configuration that a run wrote out has its `_target_`s.
    ran = any(setting.key.endswith("._target_") for setting in plain)
    return Source(detect(Source(settings=plain), named), plain, ran=ran)


def _unwrapped(document: dict[Any, Any]) -> dict[Any, Any]:
    """Weights & Biases stores each setting under `value`."""
    return {
        key: item["value"]
        if isinstance(item, dict) and "value" in item and item.keys() <= {"value", "desc"}
        else item
        for key, item in document.items()
    }


def _assignments(text: str, file: Source) -> Source | None:
    """Lines of `key=value` alone, which bash takes for variables unless the keys have dots."""
    lines = enumerate(text.split("\n", MAX_SETTINGS)[:MAX_SETTINGS], 1)
    words = [(number, word) for number, line in lines for word in line.partition("#")[0].split()[:100]]
    found = [
        setting_from(word.rstrip(","), f"{file.name}, line {n}")
        for n, word in words
        if _OVERRIDE_LINE.fullmatch(word)
    ]
    settings = tuple(setting for setting in found[:MAX_SETTINGS] if setting)
    return _of_settings(settings, file.framework) if len(settings) * 2 > len(words) else None
