"""The options that the reader does not turn into fields: named, noted as harmless, or refused as misspelt."""

import re
from collections.abc import Callable
from typing import Any

from vrambench.errors import first_few
from vrambench.frameworks.options import Options
from vrambench.frameworks.settings import COMMAND_LINE, Setting
from vrambench.frameworks.spelling import near_miss
from vrambench.frameworks.values import count, dtype, flag, is_set, whole
from vrambench.frameworks.verl.config import ULYSSES, Config
from vrambench.frameworks.verl.defaults import (
    ACTOR,
    ENGINE_WORKERS,
    FSDP,
    MODEL,
    OPTIONS,
    REF,
    ROLLOUT,
    VLLM,
    has_effect,
)
from vrambench.frameworks.verl.rollout import PLAIN
from vrambench.spec import Job, Trainer


def _above_one(value: Any) -> bool:
    return count(value) > 1


_REWARD_MODEL = (flag, "a reward model's memory is not counted.")
_MULTI_TURN = "multi-turn rollouts are not modelled; all turns are taken to fit within the caps."
_PARALLEL = (_above_one, "the rollout is forecast with tensor parallelism alone.")
_SAVING = (flag, "what this saves is not counted.")
_LEFT_OUT: dict[str, tuple[Callable[[Any], bool], str]] = {
    "reward_model.enable": _REWARD_MODEL,
    "reward.reward_model.enable": _REWARD_MODEL,
    "distillation.enabled": (flag, "teacher models and the distillation loss are not counted."),
    "trainer.device": (lambda device: device not in ("cuda", "gpu"), "the forecast is for a GPU."),
    "trainer.use_legacy_worker_impl": (lambda use: use == "disable", "the older workers are forecast."),
    "algorithm.filter_groups.enable": (flag, "the host memory of resampled batches is not counted."),
    "data.max_obs_length": (is_set, _MULTI_TURN),
    ROLLOUT + "multi_turn.enable": (flag, _MULTI_TURN),
    ROLLOUT + "agent.default_agent_loop": (lambda name: name != "single_turn_agent", _MULTI_TURN),
    ROLLOUT + "data_parallel_size": _PARALLEL,
    ROLLOUT + "expert_parallel_size": _PARALLEL,
    ROLLOUT + "pipeline_model_parallel_size": _PARALLEL,
    ROLLOUT + "quantization": (is_set, "the rollout's weights are counted unquantised."),
    ROLLOUT + "disaggregation.enabled": (flag, "separate prefill and decode engines are not modelled."),
    ROLLOUT + "enable_rollout_routing_replay": (flag, "recorded expert routes are not counted."),
    ROLLOUT + "limit_images": (is_set, "images and the vision tower are not counted."),
    MODEL + "use_liger": _SAVING,
    MODEL + "tiled_mlp.enabled": _SAVING,
    MODEL + "exclude_modules": (is_set, "adapters are counted on the excluded modules too."),
    MODEL + "target_parameters": (is_set, "adapters on these parameters are not counted."),
    MODEL + "lora_adapter_path": (is_set, "the adapter's rank and targets are taken from the options."),
    MODEL + "lora.rank": (is_set, "this is Megatron's option; FSDP takes the rank from lora_rank."),
    MODEL + "mtp.enable": (flag, "multi-token prediction layers are not counted."),
    ACTOR + "calculate_sum_pi_squared": (flag, "its logits-sized tensors are not counted."),
    ACTOR + "use_prefix_grouper": _SAVING,
    ACTOR + "pad_to_length": (flag, "the padding of packed micro-batches is not counted."),
    ACTOR + "qat.enable": (flag, "quantisation-aware training is not modelled."),
    ACTOR + "entropy_from_logits_chunk_size": (
        lambda rows: rows != 2048,
        "chunks are counted as 2,048 rows.",
    ),
    FSDP + "qat.enable": (flag, "quantisation-aware training is not modelled."),
    FSDP + "pad_to_length": (flag, "the padding of packed micro-batches is not counted."),
    FSDP + "forward_prefetch": (flag, "the layer that is gathered ahead is not counted."),
    FSDP + "use_orig_params": (flag, "parameters are counted as flattened."),
    FSDP + "wrap_policy.min_num_params": (is_set, "the model is taken as wrapped layer by layer."),
    FSDP + "use_no_sync_for_gradient_accumulation": (flag, "the unsharded gradients are not counted."),
    FSDP + "mixed_precision.reduce_dtype": (lambda name: dtype(name) != "fp32", "gradients reduce in fp32."),
    FSDP + "grad_offload": _SAVING,
    REF + "model.path": (is_set, "the reference is counted at the actor's size."),
    "critic.model.enable_activation_offload": _SAVING,
    "critic.fsdp.offload_policy": _SAVING,
    "critic.model.fsdp_config.offload_policy": _SAVING,
}
_HARMLESS_ENGINE_ARGUMENTS = re.compile(
    r"seed|swap_space|.*parser|.*log.*|.*tool.*|trust_remote_code|.*prefix_caching|enable_chunked_prefill|.*mm_.*"
)
_HARMLESS_MODEL_CHANGES = re.compile(r".*(?:dropout|pdrop|token_id)|(?:.*\.)?_?attn_implementation")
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
    r"|actor_rollout_ref\.actor\.(?:use_fused_kernels|use_remove_padding|sum_pi_squared_checkpointing"
    r"|fsdp_config\.(?:strategy|dtype|entropy_from_logits_chunk_size))"
    r"|actor_rollout_ref\.rollout\.(?:nnodes|n_gpus_per_node|update_weights_bucket_megabytes"
    r"|standalone_gpu_memory_utilization)|data\.(?:val|gen)_batch_size"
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
        if key in _LEFT_OUT:
            matters, what = _LEFT_OUT[key]
            if options.peek(key, matters, options.has(key)) and (job.trainer or key.startswith(ROLLOUT)):
                options.leave_out(key, what)
        elif key.startswith(config.rollout + VLLM):
            _engine_argument(options, key, key.removeprefix(config.rollout + VLLM))
        elif key.startswith(MODEL + "override_config."):
            _model_change(options, key, key.removeprefix(MODEL + "override_config."))
        elif not _GENUINE.fullmatch(key) and not _unknown(config, setting, ran):
            ignored += [key] if setting.place == COMMAND_LINE else []
    if ignored:
        options.assumed["overrides"] = f"Taken not to affect memory: {first_few(ignored)}."
    if job.trainer:
        _differences(job.trainer, config)
    _other_release(config)


