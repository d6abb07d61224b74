"""EasyR1's options: their defaults by release, and the file that `config=` names."""

from dataclasses import dataclass, replace
from typing import Any

from vrambench.catalog.versions import Release, release_of
from vrambench.config.documents import load_yaml
from vrambench.config.options import Config, Options
from vrambench.config.settings import Setting, Source, Unparsed, flatten, merged, named_text, placed
from vrambench.errors import InputError

ACTOR, CRITIC, REF, ROLLOUT = "worker.actor.", "worker.critic.", "worker.ref.", "worker.rollout."
UPDATE, EXPERIENCE = "micro_batch_size_per_device_for_update", "micro_batch_size_per_device_for_experience"
MODEL_PATH, LORA = ACTOR + "model.model_path", ACTOR + "model.lora."
WITH_LORA: Release = (0, 3, 3)
OLD_ULYSSES = "ulysses_sequence_parallel_size"
_EXAMPLE = "examples/config.yaml"


def _under(section: str, values: dict[str, Any]) -> dict[str, Any]:
    return {section + key: value for key, value in values.items()}


# From the dataclasses in `trainer/config.py` and `workers/*/config.py`.
_SHARDING = {
    "fsdp.enable_full_shard": True,
    "fsdp.enable_cpu_offload": False,
    "fsdp.enable_rank0_init": True,
    "fsdp.torch_dtype": None,
    "fsdp.fsdp_size": -1,
    "fsdp.mp_param_dtype": "bf16",
    "offload.offload_params": False,
    "offload.offload_optimizer": False,
}
_TRAINED = _SHARDING | {
    "global_batch_size": 256,
    UPDATE: 4,
    EXPERIENCE: 16,
    "padding_free": False,
    "dynamic_batching": True,
    "ulysses_size": 1,
    OLD_ULYSSES: 1,
    "model.model_path": None,
    "model.enable_gradient_checkpointing": True,
    "model.freeze_vision_tower": False,
    "optim.strategy": "adamw",
}
_ROLLOUT = {
    "n": 1,
    "temperature": 1.0,
    "limit_images": 0,
    "dtype": "bf16",
    "gpu_memory_utilization": 0.6,
    "ignore_eos": False,
    "enforce_eager": False,
    "enable_chunked_prefill": False,
    "tensor_parallel_size": 2,
    "max_model_len": None,
    "max_num_batched_tokens": 8192,
}
DEFAULTS: dict[str, Any] = {
    **_under("data.", dict.fromkeys(("max_prompt_length", "max_response_length", "rollout_batch_size"), 512)),
    **_under("algorithm.", {"adv_estimator": "grpo", "disable_kl": False}),
    **_under("trainer.", {"nnodes": 1, "n_gpus_per_node": 8, "max_steps": None, "save_freq": -1}),
    **_under("trainer.", {"val_before_train": True, "val_freq": -1}),
    **_under(ACTOR, _TRAINED | {"padding_free": True}),
    **_under(LORA, {"rank": 0, "target_modules": "all-linear", "exclude_modules": None}),
    **_under(CRITIC, _TRAINED),
    **_under(REF, _SHARDING),
    **_under(ROLLOUT, _ROLLOUT),
}
_EARLIER: tuple[tuple[Release, dict[str, Any]], ...] = (
    ((0, 3, 2), {ACTOR + "dynamic_batching": False, CRITIC + "dynamic_batching": False}),
    ((0, 3, 1), {ACTOR + "padding_free": False}),
)
# The release that brought an option, and the last that has one.
ADDED: dict[str, Release] = {
    **dict.fromkeys((ACTOR + "ulysses_size", CRITIC + "ulysses_size"), (0, 3, 1)),
    **dict.fromkeys((ACTOR + "dynamic_batching", CRITIC + "dynamic_batching"), (0, 3, 2)),
    **dict.fromkeys((key for key in DEFAULTS if key.startswith(LORA)), WITH_LORA),
}
REMOVED = {
    **dict.fromkeys((ACTOR + OLD_ULYSSES, CRITIC + OLD_ULYSSES), "0.3.0"),
    **dict.fromkeys(("trainer.total_episodes", "worker.reward.score_function"), "0.3.0"),
    **dict.fromkeys(("worker.reward.reward_type", ACTOR + "optim.warmup_style"), "0.3.2"),
}
_NOTED = (
    *("gpus", "lengths.max_prompt", "lengths.max_response"),
    *(f"rollout.{name}" for name in ("samples", "utilization", "tensor_parallel")),
    *(f"trainer.{name}" for name in ("batch_size", "micro_batch", "dynamic_batching", "param_offload")),
)


