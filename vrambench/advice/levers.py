"""The settings that a plan may change, the values that it tries, and what each change costs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vrambench.memory.tokens import longest_sequence
from vrambench.spec import Critic, Job, Trainer

Changes = dict[str, Any]  # by dotted path, as for `Job.changed`

_UTILIZATIONS = tuple(step / 20 for step in range(1, 19))
_LORA_RANK = 32
_SMALL_BUCKET_MIB = 512
_FEWEST_SEQUENCES = 32
_SHORTEST_RESPONSE = 256


@dataclass(frozen=True, slots=True)
class Lever:
    """One thing to change. Its steps go from the mildest to the strongest."""

    name: str
    steps: tuple[Changes, ...]
    effort: float  # of one step: an order among changes, and no measure of speed
    effect: str
    changes_training: bool = False

    def cost(self, step: int) -> float:
        """Any change costs one, so that fewer changes come first."""
        return 1 + self.effort * (step + 1)


def _ladder(name: str, path: str, values: Sequence[Any], effort: float, effect: str) -> Lever:
    return Lever(name, tuple({path: value} for value in values), effort, effect)


def _switch(name: str, wanted: object, changes: Changes, effort: float, effect: str) -> Lever:
    return Lever(name, (changes,) if wanted else (), effort, effect)


def saving_levers(job: Job) -> list[Lever]:
    """The changes that may lower a job's peak. Where two set the same field, the later one wins."""
    levers = list(_engine_levers(job)) if job.rollout.engine == "vllm" and job.rollout.colocated else []
    if job.trainer:
        levers += [*_batch_levers(job, job.trainer), *_trainer_levers(job, job.trainer)]
        levers += _training_levers(job, job.trainer)
    return [lever for lever in levers if lever.steps]


def spending_levers(job: Job) -> list[Lever]:
    """The changes that turn spare memory into speed."""
    levers = []
    if trainer := job.trainer:
        effect = "fewer, larger micro-batches; usually faster"
        if trainer.token_budget:
            whole = _sequences(job, trainer, trainer) * longest_sequence(job.lengths)
            budgets = [trainer.token_budget * k // 2 for k in (3, 4, 6, 8, 12, 16)]
            larger = [budget for budget in budgets if budget <= whole]
            levers.append(_ladder("token budget", "trainer.token_budget", larger, 0, effect))
        else:
            larger = [
                size for size in _divisors(_sequences(job, trainer, trainer)) if size > trainer.micro_batch
            ]
            levers.append(_ladder("micro-batch", "trainer.micro_batch", larger, 0, effect))
    if job.rollout.engine == "vllm" and job.rollout.colocated and job.rollout.kv_cache_bytes is None:
        levers.append(_more_reservation(job))
    return [lever for lever in levers if lever.steps]


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, min(number, 1024) + 1) if number % size == 0]


def _halvings(value: int, least: int) -> list[int]:
    return [value >> shift for shift in range(1, value.bit_length()) if value >> shift >= least]


