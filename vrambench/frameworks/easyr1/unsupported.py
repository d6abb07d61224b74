"""The options of EasyR1 and its forks that a job has no field for, with the effect of each."""

import re

from vrambench.catalog.versions import release_of
from vrambench.config.settings import COMMAND_LINE
from vrambench.config.values import canonical, dtype, flag, is_set, optional, word
from vrambench.frameworks.easyr1.config import ACTOR, CRITIC, REF, ROLLOUT, WITH_LORA, EasyConfig
from vrambench.frameworks.unsupported import SAVING, UNKNOWN, Effect, above, is_off, near_miss, record
from vrambench.memory.tokens import sequences_per_engine
from vrambench.memory.vision import has_images
from vrambench.spec import Job, Trainer

# Its own options that take no memory, or that it fills in itself.
_HARMLESS = re.compile(
    r"data\.(?:\w+_(?:files|key)|image_dir|video_fps|val_batch_size|format_prompt|override_chat_template"
    r"|shuffle|seed|m(?:in|ax)_pixels|filter_overlong_\w+)|trainer\.max_try_make_batch"
    r"|worker\.(?:hybrid_engine|reward\.(?:\w+_function\w*(?:\..*)?|reward_type|num_cpus|skip_special_tokens)"
    r"|rollout\.(?:top_[pk]|seed|disable_\w+|val_override_config.*|(?:prompt|response)_length|trust_remote_code)"
    r"|ref\.(?:micro_batch\w+|padding_free|dynamic_batching|ulysses_\w+)"
    r"|\w+\.(?:global_batch_size_per_device|use_torch_compile|optim\.\w+|model\.(?:tokenizer_path|lora\.\w+)"
    r"|fsdp\.(?:use_orig_params|mp_(?:reduce|buffer)_dtype)|loss_\w+))"
)
_ABOUT_MEMORY = re.compile(
    r"offload|batch|token|memory|parallel|fp8|quant|lora|dtype|_len\b|length|turn|tool|agent|model_path"
    r"|teacher|entropy|cache|max_num|frames|kernel"
)
_MOST_SEQUENCES = 1024  # that vLLM runs at once by default
_WHOLE_MODEL = Effect("gpu", "each GPU then loads the whole model first, which is not counted.", is_off)
_FSDP = Effect("gpu", "only FSDP is modelled.", lambda name: word(name) != "fsdp")
_EFFECTS = {
    ACTOR + "fsdp.enable_rank0_init": _WHOLE_MODEL,
    ACTOR + "strategy": _FSDP,
    ROLLOUT + "name": Effect("gpu", "the rollout is counted as vLLM's.", lambda name: word(name) != "vllm"),
    "trainer.val_only": SAVING,
}
# What the job holds once, for the actor and the critic.
_SHARED = ("padding_free", "dynamic_batching", "optim.strategy", "global_batch_size")
_SHARDING = ("fsdp.enable_full_shard", "fsdp.fsdp_size", "fsdp.mp_param_dtype")


def note_unsupported(job: Job, config: EasyConfig, ran: bool) -> None:
    """Complete the configuration's record. `ran`: EasyR1 accepted these names, so none is misspelt."""
    options = config.options
    effects = _EFFECTS | (_of_roles(job, job.trainer, config) if job.trainer else {})
    for key, setting in options.given.items():
        if effect := effects.get(key):
            record(job, options, key, effect)
        elif key.startswith(ACTOR + "model.override_config"):
            record(job, options, key, Effect("gpu", "the model is counted as its own configuration has it."))
        elif key in options.defaults or _HARMLESS.fullmatch(key):
            continue
        elif (setting.place == COMMAND_LINE or not ran) and (meant := near_miss(key, options.defaults)):
            raise options.error(key, f"is not an option of EasyR1. Did you mean {meant}?")
        elif setting.place == COMMAND_LINE and key.startswith("actor_rollout_ref."):
            raise options.error(key, "is an option of verl, but this job is EasyR1's.")
        elif _ABOUT_MEMORY.search(key) and options.peek(key, is_set, True):
            options.leave_out(key, UNKNOWN)
    # vLLM keys that cache by each image's hash from 0.10.2.
    if has_images(job) and config.release < WITH_LORA and release_of(job.versions.vllm) >= (0, 10, 2):
        options.unmodelled.append(
            f"encoder_cache=kept: {options.owner} never empties vLLM's cache of image embeddings, which "
            "grows from step to step."
        )


def _of_roles(job: Job, trainer: Trainer, config: EasyConfig) -> dict[str, Effect]:
    """The critic and the reference are forecast with some of the actor's settings."""
    options = config.options
    larger = Effect("gpu", "the rollout is counted at data.rollout_batch_size.", above(trainer.batch_size))
    full = sequences_per_engine(job, job.rollout.tensor_parallel) >= _MOST_SEQUENCES
    effects = {"data.mini_rollout_batch_size": larger._replace(when=lambda _: False) if full else larger}
    roles: dict[str, tuple[str, ...]] = (
        {CRITIC: (*_SHARED, *_SHARDING, "fsdp.torch_dtype")} if trainer.critic else {}
    )
    if trainer.reference and not trainer.lora_rank:
        roles[REF] = _SHARDING
        effects[REF + "fsdp.torch_dtype"] = Effect(
            "gpu", "the reference is counted in 16 bits.", lambda name: optional(dtype)(name) == "fp32"
        )
        if not trainer.reference_param_offload:
            effects[REF + "offload.offload_params"] = SAVING._replace(when=flag)
    for role, names in roles.items():
        effects[role + "fsdp.enable_rank0_init"] = _WHOLE_MODEL
        for name in names:
            own, actors = (options.stated(each + name).removeprefix(each) for each in (role, ACTOR))
            # A reference that is sharded over all GPUs, and frees each layer, takes the least.
            if own != actors and (
                role == CRITIC or options.stated(role + name) != _default(config, role + name)
            ):
                options.leave_out(role + name, "it is counted with the actor's value.")
    return effects


def _default(config: EasyConfig, key: str) -> str:
    return canonical(key, config.options.defaults[key])
