"""What the frameworks share that take argparse's flags, and give each model a Ray actor of its own."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from vrambench.config.hydra_syntax import format_value
from vrambench.config.options import Options
from vrambench.config.settings import COMMAND_LINE, Setting, Source
from vrambench.config.values import count
from vrambench.errors import suggest
from vrambench.frameworks.cluster import read_cluster
from vrambench.frameworks.inputs import Inputs
from vrambench.frameworks.unsupported import UNKNOWN, Effect, record
from vrambench.spec import Job

BY_FLAG = "--gpus"  # the place of a setting that follows from it
NOTED = (  # the fields whose defaults matter enough to be stated
    *("trainer.strategy", "trainer.micro_batch", "trainer.batch_size", "trainer.reference"),
    *("trainer.algorithm", "rollout.utilization", "lengths.max_prompt", "lengths.max_response"),
)


def with_flags(source: Source, switches: Collection[str]) -> Source:
    """The source with its command's flags. `switches` take no value, and are spelt with underscores.

    A word of which nothing is known is the value of the flag before it only if that still wants one.
    """
    from vrambench.config.flags import flag_settings  # which imports the shell

    words, notes, unmodelled, wants_value = [], [], [], False
    for word in source.arguments:
        if word.unknown and not word.text and not wants_value:
            cause = word.unknown[0]
            if cause.kind.name == "UNSET":
                notes.append(f"{cause.source} on line {word.line} is taken as empty.")
            else:
                why = f"An argument on line {word.line} is ignored: it depends on {cause.describe()}."
                unmodelled.append(f"arguments=unknown: {why}")
            continue
        words.append(word)
        name = word.text[2:].replace("-", "_") if word.text.startswith("--") else "="
        wants_value = not ("=" in name or name in switches or name.startswith("no_"))
    return source.extended(flag_settings(words, source.name), notes, unmodelled)


def by_key(settings: Iterable[tuple[str, Setting]]) -> dict[str, Setting]:
    """The settings that hold in the end. Each keeps the key that was typed."""
    given: dict[str, Setting] = {}
    for key, setting in settings:
        given.pop(key, None)
        if setting.prefix != "~":
            given[key] = setting
    return given


def asked_cluster(inputs: Inputs, options: Options, nodes: str, per_node: str) -> tuple[int, int] | None:
    """The nodes and the GPUs on each that `--gpus` asks for, or this machine's if a script counts them."""
    if inputs.gpus is None and options.has(per_node) and (cause := options.given[per_node].unknown):
        if not inputs.local_gpus:
            raise options.error(per_node, f"depends on {cause}, or give --gpus.")
        return options.get(nodes, count), inputs.local_gpus
    if inputs.gpus is None:
        return None
    gpus, used = read_cluster(options, inputs, nodes, per_node)
    return used, gpus // used


def under_overrides(inputs: Inputs, values: Mapping[str, Any]) -> Source:
    """The file's settings, then those that follow from `--gpus`, then the overrides."""
    return inputs.source.extended((*(Setting(*item, BY_FLAG) for item in values.items()), *inputs.overrides))


def filed(options: Options) -> Iterator[tuple[str, Setting]]:
    """The settings that the user's own command holds."""
    return (item for item in options.given.items() if item[1].place not in (COMMAND_LINE, BY_FLAG))


def note_effects(
    job: Job, options: Options, effects: Mapping[str, Effect], harmless: re.Pattern[str], ran: bool
) -> None:
    """Record each option that no field holds. `effects` are by regular expression."""
    for key in filter(options.has, options.given):
        if effect := next((each for names, each in effects.items() if re.fullmatch(names, key)), None):
            record(job, options, key, effect)
        elif key not in options.defaults and not harmless.fullmatch(key):
            options.leave_out(key, UNKNOWN + ("" if ran else suggest(key, options.defaults)))


def as_flag(override: str, switches: Collection[str]) -> str:
    """An override as the command takes it. A switch has no way to say no."""
    key, _, value = override.partition("=")
    if key.replace("-", "_") not in switches and value != format_value(None):
        return f"--{key}={value}"
    return f"--{key}" if value == format_value(True) else f"(remove --{key})"
