"""The options of TRL, PEFT, accelerate and DeepSpeed that a job has no field for, with the effect of each."""

import re
from math import ceil

from vrambench.config.settings import COMMAND_LINE
from vrambench.config.values import count, is_set
from vrambench.errors import first_few
from vrambench.frameworks.trl.config import (
    BY_HAND,
    DEFAULTS,
    LOADED,
    NAMES,
    PPO_KEYS,
    TOOL_IMAGES,
    TRAINER,
    TrlConfig,
    name_of,
)
from vrambench.frameworks.trl.reader import HYBRID, TOOLS
from vrambench.frameworks.trl.residents import REWARD_KEY, SERVER, SERVER_OPTIONS, reward_models
from vrambench.frameworks.unsupported import (
    EAGER,
    MULTI_TURN,
    PREFETCH,
    REWARD_MODEL,
    SAVING,
    UNKNOWN,
    Effect,
    above,
    is_off,
    near_miss,
    record,
)
from vrambench.spec import Job, Trainer

_EVALUATION_BATCH = 8
_LAUNCH = re.compile(r"(?:^|\.)(?:zero_optimization|deepspeed|fsdp_config)\.|^(?:fsdp|parallelism_config)_")
_SPELLINGS = [*DEFAULTS, *(name for name in NAMES if len(name) > 8 and not re.search(r"^model|\.", name))]
_ABOUT_MEMORY = re.compile(r"offload|micro_batch|token_len|gpu_memory|parallel_size|fp8|max_num_|max_seq_len")
# TRL's and transformers' own options that resemble a memory option.
_GENUINE = re.compile(
    r"per_(?:device|gpu)_eval_batch_size|num_generations_eval|eval_accumulation_steps|\w+_kwargs|hub_\w+"
    r"|entropy_coef_\w+|fsdp_config|liger_kernel_config|vllm_model_impl|(?:reward|ref)_model\w*|num_proc"
    r"|deepspeed_config|accelerator_config|(?:bf|fp)16_\w+|\w+_temperature\w*|temperature_\w+|min_\w+|model_init_kwargs"
)

_UNKNOWN_REWARD = Effect("gpu", f"{REWARD_MODEL.what} Name a known model, or a folder with its config.json.")
# `GRPOTrainer._tool_call_loop` drops or cuts whatever would pass the cap.
_TOOLS = Effect("nothing", "TRL keeps all turns within max_completion_length; tools are taken to use no GPU.")
# Subclasses that change the loss's arithmetic, or keep token ids, and make GRPO's passes.
_LIKE_GRPO = ("grpo", "gmpo", "gfpo", "grpowithreplaybuffer", "ppo")
_SERVED = Effect("gpu", "this argument of the server's is not modelled.")
_PAGED = Effect("gpu", "generation is counted as transformers' plain `generate`.")
_TRAINED_IN_FULL = Effect("gpu", "these modules are trained in full, which is not counted.")
_OTHER_ADAPTERS = Effect("gpu", "adapters are counted at one rank, on the linear modules alone.")
_BY_LAYER = Effect(
    "gpu",
    "the model is taken as wrapped layer by layer.",
    lambda policy: "transformer" not in str(policy).lower(),
)
_GRAPHS = Effect(
    "gpu", "its CUDA graphs are not counted.", lambda mode: mode in ("reduce-overhead", "max-autotune")
)
_DATA_PARALLEL = Effect("gpu", "only data parallelism is modelled for TRL.")
_QUANTISATION = ("load_in_4bit", "load_in_8bit", "quantization_config")
# By any part of the key, so that a section of that name counts with all that it holds.
_EFFECTS = {
    "use_dora": Effect("gpu", "DoRA's extra activations are not counted."),
    **dict.fromkeys(("lora_modules_to_save", "modules_to_save", "trainable_token_indices"), _TRAINED_IN_FULL),
    **dict.fromkeys(("lora_target_parameters", "target_parameters"), _OTHER_ADAPTERS),
    **dict.fromkeys(("rank_pattern", "layer_replication"), _OTHER_ADAPTERS),
    "cast_lm_head_to_fp32": Effect("gpu", "the head's fp32 copy is not counted."),
    "auto_find_batch_size": Effect("nothing", "the forecast is for the batch size that is tried first."),
    **dict.fromkeys(("use_transformers_paged", "use_transformers_continuous_batching"), _PAGED),
    **dict.fromkeys(("rollout_func", *TOOLS), MULTI_TURN),  # tools count here where the reader missed them
    **dict.fromkeys(("activation_offloading", "exclude_modules", "layers_to_transform"), SAVING),
    "ds3_gather_for_generation": SAVING._replace(when=is_off),
    "cache_activations": Effect("gpu", "the activations that it keeps are not counted."),
    "every_n_layers": Effect("gpu", "every layer is counted as checkpointed.", above(1)),
    "parallelism_config": _DATA_PARALLEL,
    "fast_inference": Effect("gpu", "Unsloth is not modelled; the job is forecast as plain TRL."),
    "attn_implementation": EAGER,
    "num_beams": Effect("gpu", "one beam is counted.", above(1)),
    **dict.fromkeys(("torch_compile_mode", "dynamo_mode"), _GRAPHS),
    "mixed_precision": Effect("gpu", "training in fp8 is not modelled.", lambda name: name == "fp8"),
    "vllm_dtype": Effect("gpu", "vLLM's weights are counted in 16 bits.", lambda name: "32" in str(name)),
}
_FSDP = {
    "auto_wrap_policy": _BY_LAYER,
    "forward_prefetch": PREFETCH,
    "limit_all_gathers": Effect("gpu", "two layers are counted as gathered at a time.", is_off),
    "activation_checkpointing": SAVING,
    "activation_checkpointing_offload": Effect("host", "the activations on the host are not counted."),
    "ignored_modules": Effect("gpu", "these modules are counted as sharded."),
}
# The defaults of DeepSpeed's `zero/config.py`, at which the forecast is made.
_ZERO_SIZES = {
    "reduce_bucket_size": 5e8,
    "allgather_bucket_size": 5e8,
    "sub_group_size": 1e9,
    "stage3_prefetch_bucket_size": 5e7,
    "stage3_max_live_parameters": 1e9,
    "stage3_max_reuse_distance": 1e9,
    "stage3_param_persistence_threshold": 1e6,  # 1e5 by default; up to this, still only norms and biases
}
_ZERO = {
    **{
        name: Effect("gpu", f"it is counted at {size:,.0f}.", above(size))
        for name, size in _ZERO_SIZES.items()
    },
    "zero_hpz_partition_size": Effect("gpu", "the second copy of the weights is not counted.", above(1)),
    "mics_shard_size": Effect("gpu", "the model is counted as sharded over all GPUs.", above(0)),
    "grad_accum_dtype": Effect("gpu", "gradients are counted in 16 bits.", lambda name: name == "fp32"),
}
_OTHER_MODEL = re.compile(
    r"(?:.*\.)?(judge|teacher|ref)(?:[._]model(?:[._](?:name_or_path|name|path|id))?|\.(?:name_or_)?path"
    r"|\.model_(?:name|path|id)\w*)"
)


