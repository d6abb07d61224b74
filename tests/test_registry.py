import sys
from types import SimpleNamespace

import pytest

from vrambench.errors import InputError
from vrambench.registry import Registry


@pytest.fixture
def toys(tmp_path, monkeypatch):
    """A registry whose package has one module, and whose plugins are in the list `points`."""
    (tmp_path / "toybox").mkdir()
    (tmp_path / "toybox/__init__.py").touch()
    (tmp_path / "toybox/ball.py").write_text("import toybox\ntoybox.TOYS.register('football', 1)\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry = __import__("toybox").TOYS = Registry("toy", "toybox")
    registry.points = []
    monkeypatch.setattr(
        "importlib.metadata.entry_points", lambda group: {"vrambench.toys": registry.points}[group]
    )
    yield registry
    for name in ("toybox", "toybox.ball"):
        sys.modules.pop(name, None)


def plugin(name, load):
    return SimpleNamespace(name=name, value=f"package:{name}", load=load)


@pytest.mark.parametrize("name", ["footbal", None])
def test_an_unknown_name_is_refused_with_the_known_ones(toys, name):
    toys.points.append(plugin("kite", lambda: 2))
    with pytest.raises(InputError, match="The known ones are football, kite"):
        toys[name]


def test_a_name_is_not_taken_twice(toys):
    assert toys["football"] == 1
    with pytest.raises(InputError, match="registered already"):
        toys.register("football", 2)


def test_a_plugin_may_look_into_the_registry_as_it_loads(toys):
    toys.points += [plugin("box", toys.names), plugin("kite", lambda: 2)]
    assert toys["box"] == ["football", "kite"]


def test_a_broken_plugin_is_named_each_time_and_spoils_no_other(toys):
    toys.points += [plugin("broken", lambda: 1 / 0), plugin("kite", lambda: 2)]
    for _ in range(2):
        assert (toys["kite"], toys.names()) == (2, ["football", "kite"])
        with pytest.raises(InputError, match="package:broken cannot be loaded: division"):
            toys["broken"]
