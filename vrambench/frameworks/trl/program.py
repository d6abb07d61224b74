"""TRL's settings in a program: those of its trainer, and of the models and configurations that reach it."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from vrambench.config.python import (
    UNPACKED,
    Call,
    Part,
    PlacedDict,
    Program,
    UnknownValue,
    call_behind,
    settings_of,
    unknown_in,
)
from vrambench.config.python.result import OwnClass, OwnFunction, cause_of
from vrambench.config.settings import Setting, Source
from vrambench.errors import InputError, first_few
from vrambench.frameworks.trl.config import BY_HAND, DEFAULTS, LOADED, TOOL_IMAGES, TRAINER, name_of

_KIND = re.compile(r"(\w*?(?:GRPO|GSPO|GMPO|GFPO|PAPO|RLOO|PPO)\w*?)(Trainer|Config)")
_POSITIONAL = {
    "ppo": ("args", "processing_class", "model", "ref_model", "reward_model", "train_dataset", "value_model"),
    "": ("model", "reward_funcs", "args"),
}
_OWN_ARGUMENTS = ("rollout_func", "tools", "environment_factory", UNPACKED)
_LOADER_ARGUMENTS = ("dtype", "torch_dtype", "load_in_4bit", "load_in_8bit", "attn_implementation", UNPACKED)
_MODEL_NAMES = ("pretrained_model_name_or_path", "model_name", "model")
_MODEL_CLASS = re.compile(r"(?:Model|For[A-Z]\w+|LM)\w*\.from_pretrained$")
_ON_THE_GPU = re.compile(r"(?:^|\.)(?:SentenceTransformer|CrossEncoder|LLM|pipeline|PairRMJudge)$")
_WRAPPERS = ("get_peft_model", "prepare_model_for_kbit_training", "PeftModel.from_pretrained", "PeftModel")
_CASTS = {"half": "float16", "bfloat16": "bfloat16", "float": "float32"}
_PASSES = re.compile(r"loss|generate|logps|training_step|prepare_inputs|optimizer|^train$")
_PEFT_RANK = 8
_LONGEST_CHAIN = 16  # a model may be made its own attribute
_OF_ACCELERATE = (
    *("num_processes", "num_machines", "nproc_per_node", "offload_optimizer_device", "offload_param_device"),
    *("fsdp_reshard_after_forward", "fsdp_offload_params"),
)


def read_python(program: Program, file: Source) -> Source | None:
    """The first RL trainer that the program builds; in a fragment without one, its last configuration."""
    trainers, configs = (_of_kind(program, ending) for ending in ("Trainer", "Config"))
    if not trainers and not configs:
        return None
    trainer = trainers[0] if trainers else _imagined(program, configs[-1])
    kind = trainer.function.removesuffix("Trainer").lower()
    given = trainer.arguments(*_POSITIONAL.get(kind, _POSITIONAL[""]))
    if (
        kind == "ppo"
        and "value_model" not in given
        and program.find("AutoModelForCausalLMWithValueHead.from_pretrained")
    ):
        raise InputError(
            f"{trainer.place}: the PPOTrainer of TRL 0.11 and before, which the script steps itself, is not "
            "modelled; the one that takes a value_model is."
        )
    config: Any = given.get("args", given.get("config"))
    chain = list(islice(_chain(given.get("model", given.get("policy"))), _LONGEST_CHAIN))
    settings = [
        *([] if kind == "grpo" else [Setting(TRAINER, kind, trainer.place)]),
        *_training(config, trainer.place, loads_model=not chain),
        *_policy(program, given, chain, trainer.place),
        *_quantization(given.get("quantization_config"), given.places.get("quantization_config", "")),
        *_adapters(given.get("peft_config"), given.places.get("peft_config", "")),
        *(
            each
            for key in _OWN_ARGUMENTS
            if key in given
            for each in _named(key, given[key], given.places[key])
        ),
    ]
    if any(_shows_images(given[key]) for key in ("tools", "environment_factory") if given.get(key)):
        settings.append(Setting(TOOL_IMAGES, True, trainer.place))
    starts = (
        n for n, call in enumerate(program.calls) if call.receiver is trainer and call.function == "train"
    )
    before = program.calls[: next(starts, None)]
    others, unmodelled = _other_models(program, before, given, chain)
    own = [name for each in (trainer.own_class.lineage if trainer.own_class else ()) for name in each.members]
    if replaced := list(filter(_PASSES.search, own)):
        unmodelled.append(
            f"trainer_methods={','.join(replaced)}: the script's own passes are counted as TRL's."
        )
    if len(trainers) > 1:
        places = first_few(list(dict.fromkeys(each.place for each in trainers[1:])))
        why = f"more trainers are built ({places}); only the first, at {trainer.place}, is read."
        unmodelled.append(f"jobs={len(trainers)}: {why}")
    for stage in program.find("SFTTrainer", "DPOTrainer", "RewardTrainer")[:1]:
        unmodelled.append(f"stage={stage.function}: the training at {stage.place} is not forecast.")
    notes = [f"The trainer is built only if `{test.source}` allows." for test in [trainer.condition] if test]
    if not chain and not isinstance(model := given.get("model"), str | None):
        notes.append(f"How `{cause_of(model).source}` loads the model is not read.")
    if trainer not in program.calls:
        notes.append(
            f"No trainer is built, so the job is taken from the {config.function} and what is around it."
        )
    if not any(each.key.startswith(("peft_config", "use_peft", "lora_")) for each in settings):
        notes += (
            f"The LoraConfig at {call.place} does not reach the trainer."
            for call in program.find("LoraConfig")[:1]
        )
    source = Source("trl", from_code=True, edits=_edits(trainer, config, chain))
    return source.extended((*settings, *others), notes, unmodelled)


def _edits(trainer: Call, config: Any, chain: list[Call]) -> dict[str, str]:
    """Where each option that the code does not give yet belongs."""
    edits = dict.fromkeys(_OF_ACCELERATE, "start it with accelerate launch --{key} {flag}")
    edits["accelerate_config"] = (
        "start it with accelerate launch --config_file {flag}.yaml, of TRL's accelerate_configs"
    )
    edits["max_prompt_length"] = "keep the data's prompts within {value} tokens"
    if isinstance(config, Call) and config.from_flags:
        return edits | {"": "give the script --{key} {flag}"}
    own = config if isinstance(config, Call) else trainer
    loader = chain[-1] if chain else trainer
    peft = f"{trainer.place}: give {trainer.function} a peft_config=LoraConfig(…)"
    quantization = f"{loader.place}: give {loader.function} a quantization_config=BitsAndBytesConfig"
    dtype = f"{own.place}: add model_init_kwargs=dict({{key}}={{value}}) to {own.function}"
    return edits | {
        "": f"{own.place}: add {{key}}={{value}} to {own.function}",
        "use_peft": peft,
        BY_HAND: f"{loader.place}: call the policy's {BY_HAND}() once it is loaded",
        "lora_r": "set r={value} in the LoraConfig",
        "lora_target_modules": "set target_modules={value} in the LoraConfig",
        **dict.fromkeys(("load_in_4bit", "load_in_8bit"), quantization + "({key}={value})"),
        "use_bnb_nested_quant": "set bnb_4bit_use_double_quant={value} in the BitsAndBytesConfig",
        **dict.fromkeys(
            ("dtype", "torch_dtype"),
            f"{loader.place}: add {{key}}={{value}} to from_pretrained" if chain else dtype,
        ),
    }


def _of_kind(program: Program, ending: str) -> list[Call]:
    """Other libraries have a `PPOTrainer` too. A package of the user's own may subclass TRL's."""
    found = []
    for call in program.calls:
        kind, package = _KIND.fullmatch(call.function), call.name.partition(".")[0]
        own = package in ("trl", call.name) or "trl" in program.imports
        if kind and kind[2] == ending and own and package != "verl" and "Ray" not in call.function:
            found.append(call)
    return found


def _imagined(program: Program, config: Call) -> Call:
    """The trainer of another name that takes a configuration, else the one that a fragment's pieces suit."""
    for call in program.calls:
        if call.function.endswith("Trainer") and config in (*call.args, *call.kwargs.values()):
            return call
    models = [call for call in program.calls if _is_policy(call) or call.named(*_WRAPPERS)]
    given = PlacedDict({"args": config, "model": models[-1] if models else None})
    for key, name in (("peft_config", "LoraConfig"), ("quantization_config", "BitsAndBytesConfig")):
        given.update((key, call) for call in program.find(name))
    return Call(config.name.replace("Config", "Trainer"), [], given, config.place)


