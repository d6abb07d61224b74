"""The arguments and variables of Unsloth's that a job has no field for, with the effect of each."""

import re

from vrambench.catalog.versions import release_of
from vrambench.config.settings import COMMAND_LINE
from vrambench.config.values import count, flag, is_set, number
from vrambench.errors import first_few
from vrambench.frameworks.trl.unsupported import effect_of
from vrambench.frameworks.unsloth.config import GRPO, LOAD, SUPERVISED, WHOLE_LENGTH, UnslothConfig, qualified
from vrambench.frameworks.unsupported import SAVING, UNKNOWN, Effect, above, is_off, near_miss, record
from vrambench.memory.engines.unsloth import before_ampere
from vrambench.spec import Job

_ABOUT_MEMORY = re.compile(r"offload|chunk|mini_batch|gpu_memory|parallel|fp8|float8|max_num_|^unsloth_")
_SHARDED = Effect("gpu", "Unsloth is counted with the whole model on each GPU, as under DDP.")
_WHOLE_LOGITS = Effect("gpu", "the logits are counted in Unsloth's usual chunks.")
_OWN_CHOICE = Effect("nothing", "Unsloth has started vLLM by then, so from_pretrained's arguments decide.")
# By the last part of the key.
_EFFECTS = {
    **dict.fromkeys(("unsloth_tiled_mlp", "UNSLOTH_TILED_MLP", "unsloth_grpo_mini_batch"), SAVING),
    **dict.fromkeys(("finetune_last_n_layers", "offload_layers", "text_only"), SAVING),
    **dict.fromkeys(("deepspeed", "fsdp", "use_deepspeed", "use_fsdp", "zero_stage"), _SHARDED),
    "accelerate_config": Effect(
        "gpu", "the file is not read; give the GPUs with --gpus. They are taken as DDP."
    ),
    **dict.fromkeys(("UNSLOTH_RETURN_LOGITS", "UNSLOTH_COMPILE_DISABLE"), _WHOLE_LOGITS),
    **dict.fromkeys(("UNSLOTH_VLLM_FP32_LM_HEAD", "UNSLOTH_GRPO_TRUNCATED_SUPPORT"), _WHOLE_LOGITS),
    **dict.fromkeys(("vllm_gpu_memory_utilization", "vllm_max_model_length", "vllm_mode"), _OWN_CHOICE),
    **dict.fromkeys(("vllm_enable_sleep_mode", "vllm_tensor_parallel_size"), _OWN_CHOICE),
    "UNSLOTH_FUSED_LINEAR": _WHOLE_LOGITS._replace(when=is_off),
    "UNSLOTH_LOGPROB_CHUNK_GB": _WHOLE_LOGITS._replace(when=above(2)),
    "unsloth_num_chunks": _WHOLE_LOGITS._replace(when=above(0)),
    "unsloth_logit_chunk_multiplier": _WHOLE_LOGITS._replace(when=lambda n: is_set(n) and number(n) < 4),
    "conservativeness": SAVING._replace(when=lambda share: number(share) < 1),
    "max_num_batched_tokens": Effect("gpu", "Unsloth's own choice is counted.", above(2048)),
    "checkpoint_skip_layers": Effect("gpu", "every layer is counted as checkpointed."),
    "qat_scheme": Effect("gpu", "the fake-quantised copies of weights and activations are not counted."),
    "float8_training": Effect("gpu", "training in fp8 is not modelled."),
    "resize_model_vocab": Effect("gpu", "the model's own vocabulary is counted."),
    "device_map": Effect(
        "less",
        "the whole model is counted on one GPU.",
        lambda where: str(where).startswith(("auto", "balanced", "unsloth")),
    ),
}
_IDLE = re.compile(r"from_pretrained\.(?:quantization_config|device_map_planner)|.*vllm_sampling_params")


def note_unsupported(job: Job, config: UnslothConfig, ran: bool) -> None:
    """Complete the configuration's record. `ran`: Unsloth accepted these names, so none is misspelt."""
    options, ignored = config.options, []
    known = [key.rpartition(".")[2] for key in options.defaults]
    for key, setting in options.given.items():
        name = key.rpartition(".")[2]
        is_read = key in options.defaults and not key.startswith(GRPO) and name != "modules_to_save"
        if is_read or key in (SUPERVISED, WHOLE_LENGTH) or _IDLE.match(key):
            continue
        typed = setting.place == COMMAND_LINE
        if typed and key not in options.defaults and key.count(".") == 1 and name in known:
            raise options.error(key, f"is an argument of another call. Did you mean {qualified(name)}?")
        if effect := _EFFECTS.get(name) or effect_of(key.removeprefix(GRPO), job, config):
            record(job, options, key, effect)
        elif key not in options.defaults:
            if typed and (meant := near_miss(name, known)):
                raise options.error(key, f"is not an argument of Unsloth's. Did you mean {meant}?")
            if _ABOUT_MEMORY.search(name) and options.peek(key, is_set, True):
                options.leave_out(key, UNKNOWN)
            elif typed:
                ignored.append(key)
    if ignored:
        options.assumed["overrides"] = f"Taken not to affect memory: {first_few(ignored)}."
    _note_combinations(job, config)


def _note_combinations(job: Job, config: UnslothConfig) -> None:
    options, served = config.options, job.rollout.engine == "vllm"
    micro_batch = job.at("trainer.micro_batch")
    if not served and options.value(GRPO + "use_vllm", flag, False):
        what = f"without {LOAD}fast_inference=True, TRL starts a vLLM of its own, which is not counted."
        options.leave_out(GRPO + "use_vllm", what)
    if served and (base := job.at("trainer.base_format")) and (base == "8bit" or job.model.experts):
        options.leave_out(
            LOAD + "fast_inference", "vLLM may load this model in 16 bits, which is not counted."
        )
    key = GRPO + "per_device_eval_batch_size"
    if job.schedule.validation and options.peek(key, count, micro_batch + 1) > micro_batch:
        options.leave_out(key, "evaluation is counted at the training's smaller batch.")
    key = GRPO + "vllm_importance_sampling_correction"
    narrowed = any(each.endswith(("top_k", "top_p", "min_p")) for each in options.given)
    if served and narrowed and config.release >= (2026, 10) and options.value(key, flag, False):
        options.leave_out(key, "beside top_k, top_p or min_p it keeps the logits, which is not counted.")
    if job.model.model_type == "gemma2" and before_ampere(job):
        options.unmodelled.append(
            "attention=eager: without flash-attn, Gemma 2's attention matrices are not counted."
        )
    key = GRPO + "per_device_train_batch_size"
    if release_of(job.versions.trl) < (0, 15) and options.peek(key, count, 1) > 1:
        options.leave_out(key, "TRL 0.14 counts prompts in it, and here it counts completions.")
