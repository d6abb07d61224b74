"""docs/python.md lists the public names, and a class name means one thing."""

import ast
import pkgutil
import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path

from vrambench.aliases import MOVED

ROOT = Path(__file__).resolve().parent.parent
SOURCES = sorted((ROOT / "vrambench").rglob("*.py"))
ROWS = re.findall(
    r"^\| `(vrambench[\w.]*)` \| ([^|]*)\|", (ROOT / "docs/python.md").read_text(), re.MULTILINE
)
LISTED = {(module, name) for module, names in ROWS for name in re.findall(r"`(\w+)`", names)}


def test_each_listed_name_is_at_its_current_place():
    assert len(LISTED) > 50
    for module, name in LISTED:
        assert import_module(module).__name__ == module
        assert f"{module.removeprefix('vrambench.')}:{name}" not in MOVED
        pkgutil.resolve_name(f"{module}:{name}")


def test_what_a_package_exports_is_listed():
    packages = (".".join(path.parent.relative_to(ROOT).parts) for path in SOURCES if path.stem == "__init__")
    exported = {(each, name) for each in packages for name in getattr(import_module(each), "__all__", ())}
    assert not exported - LISTED


def test_what_the_manual_and_the_examples_import_is_listed():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md"), *(ROOT / "examples").glob("*.py")]
    text = "\n".join(page.read_text() for page in pages)
    imports = re.findall(r"^ *from (vrambench[\w.]*) import (\([^)]*\)|[\w, ]+)", text, re.MULTILINE)
    used = {(module, name) for module, names in imports for name in re.findall(r"\w+", names)}
    used |= set(re.findall(r"\b(vrambench[\w.]*)\.(\w+)\(", text))
    assert not used - LISTED


def test_no_class_name_is_defined_twice():
    places = defaultdict(list)
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(str(path.relative_to(ROOT)))
    assert not {name: paths for name, paths in places.items() if len(paths) > 1}
