"""TRL's settings in a command's flags, and in Python source."""

import ast
import re
from operator import add, floordiv, mul, sub
from typing import Any

from vrambench.config.documents import literal, load_mapping, parse_python
from vrambench.config.flags import flag_settings
from vrambench.config.settings import Setting, Source, flatten
from vrambench.errors import InputError
from vrambench.files.locations import nearby_file

_CALLS = {"GRPOConfig": "", "ModelConfig": "", "GRPOTrainer": "", "LoraConfig": "peft_config."}
_CALLS["BitsAndBytesConfig"] = "quantization_config."
_POLICY_CLASS = re.compile("CausalLM|LanguageModel|ImageTextToText|ConditionalGeneration")
_DISTRIBUTING = ("accelerate", "torchrun", "deepspeed")
_TRAINER_ARGUMENTS = ("model", "rollout_func", "tools", "environment_factory", "quantization_config")
_LOADER_ARGUMENTS = (
    "dtype",
    "torch_dtype",
    "quantization_config",
    "load_in_4bit",
    "load_in_8bit",
    "attn_implementation",
    "fast_inference",
    "model_name",
)
_ARITHMETIC: dict[type, Any] = {ast.Add: add, ast.Sub: sub, ast.Mult: mul, ast.FloorDiv: floordiv}
_PRINTED = re.compile(r"(?m)^(\w+)=(.*?),?$")


def read_command(source: Source) -> Source:
    """The flags of the command and its launcher, over the file that `--config` names."""
    launchers = (
        [each for each in source.command.launchers if each.name in _DISTRIBUTING] if source.command else []
    )
    settings = [setting for each in launchers for setting in flag_settings(each.arguments, source.name)]
    flags = flag_settings(source.arguments, source.name)
    for file in (setting for setting in flags if setting.key == "config"):
        if file.unknown or (path := nearby_file(str(file.value), source.folder)) is None:
            why = f"depends on {file.unknown}" if file.unknown else f"names {file.value}, which is not here"
            raise InputError(
                f"{file.place}: --config {why}. Run from the script's own folder, or give that file."
            )
        settings = flatten(load_mapping(path), str(path)) + settings
    note = f"{source.entry} is not read; it is taken to pass its flags on to GRPOConfig."
    return source.extended((*settings, *flags), [note] if source.entry.endswith(".py") else [])


def read_python(text: str, name: str) -> Source | None:
    """A script or a notebook that builds a `GRPOConfig`, or a log that prints one."""
    if not (settings := python_settings(text, name)):
        return None
    unpacked = [setting for setting in settings if setting.key.endswith("**")]
    return Source("trl", from_code=True).extended(
        (setting for setting in settings if not setting.key.endswith("**")),
        [f"{name} is read, not run: only the plain arguments of GRPOConfig and its companions count."],
        (f"arguments=unknown: {each.place}: the arguments behind ** are not read." for each in unpacked),
    )


