"""The checks of slime's `utils/arguments.py`, and those of Megatron's `training/arguments.py`."""

from collections.abc import Iterator

from vrambench.config.values import count
from vrambench.frameworks import megatron
from vrambench.frameworks.refusals import Fault, Setup, largest_divisor, nearest_multiple
from vrambench.frameworks.slime.reader import has_engines

RULES = megatron.rules_for("slime")


@RULES.add(
    fix="Give --rollout-num-gpus, or --colocate.",
    prints=r"unsupported operand type\(s\) for \+: 'int' and 'nonetype'",
)
def rollout_without_gpus(case: Setup) -> Iterator[Fault]:
    rollout = case.job.rollout
    if case.options.given and has_engines(case.options) and not (rollout.colocated or rollout.pool_gpus):
        yield Fault("rollout.pool_gpus", "its engines have no GPUs")


@RULES.add(
    fix="Start train.py, or give the engines GPUs of their own.",
    prints="colocation is not supported for async training",
)
def colocated_while_asynchronous(case: Setup) -> Iterator[Fault]:
    if case.job.rollout.overlapped and case.job.rollout.colocated and case.job.trainer:
        yield Fault("rollout.colocated", "train_async.py takes no --colocate")


@RULES.add(
    fix="Give --global-batch-size or --num-steps-per-rollout, or make them agree.",
    prints=r"global_batch_size \d+ is not equal to rollout_batch_size",
)
def steps_against_batch(case: Setup) -> Iterator[Fault]:
    job, key = case.job, "global-batch-size"
    if job.trainer and (steps := case.options.value("num-steps-per-rollout", count, 0)):
        wanted = job.trainer.batch_size * job.rollout.samples // steps
        if (batch := case.options.value(key, count, wanted)) != wanted:
            reason = f"{steps} step(s) for each rollout have {wanted} sequences each, and not {batch}"
            yield Fault(key, reason, settings={key: wanted} if wanted else {}, changes_training=True)


@RULES.add(
    fix="Make --global-batch-size a multiple of the micro-batch times the data-parallel size.",
    prints=r"global batch size \(\d+\) is not divisible by micro batch size",
)
def global_batch_among_ranks(case: Setup) -> Iterator[Fault]:
    job, trainer, key = case.job, case.job.trainer, "global-batch-size"
    if not trainer or not (case.options.has(key) or not case.options.given):
        return
    batch = case.options.value(key, count, (trainer.mini_batch_size or 1) * job.rollout.samples)
    ranks = max(1, job.gpus // trainer.model_parallel // trainer.sequence_parallel)
    reason = (
        f"{batch} sequences are no multiple of {trainer.micro_batch} on each of {ranks} data-parallel ranks"
    )
    if batch % ranks:
        settings = {key: nearest_multiple(ranks * trainer.micro_batch, batch)}
        yield Fault(key, reason, settings=settings, changes_training=True)
    elif batch % (ranks * trainer.micro_batch):
        yield Fault(
            key, reason, {"trainer.micro_batch": largest_divisor(batch // ranks, trainer.micro_batch)}
        )


@RULES.add(
    fix="Leave out --decoder-first-pipeline-num-layers and --decoder-last-pipeline-num-layers.",
    prints="decoder_last_pipeline_num_layers should be none when",
)
def ends_without_pipeline(case: Setup) -> Iterator[Fault]:
    dims, path = case.job.at("trainer.megatron"), "trainer.megatron."
    if dims and dims.pipeline == 1 and (dims.first_layers or dims.last_layers):
        changes = dict.fromkeys((path + "first_layers", path + "last_layers"))
        yield Fault(path + "last_layers", "the end stages have sizes, and there is no pipeline", changes)


@RULES.add(
    fix="Add --use-precision-aware-optimizer.",
    prints="the optimizer cpu offload must be used in conjunction with",
)
def host_optimizer_alone(case: Setup) -> Iterator[Fault]:
    dims, path = case.job.at("trainer.megatron"), "trainer.megatron.precision_aware"
    if dims and dims.cpu_optimizer_share and not dims.precision_aware:
        yield Fault(path, "Megatron's optimizer on the host needs the precision-aware one", {path: True})


@RULES.add(
    fix="Beside --recompute-granularity full, give --recompute-method uniform and --recompute-num-layers 1.",
    prints="when using recompute_granularity: full",
)
def incomplete_recomputation(case: Setup) -> Iterator[Fault]:
    needed = {"recompute-method": "uniform", "recompute-num-layers": 1}
    unset = {key: value for key, value in needed.items() if not case.options.has(key)}
    if unset and case.word("recompute-granularity") == "full":
        yield Fault("recompute-method", f"--{next(iter(unset))} is not given", settings=unset)


@RULES.add(fix="Add --sglang-enable-dp-attention.", prints="assert args.sglang_enable_dp_attention")
def data_ranks_without_attention(case: Setup) -> Iterator[Fault]:
    key = "sglang-enable-dp-attention"
    if case.options.given and case.job.rollout.data_parallel > 1 and not case.is_on(key):
        yield Fault(key, "SGLang's data ranks are only for its data-parallel attention", settings={key: True})


@RULES.add(
    fix="Remove expandable_segments:True from PYTORCH_CUDA_ALLOC_CONF.",
    prints="torchmemorysaver is disabled for the current process because expandable_segments",
)
def saver_segments(case: Setup) -> Iterator[Fault]:
    job, name = case.job, "PYTORCH_CUDA_ALLOC_CONF"
    saves = job.rollout.sleep or job.at("trainer.sleeps")
    if saves and "expandable_segments:True" in case.options.environment.get(name, ""):
        yield Fault(name, "its memory saver does not take expandable segments")
