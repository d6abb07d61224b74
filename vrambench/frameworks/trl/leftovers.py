"""The options that the reader does not turn into fields: named, noted as harmless, or refused as misspelt."""

import re

from vrambench.config.settings import COMMAND_LINE
from vrambench.config.spelling import near_miss
from vrambench.config.values import count, is_set
from vrambench.errors import first_few
from vrambench.frameworks.effects import record
from vrambench.frameworks.trl.config import DEFAULTS, NAMES, Config, name_of
from vrambench.frameworks.trl.distribution import HYBRID
from vrambench.frameworks.trl.unsupported import effect_of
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


def name_leftovers(job: Job, config: Config, ran: bool) -> None:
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
                options.leave_out(key, "not an option that is known here, so it is ignored.")
            elif setting.place == COMMAND_LINE:
                ignored.append(key)
    if ignored:
        options.assumed["overrides"] = f"Taken not to affect memory: {first_few(ignored)}."
    if job.nodes > 1 and HYBRID in options.assumed:
        options.unmodelled.append(options.assumed.pop(HYBRID))
    if job.trainer and job.schedule.validation:
        _evaluation(job.trainer, config)
    if config.has("max_prompt_length") and config.release >= (0, 26):
        options.assumed["option.max_prompt_length"] = (
            f"{options.owner} does not truncate prompts; the data is taken to keep within max_prompt_length."
        )


def _evaluation(trainer: Trainer, config: Config) -> None:
    options = config.options
    key = next((key for key in options.given if key.endswith("per_device_eval_batch_size")), "")
    if (size := options.peek(key, count, _EVALUATION_BATCH)) > trainer.micro_batch:
        options.unmodelled.append(
            f"per_device_eval_batch_size={size}{'' if key else ', the default'}: "
            "evaluation is counted at the training's smaller batch."
        )