def _is_policy(call: Call) -> bool:
    return bool(_MODEL_CLASS.search(call.name)) and "Classification" not in call.name


def _chain(model: Any) -> Iterator[Call]:
    """The calls that made a model, last first, as far as they are known."""
    while call := call_behind(model):
        if call.named(*_WRAPPERS):
            model = call.arguments("model").get("model")
        elif call.function == "merge_and_unload":
            model = call.receiver
        elif _MODEL_CLASS.search(call.name):
            model = None
        else:
            return
        yield call


def _unknown(key: str, value: Any, place: str) -> Setting:
    cause = unknown_in(value) or cause_of(value)
    return Setting(key, cause.text or "…", place or cause.place, unknown=cause.describe(key))


def _named(key: str, value: Any, place: str) -> list[Setting]:
    """Functions and classes, of which only the presence matters."""
    if key == UNPACKED:
        return [_unknown(key, value, place)]
    names = [getattr(each, "name", "…") for each in (value if isinstance(value, list | tuple) else [value])]
    return [Setting(key, ",".join(name.rpartition(".")[2] for name in names), place)] if value else []


def _shows_images(tools: Any) -> bool:
    """Whether a tool may return an image: its code says so, or is not here."""
    if isinstance(tools, list | tuple):
        return any(_shows_images(each) for each in tools if not isinstance(each, list | tuple))
    members = (
        [member for each in tools.lineage for member in each.members.values()]
        if isinstance(tools, OwnClass)
        else [tools]
    )
    functions = [each for each in members if isinstance(each, OwnFunction)]
    return not functions or any(re.search(rb"[\"']image[\"']", each.written) for each in functions)


