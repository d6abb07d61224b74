"""The flags after a script's name, as argparse, `HfArgumentParser` and `TrlParser` would hand them over."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from vrambench.config.python import outside
from vrambench.config.python.result import (
    HOLE,
    UNPACKED,
    Call,
    Name,
    OwnClass,
    OwnFunction,
    PlacedDict,
    UnknownValue,
)
from vrambench.config.python.state import MISSING
from vrambench.config.settings import COMMAND_LINE, named_text
from vrambench.errors import InputError, first_few
from vrambench.shell import Word

if TYPE_CHECKING:
    from vrambench.config.python.objects import Objects

# The fields of `trl.ModelConfig` and `trl.ScriptArguments`.
_MODEL: dict[str, Any] = {
    **dict.fromkeys(("model_name_or_path", "torch_dtype", "attn_implementation", "lora_target_modules")),
    **dict.fromkeys(("lora_modules_to_save", "lora_target_parameters", "bnb_4bit_quant_storage")),
    **dict.fromkeys(("trust_remote_code", "use_peft", "use_rslora", "use_dora"), False),
    **dict.fromkeys(("load_in_8bit", "load_in_4bit", "use_bnb_nested_quant"), False),
    "model_revision": "main",
    "dtype": "float32",
    "bnb_4bit_quant_type": "nf4",
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "lora_task_type": "CAUSAL_LM",
}
_SCRIPT: dict[str, Any] = {
    "dataset_name": None,
    "dataset_config": None,
    "dataset_streaming": False,
    "dataset_train_split": "train",
    "dataset_test_split": "test",
    "ignore_bias_buffers": False,
}
_FIELDS = {"ModelConfig": _MODEL, "ScriptArguments": _SCRIPT, "DatasetMixtureConfig": {"datasets": ()}}
# Those of the trainers' configurations that scripts read, and that no release has changed.
_TRAINING: dict[str, Any] = {
    **dict.fromkeys(("model_init_kwargs", "resume_from_checkpoint", "deepspeed")),
    **dict.fromkeys(("push_to_hub", "do_eval", "fp16", "use_vllm", "trust_remote_code"), False),
    "eval_strategy": "no",
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
}
_PPO = dict.fromkeys(("sft_model_path", "reward_model_path"), "EleutherAI/pythia-160m")
_TRAINING_CLASS = re.compile(r"(?:GRPO|RLOO|PPO|GSPO|GMPO|GFPO|DPO|SFT)\w*Config|TrainingArguments")
_FLAG = re.compile(r"(--?[A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_YES = ("yes", "true", "t", "y", "1")


class Flag(NamedTuple):
    name: str  # with its dashes
    values: list[Any]
    place: str

    @property
    def key(self) -> str:
        return self.name.lstrip("-").replace("-", "_")


def default_of(call: Call, name: str) -> Any:
    """A field of one of TRL's configurations that was not given; MISSING if its default is not known."""
    if _TRAINING_CLASS.fullmatch(call.function):
        return (_TRAINING | (_PPO if call.function == "PPOConfig" else {})).get(name, MISSING)
    return _FIELDS.get(call.function, {}).get(name, MISSING)


def call(state: "Objects", name: str, args: Sequence[Any], kwargs: PlacedDict) -> Any:
    """TRL's helpers give None unless the model's arguments ask for something; launchers call a function."""
    last = name.rpartition(".")[2]
    asks = {"get_peft_config": ["use_peft"], "get_quantization_config": ["load_in_4bit", "load_in_8bit"]}
    if (
        last in asks
        and args
        and all(state.truth(state.attribute(args[0], key)) is False for key in asks[last])
    ):
        return None
    if (
        name in ("fire.Fire", "typer.run", "tyro.cli")
        and args
        and isinstance(args[0], OwnFunction | OwnClass)
    ):
        return with_flags(state, args[0])
    return MISSING


def takes_flags(function: OwnFunction) -> bool:
    """Whether a decorator gives a function its arguments."""
    return any(
        isinstance(each, Call) and each.named("hydra.main", "click.option") for each in function.decorators
    )