def _sequences(job: Job, trainer: Trainer, part: Trainer | Critic) -> int:
    """A GPU's share of a mini-batch, which its micro-batch must divide."""
    prompts = min(trainer.mini_batch_size or trainer.batch_size, trainer.batch_size)
    return max(1, prompts * job.rollout.samples * part.sequence_parallel // job.gpus)


def _wider(job: Job, current: int) -> list[int]:
    """The larger numbers of a node's GPUs among which the attention heads can be split."""
    heads, kv_heads = job.model.heads, job.model.kv_heads
    return [
        ways
        for ways in _divisors(job.gpus // job.nodes)
        if ways > current and heads % ways == 0 and (kv_heads % ways == 0 or ways % kv_heads == 0)
    ]


def _more_reservation(job: Job) -> Lever:
    higher = [value for value in _UTILIZATIONS if value > job.rollout.utilization + 0.001]
    return _ladder(
        "more reservation", "rollout.utilization", higher, 0.1, "a larger KV cache; generation may be faster"
    )


def _engine_levers(job: Job) -> Iterator[Lever]:
    rollout, model = job.rollout, job.model
    longest = longest_sequence(job.lengths)
    yield _switch(
        "context length",
        (rollout.max_model_len or model.max_positions) > longest,
        {"rollout.max_model_len": longest},
        0,
        "no cost while no sequence exceeds the length caps",
    )
    if rollout.kv_cache_bytes is None:
        lower = [value for value in reversed(_UTILIZATIONS) if value < rollout.utilization - 0.001]
        yield _ladder(
            "less reservation",
            "rollout.utilization",
            lower,
            0.3,
            "a smaller KV cache; generation may be slower",
        )
        yield _more_reservation(job)
    fewer = _halvings(rollout.max_num_seqs, _FEWEST_SEQUENCES)
    yield _ladder(
        "sequences at once",
        "rollout.max_num_seqs",
        fewer,
        2,
        "fewer sequences at once; generation may be slower",
    )
    ways = _wider(job, rollout.tensor_parallel)
    yield _ladder(
        "tensor parallelism",
        "rollout.tensor_parallel",
        ways,
        2.5,
        "fewer engines, and more traffic in generation",
    )
    yield _switch(
        "eager",
        not rollout.enforce_eager,
        {"rollout.enforce_eager": True},
        4,
        "no CUDA graphs; generation is slower",
    )
    if not (trainer := job.trainer):
        return
    yield _switch(
        "sleep", not rollout.sleep, {"rollout.sleep": True}, 1, "vLLM sleeps and wakes at every step"
    )
    if job.framework == "verl":
        yield _switch(
            "layered summon",
            not rollout.layered_summon or rollout.load_format.startswith("dummy"),
            {"rollout.layered_summon": True, "rollout.load_format": "safetensors"},
            0.5,
            "vLLM loads the base model from disk, and only the adapters are synced",
        )
        smaller = rollout.bucket_mib > _SMALL_BUCKET_MIB and not trainer.lora_rank
        yield _switch(
            "bucket",
            smaller,
            {"rollout.bucket_mib": _SMALL_BUCKET_MIB},
            1.5,
            "the weight sync makes more transfers",
        )


def _batch_lever(
    job: Job,
    name: str,
    prefix: str,
    size: tuple[int | None, int | None],
    part: Trainer | Critic,
    effort: float,
) -> Lever:
    """A pass's token budget if it has one, else its micro-batch. Gradients are accumulated either way."""
    micro_batch, budget = size
    effect = "more, smaller micro-batches; usually slower"
    if budget:
        least = -(-longest_sequence(job.lengths) // part.sequence_parallel)
        smaller = [*_halvings(budget, least + 1), *([least] if least < budget else [])]
        return _ladder(f"{name} token budget", f"{prefix}token_budget", smaller, effort, effect)
    assert job.trainer is not None
    sizes, ceiling = [], micro_batch or 0
    for divisor in reversed(_divisors(_sequences(job, job.trainer, part))):
        if divisor <= 0.8 * ceiling:
            sizes.append(ceiling := divisor)
    return _ladder(f"{name} micro-batch", f"{prefix}micro_batch", sizes, effort, effect)


def _batch_levers(job: Job, trainer: Trainer) -> Iterator[Lever]:
    yield _batch_lever(job, "update", "trainer.", (trainer.micro_batch, trainer.token_budget), trainer, 0.6)
    old = trainer.logprob_micro_batch, trainer.logprob_token_budget
    yield _batch_lever(job, "log-probability", "trainer.logprob_", old, trainer, 0.3)
    if trainer.reference:
        size = trainer.reference_micro_batch, trainer.reference_token_budget
        yield _batch_lever(job, "reference", "trainer.reference_", size, trainer, 0.3)
    if critic := trainer.critic:
        yield _batch_lever(
            job, "critic", "trainer.critic.", (critic.micro_batch, critic.token_budget), critic, 0.6
        )
        size = critic.forward_micro_batch, critic.forward_token_budget
        yield _batch_lever(job, "value", "trainer.critic.forward_", size, critic, 0.3)


def _trainer_levers(job: Job, trainer: Trainer) -> Iterator[Lever]:
    moved = "moved to the host and back at every step; slower, and needs host RAM"
    parts: list[tuple[str, str, Trainer | Critic]] = [("", "trainer.", trainer)]
    if trainer.critic:
        parts.append(("critic ", "trainer.critic.", trainer.critic))
    effort: float
    for owner, prefix, part in parts:
        for name, field, effort, effect in (
            ("parameter offload", "param_offload", 2, f"{owner}weights are {moved}"),
            ("optimizer offload", "optimizer_offload", 2, f"{owner}optimizer state is {moved}"),
            ("checkpointing", "gradient_checkpointing", 2, f"{owner}activations are recomputed; slower"),
        ):
            yield _switch(owner + name, not getattr(part, field), {prefix + field: True}, effort, effect)
    for name, field, effort, effect in (
        ("padding removal", "remove_padding", 0.2, "padding is skipped; needs flash-attn"),
        ("fused head", "fused_head", 2, "logits are computed in chunks, and again in the backward pass"),
        ("chunked entropy", "chunked_entropy", 2.5, "entropy is computed in chunks"),
        (
            "activation offload",
            "activation_offload",
            5,
            "saved activations go to the host; slower, and needs host RAM",
        ),
    ):
        yield _switch(name, not getattr(trainer, field), {f"trainer.{field}": True}, effort, effect)
    yield _switch(
        "sharding",
        trainer.strategy in ("ddp", "zero1", "zero2") and job.gpus > 1,
        {"trainer.strategy": "fsdp2" if trainer.strategy == "ddp" else "zero3"},
        2,
        "weights are sharded over the GPUs; more traffic between them",
    )
    replicated = (trainer.shard_group_size or job.gpus) < job.gpus
    yield _switch(
        "whole shard group", replicated, {"trainer.shard_group_size": None}, 2, "more traffic between GPUs"
    )
    ways = _wider(job, trainer.sequence_parallel) if trainer.remove_padding else []
    yield _ladder(
        "sequence parallelism",
        "trainer.sequence_parallel",
        ways,
        3,
        "sequences are split; more traffic between GPUs",
    )
    yield _switch(
        "FSDP2",
        trainer.strategy == "fsdp",
        {"trainer.strategy": "fsdp2"},
        3,
        "FSDP2 cannot resume a checkpoint of FSDP1",
    )
    for owner, prefix, part in parts:
        yield _switch(
            f"{owner}offload policy",
            trainer.strategy in ("fsdp", "fsdp2") and not part.cpu_offload,
            {"trainer.strategy": "fsdp2", f"{prefix}cpu_offload": True},
            12,
            f"FSDP2 keeps {owner}weights and optimizer on the host; much slower, and needs host RAM",
        )


def _training_levers(job: Job, trainer: Trainer) -> Iterator[Lever]:
    def lever(name: str, steps: list[Changes], effort: float, effect: str) -> Lever:
        return Lever(name, tuple(steps), effort, effect, changes_training=True)

    lora = [] if trainer.lora_rank else [{"trainer.lora_rank": _LORA_RANK}]
    yield lever("LoRA", lora, 3, "only adapters are trained, and they want a higher learning rate")
    half = [{"trainer.master_dtype": "bf16"}] if trainer.master_dtype == "fp32" else []
    yield lever(
        "bf16 weights",
        half,
        2 if trainer.lora_rank else 8,
        "weights are stored in bf16, which rounds small updates away",
    )
    eight_bit = (
        [{"trainer.optimizer": "adamw_8bit"}]
        if trainer.optimizer == "adamw" and not trainer.lora_rank
        else []
    )
    yield lever("8-bit Adam", eight_bit, 4, "the optimizer's state is quantised; needs bitsandbytes")
    shorter = (
        [] if job.lengths.forced_response else _halvings(job.lengths.max_response, _SHORTEST_RESPONSE)[:3]
    )
    yield lever(
        "shorter responses", [{"lengths.max_response": n} for n in shorter], 5, "long responses are cut off"
    )
