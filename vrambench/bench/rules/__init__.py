"""Rules by name: our own, an entry point or `package.module:Class`. Each is imported only when used."""

import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from vrambench.bench.predictor import Predictor
from vrambench.bench.tasks import ALL, ALL_FIELD, FIELD_TRACKS, TIME_TRACK
from vrambench.errors import InputError, suggest

RULES = {
    "source_label": "vrambench.bench.rules.copying:SourceLabel",
    "always_approve": "vrambench.bench.rules.copying:AlwaysApprove",
    "always_reject": "vrambench.bench.rules.copying:AlwaysReject",
    "donor_copy": "vrambench.bench.rules.copying:DonorCopy",
    "component_regression": "vrambench.bench.rules.learned:ComponentRegression",
    "logistic": "vrambench.bench.rules.learned:Logistic",
    "lightgbm": "vrambench.bench.rules.learned:LightGBM",
    "timeline": "vrambench.bench.rules.timeline:TimelineRule",
    "shipped": "vrambench.bench.rules.timeline:Shipped",
}
TRIVIAL_RULES = ("always_approve", "always_reject")
# The others have a namesake for the field records.
_FIELD_RULES = RULES | {
    name: f"vrambench.bench.field.rules:Field{target.partition(':')[2]}"
    for name, target in RULES.items()
    if name not in TRIVIAL_RULES
}
_TIME_RULES = {"roofline": "vrambench.bench.field.times:Roofline"} | {
    name: f"vrambench.bench.field.times:Step{RULES[name].partition(':')[2]}"
    for name in ("source_label", "lightgbm", "timeline", "shipped")
}


def rules_of(selection: str) -> Mapping[str, str]:
    """The reference rules of a selection of tracks."""
    return (
        _TIME_RULES
        if selection == TIME_TRACK
        else _FIELD_RULES
        if selection in (ALL_FIELD, *FIELD_TRACKS)
        else RULES
    )


def load_rule(name: str, *, field: bool = False, track: str = ALL) -> type[Predictor]:
    """A reference rule, an entry point of the group `vrambench.rules`, or `package.module:Class`."""
    rule: type[Predictor] = load_plugin(
        name, rules_of(ALL_FIELD if field else track), "vrambench.rules", "predict"
    )
    return rule


def load_plugin(name: str, built_in: Mapping[str, str], group: str, method: str) -> Any:
    """The class that `name` stands for, which must have `method`. `group` is that of the entry points."""
    target = built_in.get(name.strip().lower().replace("-", "_"))
    if target is None:
        target = name if ":" in name else _installed(name, built_in, group)
    module_name, _, attribute = target.rpartition(":")
    found = _module(module_name, name)
    for part in attribute.split("."):
        if not hasattr(found, part):
            raise InputError(f"{name}: {module_name} has no {attribute!r}.{suggest(part, dir(found))}")
        found = getattr(found, part)
    if not callable(found) or not callable(getattr(found, method, None)):
        raise InputError(f"{name} is not a class with a method {method}(); see docs/benchmark.md.")
    return found


def _installed(name: str, built_in: Mapping[str, str], group: str) -> str:
    from importlib.metadata import entry_points

    installed = {point.name: f"{point.module}:{point.attr}" for point in entry_points(group=group)}
    if name not in installed:
        known = [*built_in, *installed]
        raise InputError(
            f"unknown rule {name!r}.{suggest(name, known)} Use one of {', '.join(known)}, "
            "or your own as package.module:Class."
        )
    return installed[name]


def _module(module_name: str, name: str) -> Any:
    """A module by dotted name, looked for in the working folder too, or by the path of its file."""
    folder = Path.cwd()
    if module_name.endswith(".py"):
        file = Path(module_name).resolve()
        if not file.is_file():
            raise InputError(f"{module_name}: no such file.")
        folder, module_name = file.parent, file.stem
    if not module_name.startswith("vrambench.") and str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        return import_module(module_name)
    except Exception as error:
        raise InputError(f"{name} cannot be imported: {type(error).__name__}: {error}") from error
