"""TRL's GRPO, RLOO and PPO trainers: their options, their checks and what they do with memory."""

import re
from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING

from vrambench.catalog.versions import Release, release_of
from vrambench.config.options import Options
from vrambench.config.settings import Source, Unparsed, flatten
from vrambench.frameworks import vllm
from vrambench.frameworks.base import Framework, Match
from vrambench.frameworks.refusals import EngineUse
from vrambench.frameworks.trl import ppo, reader, unsupported, writer
from vrambench.frameworks.trl.config import DEFAULTS, PPO_KEYS, TrlConfig, config_of, name_of
from vrambench.frameworks.trl.residents import SERVER
from vrambench.frameworks.trl.rules import RULES
from vrambench.frameworks.trl.writer import launch_config, launch_shape
from vrambench.memory.behaviour import FRAMEWORKS, Behaviour
from vrambench.memory.heads import ResponseLogits
from vrambench.memory.joint import JointLogits
from vrambench.spec import Job, Versions

if TYPE_CHECKING:
    from vrambench.config.python import Program
    from vrambench.shell import Command

__all__ = ["launch_config", "launch_shape"]

_OWN_ENTRIES = ("trl grpo", "trl.scripts.grpo", "trl rloo", "trl.scripts.rloo")
_SERVERS = ("vllm-serve", "vllm_serve", "vllm_serve.py")
_FLAG = re.compile(
    r"--(?:num.generations|max.completion.length|use.vllm|vllm.\w+|per.device.train.batch.size)"
)
_KEY = re.compile(
    r"(?:.*\.)?(?:per_device_\w*batch_size|num_generations|max_completion_length|use_vllm|vllm_\w+|use_peft)"
)
_NOT_TELLING = ("dtype", "temperature", "max_steps", "max_prompt_length")
# The newest vLLM that each release's `vllm` extra allows. A release between two rows gets the earlier's.
_VLLM: dict[Release, str] = {(1, 20): "0.35.0", (1, 15): "0.31.0", (1, 10): "0.26.0", (1, 5): "0.18.0"}
_VLLM |= {(1,): "0.17.1", (0, 27): "0.12.0", (0,): "0.10.2"}
_BATCH = "per_device_train_batch_size, and raise gradient_accumulation_steps to keep the batch"
_OPTION_NAMES = {
    "utilization": "vllm_gpu_memory_utilization",
    "max_model_len": "vllm_max_model_length",
    "tensor_parallel": "vllm_tensor_parallel_size",
    "sequence_limit": "steps_per_generation",
    "batched_tokens": "vLLM's max_num_batched_tokens",
    "sleep": "vllm_enable_sleep_mode=True",
    **dict.fromkeys(("micro_batch", "logprob_batch", "reference_batch"), _BATCH),
    "validation_batch": "per_device_eval_batch_size",
    "lora_rank": "lora_r",
    "loaders": "dataloader_num_workers",
    "generated": "generation_batch_size or max_completion_length",
}


class Trl(Framework[TrlConfig]):
    name, title = "trl", "TRL"
    current = "1.20.0"
    launcher = "vrambench.frameworks.trl.launcher:LAUNCHER"
    derived = writer.DERIVED
    rules = (*RULES.listed, *vllm.RULES.listed)
    engine_versions = MappingProxyType({"vllm": _VLLM})
    option_names = _OPTION_NAMES
    command_mark = r"\btrl (?:grpo|rloo)\b"
    log_mark = r"/trl/|grpo_trainer|GRPOTrainer|RLOOTrainer|transformers/trainer\.py"
    removed_options = MappingProxyType(dict.fromkeys(("value_model", *PPO_KEYS), ppo.LAST_RELEASE))
    progress_bar = "untitled"

    configure = staticmethod(config_of)
    read = staticmethod(reader.read)
    note_unsupported = staticmethod(unsupported.note_unsupported)
    options_for = staticmethod(writer.options_for)
    format_override = staticmethod(writer.format_override)

    def behaviour(self, versions: Versions) -> Behaviour:
        """From `trainer/grpo_trainer.py`, `kernels/chunked_logprob.py` and Accelerate's `fsdp_utils.py`."""
        return Behaviour(
            head=JointLogits(ResponseLogits(tiled=release_of(versions.trl) >= (1, 15))),
            counts_updates=True,
            # In between, vLLM's importance correction needs them from a pass of their own.
            reuses_logprobs=not (0, 23) <= release_of(versions.trl) < (1, 20),
            always_pads=True,
            upcasts_trained=True,
            fused_optimizer=True,
            reference_on_host="with_actor",
            keeps_images_on_gpu=True,
            upcasts_beside_base=(0, 22) <= release_of(versions.trl) < (0, 26),  # `prepare_peft_model`
            serves_4bit_base=(0, 27) <= release_of(versions.trl) < (1, 17),
        )

    def detect(self, source: Source) -> Match:
        if source.entry.endswith(_OWN_ENTRIES):
            return Match.SURE
        if source.command:
            named = source.runs_python and re.search("grpo|rloo", source.entry.lower())
            flagged = any(_FLAG.match(word.text) for word in source.arguments)
            return Match.POSSIBLE if (named or flagged) and source.entry != "trl vllm-serve" else Match.NO
        keys = [setting.key for setting in source.settings]
        if any(_KEY.fullmatch(key) or (key in DEFAULTS and key not in _NOT_TELLING) for key in keys):
            return Match.LIKELY
        # A run configuration of the user's own may have TRL's settings under other names alone.
        names = {name_of(each.key) for each in source.settings if not isinstance(each.value, Unparsed)}
        return Match.POSSIBLE if len(names - {None}) >= 3 else Match.NO

    def read_text(self, text: str, name: str) -> Source | None:
        if "Config(\n" not in text:
            return None
        from vrambench.frameworks.trl.arguments import read_printed

        return read_printed(text, name)

    def read_python(self, program: "Program", file: Source) -> Source | None:
        from vrambench.frameworks.trl.program import read_python

        return read_python(program, file)

    def read_command(self, source: Source) -> Source:
        from vrambench.frameworks.trl.arguments import read_command

        return read_command(source)

    def read_companions(self, source: Source, commands: Sequence["Command"]) -> Source:
        from vrambench.config.flags import flag_settings

        for command in commands:
            if any(word.text.endswith(_SERVERS) for word in command.words[:4]):
                flags = flag_settings(command.words, source.name)
                source = source.extended(replace(each, key=SERVER + each.key) for each in flags)
        return source

    def settings_of(self, job: Job, place: str) -> Source:
        settings = launch_config(job) | launch_shape(job) | writer.trainer_arguments(job)
        return Source(self.name, tuple(flatten(settings, place)), stored=job)

    def engine_use(self, job: Job, options: Options, release: Release) -> EngineUse | None:
        """It caps prompts only if asked, sends merged weights, and leaves the dtype to vLLM."""
        if job.rollout.engine != "vllm":
            return None
        capped = options.has(options.spelling.get("lengths.max_prompt", ""))
        return EngineUse(job.rollout.sleep, bounds_prompts=capped, passes_limits=release >= (0, 19))

    def is_whole_launch(self, source: Source) -> bool:
        return source.entry.endswith(_OWN_ENTRIES)


FRAMEWORKS.register("trl", Trl())
