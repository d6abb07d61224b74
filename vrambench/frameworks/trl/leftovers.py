"""The options that the reader does not turn into fields, and the settings at which TRL itself stops."""

import re

from vrambench.errors import first_few
from vrambench.frameworks.settings import COMMAND_LINE
from vrambench.frameworks.spelling import near_miss
from vrambench.frameworks.trl.config import DEFAULTS, NAMES, Config, name_of
from vrambench.frameworks.values import count, is_set
from vrambench.spec import Job

_QUANTISED = "the base model is counted unquantised."
_MULTI_TURN = "multi-turn rollouts are not modelled; all turns are taken to fit within the caps."
_PAGED = "generation is counted as transformers' plain `generate`."
_LEFT_OUT = {
    "load_in_4bit": _QUANTISED,
    "load_in_8bit": _QUANTISED,
    "quantization_config": _QUANTISED,
    "reward_model_name_or_path": "a reward model's memory is not counted.",
    "use_dora": "DoRA's extra activations are not counted.",
    "lora_modules_to_save": "these modules are trained in full, which is not counted.",
    "modules_to_save": "these modules are trained in full, which is not counted.",
    "lora_target_parameters": "adapters on these parameters are not counted.",
    "cast_lm_head_to_fp32": "the head's fp32 copy is not counted.",
    "auto_find_batch_size": "the forecast is for the batch size that is tried first.",
    "use_transformers_paged": _PAGED,
    "use_transformers_continuous_batching": _PAGED,
    "cache_implementation": "the KV cache is counted as transformers' dynamic one.",
    "max_tool_calling_iterations": _MULTI_TURN,
    "rollout_func": _MULTI_TURN,
    "tools": _MULTI_TURN,
    "environment_factory": _MULTI_TURN,
    "activation_offloading": "what this saves is not counted.",
    "cache_activations": "the activations that it keeps are not counted.",
    "parallelism_config": "only data parallelism is modelled for TRL.",
    "fast_inference": "Unsloth's savings are not modelled; the job is forecast as plain TRL.",
}
_SPELLINGS = [*DEFAULTS, *(name for name in NAMES if len(name) > 8 and not re.search(r"^model|\.", name))]
_ABOUT_MEMORY = re.compile(r"offload|micro_batch|token_len|gpu_memory|parallel_size|fp8|max_num_|max_seq_len")
# TRL's and transformers' own options that resemble a memory option.
_GENUINE = re.compile(
    r"per_(?:device|gpu)_eval_batch_size|num_generations_eval|eval_accumulation_steps|\w+_kwargs|hub_\w+"
    r"|entropy_coef_\w+|fsdp_config|liger_kernel_config|vllm_model_impl|(?:reward|ref)_model\w*|num_proc"
    r"|deepspeed_config|accelerator_config|(?:bf|fp)16_\w+|\w+_temperature\w*|temperature_\w+|min_\w+|model_init_kwargs"
)


def name_leftovers(job: Job, config: Config, ran: bool) -> None:
    """Complete the configuration's record. `ran`: TRL accepted these names, so none is misspelt."""
    options = config.options
    ignored = []
    for key, setting in options.given.items():
        last = key.rpartition(".")[2]
        listed = next((name for name in key.split(".") if name in _LEFT_OUT), None)
        if listed:
            if options.peek(key, is_set, True):
                options.leave_out(key, _LEFT_OUT[listed])
        elif what := _by_value(job, config, key, last):
            options.leave_out(key, what)
        elif not name_of(key) and not _GENUINE.fullmatch(last):
            typed = setting.place == COMMAND_LINE or not ran
            if typed and key == last and (meant := near_miss(key, _SPELLINGS)):
                raise options.error(key, f"is not an option of TRL. Did you mean {meant}?")
            if setting.place == COMMAND_LINE and key.startswith(("actor_rollout_ref.", "data.", "trainer.")):
                raise options.error(key, "is an option of verl, but this job is TRL's.")
            if _ABOUT_MEMORY.search(last) and options.peek(key, is_set, True):
                options.leave_out(key, "not an option that is known here, so it is ignored.")
            elif setting.place == COMMAND_LINE:
                ignored.append(key)
    if ignored:
        options.assumed["overrides"] = f"Taken not to affect memory: {first_few(ignored)}."


def _by_value(job: Job, config: Config, key: str, name: str) -> str | None:
    """What is left out by an option that is harmless at most of its values."""
    options = config.options
    if name == "attn_implementation" and options.peek(key, str, "") == "eager":
        return "the attention matrices of eager attention are not counted."
    if name == "reward_funcs" and "/" in options.peek(key, str, ""):
        return _LEFT_OUT["reward_model_name_or_path"]
    if name == "per_device_eval_batch_size" and job.trainer and job.schedule.validation:
        larger = options.peek(key, count, 1) > job.trainer.micro_batch
        return "evaluation is counted at the training's smaller batch." if larger else None
    return None
