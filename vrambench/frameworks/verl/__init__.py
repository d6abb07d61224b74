"""verl: its options, its checks and what it does with memory."""

import re
from types import MappingProxyType

from vrambench.catalog.versions import Release
from vrambench.config.options import Options
from vrambench.config.settings import ShippedFiles, Source, setting_from
from vrambench.config.values import flag, word
from vrambench.frameworks import vllm
from vrambench.frameworks.base import Framework, Match
from vrambench.frameworks.refusals import EngineUse
from vrambench.frameworks.verl import (
    batch_rules,
    megatron_rules,
    reader,
    releases,
    sglang,
    unsupported,
    worker_rules,
    writer,
)
from vrambench.frameworks.verl.behaviour import verl_behaviour
from vrambench.frameworks.verl.config import VerlConfig, config_of
from vrambench.frameworks.verl.defaults import ACTOR, FSDP, MODEL, REF, ROLLOUT, implied_by, is_verls_own
from vrambench.frameworks.verl.turns import fork_of
from vrambench.frameworks.verl.writer import entry_point, launch_arguments
from vrambench.memory.behaviour import FRAMEWORKS, Behaviour
from vrambench.spec import Job, Versions

__all__ = ["entry_point", "launch_arguments"]

_ENTRY = re.compile(r"main_(?:ppo|dapo|generation)|fully_async_main")
_KEY = re.compile(
    r"actor_rollout_ref\.|algorithm\.adv_estimator|critic\.(?:ppo_|model\.)"
    r"|data\.(?:train_batch_size|max_response_length|train_files|n_samples)|trainer\.(?:n_gpus_per_node|nnodes)"
)
# The newest vLLM that each release's `vllm` extra allows. 0.9.0 sets no limit, and gets 0.9.1's pin.
_VLLM: dict[Release, str] = {(0, 9): "0.24.0", (0, 7): "0.12.0", (0, 6, 1): "0.11.0", (0, 6): "0.9.1"}
_VLLM |= {(0, 4): "0.8.5", (0, 3): "0.8.2", (0,): "0.6.3"}
_LOG_PROB = "log_prob_micro_batch_size_per_gpu (with dynamic batches, log_prob_max_token_len_per_gpu)"
_OPTION_NAMES = {
    "pipeline_ends": "override_transformer_config.num_layers_in_first_pipeline_stage and "
    "num_layers_in_last_pipeline_stage",
    "split_sequence": ACTOR + "megatron.sequence_parallel=True",
    "utilization": ROLLOUT + "gpu_memory_utilization",
    "max_model_len": ROLLOUT + "max_model_len",
    "tensor_parallel": ROLLOUT + "tensor_model_parallel_size",
    "sequences": ROLLOUT + "max_num_seqs",
    "sequence_limit": ROLLOUT + "max_num_seqs",
    "batched_tokens": ROLLOUT + "max_num_batched_tokens",
    "dtype": ROLLOUT + "dtype",
    "sleep": ROLLOUT + "free_cache_engine=True",
    "offload": FSDP + "param_offload and optimizer_offload (with Megatron, under actor.megatron)",
    "micro_batch": ACTOR + "ppo_micro_batch_size_per_gpu (with dynamic batches, ppo_max_token_len_per_gpu)",
    "logprob_batch": ROLLOUT + _LOG_PROB,
    "reference_batch": REF + _LOG_PROB,
    "critic_batch": "critic.ppo_micro_batch_size_per_gpu and critic.forward_micro_batch_size_per_gpu",
    "validation_batch": "data.val_batch_size",
    "lora_rank": MODEL + "lora_rank",
    "fused_head": MODEL + "use_fused_kernels=True",
    "saved": ACTOR + "checkpoint.save_contents",
    "loaders": "data.dataloader_num_workers",
    "generated": "data.train_batch_size or data.max_response_length",
}
_OPTION_NAMES |= {
    f"{resident}: {name}": section + option.removeprefix(ROLLOUT)
    for resident, section in (
        ("teacher", "distillation.teacher_models.NAME.inference."),
        ("reward engine", "reward.reward_model.rollout."),
    )
    for name, option in _OPTION_NAMES.items()
    if name in ("utilization", "max_model_len", "tensor_parallel", "sequences", "batched_tokens")
} | {
    "reward engine: offload": _OPTION_NAMES["offload"],
    "reward model: micro_batch": "reward_model.micro_batch_size_per_gpu "
    "(with dynamic batches, forward_max_token_len_per_gpu)",
}


