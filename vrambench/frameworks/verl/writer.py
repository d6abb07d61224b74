"""From a job to verl's options, in the spelling that a configuration already uses."""

from dataclasses import replace
from typing import Any

from vrambench.config.hydra_syntax import format_value
from vrambench.config.settings import Setting, Source
from vrambench.config.values import DTYPE_NAMES
from vrambench.errors import InputError
from vrambench.frameworks.base import Values, Written, framework_named
from vrambench.frameworks.cluster import NODES, PER_NODE
from vrambench.frameworks.fields import explicit
from vrambench.frameworks.verl import actor, reader, sglang
from vrambench.frameworks.verl.actor import size_key
from vrambench.frameworks.verl.config import (
    CRITIC_UPDATE,
    LOGPROB,
    REFERENCE,
    ULYSSES,
    UPDATE,
    BatchKeys,
    VerlConfig,
    config_of,
)
from vrambench.frameworks.verl.defaults import (
    ACTOR,
    ATTENTION,
    ENGINE_WORKERS,
    FSDP,
    MODEL,
    REF,
    ROLLOUT,
    defaults_of,
    has_effect,
    is_listed,
)
from vrambench.frameworks.verl.megatron import written_for_megatron
from vrambench.frameworks.verl.multimodal import inputs_written
from vrambench.frameworks.verl.qat import qat_written
from vrambench.frameworks.verl.residents import needs_plus, resident_options
from vrambench.frameworks.verl.routing import write_routing
from vrambench.frameworks.verl.turns import ENABLE
from vrambench.spec import Critic, Job, Trainer

_OPTIMIZERS = {"adamw": ("AdamW", "torch.optim"), "adamw_8bit": ("AdamW8bit", "bitsandbytes.optim")}
_PLACE = "the study's settings"
# The study's launcher worked these out from other settings, so they follow an override of those.
_DERIVED = (ROLLOUT + "max_model_len", ACTOR + "ppo_mini_batch_size", MODEL + "path")


def entry_point(job: Job) -> str:
    """The module that `launch_arguments` are for."""
    return "verl.trainer.main_ppo" if job.trainer else "verl.trainer.main_generation_server"


def launch_arguments(job: Job) -> list[str]:
    """Hydra overrides for the whole job in its version of verl, data paths and seeds aside."""
    if job.trainer and job.trainer.strategy not in ("fsdp", "fsdp2", "megatron"):
        raise InputError(
            f"verl has no {job.trainer.strategy} strategy; it trains with fsdp, fsdp2 or megatron."
        )
    config = config_of(Source(), job.versions.verl)
    values = framework_named("verl").values_of(job)
    megatron = job.at("trainer.strategy") == "megatron"
    defaults = defaults_of(config.release, megatron=megatron)
    own_file = ["--config-name=ppo_megatron_trainer"] if megatron and config.release < ENGINE_WORKERS else []
    return own_file + [
        format_override(key, value, config) or f"+{key}={format_value(value)}"
        for key, value in values.items()
        if (is_listed(key, config.release) and value is not None) or value != defaults.get(key)
    ]


def format_override(key: str, value: Any, config: VerlConfig) -> str | None:
    """One override; None if the release has no such option."""
    given = key in config.options.given
    if not given and not has_effect(key, config.release):
        return None
    added = (
        config.options.given[key].prefix != ""
        if given
        else needs_plus(key) or not is_listed(key, config.release)
    )
    return f"{'+' * (1 + given) if added else ''}{key}={format_value(value)}"


