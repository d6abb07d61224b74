"""The checks of OpenRLHF's `train_ppo_ray.py`, and those of its weight sync and of DeepSpeed."""

from collections.abc import Iterator

from vrambench.config.values import count, whole
from vrambench.frameworks.flagged import filed
from vrambench.frameworks.openrlhf.config import BY_SPELLING, has_flag, spelt
from vrambench.frameworks.refusals import Fault, Rules, Setup, largest_divisor, nearest_multiple

RULES = Rules("openrlhf")

_GROUPED = ("rloo", "reinforce_baseline", "grpo", "dr_grpo")


def _is_on(case: Setup, name: str) -> bool:
    return case.is_on(spelt(name, case.release))


@RULES.add(
    fix="Spell the flags as this release does, or name the script's own with --framework-version.",
    prints=r"train_ppo_ray.py: error: unrecognized arguments",
)
def flag_of_another_release(case: Setup) -> Iterator[Fault]:
    for key, setting in filed(case.options) if case.whole else ():
        name = BY_SPELLING.get(setting.key)
        if name and (setting.key != key or not has_flag(name, case.release)):
            yield Fault("flags", f"{case.options.owner} has no --{setting.key}")


@RULES.add((0, 8), fix="Give {engines}.", prints="only support `--packing_samples` with vllm")
def no_engines(case: Setup) -> Iterator[Fault]:
    rollout = case.job.rollout
    if not (rollout.colocated or rollout.pool_gpus):
        yield Fault("rollout.pool_gpus", "it generates only with vLLM, and has no engines")


@RULES.add(
    fix="Make {engines} times {tensor_parallel} the number of the actor's GPUs.",
    prints="must be equal to vllm_num_engines",
)
def engines_beside_actor(case: Setup) -> Iterator[Fault]:
    job, key = case.job, spelt("vllm.num_engines", case.release)
    engines, wanted = case.options.value(key, whole, 0), job.gpus // job.rollout.tensor_parallel
    if job.rollout.colocated and job.trainer and engines not in (0, wanted):
        reason = f"{engines} engine(s) of {job.rollout.tensor_parallel} GPU(s) are not the actor's {job.gpus}"
        yield Fault(key, reason, settings={key: wanted})


@RULES.add(
    fix="Give models that share GPUs the same num_nodes and num_gpus_per_node.",
    prints="num_nodes and num_gpus_per_node must be the same when colocate",
)
def unequal_colocation(case: Setup) -> Iterator[Fault]:
    trainer, options = case.job.trainer, case.options
    if not (trainer and options.given):
        return
    beside = _is_on(case, "train.colocate_actor_ref") or _is_on(case, "train.colocate_all")
    pairs = [("actor", "ref")] if trainer.reference and beside else []
    pairs += [("critic", "reward")] if trainer.critic and _is_on(case, "train.colocate_critic_reward") else []
    for pair in pairs:
        for name in ("num_nodes", "num_gpus_per_node"):
            first, second = (spelt(f"{section}.{name}", case.release) for section in pair)
            if (size := options.value(first, count, 1)) != options.value(second, count, 1):
                yield Fault(second, f"{second} differs from {first}={size}", settings={second: size})


@RULES.add((0, 8), fix="Remove {sleep}.", prints="async rlhf is not supported with --vllm")
def sleep_while_asynchronous(case: Setup) -> Iterator[Fault]:
    if all(_is_on(case, name) for name in ("train.async_enable", "train.colocate_all", "vllm.enable_sleep")):
        key = spelt("vllm.enable_sleep", case.release)
        yield Fault(key, "engines that generate during training cannot sleep", settings={key: False})


@RULES.add(
    before=(0, 8, 11),
    fix="Use ZeRO stage 3, or offload Adam.",
    prints="only zero stage 3 is currently supported",
)
def sleep_below_stage_3(case: Setup) -> Iterator[Fault]:
    trainer = case.job.trainer
    if trainer and trainer.sleeps and trainer.strategy != "zero3" and not trainer.optimizer_offload:
        changes = {"trainer.strategy": "zero3", "trainer.shard_group_size": None}
        yield Fault("trainer.sleeps", "its DeepSpeed offloads states only in stage 3", changes)