class Verl(Framework[VerlConfig]):
    name = title = "verl"
    current = "0.9.1"
    extrapolation_error = None
    launcher = "vrambench.frameworks.verl.launcher:LAUNCHER"
    rules = (
        *megatron_rules.RULES.listed,
        *batch_rules.RULES.listed,
        *worker_rules.RULES.listed,
        *vllm.RULES.listed,
        *sglang.RULES.listed,
    )
    shipped_files = ShippedFiles(is_verls_own, "verl/trainer/config", frozenset({"model_engine"}), implied_by)
    engine_versions = MappingProxyType({"vllm": _VLLM, "sglang": sglang.VERSIONS})
    option_names = _OPTION_NAMES
    command_mark = r"actor_rollout_ref\.[\w.]{1,100}="
    log_mark = r"/verl/|verl\.trainer|actor_rollout_ref|WorkerDict|TaskRunner|HttpServer"
    config_files = ("trainer/config/_generated_ppo_trainer.yaml", "trainer/config/ppo_trainer.yaml")
    progress_bar = "titled"
    processes_per_gpu = 2

    configure = staticmethod(config_of)
    read = staticmethod(reader.read)
    fork_of = staticmethod(fork_of)
    note_unsupported = staticmethod(unsupported.note_unsupported)
    options_for = staticmethod(writer.options_for)
    version_of = staticmethod(releases.release_of_keys)
    format_override = staticmethod(writer.format_override)

    def behaviour(self, versions: Versions) -> Behaviour:
        return verl_behaviour(versions.verl)

    def detect(self, source: Source) -> Match:
        texts = (*(each.text for each in source.arguments), *(each.key for each in source.settings))
        keys = [found[0] for text in texts if (found := _KEY.match(text.lstrip("+~")))]
        if "actor_rollout_ref." in keys:
            return Match.SURE
        if source.command and (keys or (source.runs_python and _ENTRY.search(source.entry))):
            return Match.LIKELY
        return Match.POSSIBLE if keys else Match.NO

    def read_text(self, text: str, name: str) -> Source | None:
        from vrambench.frameworks.verl.printed import read_log

        return read_log(text, name)

    def read_command(self, source: Source) -> Source:
        from vrambench.frameworks.verl.hydra_files import with_config_file

        return with_config_file(super().read_command(source))

    def settings_of(self, job: Job, place: str) -> Source:
        settings = filter(None, (setting_from(argument, place) for argument in launch_arguments(job)))
        return Source(self.name, tuple(settings), entry_point(job), stored=job)

    def engine_in(self, config: VerlConfig) -> str | None:
        return "sglang" if config.names_sglang else None

    def engine_use(self, job: Job, options: Options, release: Release) -> EngineUse | None:
        """An engine that is not modelled is forecast as vLLM, but makes none of its checks."""
        other = any(part.startswith(ROLLOUT + "name=") for part in job.unmodelled)
        engine = job.rollout.engine
        if (
            other
            or engine not in self.engine_versions
            or options.value(ROLLOUT + "name", word, engine) != engine
        ):
            return None
        serves = release >= (0, 7) or options.value(ROLLOUT + "mode", word, "") == "async"
        chunks = serves or options.value(ROLLOUT + "enable_chunked_prefill", flag, True)
        return EngineUse(
            sleep_pool=options.value(ROLLOUT + "enable_sleep_mode", flag, True)
            if serves
            else job.rollout.sleep,
            serves=serves,
            checks_context=release >= (0, 7, 1),
            bounds_prompts=not serves or release >= (0, 7, 1),  # before, its server ignored the context
            passes_limits=release >= (0, 6),
            passes_rank=(0, 4) <= release < (0, 6, 1),
            passes_dtype=True,
            unchunked_tokens="" if chunks else ROLLOUT + "max_num_batched_tokens",
        )

    def is_whole_launch(self, source: Source) -> bool:
        words = source.command.words if source.command else ()
        hidden = any(
            each.text.startswith(("--config", "-c")) or (each.unknown and "=" not in each.text)
            for each in words
        )
        return (
            source.entry.replace("/", ".").removesuffix(".py").endswith("verl.trainer.main_ppo")
            and not hidden
        )


FRAMEWORKS.register("verl", Verl())
