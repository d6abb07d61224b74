"""Trainers that are not modelled, known by name so that their files are never read as another's."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from vrambench.config.settings import Source
from vrambench.errors import InputError
from vrambench.frameworks.base import frameworks
from vrambench.memory.behaviour import FRAMEWORKS


class Foreign(NamedTuple):
    """Regular expressions, any of which tells it."""

    title: str
    entry: str  # found in the module, script or subcommand that a command starts
    option: str = "(?!)"  # the start of a `key=value`
    python: str = "(?!)"  # the start of a qualified name that a program calls


_SUPERVISED, _PREFERENCE = "supervised training", "preference or reward-model training"
_KINDS = "dpo|kto|orpo|cpo|simpo|bco|xpo|rm|prm|reward"
FOREIGN = (
    Foreign(
        "NeMo-RL",
        r"nemo_rl|nemo_gym",
        r"grpo\.(?:num_prompts_per_step|num_generations_per_prompt|max_num_steps)|policy\.(?:dtensor_cfg\."
        r"|megatron_cfg\.|generation\.|max_total_sequence_length|train_global_batch_size|model_name=)"
        r"|generation\.vllm_cfg\.|defaults=\S+\.yaml$",
        r"nemo_rl\.",
    ),
    Foreign(
        "SkyRL",
        r"skyrl",
        r"trainer\.(?:placement|policy)\.|generator\.(?:inference_engine\.|num_inference_engines)",
        r"skyrl",
    ),
    Foreign(
        "AReaL",
        r"\b(?:areal|realhf)\b",
        r"gconfig\.|allocation_mode=|cluster\.fileroot|scheduler\.type=local",
        r"areal\.",
    ),
    Foreign("ROLL", r"start_(?:rlvr|agentic)\w*_pipeline", r"actor_(?:train|infer)\.\w+_args\.", r"roll\."),
    Foreign(
        "Open Instruct",
        r"open_instruct",
        r"(?:num_samples_per_prompt_rollout|dataset_mixer_list)=",
        r"open_instruct\.",
    ),
    Foreign("PRIME-RL", r"prime_rl", r"orchestrator\.", r"prime_rl\."),
    Foreign("LLaMA-Factory", r"llamafactory|^lmf\b", r"finetuning_type=", r"llamafactory\."),
    Foreign(
        "Axolotl", r"^axolotl", r"(?:sample_packing|pad_to_sequence_len|lora_model_dir|rl)=", r"axolotl\."
    ),
    Foreign("torchtune", r"^tune run|torchtune", r"\w+\._component_=", r"torchtune\."),
    Foreign(
        _SUPERVISED,
        r"sft_trainer|^(?:trl|swift|megatron) (?:sft|pt)$|openrlhf\.cli\.train_(?:sft|kd)",
        r"loss_type=sft_loss",
        r"(?:trl\.(?:\w+\.)*)?SFT(?:Trainer|Config)$|transformers\.(?:Seq2Seq)?Train(?:er|ingArguments)$"
        r"|unsloth\.UnslothTrain|swift\.(?:\w+\.)*(?:sft|pt|pretrain)_main$",
    ),
    Foreign(
        _PREFERENCE,
        rf"^trl (?:{_KINDS})$|openrlhf\.cli\.train_(?:{_KINDS})",
        rf"rlhf_type=(?:{_KINDS})$",
        r"(?:trl\.(?:\w+\.)*)?(?:(?:Online)?DPO|KTO|ORPO|CPO|BCO|XPO|NashMD|PRM|Reward)(?:Trainer|Config)$",
    ),
    Foreign(
        "distillation without RL",
        "(?!)",
        r"rlhf_type=gkd$",
        r"trl\.(?:\w+\.)*(?:GKD|GOLD|Distillation)(?:Trainer|Config)$",
    ),
)
# Every use of transformers' `Trainer` shares its options, so one of these has to show that it generates.
_TRAINER_OPTION = re.compile(r"per_device_\w*batch_size|gradient_accumulation_steps|num_train_epochs")
_EVALUATION = re.compile(r"generation_(?:max_length|num_beams|config)|completion_only")
_RL_WORD = re.compile(
    r"grpo|gspo|dapo|rloo|ppo(?![a-z])|rlhf_type|generation|completion|response_length|vllm|reward|rollout|kl_",
    re.IGNORECASE,
)


def foreign_to(source: Source) -> str | None:
    """The trainer that a command, or a file's settings, belong to, if it is not modelled."""
    settings = source.settings
    if source.arguments:
        from vrambench.config.flags import flag_settings  # which imports the shell

        settings += tuple(flag_settings(source.arguments, ""))
    options = "\n".join(
        (
            *(f"{each.key}={each.value!s:.200}" for each in settings),
            *(word.text.lstrip("+")[:100] for word in source.arguments),
        )
    )
    for each in FOREIGN:
        if re.search(each.entry, source.entry) or re.search(f"(?m)^(?:{each.option})", options):
            has_plugin = _letters(each.title) in map(_letters, FRAMEWORKS.names())
            return None if has_plugin else each.title
    return None


def _letters(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def foreign_calls(names: Iterable[str]) -> str | None:
    """The same for a program that builds no trainer that is modelled, by the names that it calls."""
    called = "\n".join(names)
    return next((each.title for each in FOREIGN if re.search(f"(?m)^(?:{each.python})", called)), None)


def check_is_ours(source: Source, file: Source) -> None:
    """Raises `InputError` for another trainer's settings. The user's `--framework` wins over their looks."""
    if file.framework or source.stored:
        return
    if title := foreign_to(source):
        raise refusal(file.name, title)
    keys = [each.key for each in source.settings if not _EVALUATION.search(each.key)]
    words = "\n".join((source.entry, file.name.rpartition("/")[2], *keys))
    shared = source.framework == "trl" or _TRAINER_OPTION.search(words)
    if shared and not source.from_code and not _RL_WORD.search(words):
        raise InputError(
            f"{file.name} has no option of rollouts or rewards, so it looks like {_SUPERVISED}, which is not "
            f"modelled. If it is RL, give --framework {source.framework or 'NAME'}."
        )


def refusal(place: str, title: str) -> InputError:
    """The error for a file or a line that belongs to this trainer."""
    *others, last = (framework.title for framework in frameworks())
    known = f"{', '.join(others)} and {last}"
    return InputError(f"{place} is for {title}, which is not modelled; the RL trainers of {known} are.")