def _training(config: Any, place: str, loads_model: bool) -> list[Setting]:
    if config is None:
        return []
    if not isinstance(config, Call) or not config.function.endswith(("Config", "Arguments")):
        return [_unknown(UNPACKED, config, place)]
    given = config.arguments()
    own = {name for each in (config.own_class.lineage if config.own_class else ()) for name in each.fields}
    for key, value in list(given.items()):
        is_default = isinstance(value, Part) and value.path == key and value.call.from_flags
        # TRL ignores how to load a model that it is given loaded, and the fields that a subclass adds.
        unused = key == "model_init_kwargs" and not loads_model
        unused = unused or (key in ("sft_model_path", "reward_model_path") and not loads_model)
        if is_default or unused or (key in own and key not in DEFAULTS and name_of(key)):
            del given[key]
    loading = given.get("model_init_kwargs")
    if loading is None or isinstance(loading, PlacedDict):
        given["model_init_kwargs"] = loading = PlacedDict(loading or ())
        quantization = loading.pop("quantization_config", None)
        for key in ("dtype", "torch_dtype"):  # under their plain names, so that those override them
            if key in loading:
                given.put(key, loading.pop(key), loading.places.get(key, config.place))
    else:
        given["model_init_kwargs"], quantization = {UNPACKED: loading}, None
    if not given["model_init_kwargs"]:
        del given["model_init_kwargs"]
    return settings_of("", given, config.place) + _quantization(quantization, config.place)


def _policy(program: Program, given: PlacedDict, chain: list[Call], place: str) -> list[Setting]:
    if not chain or chain[-1].named(*_WRAPPERS):
        model = (
            chain[-1].arguments("model").get("model") if chain else given.get("model", given.get("policy"))
        )
        settings = _unloaded(program, model, given.places.get("model", place))
    else:
        settings = _loaded(program, chain[-1])
    adapters: list[Setting] = []
    for call in reversed(chain):
        if call.named("prepare_model_for_kbit_training"):  # it casts all that is not quantised
            settings.append(Setting("model_init_kwargs.dtype", "float32", call.place))
        elif call.named("get_peft_model", "PeftModel"):
            own = call.arguments("model", "peft_config")
            adapters = _adapters(own.get("peft_config", call), call.place)
        elif call.named("PeftModel.from_pretrained"):
            adapters = [_unknown("lora_rank", call, call.place)]
        elif call.function == "merge_and_unload":
            adapters = []
    for call in _methods(program, chain):
        if call.function == "add_adapter":
            adapters = _adapters(call.arguments("adapter_config").get("adapter_config"), call.place)
        elif call.function == "gradient_checkpointing_enable":
            settings.append(
                Setting(BY_HAND if "value_model" in given else "gradient_checkpointing", True, call.place)
            )
    return settings + adapters


def _methods(program: Program, chain: list[Call]) -> list[Call]:
    return [call for call in program.calls if call_behind(call.receiver) in chain]


def _unloaded(program: Program, model: Any, place: str) -> list[Setting]:
    """A name for TRL to load. What a helper that is not read makes of `ModelConfig` is what that says."""
    parsed = [call for call in program.find("ModelConfig") if call.from_flags or model is None]
    if parsed and not isinstance(model, str | UnknownValue):
        own = parsed[-1].arguments()
        return [
            each
            for each in settings_of("", own, parsed[-1].place)
            if model is None or ("lora" not in each.key and each.key != "use_peft")
        ]
    if model is None:
        return []
    return [Setting("model", model, place) if isinstance(model, str) else _unknown("model", model, place)]


