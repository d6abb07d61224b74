"""Old places lead to the very objects of the new ones, however they are asked for."""

import pickle
import pkgutil
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

import vrambench
from vrambench.aliases import MOVED

PACKAGE = Path(vrambench.__file__).parent


def fresh(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=PACKAGE.parent)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("old", "new"), MOVED.items())
def test_an_old_place_gives_the_new_object(old, new):
    thing = pkgutil.resolve_name(f"vrambench.{new}")
    module, _, name = f"vrambench.{old}".partition(":")
    if name:
        assert getattr(import_module(module), name) is thing
        assert pickle.loads(f"c{module}\n{name}\n.".encode()) is thing
    else:
        assert import_module(module) is thing
        assert thing.__spec__.name == thing.__name__ != module
        path = PACKAGE / old.replace(".", "/")
        assert not path.with_suffix(".py").exists(), "an alias hides this module"
        assert not (path / "__init__.py").exists(), "an alias hides this package"


@pytest.mark.parametrize(
    "program",
    [
        "import vrambench.frameworks.logs.scanner as old",
        "import vrambench.frameworks.logs.scanner; old = vrambench.frameworks.logs.scanner",
        "import vrambench.frameworks; old = vrambench.frameworks.logs.scanner",
        "from vrambench.frameworks.logs import scanner as old",
        "from vrambench.frameworks import logs; old = logs.scanner",
    ],
)
def test_a_module_of_a_moved_package_is_loaded_once(program):
    fresh(f"{program}\nimport vrambench.logs.scanner as new\nassert old is new")


def test_what_never_existed_is_still_an_error():
    assert find_spec("vrambench.frameworks.logs.nothing") is None
    with pytest.raises(ModuleNotFoundError, match=r"frameworks\.logs\.nothing"):
        import_module("vrambench.frameworks.logs.nothing")
    with pytest.raises(ImportError, match="nothing"):
        from vrambench.catalog.behaviour import nothing  # noqa: F401
    assert not hasattr(import_module("vrambench.frameworks"), "nothing")


def test_importing_the_package_loads_no_alias_and_no_library():
    fresh(
        "import sys; before = set(sys.modules); import vrambench\n"
        "new = {m for m in set(sys.modules) - before if m.split('.')[0] not in sys.stdlib_module_names}\n"
        "assert new == {'vrambench', 'vrambench._version', 'vrambench.aliases', 'vrambench.errors'}, new"
    )