def with_flags(state: "Objects", target: OwnFunction | OwnClass) -> Any:
    """Call a function whose parameters are the script's flags, as with Fire, Typer and Click."""
    given, decorators = PlacedDict(), getattr(target, "decorators", ())
    target = replace(target, decorators=[]) if isinstance(target, OwnFunction) else target
    for option in decorators:
        if isinstance(option, Call) and option.named("click.option") and (names := _names(option)):
            default = option.kwargs.get("default", False if option.kwargs.get("is_flag") else None)
            given.put(_destination(option, names), default, option.place)
        elif isinstance(option, Call) and option.named("hydra.main"):
            return state.call(target, [_composed(state, option)], PlacedDict())
    for flag in _flags(state, None)[0]:
        given.put(flag.key, _guessed(state, flag.values), flag.place)
    return state.call(target, [], given)


def _composed(state: "Objects", main: Call) -> Any:
    """The one file that `hydra.main` names, under the `key=value` words. A defaults list is not followed."""
    given = main.arguments("config_path", "config_name")
    name = f"{given.get('config_path') or '.'}/{str(given.get('config_name')).removesuffix('.yaml')}.yaml"
    table = outside.call(state, "OmegaConf.load", [name], PlacedDict())
    if not isinstance(table, PlacedDict) or table.get("defaults", []) not in ([], ["_self_"]):
        return UnknownValue(main.source, main.place, "give its YAML file in the script's place")
    for word in _flags(state, None)[1]:
        key, equals, text = (word if isinstance(word, str) else word.text).lstrip("+").partition("=")
        *sections, last = key.split(".")
        section = table
        for each in sections if equals else ():
            if not isinstance(section.get(each), PlacedDict):
                section[each] = PlacedDict()
            section = section[each]
        section.put(last, _guessed(state, [text]) if isinstance(word, str) else word.bare, main.place)
    return table


def method(state: "Objects", parser: Call, name: str, args: Sequence[Any], kwargs: PlacedDict) -> Any:
    if not name.startswith("parse_") or "Parser" not in parser.function:
        return MISSING
    listed = args[0] if args else kwargs.get("args")
    kinds = parser.arguments("dataclass_types").get("dataclass_types")
    if name in ("parse_args", "parse_known_args"):
        if not isinstance(kinds, str | None):  # a text is the program's name
            return MISSING
        namespace = _namespace(state, parser, listed, strict=name == "parse_args")
        return namespace if name == "parse_args" else (namespace, [])
    if name == "parse_dict" or name.endswith("_file"):
        path = listed or next(iter(kwargs.values()), None)
        given = (
            path if name == "parse_dict" else _configuration(state, Flag("the file", [path], state.place()))
        )
        flags = []
    else:
        flags, given = _flags(state, listed)[0], PlacedDict()
        for flag in flags if name == "parse_args_and_config" else ():
            given = _configuration(state, flag) if flag.name == "--config" else given
    if not isinstance(given, PlacedDict):
        given = PlacedDict({UNPACKED: given})
    made = _dataclasses(
        state, list(kinds) if isinstance(kinds, list | tuple) else [kinds], PlacedDict(given), flags
    )
    return (*made, []) if kwargs.get("return_remaining_strings") is True else tuple(made)


def word_value(state: "Objects") -> Callable[[Word], Any]:
    def value(word: Word) -> Any:
        if not word.unknown:
            return word.text
        cause = word.unknown[0]
        remedy = f"set it with --env {cause.variable}=VALUE" if cause.variable else ""
        return UnknownValue(cause.source, _place(state, word), remedy, word.text + HOLE)

    return value


def _place(state: "Objects", word: Word) -> str:
    return f"{state.file.entry}, line {word.line}" if word.line else COMMAND_LINE


def _flags(state: "Objects", listed: Any) -> tuple[list[Flag], list[Any]]:
    """The flags with the words that follow each, and the words before the first."""
    if isinstance(listed, list | tuple):
        words = [(word, state.place()) for word in listed]
    else:
        state.read_flags = True
        words = [(word_value(state)(word), _place(state, word)) for word in state.file.arguments]
    flags: list[Flag] = []
    first: list[Any] = []
    for word, place in words:
        state.budget.spend()
        if found := _FLAG.fullmatch(word if isinstance(word, str) else getattr(word, "text", "")):
            value = found[2] if isinstance(word, str) else replace(word, holed=(found[2] or "") + HOLE)
            flags.append(Flag(found[1], [] if value is None else [value], place))
        elif not (isinstance(word, UnknownValue) and not word.text and (not flags or flags[-1].values)):
            (flags[-1].values if flags else first).append(word)
        elif not word.remedy:  # an unset variable is empty
            state.unread.gather("An argument at {} is not known.", place)
    return flags, first


