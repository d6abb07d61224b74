"""verl's options that bear on memory and that a job has no field for, with the effect of each."""

import re
from collections.abc import Iterable

from vrambench.config.options import Options
from vrambench.config.settings import COMMAND_LINE, Setting
from vrambench.config.values import canonical, count, dtype, flag, is_set, whole
from vrambench.errors import first_few
from vrambench.frameworks.unsupported import (
    MULTI_TURN,
    PREFETCH,
    SAVING,
    UNKNOWN,
    Effect,
    above,
    is_off,
    near_miss,
    record,
)
from vrambench.frameworks.verl import sglang
from vrambench.frameworks.verl.actor import NO_SYNC, SUM_PI_SQUARED
from vrambench.frameworks.verl.config import ULYSSES, VerlConfig
from vrambench.frameworks.verl.defaults import (
    ACTOR,
    CRITIC_FSDP,
    ENGINE_WORKERS,
    FSDP,
    MODEL,
    OLD_CRITIC_FSDP,
    OPTIONS,
    REF,
    ROLLOUT,
    VLLM,
    defaults_of,
    has_effect,
)
from vrambench.frameworks.verl.forks import Fork, is_plain
from vrambench.frameworks.verl.megatron import FSDP_ONLY
from vrambench.frameworks.verl.megatron_effects import megatron_effect, note_megatron
from vrambench.frameworks.verl.multimodal import ENGINE_ARGUMENTS
from vrambench.frameworks.verl.qat import section_of
from vrambench.frameworks.verl.reader import PLAIN, POSITIONS
from vrambench.frameworks.verl.routing import DATA, EXPERT, models_parallel_sizes
from vrambench.frameworks.verl.turns import FORK_OPTIONS, LOOP, LOOP_FILE, OWN_LOOPS
from vrambench.spec import Job, Trainer

_ABOUT_MEMORY = re.compile(
    r"offload|micro_batch|token_len|memory|parallel_size|fp8|quantiz|lora_rank|max_num_(?:seq|batched)|checkpointing|dynamic_bsz"
)
# The same, but only where the option is switched on or above 0.
_ABOUT_SIZES = re.compile(
    r"n(?:um)?_gpus|nnodes|model_path|ref_path|(?:teacher|reward|ref|reference|draft|value)_model$|dtype$|recompute"
    r"|^(?!min_).*(?:_length|_len|batch_size)$|max_\w*(?:tokens|turns|pixels)$|n(?:um)?_(?:samples|generations)$"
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
    r"|standalone_gpu_memory_utilization|enable_(?:rollout_routing_replay|prefix_caching)"
    r"|(?:data|expert|moe_tensor)_parallel_size)|data\.(?:val_|gen_)?batch_size|.*\.(?:use_torch_compile|buffer_dtype)"
    r"|trainer\.use_legacy_worker_impl|actor_rollout_ref\.ref\.model\.path|env\..*"
)

_REF_FSDP, _CRITIC_MODEL = REF + "fsdp_config.", "critic.model."
_ENTROPY_CHUNK_ROWS = 2048
_PARALLEL = Effect("gpu", "the rollout is forecast with tensor parallelism alone.", above(1))
_PADDED = Effect("gpu", "the padding of packed micro-batches is not counted.")
_QAT = Effect("gpu", "quantisation-aware training is not modelled.")
_COPIED_LOGITS = Effect("gpu", "the copy of the logits without flash-attn's cross-entropy is not counted.")
_SHARED_MEMORY = Effect("host", "the copy in shared memory is not counted.")
_RESHARDED = Effect("gpu", "this model is counted as resharded after each layer.", is_off)
_FP32 = Effect("gpu", "this model is counted as computing in 16 bits.", lambda name: dtype(name) == "fp32")
_POSITIONS = Effect("nothing", "the model's config.json, which the engine reads, is taken to allow as many.")
_WHOLE_MODEL = Effect(
    "host",
    "the whole model that one process gathers to save is not counted.",
    lambda parts: "hf_model" in str(parts),
)


