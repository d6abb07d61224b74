"""What each column of a run table is, so that none that bears on memory is dropped silently."""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, lru_cache

from vrambench.dataset.job_columns import PATHS, PREFIX
from vrambench.dataset.parts import PARTS
from vrambench.errors import InputError
from vrambench.files.tables import snake_case
from vrambench.frameworks.verl.defaults import OPTIONS

SETTINGS = tuple(dict.fromkeys(column for _, columns in PARTS for column in columns))
_ALIASES = {
    "model_id": ("model", "actor_rollout_ref.model.path"),
    "accelerator": ("gpu",),
    "gpu_count": ("gpus", "n_gpus", "num_gpus"),
    "gpus_per_node": ("trainer.n_gpus_per_node",),
    "nodes": ("num_nodes", "trainer.nnodes"),
    "workload": ("workload_id",),
    "algorithm": ("algorithm.adv_estimator",),
    "lora_rank": ("lora_r", "actor_rollout_ref.model.lora_rank"),
    "max_prompt_length": ("data.max_prompt_length",),
    "max_response_length": ("data.max_response_length",),
    "train_batch_size": ("data.train_batch_size",),
    "actor_micro_batch": ("actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu",),
    "rollout_logprob_micro_batch": ("actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu",),
    "ref_logprob_micro_batch": ("actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu",),
    "parameter_offload": ("param_offload", "actor_rollout_ref.actor.fsdp_config.param_offload"),
    "optimizer_offload": ("actor_rollout_ref.actor.fsdp_config.optimizer_offload",),
    "rollout_n": ("actor_rollout_ref.rollout.n",),
    "rollout_tp_size": (
        "rollout_tp",
        "tensor_parallel_size",
        "actor_rollout_ref.rollout.tensor_model_parallel_size",
    ),
    "vllm_gpu_memory_utilization": (
        "gpu_memory_utilization",
        "actor_rollout_ref.rollout.gpu_memory_utilization",
    ),
    **{
        name: (f"actor_rollout_ref.rollout.{name}",)
        for name in ("max_model_len", "max_num_seqs", "enforce_eager", "free_cache_engine", "load_format")
    },
    "layered_summon": ("actor_rollout_ref.rollout.layered_summon",),
    **{
        name: (f"trainer.{name}",)
        for name in ("total_training_steps", "save_freq", "test_freq", "val_before_train")
    },
}
_JOB_COLUMNS = {snake_case(PREFIX + path): PREFIX + path for path in PATHS}
KNOWN_COLUMNS = (
    *SETTINGS,
    *(snake_case(alias) for aliases in _ALIASES.values() for alias in aliases),
    *_JOB_COLUMNS,
)

# The outcomes and labels of the study's own tables.
_PUBLISHED = re.compile(
    r"|(?:run|case|legacy_dataset|(?:source_)?configuration|pair|candidate|job|attempt|experiment)_id"
    r"|configuration_(?:key|level)|panel|study|condition|note|critic|role|period|(?:training_)?seed"
    r"|(?:observed_)?state|outcome|failure_kind|(?:terminal|last_sampled|failure)_stage|eligible|launched"
    r"|attempted|\w*peak\w*|\w*elapsed_seconds|(?:mean|max)_(?:prompt|response)_tokens"
    r"|max_actor_micro_batch_tokens|(?:steady_)?total_tokens|tokens_per_step|model_(?:family|name)"
    r"|workload_name|(?:train|val)_max_samples|lora_alpha|gpu_monitor_interval_ms|allocator_trace_\w+"
    r"|resume_mode|max_actor_ckpt_to_keep"
)
# These are outcomes, but in a table without the cap they may have been meant as that, and so are named.
_REALISED = {"max_prompt_tokens": "max_prompt_length", "max_response_tokens": "max_response_length"}
_MEASURED = re.compile(
    r"(?:^|_)(?:observed|measured|predicted|mean|avg|average|median|std|allocated|reserved|time|timing|perf"
    r"|throughput|seconds|ms|error|failure|failed|oom|url|notes?)(?:_|$)|memory_used|_s$"
)
_ABOUT_MEMORY = re.compile(
    r"offload|batch|bsz|parallel|mem(?:ory|_|$)|quant|dtype|precision|[bf]f?p?16|fp8|\dbit|checkpointing|padding"
    r"|packing|len(?:gth)?(?:_|$)|max_\w*(?:tokens?|seqs?|turns)|budget|cache|graph|sleep|eager|shard|fsdp"
    r"|deepspeed|megatron|sglang|zero_stage|strategy|fused|liger|flash|attn|attention|entropy_c|multi_turn"
    r"|reward_model|ref(?:erence)?_model|critic_model|teacher|target_modules|already_used|generations"
    r"|qlora|margin|capacity|^(?:verl|vllm)$"
    r"|(?:^|_)(?:[tspe]p|rank|lora|peft|engine|backend|framework|nodes|gpus|context|images?)(?:_size)?$"
    r"|^(?:n|samples|rollouts|group_size|steps|max_steps|settings|config|overrides|args|trl_version)$"
)
_SECTIONS = ("actor", "ref", "rollout", "critic", "model", "data", "trainer")
_SECTION = re.compile(rf"^(?:actor_rollout_ref_)?(?:{'|'.join(_SECTIONS)})_(?:fsdp_config_)?")
# Alone, these could name something else, such as a realised length or a logged loss.
_VAGUE = frozenset(
    {"n", "name", "path", "enable", "merge", "dtype", "prompt_length", "response_length", "kl_loss"}
)
_ALIKE = 0.82
_MOST_DOUBTFUL = 256  # every row is searched for a value in each


