"""What Python's built-ins and a few functions of well-known libraries give, worked out by our own code."""

import json
import math
import posixpath
import re
import shlex
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vrambench.config.python import outside, parsers
from vrambench.config.python.cells import MAGIC
from vrambench.config.python.expressions import MAX_ROUNDS
from vrambench.config.python.result import (
    SCALARS,
    UNPACKED,
    Call,
    Name,
    OwnClass,
    Part,
    PlacedDict,
    UnknownValue,
    cause_of,
)
from vrambench.config.python.state import MISSING, Raised

if TYPE_CHECKING:
    from vrambench.config.python.objects import Objects

DTYPES = {"half": "float16", "float": "float32"} | {name: name for name in ("bfloat16", "float16", "float32")}
_TYPES: dict[str, type] = {each.__name__: each for each in (bool, int, float, str, list, tuple, dict)}
_BEFORE_AMPERE = re.compile(r"(?<![a-z0-9])(?:t4|[pv]100s?|k80)(?![0-9])|[12]0[678]0", re.IGNORECASE)


def _rounded(number: float, digits: int | None = None) -> float:
    return round(number, digits and max(-40, min(40, digits)))


def _range(*ends: int) -> list[int]:
    if len(range(*ends)) > MAX_ROUNDS:
        raise OverflowError
    return list(range(*ends))


_PURE: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (int, float, abs, min, max, sorted, divmod, repr)},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "sqrt", "log", "log2", "gcd")},
    **{f"os.path.{name}": getattr(posixpath, name) for name in ("basename", "dirname", "splitext")},
    "sum": lambda items, start=0: sum(items, start + 0),
    "round": _rounded,
    "range": _range,
    "json.dumps": lambda value, **_: json.dumps(value),
    **dict.fromkeys(("yaml.dump", "yaml.safe_dump"), lambda value, **_: json.dumps(value)),  # JSON is YAML
    "shlex.split": shlex.split,
    "shlex.join": shlex.join,
    "shlex.quote": shlex.quote,
    "textwrap.dedent": textwrap.dedent,
}
_UNCHANGED = (
    *("os.path.expanduser", "os.path.abspath", "os.path.realpath", "os.fspath", "tqdm", "tqdm.tqdm"),
    *("tqdm.auto.tqdm", "torch.compile", "asyncio.run", "omegaconf.open_dict"),
)
_EXITS = ("exit", "quit", "sys.exit", "os._exit")
_BF16_TESTS = ("is_bf16_supported", "is_bfloat16_supported", "is_torch_bf16_gpu_available")


def call(state: "Objects", name: str, args: Sequence[Any], kwargs: PlacedDict) -> Any:
    """MISSING for a function that is only recorded."""
    if name in _EXITS:
        raise Raised
    if name == MAGIC:
        return outside.magic(state, *args) if [type(each) for each in args] == [str] * 3 else None
    if name in _UNCHANGED and args:
        return args[0]
    if name in _PURE and not (name.startswith("yaml.") and len(args) > 1):
        return state.computed(lambda given, named: _PURE[name](*given, **named), args, kwargs)
    for kind in (_builtin, _of_objects, _of_machine, outside.call, parsers.call):
        if (found := kind(state, name, args, kwargs)) is not MISSING:
            return found
    return MISSING


def method(state: "Objects", owner: Call, name: str, args: Sequence[Any], kwargs: PlacedDict) -> Any:
    """MISSING for a method that is only recorded."""
    if owner.named("open"):
        return outside.of_file(state, owner, name, args)
    if name in ("to_dict", "model_dump", "dict", "_asdict") and (owner.own_class or owner.kwargs):
        return fields_of(state, owner)
    return parsers.method(state, owner, name, args, kwargs)