def options_for(job: Job, config: VerlConfig) -> Written:
    """For each field of the job, the options that set it."""
    job = explicit(job)
    cluster = {PER_NODE: job.gpus // job.nodes, NODES: job.nodes}
    written = {"gpus": cluster, "nodes": cluster} | _lengths(job, config) | _rollout(job, config)
    written |= inputs_written(job, config) | qat_written(job, config)
    if job.trainer:
        written |= _trainer(job.trainer, config) | _passes(job, job.trainer, config) | _schedule(job)
        written |= _critic(job, job.trainer, job.trainer.critic, config) if job.trainer.critic else {}
        written |= resident_options(job, config)
        if job.trainer.strategy == "megatron":
            return written_for_megatron(written, job.trainer, config)
    return written


def _also(config: VerlConfig, value: Any, *keys: str) -> Values:
    """The same value for those of the keys that the user has set."""
    return {key: value for key in keys if config.options.has(key)}


def _lengths(job: Job, config: VerlConfig) -> Written:
    options, section, lengths = config.options, config.rollout, job.lengths
    prompt, response = options.origin(section + "prompt_length"), options.origin(section + "response_length")
    forced: Values = {section + "ignore_eos": lengths.forced_response is not None}
    if lengths.forced_response not in (None, lengths.max_response):
        forced[section + "response_length"] = lengths.forced_response
    return {
        "lengths.max_prompt": {prompt: lengths.max_prompt}
        | _also(config, lengths.max_prompt, "data.max_prompt_length"),
        "lengths.max_response": {response: lengths.max_response}
        | _also(config, lengths.max_response, "data.max_response_length"),
        "lengths.forced_response": forced,
    }


def _rollout(job: Job, config: VerlConfig) -> Written:
    engine, section = job.rollout, config.rollout
    keys = reader.rollout_keys(config, engine.engine)
    values = {name: getattr(engine, name) for name in keys} | {"dtype": DTYPE_NAMES[engine.dtype]}
    if config.release < (0, 6) and engine.load_format == "dummy":
        values["load_format"] = "dummy_dtensor"
    written = {f"rollout.{name}": {key: values[name]} for name, (key, _) in keys.items()}
    written["rollout.sleep"] |= _also(config, engine.sleep, section + "enable_sleep_mode")
    written["rollout.samples"] = {config.samples_key: engine.samples}
    written["rollout.engine"] = {section + "name": "hf" if engine.engine == "transformers" else engine.engine}
    write_routing(job, config, written)
    if engine.engine == "sglang":
        written |= sglang.options_for(engine, config)
    if config.release < (0, 5) and not engine.enforce_eager:
        # These releases refuse CUDA graphs beside `free_cache_engine`, and sleep without it.
        written["rollout.enforce_eager"][section + "free_cache_engine"] = False
        del written["rollout.sleep"]
    if engine.multi_turn:
        written["rollout.multi_turn"] = {ENABLE: True}
    if (engine.pool_gpus or not engine.colocated) and job.trainer:
        written["rollout.colocated"] = {"actor_rollout_ref.hybrid_engine": engine.colocated}
        if config.release >= (0, 9):
            written["rollout.colocated"] |= _separate(job, job.trainer)
    return written


def _separate(job: Job, trainer: Trainer) -> Values:
    """What `trainer_separate_async.py` insists on, with the smallest pool that holds one engine."""
    return {
        "trainer.v1.trainer_mode": "separate_async",
        "trainer.v1.separate_async.parameter_sync_step": trainer.batch_size // (trainer.mini_batch_size or 1),
        ROLLOUT + "nnodes": 1,
        ROLLOUT + "n_gpus_per_node": job.rollout.tensor_parallel,
        ROLLOUT + "checkpoint_engine.backend": "nccl",
    }


def _optimizer(section: str, name: str) -> Values:
    kind, module = _OPTIMIZERS[name]
    return {section + "optim.optimizer": kind, section + "optim.optimizer_impl": module}


def _trainer(trainer: Trainer, config: VerlConfig) -> Written:
    written = {name: {key: getattr(trainer, name)} for name, (key, _) in actor.PLAIN.items()}
    written |= {
        name: {config.entropy_key(key): getattr(trainer, name)} for name, key in actor.ENTROPY.items()
    }
    attention = "flash_attention_2" if trainer.flash_attention else "sdpa"
    entropy = {ACTOR + "entropy_coeff": 0.001 if trainer.entropy_in_update else 0}
    written |= {
        "algorithm": {"algorithm.adv_estimator": "gae" if trainer.algorithm == "ppo" else trainer.algorithm},
        "reference": _reference(trainer),
        "lora_targets": {MODEL + "target_modules": trainer.lora_targets or "all-linear"},
        "strategy": {ACTOR + "strategy": trainer.strategy}
        | _also(config, trainer.strategy, REF + "strategy"),
        "shard_group_size": {FSDP + "fsdp_size": trainer.shard_group_size or -1},
        "sequence_parallel": _sequence_parallel(trainer.sequence_parallel, config),
        "optimizer": _optimizer(ACTOR, trainer.optimizer),
        "flash_attention": {MODEL + ATTENTION: attention},
        "entropy_in_update": entropy | _also(config, trainer.entropy_in_update, ACTOR + "calculate_entropy"),
    }
    if trainer.sum_pi_squared:
        written["sum_pi_squared"] = {actor.SUM_PI_SQUARED: True}
    if trainer.epochs or config.options.has(actor.EPOCHS):
        written["epochs"] = {actor.EPOCHS: trainer.epochs or 1}
    if trainer.deferred_sync or config.options.has(actor.NO_SYNC):
        written["deferred_sync"] = {actor.NO_SYNC: trainer.deferred_sync}
    if (trainer.algorithm == "ppo") != (trainer.critic is not None) or config.options.has("critic.enable"):
        written["critic"] = {"critic.enable": trainer.critic is not None}
    if trainer.critic:
        written["strategy"]["critic.strategy"] = trainer.strategy
        if trainer.shard_group_size:
            written["shard_group_size"][config.critic_fsdp_key("fsdp_size")] = trainer.shard_group_size
        written["master_dtype"][config.critic_fsdp_key("model_dtype")] = trainer.master_dtype
        written["flash_attention"]["critic.model." + ATTENTION] = attention
        written["remove_padding"]["critic.model.use_remove_padding"] = trainer.remove_padding
    return {f"trainer.{name}": values for name, values in written.items()}


def _reference(trainer: Trainer) -> Values:
    """PPO takes its KL penalty in the reward, GRPO and its relatives in the loss."""
    in_reward = trainer.reference and trainer.algorithm == "ppo"
    return {
        ACTOR + "use_kl_loss": trainer.reference and not in_reward,
        "algorithm.use_kl_in_reward": in_reward,
    }


def _sequence_parallel(ways: int, config: VerlConfig) -> Values:
    values = _also(
        config, ways, ACTOR + ULYSSES, FSDP + ULYSSES, REF + ULYSSES, f"{REF}fsdp_config.{ULYSSES}"
    )
    in_fsdp = config.options.spelling.get("trainer.sequence_parallel") == FSDP + ULYSSES
    return values | ({f"{REF}fsdp_config.{ULYSSES}": ways} if in_fsdp else {ACTOR + ULYSSES: ways})


def _batching(
    config: VerlConfig, keys: BatchKeys, stem: str, part: Trainer | Critic, job: Job, mini_batch: int = 0
) -> Written:
    """The options of one pass. An overall micro-batch stays one wherever verl's checks allow it."""
    name = stem.rpartition(".")[2]
    micro_batch, budget = getattr(part, name + "micro_batch"), getattr(part, name + "token_budget")
    size: Values = {keys.per_gpu: micro_batch}
    if keys.overall and config.options.has(keys.overall):
        overall = micro_batch * max(1, job.gpus // (part.sequence_parallel * part.model_parallel))
        stays = size_key(config.options, keys) == keys.overall and mini_batch % overall == 0
        size = {keys.overall: overall, keys.per_gpu: None} if stays else {keys.overall: None} | size
    batching = {keys.dynamic: budget is not None} | (size if budget is None else {keys.budget: budget})
    return {stem + "micro_batch": size, stem + "token_budget": batching}


def _passes(job: Job, trainer: Trainer, config: VerlConfig) -> Written:
    written = _batching(config, UPDATE, "trainer.", trainer, job, trainer.mini_batch_size or 0)
    written |= _batching(config, LOGPROB, "trainer.logprob_", trainer, job)
    if trainer.reference:
        written |= _batching(config, REFERENCE, "trainer.reference_", trainer, job)
    return written


def _critic(job: Job, trainer: Trainer, critic: Critic, config: VerlConfig) -> Written:
    path = "trainer.critic."
    update, forward = config.critic_batch_keys
    written = _batching(config, forward, path + "forward_", critic, job)
    written |= _batching(config, update, path, critic, job, trainer.mini_batch_size or 0)
    if update != CRITIC_UPDATE:
        # verl still checks the options that its engine no longer reads.
        checked = _batching(config, CRITIC_UPDATE, path, critic, job, 1)[path + "micro_batch"]
        written[path + "micro_batch"] = checked | (
            written[path + "micro_batch"] if critic.token_budget is None else {}
        )
    values: Written = {
        "model": {"critic.model.path": (critic.model or job.model).name},
        "sequence_parallel": {config.critic_ulysses_key: critic.sequence_parallel},
        "optimizer": _optimizer("critic.", critic.optimizer),
    }
    values |= {name: {key: getattr(critic, name)} for name, (key, _) in actor.critic_plain(config).items()}
    values["cpu_offload"] |= {"critic.strategy": "fsdp2"} if critic.cpu_offload else {}
    return written | {path + name: part for name, part in values.items()}


def _schedule(job: Job) -> Written:
    """verl validates and saves at the last step whenever the frequency is positive."""
    schedule = job.schedule
    every = schedule.steps or 1
    return {
        "schedule.steps": {"trainer.total_training_steps": schedule.steps},
        "schedule.validation": {
            "trainer.val_before_train": False,
            "trainer.test_freq": every if schedule.validation else -1,
        },
        "schedule.checkpoint": {"trainer.save_freq": every if schedule.checkpoint else -1},
    }


def study_source(job: Job) -> Source:
    """The settings that the study launched the job with."""
    source = framework_named(job.framework).settings_of(job, _PLACE)
    kept = (s for s in source.settings if s.key not in _DERIVED and "use_dynamic_bsz" not in s.key)
    following = Setting(ACTOR + "ppo_mini_batch_size", "${data.train_batch_size}", _PLACE)
    return replace(source, settings=(*kept, following), stored=None)