@RULES.add(fix="Sample several responses for each prompt.", prints=r"requires n_samples_per_prompt > 1")
def group_of_one(case: Setup) -> Iterator[Fault]:
    job = case.job
    if job.trainer and job.trainer.algorithm in _GROUPED and job.rollout.samples == 1:
        yield Fault(
            "rollout.samples", "this estimator compares the responses to one prompt, and there is one"
        )


@RULES.add(
    fix="Make the training batch a multiple of the micro-batch times the data-parallel GPUs.",
    prints=r"check batch related parameters. train_batch_size is not equal",
)
def batch_among_gpus(case: Setup) -> Iterator[Fault]:
    """DeepSpeed checks the reference's and the reward model's too, even under dynamic batching."""
    job, trainer, options = case.job, case.job.trainer, case.options
    batch_key, micro_key = (spelt(f"train.{name}batch_size", case.release) for name in ("", "micro_"))
    if not trainer or (trainer.token_budget and not (trainer.reference or job.residents)):
        return
    batch = options.value(batch_key, count, (trainer.mini_batch_size or 1) * job.rollout.samples)
    micro_batch = options.value(micro_key, count, trainer.micro_batch)
    split = options.value(spelt("ds.tensor_parallel_size", case.release), count, 1)
    for gpus in (job.gpus, *(pool.gpus for pool in trainer.apart or ())):
        ranks = max(1, gpus // trainer.sequence_parallel // split)
        reason = f"{batch} sequences are no multiple of {micro_batch} on each of {ranks} data-parallel GPUs"
        if batch % ranks:
            settings = {batch_key: nearest_multiple(ranks * micro_batch, batch)}
            yield Fault(batch_key, reason, settings=settings, changes_training=True)
        elif batch % (ranks * micro_batch):
            yield Fault(batch_key, reason, settings={micro_key: largest_divisor(batch // ranks, micro_batch)})


@RULES.add(fix="Lower {logprob_batch}.", prints="the number of sample batches must be greater than or equal")
def too_few_micro_batches(case: Setup) -> Iterator[Fault]:
    job, trainer, key = case.job, case.job.trainer, spelt("rollout.micro_batch_size", case.release)
    if not trainer or case.release < (0, 7, 1):
        return
    sequences, ranks = trainer.batch_size * job.rollout.samples, max(1, job.gpus // trainer.sequence_parallel)
    size = case.options.value(key, count, trainer.logprob_micro_batch or 1)
    if sequences // size < ranks and not case.options.has(spelt("ds.tensor_parallel_size", case.release)):
        reason = f"{sequences} sequences make no micro-batch of {size} for each of {ranks} GPUs"
        yield Fault(key, reason, settings={key: sequences // ranks} if sequences >= ranks else {})


@RULES.add(
    fix="Train the whole model.",
    prints=r"""there is no module or parameter named 'base_model'
    keyerror: 'base_model.model.""",
)
def adapters_in_sync(case: Setup) -> Iterator[Fault]:
    """`broadcast_to_vllm` sends `named_parameters()` as they are."""
    job, path = case.job, "trainer.lora_rank"
    if job.at(path) and (job.rollout.colocated or job.rollout.pool_gpus):
        reason = "its weight sync sends PEFT's names without merging the adapters, and vLLM cannot load those"
        yield Fault(path, reason, {path: 0}, changes_training=True)


@RULES.add(fix="Train in bf16.", prints="mismatch dtype: src")
def dtype_in_sync(case: Setup) -> Iterator[Fault]:
    job = case.job
    if (
        job.trainer
        and job.trainer.compute_dtype != "bf16"
        and (job.rollout.colocated or job.rollout.pool_gpus)
    ):
        changes = dict.fromkeys(("trainer.compute_dtype", "trainer.master_dtype"), "bf16")
        reason = f"its engines are in bf16, and take no weights in {job.trainer.compute_dtype}"
        yield Fault("trainer.compute_dtype", reason, changes, changes_training=True)


@RULES.add(
    (0, 10),
    fix="With images, train without a critic, packing, ring attention and dynamic batches.",
    prints="vlm training does not support",
)
def images_with_packing(case: Setup) -> Iterator[Fault]:
    trainer = case.job.trainer
    if trainer and case.job.rollout.image_limit and (trainer.critic or trainer.remove_padding):
        yield Fault("rollout.image_limit", "images go with neither a critic nor packed sequences")
