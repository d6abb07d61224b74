"""The interface of whichever vrambench is imported, as JSON values."""

import dataclasses
import enum
import inspect
import typing

import typer.main

from vrambench.cli.main import build_app


def parameters(function):
    """`name`, `name=default`, `*name` and `**name`, with `*` before those that are keywords only."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # an exception
        return None
    words = []
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        plain = isinstance(each.default, str | int | float | tuple | None)
        default = "" if each.default is each.empty else f"={each.default!r}" if plain else "=..."
        words.append(stars + each.name + default)
    return words


def members(kind):
    """The public attributes that vrambench gives a class, with the parameters of the methods among them."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("vrambench")]
    names = {name for base in own for name in [*vars(base), *inspect.get_annotations(base)]}
    found = {name: getattr(kind, name, None) for name in sorted(names) if not name.startswith("_")}
    return {name: parameters(it) if callable(it) else None for name, it in found.items()}


def describe(thing):
    if not callable(thing) or typing.get_origin(thing):
        return {}
    if not inspect.isclass(thing):
        return {"parameters": parameters(thing)}
    if issubclass(thing, enum.Enum):
        return {"values": {member.name: member.value for member in thing}}
    # A dataclass with slots is pickled as the list of its fields' values.
    slots = list(vars(thing).get("__slots__", ())) if dataclasses.is_dataclass(thing) else []
    return {"parameters": parameters(thing), "members": members(thing), "slots": slots}


def handed_out(thing):
    """vrambench's classes that a function returns or a class holds."""
    if inspect.isclass(thing) and dataclasses.is_dataclass(thing):
        hints = [field.type for field in dataclasses.fields(thing)]
    else:
        hints = [inspect.get_annotations(thing).get("return")] if inspect.isfunction(thing) else []
    while hints:
        hints += typing.get_args(hint := hints.pop())
        if inspect.isclass(hint) and hint.__module__.startswith("vrambench"):
            yield hint


def commands(command=None, words=()):
    """Each command's flags, and its arguments by place. `!` marks what is required, `=` takes a value."""
    command = command or typer.main.get_command(build_app())
    found = {}
    for name, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, (*words, name))
    taken, place = [], 0
    for each in command.params:
        if each.param_type_name == "argument":
            names = [f"argument {(place := place + 1)}{'...' * (each.nargs < 0)}"]
        else:
            names = [name + "=" * (not each.is_flag) for name in [*each.opts, *each.secondary_opts]]
        taken += [name + "!" * each.required for name in names]
    return found or {" ".join(words): taken}


def keys(value, path=""):
    """The path of every key of a JSON value, with `[]` for the items of a list."""
    if isinstance(value, dict):
        return {
            each for key, item in value.items() for each in {f"{path}.{key}", *keys(item, f"{path}.{key}")}
        }
    return {each for item in value for each in keys(item, f"{path}[]")} if isinstance(value, list) else set()
