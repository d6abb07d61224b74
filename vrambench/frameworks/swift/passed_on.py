"""What ms-swift hands to transformers' `Trainer` as TRL does: DeepSpeed, FSDP and the optimizer."""

import re
from dataclasses import replace
from typing import Any

from vrambench.config.documents import mapping_in
from vrambench.config.settings import Setting, Source, flatten, named_text
from vrambench.config.values import is_set
from vrambench.errors import InputError
from vrambench.frameworks.base import framework_named
from vrambench.frameworks.inputs import Inputs
from vrambench.frameworks.swift.config import SwiftConfig
from vrambench.spec import Trainer, Versions

KEYS = re.compile(
    r"(?:deepspeed|fsdp\w*|config_file|use_deepspeed|use_fsdp|zero_stage|offload_\w+_device|optim"
    r"|gradient_checkpointing_kwargs|ds3_gather_for_generation|torch_compile_mode)(?:\..*)?"
)
_FIELDS = (
    *("strategy", "optimizer_offload", "cpu_offload", "reshard_after_forward"),
    *("optimizer", "paged_optimizer", "fused_optimizer"),
)
_NAMED = re.compile(r"zero([0-3])|zero([23])_offload")


def passed_on(config: SwiftConfig, inputs: Inputs) -> dict[str, Any]:
    """Those fields of the trainer, as TRL's reader takes them from the options and the files they name."""
    options, trl = config.options, framework_named("trl")
    settings = [
        part
        for key, each in options.given.items()
        if KEYS.fullmatch(key)
        for part in _whole(each, inputs.source)
    ]
    if not settings:
        options.assumed["trainer.strategy"] = (
            "No deepspeed or fsdp is given, so each GPU holds the whole model."
        )
    source = replace(
        inputs.source, framework="trl", settings=tuple(settings), entry="", command=None, stored=None
    )
    own = replace(inputs, source=source, overrides=(), gpus=1, versions=Versions(trl=trl.current))
    job, theirs = trl.read(own)
    trl.note_unsupported(job, theirs, ran=True)
    options.unmodelled += (part for part in theirs.options.unmodelled if part not in options.unmodelled)
    options.savings += theirs.options.savings
    options.assumed |= {
        key: note
        for key, note in theirs.options.assumed.items()
        if key.startswith(("option.", "launch_files"))
    }
    options.spelling["trainer.strategy"] = "fsdp" if options.has("fsdp") else "deepspeed"
    return {name: job.at(f"trainer.{name}") for name in _FIELDS}


def _whole(setting: Setting, source: Source) -> list[Setting]:
    """A configuration that ms-swift ships under a name, as far as it departs from the libraries' defaults."""
    name = "" if setting.unknown else str(setting.value).strip("'\"")
    if setting.key == "fsdp" and name == "fsdp2":
        return flatten({"fsdp": True, "fsdp_config": {"version": 2}}, setting.place)
    if (
        setting.key == "fsdp" and is_set(setting.value) and "shard" not in name
    ):  # as a run saves it, it is FSDP's words
        if (file := named_text(name, source)) is None:
            raise InputError(f"{setting.place}: fsdp must be fsdp2 or a file, and {name!r:.80} is not here.")
        return flatten({"fsdp": True} | mapping_in(*file), file[0])
    if setting.key != "deepspeed" or not (found := _NAMED.fullmatch(name)):
        return [setting]
    offloaded = {None: (), "2": ("optimizer",), "3": ("optimizer", "param")}[found[2]]
    zero = {"stage": int(found[1] or found[2])} | {f"offload_{each}": {"device": "cpu"} for each in offloaded}
    return flatten({"deepspeed": {"zero_optimization": zero}}, setting.place)


def sharding_options(trainer: Trainer, config: SwiftConfig) -> dict[str, Any]:
    """The name of the trainer's strategy, in the place of whatever chose the present one."""
    present = [key for key in config.options.given if re.match("deepspeed|fsdp", key)]
    values: dict[str, Any] = dict.fromkeys(present)
    if trainer.strategy.startswith("zero"):
        values["deepspeed"] = trainer.strategy + "_offload" * trainer.optimizer_offload
        if trainer.strategy != "zero2" and trainer.optimizer_offload and not trainer.cpu_offload:
            zero = {"stage": int(trainer.strategy[-1]), "offload_optimizer": {"device": "cpu"}}
            automatic = dict.fromkeys(
                ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"
            )
            values["deepspeed"] = {"zero_optimization": zero, "bf16": {"enabled": "auto"}} | automatic
    elif trainer.strategy.startswith("fsdp"):
        values["fsdp"] = "fsdp2"
    return values