def _engine_argument(options: Options, key: str, name: str) -> None:
    read = {in_vllm or option for option, in_vllm, _ in PLAIN.values()}
    if name not in read and options.has(key) and not _HARMLESS_ENGINE_ARGUMENTS.fullmatch(name):
        options.leave_out(key, "this argument of vLLM's is not modelled.")


def _model_change(options: Options, key: str, name: str) -> None:
    if options.peek(key, str, "") == "eager":
        options.leave_out(key, "the attention matrices of eager attention are not counted.")
    elif not _HARMLESS_MODEL_CHANGES.fullmatch(name):
        options.leave_out(key, "the model is taken as its own config.json describes it.")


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


def _differences(trainer: Trainer, config: Config) -> None:
    """A job gives the reference and the critic some of the actor's settings."""
    options = config.options
    if trainer.reference and not trainer.lora_rank:
        ways = options.peek(REF + ULYSSES, count, 1)
        if ways == 1 and config.release >= ENGINE_WORKERS:
            ways = options.peek(f"{REF}fsdp_config.{ULYSSES}", count, 1)
        if ways != trainer.sequence_parallel:
            options.unmodelled.append(
                f"The reference's sequence parallelism of {ways} is taken as the actor's."
            )
    if trainer.critic is None:
        return
    key = config.critic_fsdp_key("model_dtype")
    if options.peek(key, dtype, "fp32") != trainer.master_dtype:
        options.leave_out(key, f"the critic is counted in the actor's {trainer.master_dtype}.")
    key = config.critic_fsdp_key("fsdp_size")
    if max(0, options.peek(key, whole, 0)) != (trainer.shard_group_size or 0):
        options.unmodelled.append(f"The critic is counted with the actor's shard group, not its own {key}.")
    key = "critic.model.use_remove_padding"
    if options.peek(key, flag, False) != trainer.remove_padding:
        options.leave_out(key, "the critic is counted with the actor's padding.")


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
