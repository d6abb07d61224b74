"""Unsloth's settings in a program: the arguments of the calls that lead to its GRPO trainer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vrambench.config.python import (
    Call,
    PlacedDict,
    Program,
    UnknownValue,
    call_behind,
    call_settings,
    settings_of,
)
from vrambench.config.settings import Setting, Source
from vrambench.errors import InputError, first_few
from vrambench.frameworks.trl import program as trl
from vrambench.frameworks.trl.config import name_of
from vrambench.frameworks.unsloth.config import (
    GRPO,
    LOAD,
    LOADER,
    LOADERS,
    PEFT,
    SUPERVISED,
    TRAINER,
    VARIABLE,
    WHOLE_LENGTH,
    config_of,
)

_LOADING = ("model_name", "max_seq_length", "dtype", "load_in_4bit", "load_in_8bit")
_ADAPTING = ("model", "r", "target_modules", "lora_alpha", "lora_dropout", "bias")
_FROM_TRL = ("reward_", "ref_model", "rollout_func", "tools", "environment_factory", "trainer")


def read_program(program: Program, file: Source) -> Source | None:
    """TRL's reader finds the trainer and the other models; what Unsloth's own calls take is read here."""
    loaders = program.find(*(f"{name}.from_pretrained" for name in LOADERS))
    only_part = "unsloth" in program.imports and not program.find("from_pretrained")
    if not (loaders or only_part or file.framework == "unsloth"):
        return None
    if (under := trl.read_python(program, file)) is None:
        return None
    trainer = next((call for call in program.calls if _is_rl(call, "Trainer")), None)
    before = program.calls[: program.calls.index(trainer)] if trainer else program.calls
    given = trainer.arguments("model", "reward_funcs", "args") if trainer else PlacedDict()
    configs = [call for call in before if _is_rl(call, "Config")]
    config = given.get("args") if trainer else configs[-1] if configs else None
    settings = [*_model(given.get("model"), [call for call in loaders if call in before], before)]
    if isinstance(config, Call):
        settings += call_settings(config, GRPO)
        settings += _whole_length(config)
    elif config is not None:
        settings += settings_of("**", config, trainer.place if trainer else file.name)
    if given.get("peft_config"):
        settings += settings_of(PEFT[:-1], given["peft_config"], given.places["peft_config"])
    settings += (
        replace(each, key=TRAINER + each.key)
        for each in under.settings
        if each.key == "**" or (any(part in each.key for part in _FROM_TRL) and not name_of(each.key))
    )
    for stage in (call for call in before if call.named("SFTTrainer")):
        settings += _supervised(stage)
    unmodelled = [part for part in under.unmodelled if not part.startswith("stage=SFTTrainer")]
    source = Source("unsloth", from_code=True, edits=_edits(settings, config, file.name))
    return source.extended(settings, under.notes, unmodelled)


def _edits(settings: list[Setting], config: Any, name: str) -> dict[str, str]:
    """Where each argument that the code does not give yet belongs."""
    places = {each.key: each.place for each in settings}
    calls = {LOAD: places.get(LOADER), PEFT: places.get(PEFT + "model"), GRPO: getattr(config, "place", None)}
    edits = {"num_processes": "start it with torchrun --nproc_per_node {flag}"}
    for key in config_of(Source(), None).options.defaults:
        call, _, argument = key.rpartition(".")
        if key.startswith(VARIABLE):
            edits[key] = f'set os.environ["{argument}"] = "{{flag}}" before Unsloth is imported'
        elif place := calls.get(f"{call}."):
            edits[key] = f"{place}: add {argument}={{value}} to {call}"
        elif call:
            edits[key] = f"{name}: call {call} with {argument}={{value}}"
    return edits


def _is_rl(call: Call, ending: str) -> bool:
    return call.function.endswith(ending) and any(kind in call.function for kind in ("GRPO", "GSPO", "RLOO"))


def _model(model: Any, loaders: list[Call], calls: tuple[Call, ...]) -> Iterator[Setting]:
    """The calls behind the trainer's model; where it cannot be followed, the only ones that there are."""
    adapting = [call for call in calls if call.named(*(f"{name}.get_peft_model" for name in LOADERS))]
    behind = call_behind(model)
    if behind in adapting and behind:
        adapting, behind = [behind], call_behind(behind.arguments("model").get("model"))
    if behind in loaders and behind:
        loaders = [behind]
    for found in (loaders, adapting):
        if len(found) > 1 and (isinstance(model, UnknownValue) or any(call.condition for call in found)):
            places = first_few([call.place for call in found])
            raise InputError(
                f"the trainer's model comes from one of {places}, and which is not known without running the "
                "code. Give a copy with only that one."
            )
    for call in loaders[-1:]:
        yield Setting(LOADER, call.name.split(".")[-2], call.place)
        yield from call_settings(call, LOAD, _LOADING)
    for call in adapting[-1:]:
        yield Setting(PEFT + "model", "model", call.place)
        yield from (each for each in call_settings(call, PEFT, _ADAPTING) if each.key != PEFT + "model")


def _whole_length(config: Call) -> list[Setting]:
    """`max_completion_length = max_seq_length - n` keeps the sum, whatever length n the data has."""
    cap = config.arguments().get("max_completion_length")
    total = cap.minuend if isinstance(cap, UnknownValue) else None
    return [Setting(WHOLE_LENGTH, total, config.place)] if total else []


def _supervised(trainer: Call) -> list[Setting]:
    """Many notebooks teach the answer's format first, with vLLM loaded already."""
    config, name = trainer.arguments().get("args"), "per_device_train_batch_size"
    size = config.arguments().get(name, 4) if isinstance(config, Call) else config or 4
    return settings_of(SUPERVISED, size, trainer.place)
