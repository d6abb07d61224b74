"""The options that the reader does not turn into fields: named, noted as harmless, or refused as misspelt."""

import re

from vrambench.config.options import Options
from vrambench.config.settings import COMMAND_LINE, Setting
from vrambench.config.spelling import near_miss
from vrambench.config.values import count, dtype, flag, is_set, whole
from vrambench.errors import first_few
from vrambench.frameworks.effects import record
from vrambench.frameworks.verl.config import ULYSSES, Config
from vrambench.frameworks.verl.defaults import (
    ENGINE_WORKERS,
    OPTIONS,
    REF,
    has_effect,
)
from vrambench.frameworks.verl.unsupported import effect_of, is_in_use
from vrambench.spec import Job, Trainer

_ABOUT_MEMORY = re.compile(
    r"offload|micro_batch|token_len|memory|parallel_size|fp8|quantiz|lora_rank|max_num_(?:seq|batched)|checkpointing|dynamic_bsz"
)
_SECTIONS = re.compile(
    r"(?:actor_rollout_ref|algorithm|async_training|critic|custom_reward_function|data|distillation|hydra|skip"
    r"|global_profiler|model_engine|ray_\w+|reward\w*|sandbox_fusion|trainer|transfer_queue)\b"
)
# verl's own options that resemble a memory option, or whose section copies the actor's.
_GENUINE = re.compile(
    r"(?:reward\w*|distillation|global_profiler|hydra|ray_\w+|transfer_queue|skip|async_training)\..*"
    r"|rollout\.(?:nnodes|n_gpus_per_node|total_\w+|log_prob_\w+)|.*\.optim\.total_training_steps"
    r"|.*\.(?:\w+_nsight_options|npu_profile|profiler|turbo_config|megatron|veomni|torchtitan|qat|mtp|val_kwargs|multi_turn|agent"
    r"|disaggregation|prometheus|router_replay|override_config|engine_kwargs|trace|lora|tiled_mlp)\..*"
    r"|(?:actor_rollout_ref\.ref|critic|critic\.model)\.(?:fsdp_config\.|fsdp\.)?"
    r"(?:entropy_\w+|(?:param|optimizer|grad)_offload|offload_policy|fsdp_size|strategy|(?:model_)?dtype|reshard_after_forward"
    r"|ulysses_sequence_parallel_size|mixed_precision\.\w+)"
    r"|critic\.(?:ppo_mini_batch_size|ppo_infer_\w+|model\.(?:use_fused_kernels|target_modules))"
    r"|actor_rollout_ref\.actor\.(?:use_fused_kernels|use_remove_padding|sum_pi_squared_checkpointing|entropy_from_logits_chunk_size"
    r"|fsdp_config\.(?:strategy|dtype|entropy_from_logits_chunk_size))"
    r"|actor_rollout_ref\.rollout\.(?:nnodes|n_gpus_per_node|update_weights_bucket_megabytes"
    r"|standalone_gpu_memory_utilization)|data\.(?:val|gen)_batch_size|.*\.use_torch_compile"
    r"|trainer\.use_legacy_worker_impl"
)


def name_leftovers(job: Job, config: Config, ran: bool) -> None:
    """Complete the configuration's record. `ran`: verl accepted these names, so none is misspelt."""
    options = config.options
    ignored = []
    for key, setting in options.given.items():
        if key in options.defaults:
            continue
        if key.startswith(("worker.actor.", "worker.rollout.")):
            raise options.error(key, "belongs to a fork of verl with other options, which is not read.")
        if effect := effect_of(key, job, config):
            if is_in_use(key, job):
                record(job, options, key, effect)
        elif not _GENUINE.fullmatch(key) and not _unknown(config, setting, ran):
            ignored += [key] if setting.place == COMMAND_LINE else []
    if ignored:
        options.assumed["overrides"] = f"Taken not to affect memory: {first_few(ignored)}."
    if job.trainer:
        _differences(job.trainer, config, job.gpus)
    _other_release(config)


def _unknown(config: Config, setting: Setting, ran: bool) -> bool:
    """Refuse a misspelt name, and name one that sounds as if memory depended on it."""
    options, key = config.options, setting.key
    typed = setting.place == COMMAND_LINE
    in_section = _SECTIONS.match(key) is not None
    if (typed or not ran) and (meant := near_miss(key, options.defaults)):
        # A recipe may reuse one of verl's names in a section of its own, or add it with a `+`.
        reused = meant.rpartition(".")[2] == key.rpartition(".")[2]
        if not (reused and (setting.prefix or not (typed or in_section or key.startswith("act")))):
            remedy = (
                "" if typed else f" If your fork of verl has it, leave it out with the override '~{key}'."
            )
            raise options.error(key, f"is not an option of verl. Did you mean {meant}?{remedy}")
    elif typed and not (setting.prefix or in_section or config.generation_file):
        raise options.error(key, "is not an option of verl. To add a key of your own, write + before it.")
    if options.has(key) and _ABOUT_MEMORY.search(key.rpartition(".")[2]):
        options.leave_out(key, "not an option that is known here, so it is ignored.")
        return True
    return False


def _differences(trainer: Trainer, config: Config, gpus: int) -> None:
    """A job gives the reference and the critic some of the actor's settings."""
    options = config.options
    if trainer.reference and not trainer.lora_rank:
        ways = options.peek(REF + ULYSSES, count, 1)
        if ways == 1 and config.release >= ENGINE_WORKERS:
            ways = options.peek(f"{REF}fsdp_config.{ULYSSES}", count, 1)
        if ways != trainer.sequence_parallel:
            what = f"The reference's sequence parallelism of {ways} is taken as the actor's."
            _differs(options, "reference", what, ways < trainer.sequence_parallel)
    if trainer.critic is None:
        return
    key = config.critic_fsdp_key("model_dtype")
    if (own := options.peek(key, dtype, "fp32")) != trainer.master_dtype:
        what = f"The critic is counted in the actor's {trainer.master_dtype}, not its own {key}={own}."
        _differs(options, key, what, own == "fp32")
    key = config.critic_fsdp_key("fsdp_size")
    size, actors = max(0, options.peek(key, whole, 0)) or gpus, trainer.shard_group_size or gpus
    if min(size, gpus) != min(actors, gpus):
        what = f"The critic is counted with the actor's shard group, not its own {key}."
        _differs(options, key, what, size < actors)
    key = "critic.model.use_remove_padding"
    if options.peek(key, flag, False) != trainer.remove_padding:
        what = (
            f"The critic is counted with the actor's padding, not its own {key}={not trainer.remove_padding}."
        )
        _differs(options, key, what, trainer.remove_padding)


def _differs(options: Options, subject: str, what: str, takes_more: bool) -> None:
    if takes_more:
        options.unmodelled.append(what)
    else:
        options.assumed[f"option.{subject}"] = what


def _other_release(config: Config) -> None:
    options = config.options
    foreign = [key for key in options.given if key in OPTIONS and not has_effect(key, config.release)]
    if foreign := [
        key for key in foreign if options.peek(key, is_set, True) and key in options.spelling.values()
    ]:
        options.assumed["versions"] = (
            f"{options.owner} has no {first_few(foreign, 2)}; it is read all the same. "
            "If the job is for another version, name it with --verl-version."
        )