def _within(sections: Iterable[str], effects: dict[str, Effect]) -> dict[str, Effect]:
    return {section + name: effect for section in sections for name, effect in effects.items()}


_EFFECTS: dict[str, Effect] = {
    "distillation.distillation_loss.use_chunked_topk": SAVING,
    "trainer.device": Effect("gpu", "the forecast is for a GPU.", lambda name: name not in ("cuda", "gpu")),
    "algorithm.filter_groups.enable": Effect("host", "the host memory of resampled batches is not counted."),
    "data.use_shm": _SHARED_MEMORY,
    **_within(
        [ROLLOUT],
        {
            "agent.default_agent_loop": MULTI_TURN._replace(when=lambda name: name not in OWN_LOOPS),
            "agent.agent_loop_config_path": MULTI_TURN,
            "agent.agent_loop_manager_class": MULTI_TURN,
            "pipeline_model_parallel_size": _PARALLEL,
            "disaggregation.enabled": Effect("gpu", "separate prefill and decode engines are not modelled."),
        },
    ),
    **_within(
        [MODEL, _CRITIC_MODEL],
        {
            "use_liger": SAVING,
            "tiled_mlp.enabled": SAVING,
            "use_shm": _SHARED_MEMORY,
            "exclude_modules": Effect("less", "adapters are counted on the excluded modules too."),
            "target_parameters": Effect("gpu", "adapters on these parameters are not counted."),
            "lora_adapter_path": Effect("gpu", "the adapter's rank and targets are taken from the options."),
            "mtp.enable": Effect("gpu", "multi-token prediction layers are not counted."),
            "external_lib": Effect(
                "nothing", "this code is not read; it is taken to leave the model as it is."
            ),
        },
    ),
    **_within(
        [ACTOR, "critic."],
        {
            "checkpoint.save_contents": _WHOLE_MODEL,
            "checkpoint.contents": _WHOLE_MODEL,
            "optim.override_optimizer_config.amsgrad": Effect("gpu", "AMSGrad's third state is not counted."),
        },
    ),
    **_within(
        [FSDP, _REF_FSDP, CRITIC_FSDP, OLD_CRITIC_FSDP],
        {
            "qat.enable": _QAT,
            "pad_to_length": _PADDED,
            "forward_prefetch": PREFETCH,
            "wrap_policy.min_num_params": Effect("gpu", "the model is taken as wrapped layer by layer."),
            "wrap_policy.disable": Effect("gpu", "the model is taken as wrapped layer by layer."),
            "wrap_policy.transformer_layer_cls_to_wrap": Effect(
                "nothing", "these are taken to be the layers."
            ),
            "use_no_sync_for_gradient_accumulation": Effect(
                "gpu", "the unsharded gradients are not counted."
            ),
            "use_orig_params": Effect(
                "nothing", "parameters are counted as flattened, which they then view."
            ),
            "mixed_precision.reduce_dtype": SAVING._replace(when=lambda name: dtype(name) != "fp32"),
            "grad_offload": SAVING,
            "full_determinism": _COPIED_LOGITS,
        },
    ),
    **_within(
        [_REF_FSDP, CRITIC_FSDP, OLD_CRITIC_FSDP],
        {"reshard_after_forward": _RESHARDED, "mixed_precision.param_dtype": _FP32},
    ),
    **_within([ACTOR, REF], {"pad_to_length": _PADDED}),
    ACTOR + "calculate_sum_pi_squared": Effect("gpu", "its logits-sized tensors are not counted."),
    ACTOR + "use_prefix_grouper": SAVING,
    ACTOR + "qat.enable": _QAT,
    _CRITIC_MODEL + "enable_activation_offload": SAVING,
}
_HARMLESS_ENGINE_ARGUMENTS = re.compile(
    r"seed|.*parser|(?:.*_)?log(?:_.*)?|logprobs_mode|.*tool.*|trust_remote_code|.*prefix_caching|.*mm_.*"
    r"|enable_chunked_prefill|served_model_name|chat_template.*|tokenizer.*|scheduling_policy|download_dir"
    r"|disable_cascade_attn|disable_custom_all_reduce|generation_config"
)
_HARMLESS_MODEL_CHANGES = re.compile(
    r".*(?:dropout|pdrop|token_id)|(?:.*\.)?_?attn_implementation|rope_.*|use_cache|.*aux_loss_coef"
)