def _guessed(state: "Objects", values: Sequence[Any], annotation: str = "") -> Any:
    """A flag's value by its field's annotation, or by its looks where the field is a library's."""
    if len(values) > 1 or re.match(r"(?:Optional\[)?(?:typing\.)?[Ll]ist", annotation):
        return [_guessed(state, [value], "str" if "str" in annotation else "") for value in values]
    text = values[0] if values else True
    if not isinstance(text, str) or re.fullmatch(r"(?:Optional\[)?str\]?(?: \| None)?", annotation):
        return text
    if "bool" in annotation:
        return text.lower() in _YES
    if text.startswith("{"):
        return outside.document(state, text, state.place())
    if re.fullmatch(r"-?\d{1,30}(\.\d*)?([eE][-+]?\d{1,2})?", text):
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    return _WORDS.get(text.lower(), text)


def _configuration(state: "Objects", flag: Flag) -> Any:
    path = flag.values[0] if flag.values else ""
    found = named_text(path, replace(state.file, files=state.files)) if isinstance(path, str) else None
    if found is None:
        why = f"names {path:.200}, which is not here" if isinstance(path, str) else "is not known"
        why = (
            f"depends on {path.source}; {path.remedy or 'write it out'}"
            if isinstance(path, UnknownValue)
            else why
        )
        raise InputError(
            f"{flag.place}: {flag.name} {why}. Run from the script's own folder, or give that file."
        )
    table = outside.document(state, found[1], found[0])
    if isinstance(table, PlacedDict) and isinstance(variables := table.pop("env", None), PlacedDict):
        state.update(state.environment, [(key, str(value)) for key, value in variables.items()], found[0])
    return table


def _own_fields(kind: Any) -> dict[str, str]:
    lineage = kind.lineage if isinstance(kind, OwnClass) else []
    base = (kind.base if isinstance(kind, OwnClass) else getattr(kind, "name", "")).rpartition(".")[2]
    own = {name: annotation for each in reversed(lineage) for name, annotation in each.fields.items()}
    return dict.fromkeys(_FIELDS.get(base, ()), "") | own


def _dataclasses(state: "Objects", kinds: list[Any], given: PlacedDict, flags: list[Flag]) -> list[Any]:
    """What no class is known to have goes to the trainer's configuration, whose fields are not listed."""
    fields = [_own_fields(kind) for kind in kinds]
    names = [(kind.base if isinstance(kind, OwnClass) else getattr(kind, "name", "")) for kind in kinds]
    trainers = [index for index, name in enumerate(names) if _TRAINING_CLASS.search(name)]
    for flag in flags:
        key, values = flag.key, flag.values
        if key.startswith("no_") and not values and not any(key in own for own in fields):
            key, values = key[3:], [False]
        if key != "config" or any(key in own for own in fields):
            annotation = next((own[key] for own in fields if key in own), "")
            given.put(key, _guessed(state, values, annotation), flag.place)
    _force(state, given, (name for own in fields for name in own))
    if not given:
        state.notes.add(
            f"{state.file.name} takes its settings as flags, and is given none; put them after --."
        )
    tables = [PlacedDict() for _ in kinds]
    for key, value in given.items():
        owners = [index for index, own in enumerate(fields) if key in own or key == UNPACKED]
        for index in owners or trainers[:1]:
            tables[index].put(key, value, given.places.get(key, state.place()))
    made = []
    for kind, table in zip(kinds, tables, strict=True):
        made.append(state.call(kind, [], table) if isinstance(kind, OwnClass | Name) else state.unknown())
        if isinstance(made[-1], Call):
            made[-1].from_flags = True
    return made


def _names(option: Call) -> list[str]:
    return [name for name in option.args if isinstance(name, str)]


