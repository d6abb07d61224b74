"""verl's options for a rollout's experts and recurrent layers: reading them, and writing them back."""

from typing import Any

from vrambench.config.values import count, flag, word
from vrambench.frameworks.base import Written
from vrambench.frameworks.verl.config import VerlConfig
from vrambench.frameworks.verl.defaults import ACTOR
from vrambench.spec import Job, ModelShape

DATA, EXPERT, REPLAY = "data_parallel_size", "expert_parallel_size", "enable_rollout_routing_replay"
_PREFIX_CACHING = "enable_prefix_caching"
_TRAINER_REPLAY = (ACTOR + "router_replay.mode", ACTOR + "megatron.router_replay.mode")


def models_parallel_sizes(config: VerlConfig, engine: str) -> bool:
    """From 0.7 every vLLM is a server. Until 0.8 that gets its data ranks only with expert parallelism.

    With one data rank, SGLang holds as much of whole experts as of their slices.
    """
    if engine != "vllm":
        single = config.options.value(config.rollout + DATA, count, 1) == 1
        return engine == "sglang" and (single or config.release >= (0, 7))
    split = config.options.value(config.rollout + EXPERT, count, 1) > 1
    return config.release >= ((0, 7) if split else (0, 8))


def read_routing(config: VerlConfig, model: ModelShape, engine: str) -> dict[str, Any]:
    """Fields of `Rollout`. What cannot matter to this model keeps its default, and so the job's id."""
    options, values = config.options, dict[str, Any]()

    def take(name: str, key: str, convert: Any) -> None:
        if options.has(key):
            values[name] = options.take(f"rollout.{name}", key, convert)

    if models_parallel_sizes(config, engine):
        take("data_parallel", config.rollout + DATA, count)
        take("expert_parallel", config.rollout + EXPERT, lambda size: count(size) > 1)
    if model.recurrent_layers:
        take("prefix_caching", config.engine_key(_PREFIX_CACHING), flag)
    if model.experts:
        take("routing_replay", config.rollout + REPLAY, flag)
        # R2 records the routes in the trainer's own first pass, and replays them just the same.
        if any(options.value(key, word, "").upper() in ("R2", "R3") for key in _TRAINER_REPLAY):
            values["routing_replay"] = True
    return values


def write_routing(job: Job, config: VerlConfig, written: Written) -> None:
    """Add the options that are in use. Experts are split over all of an engine's GPUs, or not at all."""
    rollout, section = job.rollout, config.rollout
    ways = rollout.tensor_parallel * rollout.data_parallel if rollout.expert_parallel else 1
    for name, key, value, unused in (
        ("data_parallel", section + DATA, rollout.data_parallel, 1),
        ("expert_parallel", section + EXPERT, ways, 1),
        ("routing_replay", section + REPLAY, rollout.routing_replay, False),
        ("prefix_caching", config.engine_key(_PREFIX_CACHING), rollout.prefix_caching, True),
    ):
        if value != unused or config.options.has(key):
            written.setdefault(f"rollout.{name}", {})[key] = value
    if rollout.expert_parallel:
        for path in written.keys() & {"rollout.tensor_parallel", "rollout.data_parallel"}:
            written[path][section + EXPERT] = ways