def _effect_of(key: str, job: Job, config: VerlConfig) -> Effect | None:
    """None for an option that is not known to bear on this job's memory."""
    if job.rollout.engine == "sglang" and sglang.OWN_OPTIONS.search(key):
        return sglang.effect_of(key, job, config)
    if key in (config.rollout + DATA, config.rollout + EXPERT):
        return None if models_parallel_sizes(config, job.rollout.engine) else _PARALLEL
    if key.startswith(section_of(config)):
        return Effect("nothing", "", lambda _: False)  # `qat.py` reads them
    if config.megatron and (effect := megatron_effect(key, config.options)):
        return effect
    if key.startswith(config.rollout + VLLM):
        return _engine_argument(key.removeprefix(config.rollout + VLLM).replace("-", "_"), config)
    if key in POSITIONS and config.release >= (0, 7):
        return _POSITIONS
    for section in (MODEL, _CRITIC_MODEL):
        if key.startswith(section + "override_config."):
            name = key.removeprefix(section + "override_config.")
            return _model_change(name.removeprefix("model_config."), job)  # Megatron's workers nest it
    return (job.trainer and _of_trainer(key, job.trainer, config)) or _EFFECTS.get(key)


def _is_in_use(key: str, job: Job) -> bool:
    """Whether the job has the part that the option belongs to."""
    if job.trainer is None:
        return key.startswith((ROLLOUT, "rollout.", MODEL + "override_config."))
    if ".checkpoint." in key and not job.schedule.checkpoint:
        return False
    if key.startswith(REF):
        return job.trainer.reference and not job.trainer.lora_rank
    return job.trainer.critic is not None or not key.startswith("critic.")


def _of_trainer(key: str, trainer: Trainer, config: VerlConfig) -> Effect | None:
    """The options whose effect depends on others, or on the release."""
    section, _, name = key.rpartition(".")
    section += "."
    engine_workers = config.release >= ENGINE_WORKERS
    if key == "trainer.use_legacy_worker_impl" and not engine_workers:
        return Effect("gpu", "the older workers are forecast.", lambda use: use == "disable")
    if key == NO_SYNC or (key == SUM_PI_SQUARED and trainer.sum_pi_squared):
        return Effect("nothing", "", lambda _: False)
    if key in (LOOP, LOOP_FILE) and not config.options.value("trainer.use_v1", flag, False):
        # `AgentLoopWorker` has no GPU, and joins what the loops return as rows of the caps' width.
        what = f"this agent loop's code is not read, but {config.options.owner} takes no more than the caps."
        return _EFFECTS[key]._replace(takes="nothing", what=what)
    if key == MODEL + "lora_adapter_path" and engine_workers and not trainer.lora_rank:
        return Effect("nothing", "without lora_rank, verl loads no adapter and trains the whole model.")
    served_apart = trainer.lora_rank and not (trainer.lora_merge or trainer.lora_targets)
    if key == MODEL + "lora_adapter_path" and served_apart:
        return Effect(
            "nothing", "it is taken to have lora_rank, by which the engine sizes its adapter's slot."
        )
    if key == MODEL + "lora.rank":
        what = "this is Megatron's option; FSDP takes the rank from lora_rank."
        return Effect("gpu", what, lambda rank: is_set(rank) and whole(rank) > trainer.lora_rank)
    if name == "entropy_from_logits_chunk_size" and section in (ACTOR, FSDP) and trainer.chunked_entropy:
        return Effect(
            "gpu", f"chunks are counted as {_ENTROPY_CHUNK_ROWS:,} rows.", above(_ENTROPY_CHUNK_ROWS)
        )
    if key == (FSDP if engine_workers else ACTOR) + "use_torch_compile":
        whole_logits = trainer.remove_padding and not (trainer.fused_head or trainer.chunked_entropy)
        what = "the entropy is counted as compiled, without the copies of the logits that it otherwise makes."
        return Effect("gpu", what, is_off) if whole_logits else None
    if key == FSDP + "dtype" and not engine_workers and trainer.compute_dtype != "fp32":
        return _FP32  # `fsdp_workers.py` computes in it unless `mixed_precision` is given
    if key == _REF_FSDP + "fsdp_size":
        what = "the reference is counted with the actor's shard group."
        return Effect("host", what, lambda size: whole(size) > 0 and count(size) != trainer.shard_group_size)
    return None