def _name_of(loader: Call) -> Any:
    given = loader.arguments(_MODEL_NAMES[0])
    return next((given[key] for key in _MODEL_NAMES if key in given), None)


def _loaded(program: Program, loader: Call) -> list[Setting]:
    given = loader.arguments()
    own = PlacedDict({key: given[key] for key in (*_LOADER_ARGUMENTS, "fast_inference") if key in given})
    own.places = given.places
    for call in _methods(program, [loader]):
        cast = [_CASTS.get(call.function), *call.args, call.kwargs.get("dtype")]
        for name in cast if call.function in ("to", *_CASTS) else ():
            if name in _CASTS.values():
                own.pop("torch_dtype", None)
                own.put("dtype", name, call.place)
    name = _name_of(loader)
    return [
        *([] if name is None else settings_of("model", name, loader.place)),
        Setting(LOADED, True, loader.place),
        *settings_of("", own, loader.place),
        *_quantization(given.get("quantization_config"), given.places.get("quantization_config", "")),
    ]


def _from_model_config(helper: Call, pattern: str) -> list[Setting]:
    """What `get_peft_config` or `get_quantization_config` takes from its `ModelConfig`."""
    config = next(iter([*helper.args, *helper.kwargs.values()]), None)
    if not isinstance(config, Call):
        return [_unknown(pattern.partition("|")[0], config, helper.place)]
    settings = settings_of("", config.arguments(), config.place)
    return [each for each in settings if re.match(pattern, each.key) or each.key == UNPACKED]


def _quantization(config: Any, place: str) -> list[Setting]:
    if config is None:
        return []
    if isinstance(config, Call) and config.named("get_quantization_config"):
        return _from_model_config(config, "load_in_4bit|load_in_8bit|use_bnb")
    if isinstance(config, dict) or (isinstance(config, Call) and config.named("BitsAndBytesConfig")):
        return settings_of("quantization_config", config, place)
    if isinstance(config, Call) and config.function.endswith("Config"):
        return [Setting("quantization_config", config.function, config.place)]
    return [_unknown("load_in_4bit", config, place)]


def _adapters(config: Any, place: str) -> list[Setting]:
    if config is None:
        return []
    if isinstance(config, Call) and config.named("get_peft_config"):
        return _from_model_config(config, "use_peft|lora_|use_dora")
    if not (isinstance(config, Call) and config.named("LoraConfig", "get_peft_model")):
        return [_unknown("lora_rank", config, place)]
    given = PlacedDict({"r": _PEFT_RANK})
    given.update(own := config.arguments())
    given.places = own.places
    return [Setting("use_peft", True, config.place), *settings_of("peft_config", given, config.place)]


def _other_models(
    program: Program, calls: tuple[Call, ...], given: PlacedDict, chain: list[Call]
) -> tuple[list[Setting], list[str]]:
    """The reward and value models, and a sentence on each other model that the script holds."""
    rewards = given.get("reward_funcs")
    rewards = rewards if isinstance(rewards, list | tuple) else [rewards]
    # A reward that is given as text is a model to load.
    names = [each for each in rewards if isinstance(each, str)]
    place = given.places.get("reward_funcs", "")
    settings = [
        Setting(f"{index}.reward_model".removeprefix("0."), each, place) for index, each in enumerate(names)
    ]
    for key in ("value_model", "reward_model"):  # PPO's
        if key in given and not (
            isinstance(given[key], Call) and "SequenceClassification" in given[key].name
        ):
            settings.append(_unknown(key, given[key], given.places[key]))
    held = [call_behind(value) for value in program.variables.values()]
    policy, unmodelled = _name_of(chain[-1]) if chain else given.get("model"), []
    for index, call in enumerate(calls):
        is_model = _MODEL_CLASS.search(call.name) and not call.named(*_WRAPPERS)
        if call in chain or not (is_model or _ON_THE_GPU.search(call.name)):
            continue
        own, name = call.arguments(), _name_of(call)
        if call is given.get("ref_model"):
            settings += settings_of("ref_model", name, call.place)
        elif is_model and "SequenceClassification" in call.name:
            prefix = "value_" if call is given.get("value_model") else f"line_{index}.reward_"
            prefix = "reward_" if call is given.get("reward_model") else prefix
            settings += settings_of(f"{prefix}model", name, call.place)
            settings += settings_of(
                f"{prefix}dtype", own.get("dtype") or own.get("torch_dtype") or "float32", call.place
            )
        elif (name != policy or call in held) and "cpu" not in (own.get("device"), own.get("device_map")):
            why = f"the model that is loaded at {call.place} is not counted."
            unmodelled.append(f"other_model={name if isinstance(name, str) else call.function}: {why}")
    return settings, unmodelled