def python_settings(text: str, name: str) -> list[Setting]:
    """The literal arguments of `GRPOConfig(…)` and its companions, in source code or as a log prints them."""
    if (tree := parse_python(text)) is None:
        return _printed(text, name)
    assigned: dict[str, list[ast.expr]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            assigned.setdefault(node.targets[0].id, []).append(node.value)
    constants = {variable: values[0] for variable, values in assigned.items() if len(values) == 1}
    calls = sorted(
        (node for node in ast.walk(tree) if isinstance(node, ast.Call)), key=lambda call: call.lineno
    )
    return [
        _setting(key, node, constants, name) for call in calls for key, node in _arguments(call, constants)
    ]


def _arguments(call: ast.Call, constants: dict[str, ast.expr]) -> list[tuple[str, ast.expr]]:
    function = getattr(call.func, "id", None) or getattr(call.func, "attr", "")
    named = [(keyword.arg or "**", keyword.value) for keyword in call.keywords]
    first = [("model", node) for node in call.args[:1]]
    if function == "from_pretrained" and _POLICY_CLASS.search(ast.unparse(call.func)):
        return first + [(key, node) for key, node in named if key in _LOADER_ARGUMENTS]
    if function == "from_pretrained" and "SequenceClassification" in ast.unparse(call.func):
        own = f"line_{call.lineno}.reward_"  # there may be several
        dtypes = [(own + "dtype", node) for key, node in named if key in ("dtype", "torch_dtype")]
        return [(own + "model", node) for node in [*call.args[:1], *(node for _, node in named)][:1]] + dtypes
    if function == "GRPOTrainer":
        passed = first + [(key, node) for key, node in named if key in _TRAINER_ARGUMENTS]
        given = [*call.args[1:2], *(node for key, node in named if key == "reward_funcs")]
        given = [constants.get(getattr(node, "id", ""), node) for node in given]
        rewards = [each for node in given for each in getattr(node, "elts", [node])]
        # A reward that is given as text is a model to load.
        models = [node for node in rewards if _is_text(node, constants)]
        passed += [
            (f"{index}.reward_model" if index else "reward_model", node) for index, node in enumerate(models)
        ]
        return [(key, node) for key, node in passed if key != "model" or _is_text(node, constants)]
    if function == "prepare_model_for_kbit_training":  # it casts all that is not quantised
        return [("model_init_kwargs.dtype", ast.Constant("float32", lineno=call.lineno))]
    if function == "LoraConfig":
        named.insert(0, ("r", ast.Constant(8, lineno=call.lineno)))  # PEFT's default
    return [(_CALLS[function] + key, node) for key, node in named] if function in _CALLS else []


def _is_text(node: ast.expr, constants: dict[str, ast.expr]) -> bool:
    return isinstance(constants.get(getattr(node, "id", ""), node), ast.Constant)


def _setting(key: str, node: ast.expr, constants: dict[str, ast.expr], name: str) -> Setting:
    place = f"{name}, line {node.lineno}"
    try:
        return Setting(key, _constant(node, constants, 0), place)
    except ValueError:
        cause = f"code that is not run; give it as an override, {key}=VALUE"
        return Setting(key, "…", place, unknown=cause)


def _constant(node: ast.expr, constants: dict[str, ast.expr], depth: int) -> Any:
    """A literal, a name assigned once, `torch.bfloat16`, or whole-number arithmetic on those."""
    if depth > 6:
        raise ValueError
    if isinstance(node, ast.Name) and node.id in constants:
        return _constant(constants[node.id], constants, depth + 1)
    if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "torch":
        return node.attr
    if isinstance(node, ast.Dict) and depth < 2:
        pairs = zip(node.keys, node.values, strict=True)
        return {str(literal(key)): _constant(value, constants, 2) for key, value in pairs if key}
    if isinstance(node, ast.BinOp):
        left, right = (_constant(side, constants, depth + 1) for side in (node.left, node.right))
        if type(left) is type(right) is int and right and type(node.op) in _ARITHMETIC:
            return _ARITHMETIC[type(node.op)](left, right)
    try:
        return ast.literal_eval(node)
    except (TypeError, RecursionError):
        raise ValueError from None


def _printed(text: str, name: str) -> list[Setting]:
    start = text.find("GRPOConfig(\n")
    end = text.find("\n)", start)
    if start < 0 or end < 0:
        return []
    place = f"{name}, from line {text.count(chr(10), 0, start) + 1}"
    lines = _PRINTED.findall(text, start, min(end, start + 100_000))
    return [Setting(key, _printed_value(value), place) for key, value in lines]


def _printed_value(text: str) -> Any:
    if text.startswith(("{", "[")) and (tree := parse_python(text)) and isinstance(tree.body[0], ast.Expr):
        return literal(tree.body[0].value)
    return re.sub(r"^\w*(?:Strategy|Names)\.", "", text)