def _destination(option: Call, names: list[str]) -> str:
    named = option.kwargs.get("dest")
    longest = next((name for name in names if name.startswith("--")), names[0])
    return named if isinstance(named, str) else longest.lstrip("-").replace("-", "_").partition("/")[0]


def _belongs(call: Call, parser: Call) -> bool:
    """Whether a method is the parser's, or that of one of its groups."""
    owner = call.receiver
    while isinstance(owner, Call) and owner.place != parser.place:
        owner = owner.receiver
    return isinstance(owner, Call)


def _namespace(state: "Objects", parser: Call, listed: Any, strict: bool) -> Call:
    state.budget.spend(len(state.calls) // 16)
    own = [each for each in state.calls if _belongs(each, parser)]
    flags, words = _flags(state, listed)
    values, positional = PlacedDict(), []
    by_name: dict[str, tuple[str, Call]] = {}
    for option in own:
        if option.function == "set_defaults":
            state.update(values, option.kwargs, option.place)
        elif option.function == "add_argument" and (names := _names(option)):
            key = _destination(option, names)
            by_name |= dict.fromkeys(names, (key, option))
            positional += [] if names[0].startswith("-") else [(key, option)]
            if key not in values or "default" in option.kwargs:
                values.put(key, _default(state, option, names[-1]), option.place)
    refused = []
    for flag in flags:
        near = [name for name in by_name if name.startswith(flag.name) and flag.name.startswith("--")]
        negated = flag.name not in by_name and f"--{flag.name[5:]}" in by_name and flag.name[:5] == "--no-"
        name = f"--{flag.name[5:]}" if negated else near[0] if len(near) == 1 else flag.name
        if name not in by_name:
            refused.append(flag)
            continue
        key, option = by_name[name]
        value, left = _taken(state, option, flag.values, values.get(key))
        values.put(key, False if negated else value, flag.place)
        words += left
    for (key, option), word in zip(positional, words, strict=False):
        values.put(key, _converted(state, option, word), option.place)
    # Code that is not read may have added flags.
    handed = "parents" in parser.kwargs or any(parser in each.args for each in state.calls)
    if handed or not own or any(each.function == "add_argument" and not _names(each) for each in own):
        for flag in refused:
            values.put(flag.key, _guessed(state, flag.values), flag.place)
    elif refused and strict:
        raise InputError(
            f"{refused[0].place}: {state.file.name} takes no {first_few([flag.name for flag in refused])}; "
            f"its flags are {first_few(list(by_name), 12)}."
        )
    _force(state, values, list(values))
    made = state.record("argparse.Namespace", [], values)
    made.from_flags = True
    return made


def _force(state: "Objects", values: PlacedDict, names: Iterable[Any]) -> None:
    """An override may name one of the script's own flags."""
    for name in names:
        if name in state.forced:
            values.put(name, state.given[name], COMMAND_LINE)
            state.taken.add(name)


def _default(state: "Objects", option: Call, name: str) -> Any:
    given = option.kwargs
    if "default" in given:
        return (
            _converted(state, option, given["default"])
            if isinstance(given["default"], str)
            else given["default"]
        )
    if given.get("required") is True or not name.startswith("-"):
        return UnknownValue(name, option.place, f"give the script's own {name} after --")
    action = given.get("action")
    return {"store_true": False, "store_false": True}.get(action) if isinstance(action, str) else None


def _converted(state: "Objects", option: Call, word: Any) -> Any:
    kind = option.kwargs.get("type")
    return word if kind is None else state.call(kind, [word], PlacedDict())


def _taken(state: "Objects", option: Call, words: list[Any], before: Any) -> tuple[Any, list[Any]]:
    """An option's value, and the words that it leaves."""
    action, count = option.kwargs.get("action"), option.kwargs.get("nargs")
    if action in ("store_true", "store_false") or isinstance(action, Name):
        return action != "store_false", words
    if action == "store_const" or (count == "?" and not words):
        return option.kwargs.get("const"), words
    if count not in (None, "?"):
        return [_converted(state, option, word) for word in words], []
    value = _converted(state, option, words[0]) if words else state.unknown()
    return [*(before if isinstance(before, list) else ()), value] if action == "append" else value, words[1:]
