"""verl's checks of batch sizes: `utils/config.py`, `workers/config/`, and the workers' own."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from vrambench.config.values import count
from vrambench.frameworks.refusals import Fault, Rules, Setup, largest_divisor, nearest_multiple
from vrambench.frameworks.verl.config import CRITIC_UPDATE, LOGPROB, REFERENCE, UPDATE, BatchKeys
from vrambench.frameworks.verl.defaults import ENGINE_WORKERS

RULES = Rules("verl")

_CRITIC_MINI_BATCH = "critic.ppo_mini_batch_size"
_PER_GPU = "Give the micro-batch as *_micro_batch_size_per_gpu alone, and set *_micro_batch_size to null."


class _Pass(NamedTuple):
    stem: str  # of the job's fields
    name: str
    micro_batch: int
    budget: int | None
    replicas: int
    keys: BatchKeys | None
    mini_batch: int | None  # prompts; None for a pass that only goes forward


def has_engine_workers(case: Setup) -> bool:
    """0.7 has them beside the FSDP workers, on request."""
    asked = case.release >= (0, 7) and case.word("trainer.use_legacy_worker_impl") == "disable"
    return asked or case.release >= ENGINE_WORKERS


def _pads_batch(case: Setup) -> bool:
    """The V1 trainer fills the batch up to whole mini-batches (`v1/trainer_base.py`)."""
    return case.release >= (0, 9) and case.is_on("trainer.use_v1", True)


@lru_cache(maxsize=1)  # Nearly every rule asks, and a plan judges a thousand jobs.
def _passes(case: Setup) -> tuple[_Pass, ...]:
    return tuple(_each_pass(case))


def _each_pass(case: Setup) -> Iterator[_Pass]:
    job = case.job
    if (trainer := job.trainer) is None:
        return
    mini_batch, ways = trainer.mini_batch_size, trainer.sequence_parallel
    listed: list[tuple[str, str, int, BatchKeys | None, int | None]] = [
        ("trainer.", "the actor's update", ways, UPDATE, mini_batch),
        ("trainer.logprob_", "the old log-probabilities", ways, LOGPROB, None),
    ]
    if trainer.reference:
        listed.append(("trainer.reference_", "the reference", ways, REFERENCE, None))
    if critic := trainer.critic:
        ways, own = critic.sequence_parallel, case.options.value(_CRITIC_MINI_BATCH, count, mini_batch or 1)
        listed.append(("trainer.critic.", "the critic's update", ways, CRITIC_UPDATE, own))
        listed.append(("trainer.critic.forward_", "the critic's values", ways, None, None))
    for stem, name, ways, keys, prompts in listed:
        sizes = job.at(stem + "micro_batch") or 1, job.at(stem + "token_budget")
        yield _Pass(stem, name, *sizes, max(1, job.gpus // (ways * trainer.model_parallel)), keys, prompts)


def _checked(case: Setup) -> Iterator[tuple[_Pass, BatchKeys, str]]:
    """The passes whose two micro-batch options verl compares, each with the one that counts all GPUs."""
    for each in _passes(case) if case.options.given else ():
        keys = each.keys
        with_actor = keys in (LOGPROB, REFERENCE) and not case.is_on(UPDATE.dynamic)
        if keys and keys.overall and (with_actor or not case.is_on(keys.dynamic)):
            yield each, keys, keys.overall


def _per_gpu(case: Setup, each: _Pass, keys: BatchKeys, reason: str) -> Fault:
    """The size that the forecast takes, in the one spelling that every release accepts."""
    assert keys.overall
    settings = {keys.per_gpu: each.micro_batch} | (
        {keys.overall: None} if case.options.has(keys.overall) else {}
    )
    return Fault(each.stem + "micro_batch", reason, settings=settings)


def _mini_batch_key(case: Setup, each: _Pass) -> str:
    """The critic follows the actor unless it has its own."""
    own = each.keys is CRITIC_UPDATE and case.options.has(_CRITIC_MINI_BATCH)
    return _CRITIC_MINI_BATCH if own else "ppo_mini_batch_size"


def _resized(each: _Pass, case: Setup, prompts: int, reason: str) -> Fault:
    if _mini_batch_key(case, each) == _CRITIC_MINI_BATCH:
        return Fault(_CRITIC_MINI_BATCH, reason, {}, {_CRITIC_MINI_BATCH: prompts}, changes_training=True)
    path = "trainer.mini_batch_size"
    return Fault(path, reason, {path: prompts}, changes_training=True)


def _fitting_mini_batch(case: Setup, each: _Pass) -> int:
    """The nearest size that divides the batch and whose sequences divide among the GPUs."""
    batch, wanted = case.job.at("trainer.batch_size"), each.mini_batch or 1
    unit = each.replicas // math.gcd(each.replicas, case.job.rollout.samples)
    sizes = [size for size in range(unit, min(batch, 1 << 16) + 1, unit) if batch % size == 0]
    return min(sizes, key=lambda size: abs(math.log(size / wanted)), default=unit)


@RULES.add(
    (0, 2),
    fix="Set each pass's *_micro_batch_size_per_gpu, or actor_rollout_ref.actor.use_dynamic_bsz=True.",
    prints="please set at least one of '\\S*micro_batch_size",
)
def micro_batch_unset(case: Setup) -> Iterator[Fault]:
    for each, keys, overall in _checked(case):
        if case.whole and not case.options.has(keys.per_gpu) and not case.options.has(overall):
            yield _per_gpu(case, each, keys, f"{keys.per_gpu} is not set")


@RULES.add((0, 2), fix=_PER_GPU, prints="you have set both '\\S*micro_batch_size")
def micro_batch_twice(case: Setup) -> Iterator[Fault]:
    options = case.options
    for each, keys, overall in _checked(case):
        # From 0.5 the critic's size for one GPU defaults to its overall size (`critic/critic.yaml`).
        copied = keys is CRITIC_UPDATE and case.release >= (0, 5) and keys.per_gpu not in options.given
        if options.has(overall) and (copied or options.has(keys.per_gpu)):
            how = "defaults to" if copied else "is set beside"
            yield _per_gpu(case, each, keys, f"{keys.per_gpu} {how} {overall}, and only one may be set")


@RULES.add((0, 7), fix=_PER_GPU, prints="assert self.config.\\S*micro_batch_size_per_gpu is not none")
def legacy_micro_batch(case: Setup) -> Iterator[Fault]:
    for each, keys, overall in _checked(case) if has_engine_workers(case) else ():
        # With LoRA the actor computes the reference's log-probabilities, at its own size.
        idle = keys is CRITIC_UPDATE or (keys is REFERENCE and case.job.at("trainer.lora_rank"))
        if case.options.has(overall) and not idle:
            yield _per_gpu(case, each, keys, f"{case.options.owner} no longer reads {overall}")


@RULES.add(
    (0, 2),
    fix=_PER_GPU,
    prints=r"""must be divisible by ppo_micro_batch_size \(
    \) must be >= n_gpus
    ppo_micro_batch_size \* sp_size >= n_gpus
    ppo_mini_batch_size % config.\S*ppo_micro_batch_size == 0""",
)
def overall_micro_batch(case: Setup) -> Iterator[Fault]:
    for each, keys, overall in _checked(case):
        size = case.options.value(overall, count, 0)
        if size and size < each.replicas:
            yield _per_gpu(case, each, keys, f"{overall}={size} leaves some of the GPUs no sequence")
        elif size and (each.mini_batch or 0) % size:
            yield _per_gpu(case, each, keys, f"{overall}={size} does not divide ppo_mini_batch_size")


@RULES.add(
    (0, 2),
    fix="Make data.train_batch_size times rollout.n a multiple of the number of GPUs.",
    prints=r"""real_train_batch_size \(\d+\) must be divisible by
    only support equal chunk
    assert len\(seqlen_list\) % k_partitions == 0""",
)
def batch_among_gpus(case: Setup) -> Iterator[Fault]:
    job = case.job
    if (trainer := job.trainer) is None or (trainer.token_budget and _pads_batch(case)):
        return
    # Under dynamic batching only the split among the ranks is left, from 0.7 among the data-parallel ones.
    shared = trainer.sequence_parallel if trainer.token_budget and case.release >= (0, 7) else 1
    if trainer.megatron:
        shared = trainer.sequence_parallel * trainer.model_parallel
    ranks, samples = max(1, job.gpus // shared), job.rollout.samples
    if trainer.batch_size * samples % ranks:
        size = nearest_multiple(ranks // math.gcd(ranks, samples), trainer.batch_size)
        reason = f"the batch of {trainer.batch_size * samples:,} sequences does not divide among {ranks} GPUs"
        yield Fault("trainer.batch_size", reason, {"trainer.batch_size": size}, changes_training=True)


@RULES.add(
    (0, 3),
    fix="Make ppo_mini_batch_size a divisor of data.train_batch_size.",
    prints=r"""train_batch_size \(\d+\) must be >= \w+.ppo_mini_batch_size
    assert config.data.train_batch_size >= config""",
)
def mini_batch_above_batch(case: Setup) -> Iterator[Fault]:
    for each in _passes(case):
        batch = case.job.at("trainer.batch_size")
        if each.keys and (each.mini_batch or 0) > batch:
            reason = f"{_mini_batch_key(case, each)}={each.mini_batch} is above train_batch_size={batch}"
            if not case.is_on(each.keys.dynamic, case.job.at("trainer.token_budget") is not None):
                yield _resized(each, case, _fitting_mini_batch(case, each), reason)


@RULES.add(
    (0, 3),
    fix="Make ppo_mini_batch_size times rollout.n a multiple of the data-parallel GPUs.",
    prints=r"""got mini_batch_size=\d+ and self.engine.get_data_parallel_size
    should be larger than 0 after normalization""",
)
def mini_batch_among_gpus(case: Setup) -> Iterator[Fault]:
    for each in _passes(case):
        sequences = (each.mini_batch or 0) * case.job.rollout.samples
        # The FSDP workers round a GPU's share down, and stop only at none.
        if sequences and (
            sequences % each.replicas if has_engine_workers(case) else sequences < each.replicas
        ):
            reason = f"a mini-batch of {sequences:,} sequences does not divide among {each.replicas} GPUs"
            yield _resized(each, case, _fitting_mini_batch(case, each), f"in {each.name}, {reason}")


@RULES.add(
    (0, 7),
    fix="Make ppo_mini_batch_size a divisor of data.train_batch_size.",
    prints=r"batch_size\[0\] % mini_batch_size == 0",
)
def whole_mini_batches(case: Setup) -> Iterator[Fault]:
    for each in _passes(case) if has_engine_workers(case) and not _pads_batch(case) else ():
        batch = case.job.at("trainer.batch_size")
        if each.mini_batch and batch % each.mini_batch:
            reason = f"{_mini_batch_key(case, each)}={each.mini_batch} does not divide the batch of {batch}"
            yield _resized(each, case, _fitting_mini_batch(case, each), reason)


def _share(case: Setup, each: _Pass) -> int:
    """The sequences of one GPU that a pass's micro-batch has to divide; 0 where the last may be short."""
    samples, batch = case.job.rollout.samples, case.job.at("trainer.batch_size")
    if has_engine_workers(case):
        if _pads_batch(case):
            whole = math.lcm(*(other.mini_batch or 1 for other in _passes(case)))
            batch = -(-batch // whole) * whole
        return 0 if each.budget else (each.mini_batch or batch) * samples // each.replicas
    # From 0.4 a size that is set is checked under dynamic batching too; before, only the overall one.
    checked = case.release >= (0, 4) or (each.keys is UPDATE and case.options.has(UPDATE.overall or ""))
    return (each.mini_batch or 0) * samples // each.replicas if checked else 0


@RULES.add(
    (0, 2),
    fix="Make each *_micro_batch_size_per_gpu a divisor of the sequences that one GPU gets.",
    prints=r"""should be (?:divisible by|larger than) ppo_micro_batch_size_per_gpu
    data size must be divisible by force_group_size""",
)
def whole_micro_batches(case: Setup) -> Iterator[Fault]:
    for each in _passes(case):
        if each.micro_batch > 1 and (share := _share(case, each)) % each.micro_batch:
            path, size = each.stem + "micro_batch", each.micro_batch
            reason = f"in {each.name}, micro-batches of {size} do not divide a GPU's {share:,} sequences"
            yield Fault(path, reason, {path: largest_divisor(share, size)})


@RULES.add(
    (0, 2),
    fix="Raise the pass's *_max_token_len_per_gpu to the prompt cap plus the response cap, divided by the "
    "sequence parallel size.",
    prints="max_token_len must be greater than the sequence length",
)
def token_budget(case: Setup) -> Iterator[Fault]:
    job = case.job
    longest = job.lengths.max_prompt + job.lengths.max_response
    if has_engine_workers(case):  # They measure the sequences themselves, and not the padded batch.
        longest = min(longest, job.rollout.max_model_len or job.model.max_positions)
    for each in _passes(case):
        ways = job.at(
            "trainer.critic.sequence_parallel" if "critic" in each.stem else "trainer.sequence_parallel"
        )
        least = -(-longest // ways)
        if each.budget and each.budget < least:
            path = each.stem + "token_budget"
            reason = f"in {each.name}, a budget of {each.budget:,} tokens holds no sequence of {longest:,}"
            yield Fault(path, reason, {path: least})


@RULES.add(
    (0, 7),
    fix="Give actor_rollout_ref.rollout.log_prob_use_dynamic_bsz the value of the actor's use_dynamic_bsz.",
    prints="use_dynamic_bsz == self.config.rollout.log_prob_use_dynamic_bsz",
)
def dynamic_batching_differs(case: Setup) -> Iterator[Fault]:
    trainer, path = case.job.trainer, "trainer.logprob_token_budget"
    if trainer and has_engine_workers(case) and bool(trainer.token_budget) != bool(case.job.at(path)):
        changes = {path: trainer.token_budget, "trainer.logprob_micro_batch": trainer.logprob_micro_batch}
        yield Fault(path, "use_dynamic_bsz and log_prob_use_dynamic_bsz differ", changes)