def effect_of(key: str, job: Job, config: TrlConfig) -> Effect | None:
    """None for an option that is not known to bear on this job's memory."""
    *sections, name = parts = key.split(".")
    strategy = job.trainer.strategy if job.trainer else ""
    if key == TRAINER:
        return _trainer(config)
    if key in TOOLS and job.rollout.multi_turn:
        return _TOOLS
    if key == TOOL_IMAGES:
        return Effect(
            "nothing", "completions are taken to be all image tokens.", lambda _: job.rollout.turn_images
        )
    if key in (LOADED, BY_HAND, "value_model", "value_dtype", "reward_dtype", "response_length", *PPO_KEYS):
        return Effect("nothing", "", lambda _: False)
    if REWARD_KEY.fullmatch(key):
        return (
            _UNKNOWN_REWARD
            if reward_models(config.options, key) is None
            else Effect("nothing", "", lambda _: False)
        )
    if key.startswith(SERVER):
        return _SERVED._replace(
            when=lambda value: key not in SERVER_OPTIONS and value not in (None, False, "auto")
        )
    if other := _OTHER_MODEL.fullmatch(key):
        return _other_model(other[1], config)
    if any(part in _QUANTISATION for part in parts):
        return _quantised(job, config)
    if name.startswith("parallelism_config_"):
        splits = name.endswith("_size") and "dp_shard" not in name
        return _DATA_PARALLEL._replace(when=above(1)) if splits else None
    if name.startswith("fsdp_") or "fsdp_config" in sections:
        return _FSDP.get(name.removeprefix("fsdp_")) if strategy.startswith("fsdp") else None
    if strategy.startswith("zero") and (effect := _of_deepspeed(key, strategy)):
        return effect
    if sections[-1:] == ["generation_kwargs"] and name in ("max_new_tokens", "max_tokens"):
        what = "this wins over max_completion_length, which is what is forecast."
        return Effect("gpu", what, above(job.lengths.max_response))
    if name == "offload" and key.endswith("checkpointing_kwargs.offload"):
        return Effect("host", "the activations are counted on the GPU, and not on the host.")
    if name == "cache_implementation" and job.rollout.engine != "vllm":
        return Effect("gpu", "the KV cache is counted as a dynamic one.", lambda kind: kind != "dynamic")
    if name == "pad_to_multiple_of":
        return Effect("gpu", "the padding beyond the caps is not counted.", lambda size: _pads(job, size))
    if name == "use_liger_kernel":  # where it is not the loss's option
        return SAVING if key != config.key(name) or config.trainer in ("rloo", "ppo") else None
    return next((_EFFECTS[part] for part in parts if part in _EFFECTS), None)


