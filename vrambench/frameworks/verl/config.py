"""One verl configuration, and which of several keys decides a setting in its release."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from vrambench.catalog.versions import release_of
from vrambench.config.options import Config, Options
from vrambench.config.settings import Setting, Source, Unparsed, merged
from vrambench.config.values import count, flag, whole, word
from vrambench.frameworks.verl.defaults import (
    ACTOR,
    CRITIC_FSDP,
    ENGINE_WORKERS,
    FSDP,
    MEGATRON,
    MODEL,
    OLD_CRITIC_FSDP,
    REF,
    ROLLOUT,
    VERL_ENTRY,
    VLLM,
    defaults_of,
)
from vrambench.frameworks.verl.forks import Fork, fork_beside

ULYSSES = "ulysses_sequence_parallel_size"
_ESTIMATOR = "algorithm.adv_estimator"
_RAY_VARIABLE = re.compile(r"ray_(?:kwargs\.ray_)?init\.runtime_env\.env_vars\.(\w+)")

# The fields whose defaults move the forecast by gigabytes.
_NOTED = frozenset(
    {"gpus", "lengths.max_prompt", "lengths.max_response"}
    | {f"rollout.{name}" for name in ("samples", "utilization", "tensor_parallel", "enforce_eager", "sleep")}
    | {"rollout.max_num_seqs", "rollout.max_batched_tokens"}
    | {
        f"trainer.{name}"
        for name in ("algorithm", "batch_size", "mini_batch_size", "token_budget", "reference")
    }
    | {
        f"trainer.{name}"
        for name in ("lora_rank", "strategy", "master_dtype", "remove_padding", "fused_head")
    }
    | {f"trainer.{name}" for name in ("param_offload", "optimizer_offload", "gradient_checkpointing")}
    | {f"trainer.critic.{name}" for name in ("token_budget", "param_offload", "optimizer_offload")}
)


@dataclass(frozen=True, slots=True)
class BatchKeys:
    """The options that size the micro-batches of one pass. `overall` counts sequences over all GPUs."""

    per_gpu: str
    overall: str | None
    dynamic: str
    budget: str


def _batch_keys(section: str, stem: str, dynamic: str) -> BatchKeys:
    size = f"{section}{stem}_micro_batch_size"
    return BatchKeys(f"{size}_per_gpu", size, section + dynamic, f"{section}{stem}_max_token_len_per_gpu")


UPDATE = _batch_keys(ACTOR, "ppo", "use_dynamic_bsz")
LOGPROB = _batch_keys(ROLLOUT, "log_prob", "log_prob_use_dynamic_bsz")
REFERENCE = _batch_keys(REF, "log_prob", "log_prob_use_dynamic_bsz")
CRITIC_UPDATE = _batch_keys("critic.", "ppo", "use_dynamic_bsz")
_CRITIC_FORWARD = _batch_keys("critic.", "forward", "use_dynamic_bsz")


@dataclass(frozen=True)
class VerlConfig(Config):
    """With `generation_file`, the keys are those of the old `main_generation`."""

    generation_file: bool = False
    megatron: bool = False
    fork: Fork | None = None
    own_keys: frozenset[str] = frozenset()  # those that the job's own code declares in its configuration

    @property
    def rollout(self) -> str:
        """The rollout's section."""
        return "rollout." if self.generation_file else ROLLOUT

    @property
    def samples_key(self) -> str:
        return "data.n_samples" if self.generation_file else ROLLOUT + "n"

    @property
    def model_key(self) -> str:
        """`hf_config_path` takes the place of the weights' own configuration."""
        if self.options.has(MODEL + "hf_config_path"):
            return MODEL + "hf_config_path"
        return "model.path" if self.generation_file else MODEL + "path"

    def engine_key(self, name: str, in_vllm: str | None = None) -> str:
        """A rollout option, or the engine argument that wins over it."""
        # They become flags, and of the two spellings, that with hyphens comes last.
        spellings = ((in_vllm or name).replace("_", "-"), in_vllm or name)
        passed = next(filter(self.options.has, (self.rollout + VLLM + each for each in spellings)), None)
        return passed if passed and not self.names_sglang else self.rollout + name

    @property
    def drops_false_flags(self) -> bool:
        """Whether vLLM's server keeps its own default for them (`build_cli_args_from_config`)."""
        return (0, 7) <= self.release < (0, 9, 1)

    @property
    def names_sglang(self) -> bool:
        """Whether the rollout is SGLang's, which vLLM's arguments never reach."""
        return self.options.value(self.rollout + "name", word, "") == "sglang"

    def entropy_key(self, name: str) -> str:
        """The engine workers read FSDP's copy of the option, which follows the actor's only from 0.9."""
        return self.options.origin((FSDP if self.release >= ENGINE_WORKERS else ACTOR) + name)

    def critic_fsdp_key(self, name: str) -> str:
        """The user's spelling of one of the critic's FSDP options, else the release's."""
        own = CRITIC_FSDP if self.release >= ENGINE_WORKERS else OLD_CRITIC_FSDP
        return self.options.latest(CRITIC_FSDP + name, OLD_CRITIC_FSDP + name) or own + name

    @property
    def critic_ulysses_key(self) -> str:
        return (CRITIC_FSDP if self.release >= ENGINE_WORKERS else "critic.") + ULYSSES

    @property
    def critic_batch_keys(self) -> tuple[BatchKeys, BatchKeys]:
        """For the update and the forward pass.

        The trainers hand the critic's engine its token budgets and nothing else, and an engine batches
        dynamically by default. The V1 trainer gives it the forward budget for both passes
        (`trainer/ppo/v1/trainer_base.py`, `trainer/ppo/ray_trainer.py`).
        """
        if self.release < ENGINE_WORKERS:
            return CRITIC_UPDATE, _CRITIC_FORWARD
        engine = "critic." + MEGATRON if self.megatron else CRITIC_FSDP
        dynamic, forward = engine + "use_dynamic_bsz", "critic.ppo_infer_max_token_len_per_gpu"
        update = forward if self.options.get("trainer.use_v1", flag) else CRITIC_UPDATE.budget
        return (
            BatchKeys(engine + "micro_batch_size_per_gpu", None, dynamic, update),
            BatchKeys(engine + "infer_micro_batch_size_per_gpu", None, dynamic, forward),
        )


