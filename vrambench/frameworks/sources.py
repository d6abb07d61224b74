"""Tells by its content what a file is, and takes the settings from it.

Importing every reader would take longer than a forecast, so each is imported when a file needs it.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vrambench.config.documents import MAX_BYTES, load_json, load_yaml, parse_python
from vrambench.config.pasted import plain_texts
from vrambench.config.settings import (
    MAX_SETTINGS,
    VERL_KEY,
    Context,
    Framework,
    Setting,
    Source,
    flatten,
    placed,
    setting_from,
)
from vrambench.errors import InputError
from vrambench.frameworks.printed import read_log, traced_launch
from vrambench.spec import Job

_FIRST_LINE = re.compile(r"(?m)^[ \t]*+(?!//)([^#\s].{0,300})")
_YAML_START = re.compile(r"""---|%YAML|- |\{? ?["']?[\w.+/@<-]+["']?[ \t]*:(?:\s|$)""")
_JSON_START = re.compile(r"""\{\s*(?:["'}]|//)|\[\s*(?:["'][\w+~]|[{\]]|\[\s*\[)""")
_PYTHON_START = re.compile(r"import \w|from [\w.]+ import |\"\"\"")
_JSON_MEMBER = re.compile(r""""[^"]+"\s*:.*,\s*$""")
_OVERRIDE_LINE = re.compile(r"[a-z_][\w.]*=\S*")
_TRL_KEY = re.compile(
    r"(?:.*\.)?(?:per_device_\w*batch_size|num_generations|max_completion_length|use_vllm|vllm_\w+|use_peft)"
)
_JOB_FIELDS = {"framework", "model", "device", "lengths", "rollout"}
_NOT_TELLING = ("dtype", "temperature", "max_steps", "max_prompt_length")


def read_source(
    text: str, name: str, env: Mapping[str, str], folder: Path, overrides: tuple[Setting, ...] = ()
) -> Source:
    """The settings in a script, a configuration, a log, or a pasted piece of one."""
    if len(text) > MAX_BYTES:
        raise InputError(f"{name} is larger than {MAX_BYTES / 1e6:.0f} MB, too large for this kind of file.")
    if not text.strip():
        raise InputError(f"{name} is empty.")
    errors, context = [], Context(name, env, folder, overrides)
    for plain in plain_texts(text):
        try:
            source = _read_plain(plain, context)
        except InputError as error:
            errors.append(error)
            continue
        if source and source.framework:
            return replace(source, environment={**env, **source.environment}, folder=folder)
    raise (
        errors[0]
        if errors
        else InputError(
            f"{name} holds no verl or TRL settings. Give a launch script, a YAML or JSON configuration, "
            "or a log that prints one."
        )
    )


def framework_of(settings: Iterable[Setting]) -> Framework | None:
    """Whose options these are, if any of them tells."""
    keys = [setting.key for setting in settings]
    if any(key.lstrip("+").startswith("actor_rollout_ref.") for key in keys):
        return "verl"
    from vrambench.frameworks.trl.config import DEFAULTS

    if any(_TRL_KEY.fullmatch(key) or (key in DEFAULTS and key not in _NOT_TELLING) for key in keys):
        return "trl"
    return "verl" if any(VERL_KEY.match(key) for key in keys) else None


def _read_plain(text: str, context: Context) -> Source | None:
    first, name = _FIRST_LINE.search(text), context.name
    if first is None:
        return None
    if text.lstrip().startswith("#!") and "python" not in text.lstrip().partition("\n")[0]:
        return _script(text, context)
    if logged := read_log(text, name):
        return logged
    if "GRPOConfig(" in text and (written := _python(text, name)):
        return written
    if _JSON_START.match(text, first.start(1)):
        body = "\n" * text.count("\n", 0, first.start(1)) + text[first.start(1) :]
        return _document(load_json(body, name), {}, name)
    if _JSON_MEMBER.match(first[1]):
        return _document(
            load_json("{" + text.rstrip().removesuffix("}").rstrip(",\n ") + "}", name), {}, name
        )
    if _PYTHON_START.match(first[1]) and "verl" in text and parse_python(text):
        raise InputError(
            f"{name} is Python, which is not run. Give the command that it starts, or the log of a run."
        )
    if traced := traced_launch(text):
        return _script(traced, context)
    if _YAML_START.match(first[1]):
        return _yaml_or_script(text, context)
    return _script(text, context) or _assignments(text, name)


def _script(text: str, context: Context) -> Source | None:
    from vrambench.frameworks.scripts import read_script

    return read_script(text, context)


def _yaml_or_script(text: str, context: Context) -> Source | None:
    """A command may be pasted under a line such as `Script:`, or be the `run` of a cluster's job file."""
    has_command = "actor_rollout_ref." in text and re.search(r"actor_rollout_ref\.[\w.]{1,100}=", text)
    try:
        document, lines = load_yaml(text, context.name)
    except InputError:
        if has_command and (source := _script(text, context)):
            return source
        raise
    if isinstance(document, dict) and isinstance(document.get("defaults"), list):
        return _composed(text, document, lines, context)
    source = _document(document, lines, context.name)
    return _script(text, context) if has_command and source.framework != "verl" else source


def _composed(text: str, document: dict[Any, Any], lines: dict[str, int], context: Context) -> Source:
    from vrambench.config.hydra_defaults import compose, document_of

    primary = document_of(text, context.name, document, lines)
    # A file of a group, such as `experiment/big.yaml`, names its parents from the folder above.
    folders = [context.folder, *context.folder.absolute().parents[: 1 if primary.package else 0]]
    found = compose(primary, folders, context.overrides)
    source = _of_settings(list(found.settings))
    if source.framework is None and found.unread and not found.from_verl:
        raise InputError(f"{found.unread[0]} Put it beside {context.name}.")
    framework = "verl" if found.from_verl else source.framework
    return replace(source, framework=framework, unmodelled=found.unread, groups=found.groups)


def _python(text: str, name: str) -> Source | None:
    from vrambench.frameworks.trl.arguments import python_settings

    if not (settings := python_settings(text, name)):
        return None
    unpacked = [
        f"{setting.place}: the arguments behind ** are not read."
        for setting in settings
        if setting.key.endswith("**")
    ]
    note = f"{name} is read, not run: only the plain arguments of GRPOConfig and its companions count."
    kept = tuple(setting for setting in settings if not setting.key.endswith("**"))
    return Source("trl", kept, from_code=True, notes=(note,), unmodelled=tuple(unpacked))


def _document(document: Any, lines: dict[str, int], name: str) -> Source:
    if isinstance(document, list):  # such as Hydra's `overrides.yaml`
        listed = (setting_from(item, name) for item in document[:MAX_SETTINGS] if isinstance(item, str))
        settings = [setting for setting in listed if setting]
    elif isinstance(document, dict):
        if {"hidden_size", "model_type"} <= document.keys() and "num_generations" not in document:
            raise InputError(f"{name} describes a model, not a job; give it with --model.")
        if isinstance(job := document.get("job", document), dict) and job.keys() >= _JOB_FIELDS:
            from vrambench.frameworks.stored import source_of

            return source_of(Job.from_dict(job, f"{name}: job"), name)
        if "log_history" in document:
            raise InputError(f"{name} is a trainer's state, not a job; give it with --lengths.")
        settings = [placed(setting, lines) for setting in flatten(_unwrapped(document), name)]
    else:
        settings = []
    return _of_settings(settings)


def _of_settings(settings: list[Setting]) -> Source:
    framework = framework_of(settings) or _by_other_names(settings)
    if framework == "verl":
        settings = [
            replace(s, key=s.key.lstrip("+"), prefix="+") if s.key.startswith("+") else s for s in settings
        ]
    # Only a configuration that verl wrote out has its `_target_`s.
    return Source(framework, tuple(settings), ran=any(s.key.endswith("._target_") for s in settings))


def _by_other_names(settings: list[Setting]) -> Framework | None:
    """A run configuration of the user's own may have TRL's settings under other names alone."""
    from vrambench.frameworks.trl.config import name_of

    return "trl" if len({name_of(setting.key) for setting in settings} - {None}) >= 3 else None


def _unwrapped(document: dict[Any, Any]) -> dict[Any, Any]:
    """Weights & Biases stores each setting under `value`."""
    return {
        key: item["value"]
        if isinstance(item, dict) and "value" in item and item.keys() <= {"value", "desc"}
        else item
        for key, item in document.items()
    }


def _assignments(text: str, name: str) -> Source:
    """Lines of `key=value` alone, which bash takes for variables unless the keys have dots."""
    lines = enumerate(text.split("\n", MAX_SETTINGS)[:MAX_SETTINGS], 1)
    words = [(number, word) for number, line in lines for word in line.partition("#")[0].split()[:100]]
    found = [
        setting_from(word.rstrip(","), f"{name}, line {n}")
        for n, word in words
        if _OVERRIDE_LINE.fullmatch(word)
    ]
    settings = tuple(setting for setting in found[:MAX_SETTINGS] if setting)
    return Source(framework_of(settings) if len(settings) * 2 > len(words) else None, settings)
