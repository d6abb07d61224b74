"""Programs and scripts written against edbfa65 keep working. record.py made the two listings."""

import json
import pkgutil
from dataclasses import MISSING, fields
from pathlib import Path

import pytest

from tests.released import interface

NAMES, COMMANDS = (
    json.loads(Path(__file__).with_name(f"{n}.json").read_text()) for n in ("names", "commands")
)


def refused_calls(old, new):
    """How a call that the old parameters took could fail, or mean something else, with the new ones."""
    if old is None or new is None:
        return [] if old == new or new is None else ["it has become a method"]

    def split(words):
        end = next((place for place, word in enumerate(words) if word.startswith("*")), len(words))
        by_name = {word.partition("=")[0]: word for word in words if word != "*"}
        return list(by_name)[:end], by_name

    (old_order, was), (new_order, now) = split(old), split(new)
    problems = [f"{name} is gone" for name in was if name not in now]
    problems += [
        f"{word} is now {now[name]}" for name, word in was.items() if "=" in word != now.get(name, word)
    ]
    problems += [
        f"{name} is required" for name, word in now.items() if name not in was and word.isidentifier()
    ]
    return problems + [f"the order is {new_order}"] * (new_order[: len(old_order)] != old_order)


@pytest.mark.parametrize(
    ("new", "refused"),
    [
        (["a", "b=1", "c=2", "*", "k=0", "j=0"], False),
        (["a=0", "b=1", "k=0"], False),
        (["a", "c=2", "b=1", "*", "k=0"], True),
        (["a", "*", "b=1", "k=0"], True),
        (["a", "b=2", "*", "k=0"], True),
        (["a", "b=1", "*", "k=0", "j"], True),
        (["a", "b=1"], True),
    ],
)
def test_the_comparison_tells_additions_from_breaks(new, refused):
    assert bool(refused_calls(["a", "b=1", "*", "k=0"], new)) is refused


@pytest.mark.parametrize("place", NAMES)
def test_a_public_name_is_where_it_was_and_takes_the_same_calls(place):
    old, new = NAMES[place], interface.describe(pkgutil.resolve_name(place))
    problems = refused_calls(old["parameters"], new["parameters"]) if "parameters" in old else []
    for name, parameters in old.get("members", {}).items():
        found = refused_calls(parameters, new["members"][name]) if name in new["members"] else ["it is gone"]
        problems += [f"{name}: {problem}" for problem in found]
    assert not problems
    assert old.get("values", {}).items() <= new.get("values", {}).items()


@pytest.mark.parametrize("place", [place for place in NAMES if NAMES[place].get("slots")])
def test_an_old_pickle_fills_the_right_fields_and_the_new_ones_get_their_defaults(place):
    kind, old = pkgutil.resolve_name(place), NAMES[place]["slots"]
    instance = object.__new__(kind)
    instance.__setstate__(list(old))
    assert [getattr(instance, name) for name in old] == old
    for field in fields(kind)[len(old) :]:
        default = field.default_factory() if field.default is MISSING else field.default
        assert getattr(instance, field.name) == default, "add its module to aliases.GROWN"


def test_every_command_takes_its_flags_and_requires_no_more():
    today = interface.commands()
    for command, old in COMMANDS.items():
        taken = {word.rstrip("!") for word in today[command]}
        assert {word.rstrip("!") for word in old} <= taken, command
        assert {word for word in today[command] if word.endswith("!")} <= set(old), command
