"""The trainer of a verl job: the actor, its reference policy and its critic."""

from typing import Any, Literal

from vrambench.config.options import Options
from vrambench.config.values import count, dtype, flag, number, optional, whole, word
from vrambench.frameworks.fields import lora_targets, model_at
from vrambench.frameworks.unsupported import EAGER
from vrambench.frameworks.verl.config import (
    CRITIC_UPDATE,
    LOGPROB,
    REFERENCE,
    ULYSSES,
    UPDATE,
    BatchKeys,
    VerlConfig,
)
from vrambench.frameworks.verl.defaults import ACTOR, ATTENTION, ENGINE_WORKERS, FSDP, MODEL, REF
from vrambench.spec import Critic, ModelShape, Trainer
from vrambench.spec.job import Optimizer

# The trainer's fields that are one option each, and how to read them.
PLAIN: dict[str, tuple[str, Any]] = {
    "batch_size": ("data.train_batch_size", count),
    "mini_batch_size": (ACTOR + "ppo_mini_batch_size", count),
    "reference_param_offload": (REF + "fsdp_config.param_offload", flag),
    "lora_rank": (MODEL + "lora_rank", lambda value: optional(whole)(value) or 0),
    "lora_merge": (MODEL + "lora.merge", flag),
    "reshard_after_forward": (FSDP + "reshard_after_forward", flag),
    "master_dtype": (FSDP + "model_dtype", lambda value: optional(dtype)(value) or "fp32"),
    "compute_dtype": (FSDP + "mixed_precision.param_dtype", dtype),
    "param_offload": (FSDP + "param_offload", flag),
    "optimizer_offload": (FSDP + "optimizer_offload", flag),
    "cpu_offload": (FSDP + "offload_policy", flag),
    "activation_offload": (MODEL + "enable_activation_offload", flag),
    "gradient_checkpointing": (MODEL + "enable_gradient_checkpointing", flag),
    "remove_padding": (MODEL + "use_remove_padding", flag),
    "fused_head": (MODEL + "use_fused_kernels", flag),
}
SUM_PI_SQUARED = ACTOR + "calculate_sum_pi_squared"
EPOCHS = ACTOR + "ppo_epochs"
NO_SYNC = FSDP + "use_no_sync_for_gradient_accumulation"
ENTROPY = {
    "chunked_entropy": "entropy_from_logits_with_chunking",
    "entropy_checkpointing": "entropy_checkpointing",
}


def critic_plain(config: VerlConfig) -> dict[str, tuple[str, Any]]:
    """As `PLAIN`, for the critic."""
    return {
        "lora_rank": ("critic.model.lora_rank", PLAIN["lora_rank"][1]),
        "param_offload": (config.critic_fsdp_key("param_offload"), flag),
        "optimizer_offload": (config.critic_fsdp_key("optimizer_offload"), flag),
        "cpu_offload": (config.critic_fsdp_key("offload_policy"), flag),
        "gradient_checkpointing": ("critic.model.enable_gradient_checkpointing", flag),
    }