def _engine_argument(name: str, config: VerlConfig) -> Effect | None:
    if name in {in_vllm or option for option, in_vllm, _ in PLAIN.values()}:
        return None
    if name in ENGINE_ARGUMENTS:
        return None
    if name == "mm_encoder_tp_mode":
        return Effect(
            "gpu", "the vision tower is counted as split among the GPUs.", lambda mode: mode == "data"
        )
    if name == "skip_mm_profiling":
        return Effect("gpu", "the cache is counted without the room that the profile would have kept.")
    if name in ("swap_space", "mm_processor_cache_gb"):
        return Effect("host", "more than vLLM's default of 4 GiB is not counted.", above(4))
    if name == "compilation_config.cudagraph_mode" and config.release >= (0, 7):
        return Effect(
            "less",
            "graphs are counted as for FULL_AND_PIECEWISE, which captures the most.",
            lambda mode: mode not in (None, "FULL_AND_PIECEWISE"),
        )
    if _HARMLESS_ENGINE_ARGUMENTS.fullmatch(name):
        return None
    return Effect("gpu", "this argument of vLLM's is not modelled.", lambda value: value not in (None, {}))


def _model_change(name: str, job: Job) -> Effect | None:
    """The position limit has no weights."""
    what = "the model is taken as its own config.json describes it."
    if name == "max_position_embeddings":
        return Effect("nothing", what, above(job.model.max_positions))
    return None if _HARMLESS_MODEL_CHANGES.fullmatch(name) else Effect("gpu", what, lambda _: True)


def note_unsupported(job: Job, config: VerlConfig, ran: bool) -> None:
    """Complete the configuration's record. `ran`: verl accepted these names, so none is misspelt."""
    options = config.options
    ignored = []
    for key, setting in options.given.items():
        if key in options.defaults or key in FORK_OPTIONS:
            continue
        if key.startswith(("worker.actor.", "worker.rollout.")):
            raise options.error(key, "belongs to a fork of verl with other options, which is not read.")
        if effect := _effect_of(key, job, config):
            if _is_in_use(key, job):
                record(job, options, key, effect)
        elif not _GENUINE.fullmatch(key) and not _unknown(config, setting, ran):
            ignored += [key] if setting.place == COMMAND_LINE else []
    if ignored:
        options.assumed["overrides"] = f"Taken not to affect memory: {first_few(ignored)}."
    if config.fork:
        _note_fork(job, config, config.fork)
    if job.trainer and config.megatron:
        note_megatron(job.trainer, config)
    elif job.trainer:
        _differences(job.trainer, config, job.gpus)
    if job.rollout.engine == "sglang":
        sglang.note_unsupported(job, config)
    _other_release(config)


def _unknown(config: VerlConfig, setting: Setting, ran: bool) -> bool:
    """Refuse a misspelt name, and name one that sounds as if memory depended on it."""
    options, key = config.options, setting.key
    typed = setting.place == COMMAND_LINE
    in_section = _SECTIONS.match(key) is not None
    declared = key in config.own_keys
    if (typed or not ran) and not declared and (meant := near_miss(key, options.defaults)):
        # A recipe may reuse one of verl's names in a section of its own, or add it with a `+`.
        reused = meant.rpartition(".")[2] == key.rpartition(".")[2]
        if not (reused and (setting.prefix or not (typed or in_section or key.startswith("act")))):
            remedy = (
                "" if typed else f" If your fork of verl has it, leave it out with the override '~{key}'."
            )
            raise options.error(key, f"is not an option of verl. Did you mean {meant}?{remedy}")
    elif typed and not (declared or setting.prefix or in_section or config.generation_file):
        raise options.error(key, "is not an option of verl. To add a key of your own, write + before it.")
    if options.has(key) and _bears_on_memory(key, options.peek(key, is_set, True)):
        options.leave_out(key, UNKNOWN)
        return True
    return False