@dataclass(frozen=True)
class EasyConfig(Config):
    @property
    def model_key(self) -> str:
        return MODEL_PATH

    def ulysses(self, section: str) -> str:
        """The option of a role's sequence parallelism, as the user or else the release spells it."""
        old, new = section + OLD_ULYSSES, section + "ulysses_size"
        return self.options.latest(old, new) or (old if self.release < ADDED[new] else new)


def config_of(source: Source, version: str | None) -> EasyConfig:
    """A source's settings over its file's, and those over the defaults of a version."""
    release, given = release_of(version), merged(map(_as_yaml, with_file(source).settings))
    defaults = dict(DEFAULTS)
    for until, earlier in _EARLIER:
        defaults |= earlier if release < until else {}
    if example := given.pop("config", None):
        given = merged([*_example(release), *given.values()])
    options = Options(given, defaults, f"EasyR1 {version}", _NOTED, source.environment)
    if example:
        options.assumed["launch_files"] = (
            f"{_EXAMPLE} is not here, so it is taken as {options.owner} ships it. If you have edited it, "
            "run from EasyR1's folder."
        )
    return EasyConfig(options, release)


def _as_yaml(setting: Setting) -> Setting:
    """OmegaConf takes a command's values as YAML, in which `a,b` is text and no sweep."""
    value = setting.value
    is_text = isinstance(value, Unparsed) and "," in value and not value.startswith(("[", "{", "'", '"'))
    return replace(setting, value=str(value)) if is_text else setting


def with_file(source: Source) -> Source:
    """The settings of the file that `config=` names, under the others. A missing example stays named."""
    named = [setting for setting in source.settings if setting.key == "config"]
    if not named:
        return source
    file = named[-1]
    name = str(file.value).strip("'\"")
    if found := named_text(name.lstrip("/") if file.unknown else name, source):
        path, text = found
        document, lines = load_yaml(text, path)
        if not isinstance(document, dict):
            raise InputError(f"{path} holds no settings; it should be a mapping of names to values.")
        filed = [placed(setting, lines) for setting in flatten(document, path)]
        return replace(source, settings=tuple(s for s in (*filed, *source.settings) if s.key != "config"))
    if f"/{name}".endswith(f"/{_EXAMPLE}"):
        return source
    why = f"depends on {file.unknown}" if file.unknown else f"names {name:.200}, which is not here"
    raise InputError(f"{file.place}: config {why}. Run from the script's own folder, or give that file.")


def _example(release: Release) -> list[Setting]:
    """Where a release's own example departs from the defaults."""
    values = {
        **_under("data.", {"max_prompt_length": 2048, "max_response_length": 2048}),
        **_under(ACTOR, {"global_batch_size": 128, "padding_free": True}),
        **_under(ACTOR, {"offload.offload_params": True, "offload.offload_optimizer": True}),
        **_under(ACTOR, {UPDATE: 1, EXPERIENCE: 2} if release >= (0, 3, 2) else {}),
        **_under(LORA, {"exclude_modules": ".*visual.*"} if release >= WITH_LORA else {}),
        **_under("trainer.", {"val_freq": 5, "save_freq": 5}),
        MODEL_PATH: "Qwen/Qwen2.5-7B-Instruct",
        ROLLOUT + "n": 5,
        REF + "fsdp.enable_cpu_offload": True,
    }
    return flatten(values, f"EasyR1's {_EXAMPLE}")