def read_trainer(config: VerlConfig, model: ModelShape, gpus: int) -> Trainer:
    """The trainer that the options describe."""
    options = config.options
    strategy = _strategy(options)
    values = {name: options.take(f"trainer.{name}", *how) for name, how in PLAIN.items()}
    for name, option in ENTROPY.items():
        values[name] = options.take(f"trainer.{name}", config.entropy_key(option), flag)
        if not values[name] and options.peek(ACTOR + option, flag, False):
            _no_effect(options, f"trainer.{name}", ACTOR + option, FSDP + option)
    if values["cpu_offload"] and strategy != "fsdp2":
        values["cpu_offload"] = False
        options.assumed["trainer.cpu_offload"] = f"{FSDP}offload_policy has no effect without strategy=fsdp2."
    estimator = options.take("trainer.algorithm", "algorithm.adv_estimator", word)
    ways = _sequence_parallel(config)
    group = options.take("trainer.shard_group_size", FSDP + "fsdp_size", optional(whole))
    return Trainer(
        algorithm="ppo" if estimator == "gae" else estimator,
        lora_targets=lora_targets(options, MODEL + "target_modules", model) if values["lora_rank"] else None,
        strategy=strategy,
        shard_group_size=group if group and group > 0 else None,
        sequence_parallel=ways,
        optimizer=_optimizer(options, "trainer.optimizer", ACTOR),
        entropy_in_update=options.take("trainer.entropy_in_update", ACTOR + "entropy_coeff", number) != 0
        or options.get(ACTOR + "calculate_entropy", flag),
        critic=_critic(config, model, gpus, strategy) if _has_critic(options, estimator) else None,
        sum_pi_squared=strategy.startswith("fsdp")
        and options.has(SUM_PI_SQUARED)
        and options.get(SUM_PI_SQUARED, flag),
        epochs=epochs if (epochs := options.value(EPOCHS, count, 1)) > 1 else None,
        flash_attention=_flash_attention(options),
        deferred_sync=not config.megatron and options.has(NO_SYNC) and options.get(NO_SYNC, flag),
        **read_passes(config, max(1, gpus // ways)),
        **values,
    )


def _no_effect(options: Options, path: str, key: str, instead: str) -> None:
    options.assumed[path] = f"{key} has no effect in {options.owner}, which reads {instead}."


def _flash_attention(options: Options) -> bool:
    """No option says whether flash-attn is installed; who asks for other attention usually lacks it."""
    key = MODEL + ATTENTION
    name = options.take("trainer.flash_attention", key, optional(word)) or "flash"
    for own in (key, "critic.model." + ATTENTION):
        if options.peek(own, word, "") == "eager":
            options.leave_out(own, EAGER.what)
    if not name.startswith("flash"):
        options.assumed["trainer.flash_attention"] = (
            f"With {name:.40} attention, flash-attn is taken not to be installed, so the logits are copied."
        )
    return name.startswith("flash") and options.environment.get("VERL_DISABLE_FLASH_ATTN_CE") != "1"


def _strategy(options: Options) -> Literal["fsdp", "fsdp2"]:
    strategy = options.take("trainer.strategy", ACTOR + "strategy", word)
    engines = {ACTOR + "strategy": strategy, "model_engine": options.get("model_engine", optional(word))}
    for key, engine in engines.items():
        if engine not in (None, "dp", "fsdp", "fsdp2", "megatron"):
            raise options.error(
                key, f"trains with {engine:.40}; only verl's fsdp, fsdp2 and megatron are modelled."
            )
    return "fsdp2" if strategy == "fsdp2" else "fsdp"


def _sequence_parallel(config: VerlConfig) -> int:
    """The actor's own size wins where it is above 1 (`workers/config/actor.py`)."""
    options, path = config.options, "trainer.sequence_parallel"
    ways = options.take(path, ACTOR + ULYSSES, count)
    if ways > 1 or options.get(FSDP + ULYSSES, count) == 1:
        return ways
    if config.release >= ENGINE_WORKERS:
        return options.take(path, FSDP + ULYSSES, count)
    _no_effect(options, path, FSDP + ULYSSES, ACTOR + ULYSSES)
    return 1


def _optimizer(options: Options, path: str, section: str) -> Optimizer:
    name = options.take(path, section + "optim.optimizer", word)
    if name not in ("adamw", "adam", "adamw8bit", "adam8bit"):
        note = (
            options.note_saving if name in ("sgd", "adafactor", "adagrad", "rmsprop") else options.leave_out
        )
        note(section + "optim.optimizer", "its state is counted as AdamW's.")
    return "adamw_8bit" if name.endswith("8bit") and "adam" in name else "adamw"


def read_passes(config: VerlConfig, replicas: int) -> dict[str, Any]:
    options = config.options
    update = read_batching(config, UPDATE, "trainer.", replicas, None)
    logprob = read_batching(config, LOGPROB, "trainer.logprob_", replicas, update)
    # Before 0.4 the reference policy was always built.
    always = config.release < (0, 4) and not options.has("algorithm.use_kl_in_reward")
    needed = (
        always
        or options.get("algorithm.use_kl_in_reward", flag)
        or options.take("trainer.reference", ACTOR + "use_kl_loss", flag)
    )
    before = update if logprob == (None, None) else logprob
    reference = read_batching(config, REFERENCE, "trainer.reference_", replicas, before) if needed else None
    return {
        "micro_batch": update[0] or 1,
        "token_budget": update[1],
        "logprob_micro_batch": logprob[0],
        "logprob_token_budget": logprob[1],
        "reference": needed,
        "reference_micro_batch": reference and reference[0],
        "reference_token_budget": reference and reference[1],
    }


def _has_critic(options: Options, estimator: str) -> bool:
    enabled = options.get("critic.enable", optional(flag))
    if enabled is None and "trainer.algorithm" in options.assumed:
        options.assumed["trainer.algorithm"] += " That is PPO, which trains a critic beside the actor."
    return estimator == "gae" if enabled is None else enabled


def _critic(config: VerlConfig, actor: ModelShape, gpus: int, strategy: str) -> Critic:
    options, path = config.options, "trainer.critic."
    ways = options.take(path + "sequence_parallel", config.critic_ulysses_key, count)
    if ways == 1 and options.peek("critic." + ULYSSES, count, 1) > 1:
        _no_effect(options, path + "sequence_parallel", "critic." + ULYSSES, config.critic_ulysses_key)
    replicas = max(1, gpus // ways)
    update_keys, forward_keys = config.critic_batch_keys
    micro_batch, budget = read_batching(config, update_keys, path, replicas, None)
    forward = read_batching(config, forward_keys, path + "forward_", replicas, (micro_batch, budget))
    if forward_keys.budget == update_keys.budget and forward[0] is None:
        forward = (None, None)
    if update_keys != CRITIC_UPDATE and budget is not None:
        options.assumed[path + "token_budget"] = (
            f"The critic takes {budget:,} tokens at a time ({update_keys.budget}): "
            f"{options.owner} batches it dynamically, whatever its micro-batch."
        )
        if size_key(options, CRITIC_UPDATE) == CRITIC_UPDATE.per_gpu:
            micro_batch = options.peek(CRITIC_UPDATE.per_gpu, count, 1)
    values = {name: options.take(path + name, *how) for name, how in critic_plain(config).items()}
    values["cpu_offload"] &= options.peek("critic.strategy", word, "fsdp") == strategy == "fsdp2"
    return Critic(
        model=_critic_model(config, actor),
        micro_batch=micro_batch or 1,
        token_budget=budget,
        forward_micro_batch=forward[0],
        forward_token_budget=forward[1],
        sequence_parallel=ways,
        optimizer=_optimizer(options, path + "optimizer", "critic."),
        **values,
    )


def _critic_model(config: VerlConfig, actor: ModelShape) -> ModelShape | None:
    options, key = config.options, "critic.model.path"
    if not options.has(key):
        options.assumed["trainer.critic.model"] = (
            f"{key} is not set; the critic is taken as the actor's size."
        )
        return None
    own, actors = options.given[key], options.given.get(MODEL + "path")
    if own.value == f"${{{MODEL}path}}" or (actors and str(own.value) == str(actors.value)):
        if own.unknown:
            options.assumed["trainer.critic.model"] = "The critic's path is taken to be the actor's."
        return None
    model, notes = model_at(options, key)
    if notes:
        options.assumed["trainer.critic.model"] = "The critic: " + " ".join(notes)
    return None if model == actor else model


def size_key(options: Options, keys: BatchKeys) -> str | None:
    """The micro-batch option that the user gave last, if any."""
    return options.latest(keys.per_gpu, keys.overall or keys.per_gpu)


def read_batching(
    config: VerlConfig,
    keys: BatchKeys,
    stem: str,
    replicas: int,
    inherited: tuple[int | None, int | None] | None,
) -> tuple[int | None, int | None]:
    """A pass's sequences per GPU and its token budget, for the fields `{stem}micro_batch` and so on.

    Both are None where the options say nothing but to do as the pass of `inherited` does.
    """
    options = config.options
    micro_batch = _micro_batch(config, keys, stem + "micro_batch", replicas)
    budget = None
    options.spelling[stem + "token_budget"] = keys.budget
    if options.get(keys.dynamic, flag):
        budget = options.take(stem + "token_budget", keys.budget, count)
        options.spelling[stem + "token_budget"] = keys.budget
    if micro_batch is not None:
        return micro_batch, budget
    if inherited and budget is not None and budget == inherited[1] and keys.budget not in options.given:
        return None, None
    if budget is None and not (inherited and options.origin(keys.per_gpu) != keys.per_gpu):
        taken = "the size of the pass before it" if inherited and inherited[1] is None else "1"
        options.assumed[stem + "micro_batch"] = (
            f"{keys.per_gpu} is not set, and verl does not start without it; {taken} is assumed."
        )
    return (1 if budget is None and inherited and inherited[1] is not None else None), budget


def _micro_batch(config: VerlConfig, keys: BatchKeys, path: str, replicas: int) -> int | None:
    options = config.options
    key = size_key(options, keys)
    options.spelling[path] = key or keys.per_gpu
    size = options.get(key, optional(count)) if key else None
    if size is None or options.get(keys.dynamic, flag):
        return size if size is None or key == keys.per_gpu else max(1, size // replicas)
    if keys.overall and options.has(keys.overall) and options.has(keys.per_gpu):
        other = keys.overall if key == keys.per_gpu else keys.per_gpu
        options.assumed[path] = f"{key} is taken, and not {other}."
    elif key == keys.overall:
        options.assumed[path] = f"{key}={size} counts all GPUs: {max(1, size // replicas)} on each."
    return size if key == keys.per_gpu else max(1, size // replicas)