def fields_of(state: "Objects", call: Call) -> PlacedDict:
    """Those that a library's class has and that were not given stay at their defaults."""
    state.budget.spend(len(call.kwargs) // 8)
    return call.arguments()


def _builtin(state: "Objects", name: str, args: Sequence[Any], kwargs: PlacedDict) -> Any:
    match name, args:
        case "print", _:
            return None
        case "str", [value]:
            return value if isinstance(value, UnknownValue) else state.computed(str, value)
        case "len" | "list" | "tuple", [UnknownValue() as value]:
            return value.bare
        case "bool", [value]:
            return state.truth(value)
        case "len", [list() | tuple() | str() | dict() as value]:
            doubt = next((each for each in state.spread(value) if isinstance(each, UnknownValue)), None)
            return state.opaque(doubt) or len(value)
        case "dict" | "collections.OrderedDict" | "OrderedDict", _:
            table = PlacedDict()
            for other in (*args, kwargs):
                state.update(table, other, state.place())
            return table
        case "list" | "tuple" | "set" | "reversed", [] | [list() | tuple() | dict() | str()]:
            items = state.spread(args[0]) if args else []
            if name == "set":
                return state.computed(lambda each: list(dict.fromkeys(each)), items)
            return tuple(items) if name == "tuple" else items[:: -1 if name == "reversed" else 1]
        case "enumerate", [list() | tuple() | dict() as items] if not kwargs:
            return list(enumerate(state.spread(items)))
        case "zip", _ if all(isinstance(each, list | tuple | dict) for each in args):
            return list(zip(*map(state.spread, args), strict=False))
        case "any" | "all", [items]:
            truths = [state.truth(item) for item in state.spread(items)]
            rest = next((truth for truth in truths if isinstance(truth, UnknownValue)), name == "all")
            return name == "any" if (name == "any") in truths else rest
        case "isinstance", [value, kinds]:
            names = [getattr(kind, "name", "") for kind in (kinds if isinstance(kinds, tuple) else [kinds])]
            if isinstance(value, (*SCALARS, list, tuple, dict)) and all(each in _TYPES for each in names):
                return isinstance(value, tuple(_TYPES[each] for each in names))
        case "os.getenv", [key, *default]:
            return state.item(state.environment, key, default[0] if default else kwargs.get("default"))
        case "os.path.join" | "pathlib.Path" | "Path", [_, *_]:
            return state.joined([part for each in args for part in ("/", each)][1:])
    return MISSING


def _of_objects(state: "Objects", name: str, args: Sequence[Any], kwargs: PlacedDict) -> Any:
    match name.removeprefix("dataclasses.").removeprefix("copy.").removeprefix("omegaconf."), args:
        case "getattr" | "hasattr", [owner, str(key), *default]:
            found = state.attribute(owner, key)
            # An object of the script's own, or argparse's, has no other attributes than those seen.
            closed = isinstance(owner, Call) and (
                owner.named("Namespace", "SimpleNamespace") or (owner.own_class and not owner.own_class.base)
            )
            absent = (
                closed and isinstance(found, Part) and found.call is owner and UNPACKED not in owner.kwargs
            )
            absent = absent or (isinstance(owner, PlacedDict) and key not in owner and UNPACKED not in owner)
            if name == "hasattr":
                return not absent and (cause_of(found) if isinstance(found, Part | Name) else True)
            return default[0] if absent and default else found
        case "setattr", [owner, key, value]:
            known = isinstance(key, str)
            return state.set_attribute(owner, key if known else UNPACKED, value if known else cause_of(key))
        case "vars" | "asdict", [Call() as owner] if owner.own_class or owner.kwargs or owner.from_flags:
            return fields_of(state, owner)
        case "replace", [Call() as owner]:
            made = state.record(owner.name, owner.args, state.binary_or(owner.arguments(), kwargs))
            made.own_class = owner.own_class
            return made
        case "copy" | "deepcopy" | "OmegaConf.to_container", [value]:
            return _copied(state, value, 1 if name.endswith(".copy") else 8)
        case "OmegaConf.create" | "DictConfig", [PlacedDict() as value] | [list() as value]:
            return _copied(state, value, 8)
        case "OmegaConf.create", []:
            return PlacedDict()
        case "OmegaConf.merge", _:
            merged = PlacedDict()
            for each in args:
                _merge(state, merged, _copied(state, each, 8), 8)
            return merged
        case "OmegaConf.update", [PlacedDict() | Call() as owner, str(key), value]:
            return state.set_attribute(owner, key, value)
    return MISSING


def _copied(state: "Objects", value: Any, levels: int) -> Any:
    state.budget.spend()
    if levels and isinstance(value, PlacedDict):
        table = PlacedDict(value)
        table.update({key: _copied(state, item, levels - 1) for key, item in value.items()})
        return table
    if levels and isinstance(value, Call):
        kwargs, assigned = (_copied(state, each, levels) for each in (value.kwargs, value.assigned))
        return replace(value, kwargs=kwargs, assigned=assigned)
    return (
        [_copied(state, item, levels - 1) for item in value] if levels and isinstance(value, list) else value
    )


def _merge(state: "Objects", table: PlacedDict, other: Any, levels: int) -> None:
    if not isinstance(other, PlacedDict):
        table.put(UNPACKED, other, state.place())
        return
    for key, value in other.items():
        if levels and isinstance(value, PlacedDict) and isinstance(table.get(key), PlacedDict):
            _merge(state, table[key], value, levels - 1)
        else:
            table.put(key, value, other.places.get(key, state.place()))


def _of_machine(state: "Objects", name: str, args: Sequence[Any], kwargs: PlacedDict) -> Any:
    """What the GPU that the forecast is for would answer."""
    last = name.rpartition(".")[2]
    if name == "torch.cuda.is_available":
        return True
    if name in ("torch.cuda.device_count", "torch.distributed.get_world_size"):
        return state.file.gpus or state.unknown(remedy="give --gpus")
    if last in _BF16_TESTS or name == "torch.cuda.get_device_capability":
        has_bf16 = not _BEFORE_AMPERE.search(state.file.gpu)
        return has_bf16 if last in _BF16_TESTS else (8, 0) if has_bf16 else (7, 5)
    return MISSING


def constant(state: "Objects", name: str) -> Any:
    """MISSING for a name that stays one."""
    module, _, last = name.rpartition(".")
    if module == "torch" and last in DTYPES:
        return DTYPES[last]
    if name == "sys.argv":
        state.read_flags = True
        return [state.file.name, *map(parsers.word_value(state), state.file.arguments)]
    known = {"os.environ": state.environment, "sys.executable": "python", "typing.TYPE_CHECKING": False}
    return known.get(name, MISSING)


def base_of(bases: Sequence[Any]) -> str:
    """The library's class that a class derives from, leaving aside those that only hold fields."""
    names = (each.base if isinstance(each, OwnClass) else getattr(each, "name", "") for each in bases)
    plain = ("", "object", "ABC", "BaseModel", "BaseSettings", "NamedTuple", "Enum", "str", "Generic")
    return next((name for name in names if name.rpartition(".")[2] not in plain), "")
