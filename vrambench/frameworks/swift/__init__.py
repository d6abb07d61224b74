"""ms-swift's GRPO, with transformers or Megatron: its options, its checks and what it does with memory."""

import re
from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING

from vrambench.catalog.versions import Release, release_of
from vrambench.config.options import Options
from vrambench.config.settings import Setting, Source
from vrambench.frameworks import vllm
from vrambench.frameworks.base import Framework, Match, Values
from vrambench.frameworks.refusals import EngineUse
from vrambench.frameworks.swift import reader, unsupported, writer
from vrambench.frameworks.swift.config import MEGATRON, REMOVED, SwiftConfig, config_of
from vrambench.frameworks.swift.head import KeptLogits
from vrambench.frameworks.swift.ray import TRAIN_GPUS
from vrambench.frameworks.swift.rules import RULES
from vrambench.memory.behaviour import FRAMEWORKS, Behaviour
from vrambench.memory.joint import JointLogits
from vrambench.spec import Job, Versions

if TYPE_CHECKING:
    from vrambench.config.python import Program
    from vrambench.shell import Command

_ENTRY = re.compile(r"^(?:swift|megatron) rlhf$|swift[./]cli[./](?:_megatron[./])?rlhf(?:\.py)?$")
_OWN_KEYS = frozenset({"rlhf_type", "tuner_type", "swift_version", "move_model_batches", "colocate_groups"})
_OWN_KEYS |= {"train.tuner_type", "offload_model", "vllm_enable_lora"}
_RUN = re.compile(r"(?m)^[^#\n]{0,200}?run sh: `(\S*python\S* [^`\n]*rlhf\.py [^`\n]*)`")
# The newest that each release's README recommends.
_VLLM: dict[Release, str] = {(4, 4): "0.23.0", (4, 3): "0.21.0", (4, 2): "0.19.1", (4, 1): "0.17.1"}
_VLLM |= {(4,): "0.15.1", (3, 10): "0.11.0", (3, 7): "0.10.1", (0,): "0.8.5"}
_BATCH = "per_device_train_batch_size (with Megatron, micro_batch_size)"
_OPTION_NAMES = {
    "utilization": "vllm_gpu_memory_utilization",
    "max_model_len": "vllm_max_model_len",
    "tensor_parallel": "vllm_tensor_parallel_size",
    **dict.fromkeys(("sequences", "sequence_limit"), "vllm_max_num_seqs"),
    "dtype": "torch_dtype",
    "sleep": "sleep_level=1",
    "offload": "offload_model and offload_optimizer",
    **dict.fromkeys(("micro_batch", "logprob_batch", "reference_batch"), _BATCH),
    "validation_batch": "per_device_eval_batch_size",
    "lora_rank": "lora_rank",
    "sync_groups": "move_model_batches",
    "loaders": "dataloader_num_workers",
    "generated": "generation_batch_size or max_completion_length",
}


class Swift(Framework[SwiftConfig]):
    name, title = "swift", "ms-swift"
    current = "4.6.0"
    built_on, distribution = "trl", "ms-swift"
    derived = writer.DERIVED
    removed_options = MappingProxyType(REMOVED)
    rules = (*RULES.listed, *vllm.RULES.listed)
    engine_versions = MappingProxyType({"vllm": _VLLM})
    option_names = _OPTION_NAMES
    command_mark = r"\b(?:swift|megatron) rlhf\b|rlhf\.py --"
    log_mark = r"/swift/|\[(?:INFO|WARNING):swift\]"
    progress_bar = "untitled"

    configure = staticmethod(config_of)
    read = staticmethod(reader.read)
    note_unsupported = staticmethod(unsupported.note_unsupported)
    options_for = staticmethod(writer.options_for)
    format_override = staticmethod(writer.format_override)
    as_argument = staticmethod(writer.as_argument)

    def behaviour(self, versions: Versions) -> Behaviour:
        """From `rlhf_trainers/rollout_mixin.py` and its namesake in `megatron/trainers/`."""
        release = release_of(versions.of(self.name))
        return Behaviour(
            head=JointLogits(KeptLogits()),
            upcasts_trained=True,
            fused_optimizer=release >= (3, 8),  # transformers' default from 4.55
            reference_on_host="with_actor",
            keeps_images_on_gpu=True,
            serves_adapters=True,
            deep_sleep=False,
            serves_4bit_base=release >= (4, 1),
            wakes_weights_first=release >= (3, 6),
            offloads_around_rollout=True,
            syncs_in_groups=True,
            syncs_full_by_tensor=release < (3, 10),
            counts_updates=True,
            entropy_with_old_logprobs=False,
        )

    def detect(self, source: Source) -> Match:
        if source.command:
            flagged = any(word.text.startswith("--rlhf_type") for word in source.arguments)
            return Match.SURE if flagged or _ENTRY.search(source.entry) else Match.NO
        return Match.SURE if any(setting.key in _OWN_KEYS for setting in source.settings) else Match.NO

    def read_text(self, text: str, name: str) -> Source | None:
        """The command that `swift` prints as it hands over to torchrun."""
        if "run sh: `" not in text or (found := _RUN.search(text)) is None:
            return None
        from vrambench.frameworks.scripts import read_script
        from vrambench.frameworks.swift.command import as_typed

        script = "\n" * text.count("\n", 0, found.start()) + as_typed(found[1])
        source = read_script(script, Source(name=name))
        return source and replace(source, ran=True)

    def read_python(self, program: "Program", file: Source) -> Source | None:
        """The first `RLHFArguments`, which `rlhf_main` takes. Without a kind it is DPO's."""
        from vrambench.config.python.settings import call_settings

        if not (calls := program.find("RLHFArguments", "MegatronRLHFArguments")):
            return None
        first, *others = calls
        given = [] if "rlhf_type" in first.arguments() else [Setting("rlhf_type", "dpo", first.place)]
        given += [Setting(MEGATRON, True, first.place)] if first.function.startswith("Megatron") else []
        more = (f"jobs={len(calls)}: there is another at {each.place}; the first is read." for each in others)
        return Source(self.name, from_code=True).extended((*given, *call_settings(first)), (), more)

    def read_command(self, source: Source) -> Source:
        from vrambench.frameworks.swift.command import read_command

        return read_command(source)

    def read_companions(self, source: Source, commands: Sequence["Command"]) -> Source:
        from vrambench.frameworks.swift.command import with_server

        return with_server(source, commands)

    def values_of(self, job: Job) -> Values:
        kinds = {MEGATRON: job.at("trainer.megatron"), TRAIN_GPUS: job.rollout.own_process}
        marked = [Setting(key, 1, "") for key, is_so in kinds.items() if is_so]
        config = self.configure(Source().extended(marked), job.versions.of(self.name))
        parts = self.options_for(job, config).values()
        return {"model": job.model.name} | {key: part[key] for part in parts for key in part}

    def engine_use(self, job: Job, options: Options, release: Release) -> EngineUse | None:
        """From 3.9 it turns expandable segments off around vLLM's pool."""
        if job.rollout.engine != "vllm":
            return None
        return EngineUse(
            sleep_pool=job.rollout.sleep and release < (3, 9),
            bounds_prompts=False,
            passes_rank=job.at("trainer.lora_merge") is False,
            passes_dtype=options.has("torch_dtype"),
        )

    def is_whole_launch(self, source: Source) -> bool:
        return bool(_ENTRY.search(source.entry))


FRAMEWORKS.register("swift", Swift())
