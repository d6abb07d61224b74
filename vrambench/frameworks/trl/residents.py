"""TRL's reward models, and the GPUs of its vLLM server."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from vrambench.catalog.models import resolve_model
from vrambench.config.options import Options
from vrambench.config.values import count, dtype, flag, number
from vrambench.errors import VrambenchError
from vrambench.memory.levers import wider
from vrambench.memory.terms import MIB
from vrambench.spec import Job, ModelShape, Rollout, Trainer
from vrambench.spec.job import Resident

SERVER = "vllm_server."  # the arguments of `trl vllm-serve`, from the script or as overrides
SERVER_OPTIONS = frozenset(
    SERVER + name
    for name in (
        *("tensor_parallel_size", "data_parallel_size", "gpu_memory_utilization", "max_model_len"),
        *("enforce_eager", "model", "revision", "host", "port", "log_level", "trust_remote_code"),
        "enable_prefix_caching",
    )
)
_OUTSIDE_BUDGET_MIB = 9 << 10  # graphs, the sampler, a synced tensor and the margin
REWARD_KEY = re.compile(
    r"(?:.*\.)?reward(?:_funcs|[._]model(?:[._](?:name_or_path|name|path|id))?|\.(?:name_or_)?path"
    r"|\.model_(?:name|path|id)\w*)"
)


def reward_models(options: Options, key: str) -> list[ModelShape] | None:
    """The models that an option names; None if any cannot be looked up. Functions have no slash."""
    text = str(options.peek(key, lambda same: same, "unknown/"))
    names = [name for name in re.findall(r"[^\s,'\"\[\]()]+", text) if "/" in name or "funcs" not in key]
    try:
        return [resolve_model(name)[0] for name in names]
    except VrambenchError:
        return None


def with_residents(job: Job, options: Options, stored: Job | None) -> Job:
    """A stored job's reward models and server have no options in TRL's configuration, and carry over."""
    if job.trainer is None:
        return job
    rewards = tuple(_rewards(job.trainer, options))
    if stored and not rewards:
        rewards = tuple(replace(each, placement=_placement(job.trainer)) for each in stored.residents or ())
    job = replace(job, residents=rewards or None)
    if job.rollout.colocated:
        return job
    return replace(job, rollout=_server(job, options, stored.rollout if stored else None))


def _placement(trainer: Trainer) -> Literal["whole", "sharded"]:
    """Only ZeRO-3 shards them: Accelerate does not wrap a model that it prepares for evaluation."""
    return "sharded" if trainer.strategy == "zero3" else "whole"


def _rewards(trainer: Trainer, options: Options) -> Iterator[Resident]:
    """`grpo_trainer.py` loads each as it does the policy, and scores a GPU's whole batch in one pass."""
    for key in filter(options.has, filter(REWARD_KEY.fullmatch, options.given)):
        own = trainer.master_dtype
        if key == "reward_model":
            own = options.value("reward_dtype", dtype, own)
        elif key.startswith("line_"):  # the script loads it itself
            own = options.value(key.removesuffix("model") + "dtype", dtype, "fp32")
        for model in reward_models(options, key) or ():
            yield Resident("reward", model, placement=_placement(trainer), dtype=own, keeps_cache=True)


def _server(job: Job, options: Options, stored: Rollout | None) -> Rollout:
    """Over the defaults of `scripts/vllm_serve.py`."""
    rollout = replace(job.rollout, utilization=0.9, pool_gpus=1)
    if stored and stored.pool_gpus:
        rollout = replace(stored, samples=rollout.samples, temperature=rollout.temperature)
    elif not any(key.startswith(SERVER) for key in options.given):
        # Nothing says how it was started, so it is given the room that such a server needs.
        total, sizes = job.device.usable_mib, [1, *wider(replace(job, gpus=8, nodes=1), 1)]
        share = max(0.5, min(0.9, int(20 * (1 - _OUTSIDE_BUDGET_MIB / total)) / 20))
        roomy = (size for size in sizes if 2 * job.model.parameters / size / MIB < 0.75 * share * total)
        ways, context = next(roomy, sizes[-1]), job.lengths.max_prompt + job.lengths.max_response
        rollout = replace(
            rollout, utilization=share, tensor_parallel=ways, pool_gpus=ways, max_model_len=context
        )
        options.assumed["rollout.server"] = (
            f"vLLM's server is taken to have {ways} more GPU(s) of the same kind, gpu_memory_utilization "
            f"{share:g} and max_model_len {context:,}; give its own as {SERVER}tensor_parallel_size=N "
            "and so on."
        )
    copies = (rollout.pool_gpus or 1) // rollout.tensor_parallel
    for field, name, convert in (
        ("tensor_parallel", "tensor_parallel_size", count),
        ("utilization", "gpu_memory_utilization", number),
        ("max_model_len", "max_model_len", count),
        ("enforce_eager", "enforce_eager", flag),
    ):
        if options.has(SERVER + name):
            rollout = replace(rollout, **{field: options.get(SERVER + name, convert)})  # type: ignore[arg-type]
    copies = options.value(SERVER + "data_parallel_size", count, copies)
    return replace(rollout, pool_gpus=copies * rollout.tensor_parallel)
