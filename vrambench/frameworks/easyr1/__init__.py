"""EasyR1: its options, its checks and what it does with memory."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from types import MappingProxyType

from vrambench.catalog.versions import Release, release_of
from vrambench.config.options import Options
from vrambench.config.settings import Source
from vrambench.config.values import flag
from vrambench.frameworks import vllm
from vrambench.frameworks.base import Framework, Match
from vrambench.frameworks.easyr1 import reader, unsupported
from vrambench.frameworks.easyr1.config import (
    ACTOR,
    ADDED,
    EXPERIENCE,
    LORA,
    REMOVED,
    ROLLOUT,
    UPDATE,
    EasyConfig,
    config_of,
    with_file,
)
from vrambench.frameworks.easyr1.printed import read_log
from vrambench.frameworks.easyr1.rules import RULES
from vrambench.frameworks.refusals import EngineUse
from vrambench.memory.behaviour import FRAMEWORKS, Behaviour
from vrambench.memory.roles import Batch, Role
from vrambench.spec import Job, Trainer, Versions

_ENTRY = re.compile(r"verl[./]trainer[./]main(?:\.py)?$")
_KEY = re.compile(r"worker\.(?:actor|critic|ref|rollout|reward)\.")
# That of each release's Dockerfile.
_VLLM: dict[Release, str] = {(0, 3, 3): "0.11.0", (0, 3, 2): "0.10.0", (0, 3, 1): "0.9.1", (0,): "0.8.3"}
_OPTION_NAMES = {
    "utilization": ROLLOUT + "gpu_memory_utilization",
    "max_model_len": ROLLOUT + "max_model_len",
    "tensor_parallel": ROLLOUT + "tensor_parallel_size",
    "batched_tokens": ROLLOUT + "max_num_batched_tokens",
    "dtype": ROLLOUT + "dtype",
    "offload": ACTOR + "offload.offload_params and offload_optimizer",
    "micro_batch": ACTOR + UPDATE,
    **dict.fromkeys(("logprob_batch", "reference_batch"), ACTOR + EXPERIENCE),
    "critic_batch": f"worker.critic.{UPDATE} and {EXPERIENCE}",
    "validation_batch": "data.val_batch_size",
    "lora_rank": LORA + "rank",
}


@dataclass(frozen=True, slots=True)
class LogitsWithoutEntropy:
    """`dp_actor.py` divides the whole logits in place, and never computes their entropy."""

    def size_bytes(
        self, job: Job, trainer: Trainer, role: Role, batch: Batch, *, training: bool, entropy: bool
    ) -> float:
        # Packed logits are divided through a view, so autograd's `CopySlices` holds the gradient, a result, a
        # clone and the quotient. Of padded ones, the responses' rows are copied out.
        copies = (4 if training else 1) if trainer.remove_padding else 2
        logits = batch.tokens * role.shape.vocab_size * role.compute_bytes
        return logits * max(copies, role.shape.family.logit_copies)


class EasyR1(Framework[EasyConfig]):
    name, title = "easyr1", "EasyR1"
    current = "0.3.3.dev0"  # it is installed from its repository, where main calls itself so
    built_on = package = "verl"
    derived = reader.DERIVED
    removed_options = MappingProxyType(REMOVED)
    rules = (*RULES.listed, *vllm.RULES.listed)
    engine_versions = MappingProxyType({"vllm": _VLLM})
    option_names = _OPTION_NAMES
    command_mark = r"verl\.trainer\.main |worker\.(?:actor|rollout)\.[\w.]{1,100}="
    log_mark = (
        r"EasyR1|verl[./]trainer[./]main\b|ray::Runner\.run|\(Runner pid=|compute_(?:ref_)?log_probs"
        r"|(?:prepare|release)_rollout_engine"
    )

    configure = staticmethod(config_of)
    read = staticmethod(reader.read)
    read_text = staticmethod(read_log)
    note_unsupported = staticmethod(unsupported.note_unsupported)
    options_for = staticmethod(reader.options_for)
    format_override = staticmethod(reader.format_override)

    def behaviour(self, versions: Versions) -> Behaviour:
        """From `workers/fsdp_workers.py`, `sharding_manager/fsdp_vllm.py` and `utils/seqlen_balancing.py`."""
        release = release_of(versions.of(self.name))
        return Behaviour(
            head=LogitsWithoutEntropy(),
            host_mib_per_gpu=8000,
            host_mib_per_node=8000,
            pads_to_caps=True,
            keeps_token_budget=False,
            loads_untied_once=True,
            loads_tied_once=True,
            half_frozen_weights=True,
            fused_optimizer=True,
            reshards_root="with_several_gpus",
            keeps_images_on_gpu=release[:3] == (0, 3, 1),
            serves_adapters=True,
            deep_sleep=False,
            passes_max_num_seqs=False,
            exports_state_dict=True,
            stages_adapters_by_layer=True,
            logs_without_pool=True,
        )

    def detect(self, source: Source) -> Match:
        texts = (*(each.text for each in source.arguments), *(each.key for each in source.settings))
        if _ENTRY.search(source.entry) or any(map(_KEY.match, texts)):
            return Match.SURE
        return Match.NO

    def read_command(self, source: Source) -> Source:
        return with_file(super().read_command(source))

    def version_of(self, keys: Collection[str]) -> str | None:
        """A whole configuration has the options of one release."""
        if ACTOR + "global_batch_size_per_device" not in keys:
            return None
        newest = max((since for key, since in ADDED.items() if key in keys), default=(0, 3, 0))
        return self.current if newest == release_of(self.current) else ".".join(map(str, newest))

    def engine_use(self, job: Job, options: Options, release: Release) -> EngineUse | None:
        chunks = options.value(ROLLOUT + "enable_chunked_prefill", flag, False)
        return EngineUse(
            sleep_pool=False,  # it gives its workers an allocator setting of their own
            passes_limits=False,
            passes_rank=True,
            passes_dtype=True,
            unchunked_tokens="" if chunks else ROLLOUT + "max_num_batched_tokens",
        )


FRAMEWORKS.register("easyr1", EasyR1())