def _trainer(config: TrlConfig) -> Effect:
    return Effect(
        "gpu",
        "this trainer's own passes are not modelled; it is counted as GRPO.",
        lambda _: config.trainer not in (*_LIKE_GRPO, "rloo"),
    )


def _other_model(role: str, config: TrlConfig) -> Effect:
    if role != "ref":
        return REWARD_MODEL._replace(what=f"a {role} model's memory is not counted.")
    policy = config.options.peek(config.model_key, str, "")
    return Effect("gpu", "the reference is counted at the policy's size.", lambda name: name != policy)


def _quantised(job: Job, config: TrlConfig) -> Effect:
    """Many scripts cast the other weights, and with them the activations, to fp32."""
    trainer = job.trainer
    if trainer is None or trainer.base_format is None:
        return Effect("gpu", "of the ways to quantise a base, only bitsandbytes' are modelled.")
    if config.unread_script and trainer.master_dtype != "fp32":
        what = "the script is not read; if it calls prepare_model_for_kbit_training, give dtype=float32."
        return Effect("gpu", what)
    return Effect("nothing", "", lambda _: False)


def _of_deepspeed(key: str, strategy: str) -> Effect | None:
    if key.endswith("optimizer.type"):
        known = re.compile("(?:fused|cpu)?adamw?", re.IGNORECASE)
        return Effect("gpu", "its state is counted as AdamW's.", lambda name: not known.fullmatch(str(name)))
    if key.endswith(".overlap_comm") and strategy != "zero3":
        return Effect("gpu", "the second bucket of gradients is not counted.")
    return _ZERO.get(key.rpartition(".")[2])


def _pads(job: Job, size: object) -> bool:
    """Whether prompts and completions, each padded to a multiple, exceed the caps by over a hundredth."""
    if size == "auto" or not is_set(size):
        return False
    caps = (job.lengths.max_prompt, job.lengths.max_response)
    return sum(ceil(cap / count(size)) * count(size) for cap in caps) > 1.01 * sum(caps)


def note_unsupported(job: Job, config: TrlConfig, ran: bool) -> None:
    """Complete the configuration's record. `ran`: TRL accepted these names, so none is misspelt."""
    options = config.options
    ignored = []
    for key, setting in options.given.items():
        last = key.rpartition(".")[2]
        if effect := effect_of(key, job, config):
            record(job, options, key, effect)
        elif not (name_of(key) or key in config.filed or _GENUINE.fullmatch(last) or _LAUNCH.search(key)):
            typed = setting.place == COMMAND_LINE or not ran
            if typed and key == last and (meant := near_miss(key, _SPELLINGS)):
                raise options.error(key, f"is not an option of TRL. Did you mean {meant}?")
            if setting.place == COMMAND_LINE and key.startswith(("actor_rollout_ref.", "data.", "trainer.")):
                raise options.error(key, "is an option of verl, but this job is TRL's.")
            if _ABOUT_MEMORY.search(last) and options.peek(key, is_set, True):
                options.leave_out(key, UNKNOWN)
            elif setting.place == COMMAND_LINE:
                ignored.append(key)
    if config.trainer == "rloo" and config.release < (0, 22):
        options.unmodelled.append(
            f"{TRAINER}=rloo: before TRL 0.22 it had PPO's loop, and is counted with GRPO's."
        )
    if ignored:
        options.assumed["overrides"] = f"Taken not to affect memory: {first_few(ignored)}."
    if job.nodes > 1 and HYBRID in options.assumed:
        options.unmodelled.append(f"fsdp_sharding_strategy=hybrid_shard: {options.assumed.pop(HYBRID)}")
    if job.trainer and job.schedule.validation and not job.trainer.critic:
        _evaluation(job.trainer, config)
    if config.has("max_prompt_length") and config.release >= (0, 26):
        options.assumed["option.max_prompt_length"] = (
            f"{options.owner} does not truncate prompts; the data is taken to keep within max_prompt_length."
        )


def _evaluation(trainer: Trainer, config: TrlConfig) -> None:
    options = config.options
    key = next((key for key in options.given if key.endswith("per_device_eval_batch_size")), "")
    if (size := options.get(key, count) if key else _EVALUATION_BATCH) > trainer.micro_batch:
        options.unmodelled.append(
            f"per_device_eval_batch_size={size}: {'' if key else 'that is the default, and '}"
            "evaluation is counted at the training's smaller batch."
        )