def config_of(source: Source, version: str | None) -> VerlConfig:
    """A source's settings over the defaults of a version."""
    release = release_of(version)
    own = _unresolved(source.settings, defaults_of(release)) if source.ran else source.settings
    given = merged(setting for setting in own if setting.key not in source.groups)
    if _ESTIMATOR in given and given[_ESTIMATOR].value is None:
        # A recipe with an estimator of its own. Only gae has a critic (`need_critic`).
        given[_ESTIMATOR] = replace(given[_ESTIMATOR], value="grpo")
    unnested = "model.path" in given and not any(key.startswith("actor_rollout_ref.") for key in given)
    generation_file = source.entry.endswith("main_generation") or unnested
    megatron = not generation_file and _uses_megatron(Options(given, {}, "verl", (), source.environment))
    defaults = defaults_of(release, generation_file, megatron)
    if "fully_async" in source.entry or is_streamed(given):
        given |= _streamed_batch(Options(given, defaults, "verl"))
    fork = None if generation_file else fork_beside(source, release, megatron)
    if fork:
        given, defaults = fork.completed(given, release), defaults | fork.changed(defaults)
    options = Options(given, defaults, f"verl {version}", _NOTED, source.environment)
    options.environment = {**source.environment, **_ray_variables(options)}
    own_keys = set(fork.settings if fork else ())
    if source.entry and not VERL_ENTRY.search(source.entry):
        own_keys |= {setting.key for setting in source.settings if not isinstance(setting.value, Unparsed)}
    return VerlConfig(options, release, generation_file, megatron, fork, frozenset(own_keys))


def is_streamed(keys: Iterable[str]) -> bool:
    """Whether these are options of the fully asynchronous trainer, or of a recipe that is built on it."""
    return any(key.startswith("async_training.") for key in keys)


def _uses_megatron(options: Options) -> bool:
    """Where nothing names the engine, its options do."""
    if "megatron" in (options.value(key, word, "") for key in (ACTOR + "strategy", "model_engine")):
        return True
    named = options.has(ACTOR + "strategy") or options.has("model_engine")
    return not named and any(key.startswith(ACTOR + MEGATRON) for key in options.given)


def _streamed_batch(options: Options) -> dict[str, Setting]:
    """The fully asynchronous trainer wants `train_batch_size=0`, and takes `require_batches` mini-batches."""
    key = "data.train_batch_size"
    if options.peek(key, whole, 1):
        return {}
    batches = options.peek("async_training.require_batches", count, 1)
    size = batches * options.get(ACTOR + "ppo_mini_batch_size", count)
    return {key: Setting(key, size, options.given[key].place)}


def _ray_variables(options: Options) -> dict[str, str]:
    """What `runtime_env.env_vars` gives Ray's workers, over the launch's own variables."""
    named = {found[1]: key for key in options.given if (found := _RAY_VARIABLE.fullmatch(key))}
    # `expandable_segments:True` is no value to peek at if Hydra's grammar refuses it.
    return {name: options.peek(key, str, str(options.given[key].value)) for name, key in named.items()}


def _unresolved(settings: tuple[Setting, ...], defaults: dict[str, Any]) -> list[Setting]:
    """A printed configuration has its references filled in. Without those copies, overrides carry over."""
    values = {setting.key: setting.value for setting in settings if not isinstance(setting.value, Unparsed)}

    def is_copy(setting: Setting) -> bool:
        default = defaults.get(setting.key)
        if isinstance(setting.value, Unparsed) or not (isinstance(default, str) and default.startswith("${")):
            return False
        followed = default[2:-1]
        refers = str(setting.value).startswith("${") and followed.rpartition(".")[2] in setting.value
        return refers or (followed in values and values[followed] == setting.value)

    return [setting for setting in settings if not is_copy(setting)]
