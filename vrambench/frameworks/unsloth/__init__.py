"""Unsloth around TRL's GRPO trainer: its arguments, its checks and what it does with memory."""

import re
from types import MappingProxyType
from typing import TYPE_CHECKING

from vrambench.catalog.versions import Release, release_of
from vrambench.config.options import Options
from vrambench.config.settings import Source
from vrambench.frameworks import vllm
from vrambench.frameworks.base import Framework, Match
from vrambench.frameworks.refusals import EngineUse
from vrambench.frameworks.unsloth import reader, unsupported, writer
from vrambench.frameworks.unsloth.config import UnslothConfig, config_of
from vrambench.frameworks.unsloth.rules import RULES
from vrambench.memory.behaviour import FRAMEWORKS, Behaviour
from vrambench.memory.trainers.unsloth import ChunkedLogits
from vrambench.spec import Job, Versions

if TYPE_CHECKING:
    from vrambench.config.python import Program

_OWN_KEY = re.compile(
    r"(?:.*\.)?(?:get_peft_model\.\w+|fast_inference|full_finetuning|unsloth_\w+|UNSLOTH_\w+|float8_kv_cache)"
)
# Unsloth pins no vLLM, so these are what its notebooks installed. TRL is the newest that it allowed then.
_VLLM: dict[Release, str] = {(2026, 2): "0.15.1", (2025, 11): "0.11.2", (2025, 9): "0.10.2"}
_VLLM |= {(2025, 7): "0.9.2", (2025, 4): "0.8.5", (): "0.7.3"}
_TRL: dict[Release, str] = {(2026, 10): "1.15.0", (2025, 11): "0.24.0", (2025, 9): "0.23.0"}
_TRL |= {(2025, 6): "0.19.1", (): "0.15.2"}
_BATCH = "per_device_train_batch_size in GRPOConfig, and raise gradient_accumulation_steps to keep the batch"
_OPTION_NAMES = {
    "utilization": "gpu_memory_utilization in from_pretrained (in standby, with "
    "UNSLOTH_VLLM_STANDBY_UTIL_OVERRIDE=1)",
    "max_model_len": "max_seq_length in from_pretrained",
    "sleep": "UNSLOTH_VLLM_STANDBY=1 before Unsloth is imported",
    "micro_batch": _BATCH,
    **dict.fromkeys(("logprob_batch", "reference_batch"), "gradient_accumulation_steps in GRPOConfig"),
    "validation_batch": "per_device_eval_batch_size in GRPOConfig",
    "lora_rank": "max_lora_rank in from_pretrained",
    "loaders": "dataloader_num_workers in GRPOConfig",
    "generated": "num_generations or max_completion_length in GRPOConfig",
}


class Unsloth(Framework[UnslothConfig]):
    name, title = "unsloth", "Unsloth"
    current = "2026.10.9"
    built_on = "trl"
    base_versions = _TRL
    derived = writer.DERIVED
    rules = (*RULES.listed, *vllm.RULES.listed)
    engine_versions = MappingProxyType({"vllm": _VLLM})
    option_names = _OPTION_NAMES
    log_mark = r"\bunsloth(?:_zoo|_compiled_cache|.models|.kernels)\b|Unsloth(?:GRPO|: | 20\d\d\.)|_unsloth_"
    progress_bar = "untitled"

    configure = staticmethod(config_of)
    read = staticmethod(reader.read)
    note_unsupported = staticmethod(unsupported.note_unsupported)
    options_for = staticmethod(writer.options_for)
    format_override = staticmethod(writer.format_override)

    def behaviour(self, versions: Versions) -> Behaviour:
        return Behaviour(
            head=ChunkedLogits(release_of(versions.of(self.name))),
            always_pads=True,
            fused_optimizer=True,
            keeps_images_on_gpu=True,
            serves_4bit_base=True,
            bare_on_one_gpu=True,
            shares_engine_weights=True,
            counts_updates=True,
            reuses_logprobs=True,
            with_engine={"vllm": {"engine_variant": "unsloth"}},
        )

    def detect(self, source: Source) -> Match:
        told = any(
            _OWN_KEY.fullmatch(each.key) or ("checkpointing" in each.key and each.value == "unsloth")
            for each in source.settings
        )
        return Match.SURE if told and not source.command else Match.NO

    def read_python(self, program: "Program", file: Source) -> Source | None:
        from vrambench.frameworks.unsloth.calls import read_program

        return read_program(program, file)

    def release_for(self, base_version: str) -> str | None:
        """From 2025.10 it needs TRL 0.18.2."""
        trl = release_of(base_version)
        return "2025.3.19" if trl < (0, 16) else "2025.6.12" if trl < (0, 18, 2) else None

    def engine_use(self, job: Job, options: Options, release: Release) -> EngineUse | None:
        """It turns expandable segments off for standby, and chooses the limits and the dtype itself."""
        return EngineUse(False, passes_limits=False) if job.rollout.engine == "vllm" else None


FRAMEWORKS.register("unsloth", Unsloth())