@dataclass(frozen=True, slots=True)
class Columns:
    """A header's columns by kind. Numbers are positions in it."""

    settings: dict[str, tuple[int, ...]]  # a setting may have several, under its several names
    options: dict[str, tuple[int, ...]]  # by verl's key: those that are not among the settings
    fields: dict[str, tuple[int, ...]]  # by their path in a job
    near_misses: dict[int, str]  # and the name that was probably meant
    unmodelled: tuple[int, ...]  # they sound as if memory depended on them
    unread: tuple[int, ...]  # all others, but for the study's own outcomes and labels


@lru_cache(maxsize=64)
def classify(header: tuple[str, ...]) -> Columns:
    """Sort the columns, which are in snake case."""
    settings: dict[str, tuple[int, ...]] = {}
    options: dict[str, tuple[int, ...]] = {}
    fields: dict[str, tuple[int, ...]] = {}
    near_misses: dict[int, str] = {}
    unmodelled: list[int] = []
    unread: list[int] = []
    for at, column in enumerate(header):
        letters = _letters(column)
        if setting := _setting_names().get(letters):
            settings[setting] = (*settings.get(setting, ()), at)
        elif column.startswith("job_") and (path := _field_names().get(letters)):
            fields[path] = (*fields.get(path, ()), at)
        elif column in _REALISED and _REALISED[column] not in header:
            unread.append(at)
        elif _PUBLISHED.fullmatch(column):
            continue
        elif key := _option_names().get(letters):
            options[key] = (*options.get(key, ()), at)
        elif path := _field_names().get(letters):
            fields[path] = (*fields.get(path, ()), at)
        elif column.startswith("job_") and (near := get_close_matches(column[:200], _JOB_COLUMNS, 1, _ALIKE)):
            near_misses[at] = _JOB_COLUMNS[near[0]]
        elif _MEASURED.search(column):
            unread.append(at)
        elif meant := _near_miss(column):
            near_misses[at] = meant
        else:
            (unmodelled if _ABOUT_MEMORY.search(column) else unread).append(at)
        if len(near_misses) + len(unmodelled) > _MOST_DOUBTFUL:
            raise InputError(
                f"more than {_MOST_DOUBTFUL} columns look like settings and are none, such as {column:.80}. "
                "Remove them, or put note_ before their names."
            )
    return Columns(settings, options, fields, near_misses, tuple(unmodelled), tuple(unread))


def _letters(name: str) -> str:
    return re.sub("[._]", "", name)


def _spellings(key: str) -> list[str]:
    """A dotted name, each of its tails, and its last part after each section, with `use_` or without."""
    *sections, leaf = key.split(".")
    leaves = (leaf, re.sub("^(?:use|enable)_", "", leaf))
    prefixes = [".".join(sections[start:]) for start in range(len(sections) + 1)]
    prefixes += [section for section in sections if section in _SECTIONS][:1]
    return [_letters(prefix + each) for prefix in prefixes for each in leaves if prefix or each not in _VAGUE]


@cache
def _setting_names() -> dict[str, str]:
    names = {_letters(setting): setting for setting in SETTINGS}
    for setting, aliases in _ALIASES.items():
        for name in (name for alias in aliases for name in _spellings(alias)):
            names.setdefault(name, setting)
    return names


@cache
def _option_names() -> dict[str, str]:
    """A name that fits several sections is the actor's or the rollout's before the reference's."""
    names: dict[str, str] = {}
    for key in sorted(OPTIONS, key=lambda key: key.startswith(("actor_rollout_ref.ref.", "critic."))):
        for name in _spellings(key):
            names.setdefault(name, key)
    return names


@cache
def _field_names() -> dict[str, str]:
    """A path may go without `job.`, and a last part of several words alone: then it is not the critic's.

    A bare batch could count prompts or sequences, on one GPU or on all, so it is left unknown.
    """
    names = {_letters(PREFIX + path): path for path in PATHS} | {"trlversion": "versions.trl"}
    for path in PATHS:
        leaf = path.rpartition(".")[2]
        if "." in path or path == "framework":
            names.setdefault(_letters(path), path)
        if "_" in leaf and "batch" not in leaf and not path.startswith(("trainer.critic.", "lengths.")):
            names.setdefault(_letters(leaf), path)
    return names


@cache
def _short_names() -> dict[str, str]:
    keys = (*OPTIONS, *(alias for aliases in _ALIASES.values() for alias in aliases))
    leaves = {leaf for key in keys if (leaf := key.rpartition(".")[2]) not in _VAGUE}
    return {_letters(name): name for name in sorted({*SETTINGS, *leaves}) if len(name) > len("gpus")}


def _near_miss(column: str) -> str | None:
    """Sections are left out of the comparison, or all of verl's long names would resemble each other."""
    known = _short_names()
    for name in dict.fromkeys((column[:200], _SECTION.sub("", column[:200]))):
        if near := get_close_matches(_letters(name), known, n=1, cutoff=_ALIKE):
            return known[near[0]]
    return None