def _bears_on_memory(key: str, is_on: bool) -> bool:
    name = key.rpartition(".")[2]
    return bool(_ABOUT_MEMORY.search(name) or (is_on and _ABOUT_SIZES.search(name)))


def _note_fork(job: Job, config: VerlConfig, fork: Fork) -> None:
    """What the repository's own copy of verl sets by default, and verl does not."""
    options = config.options
    changed = (
        fork.changed(defaults_of(config.release, megatron=config.megatron)).keys() - options.given.keys()
    )
    used = [
        key
        for key in options.spelling.values()
        if key in changed and not (config.megatron and FSDP_ONLY.search(key))
    ]
    if used:
        stated = first_few([options.stated(key) for key in dict.fromkeys(used)])
        options.assumed["defaults"] = f"The copy of verl in {fork.folder} has defaults of its own: {stated}."
    for key, setting in fork.settings.items():
        known = key in options.given or key in options.defaults or key in FORK_OPTIONS or key in _EFFECTS
        if known or _GENUINE.fullmatch(key) or not (is_plain(setting.value) and is_set(setting.value)):
            continue
        if _bears_on_memory(key, is_on=True) and _is_in_use(key, job):
            what = "this default of the repository's copy of verl is not known here, so it is ignored."
            options.unmodelled.append(f"{canonical(key, setting.value)}: {what}")


def _differences(trainer: Trainer, config: VerlConfig, gpus: int) -> None:
    """A job gives the reference and the critic some of the actor's settings."""
    options = config.options
    if trainer.reference and not trainer.lora_rank:
        ways = options.peek(REF + ULYSSES, count, 1)
        if ways == 1 and config.release >= ENGINE_WORKERS:
            ways = options.peek(f"{REF}fsdp_config.{ULYSSES}", count, 1)
        if ways != trainer.sequence_parallel:
            what = "the reference's sequence parallelism is taken as the actor's."
            _differs(options, REF + ULYSSES, ways, what, ways < trainer.sequence_parallel)
    if trainer.critic is None:
        return
    key = config.critic_fsdp_key("model_dtype")
    if (own := options.peek(key, dtype, "fp32")) != trainer.master_dtype:
        what = f"the critic is counted in the actor's {trainer.master_dtype}."
        _differs(options, key, own, what, own == "fp32")
    key = config.critic_fsdp_key("fsdp_size")
    size, actors = max(0, options.peek(key, whole, 0)) or gpus, trainer.shard_group_size or gpus
    if min(size, gpus) != min(actors, gpus):
        _differs(options, key, size, "the critic is counted with the actor's shard group.", size < actors)
    key = "critic.model.use_remove_padding"
    if options.peek(key, flag, False) != trainer.remove_padding:
        what = "the critic is counted with the actor's padding."
        _differs(options, key, not trainer.remove_padding, what, trainer.remove_padding)


def _differs(options: Options, key: str, value: object, what: str, takes_more: bool) -> None:
    sentence = f"{key}={value}: {what}"
    (options.unmodelled if takes_more else options.savings).append(sentence)
    if not takes_more:
        options.assumed[f"option.{key}"] = sentence


def _other_release(config: VerlConfig) -> None:
    options = config.options
    foreign = [key for key in options.given if key in OPTIONS and not has_effect(key, config.release)]
    if foreign := [
        key for key in foreign if options.peek(key, is_set, True) and key in options.spelling.values()
    ]:
        options.assumed["versions"] = (
            f"{options.owner} has no {first_few(foreign, 2)}; it is read all the same. "
            "If the job is for another version, name it with --verl-version."
        )
