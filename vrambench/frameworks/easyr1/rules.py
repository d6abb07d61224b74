"""The checks in EasyR1's `ray_trainer.py`, `fsdp_workers.py` and `vllm_rollout_spmd.py`."""

from collections.abc import Iterator
from math import gcd

from vrambench.catalog.versions import release_of
from vrambench.frameworks.easyr1.config import ADDED, REMOVED
from vrambench.frameworks.refusals import Fault, Rules, Setup, largest_divisor, nearest_multiple
from vrambench.spec import Job, Trainer

RULES = Rules("easyr1")


def _share(job: Job, trainer: Trainer) -> int:
    """One GPU's sequences in a mini-batch."""
    prompts = trainer.mini_batch_size or trainer.batch_size
    return prompts * job.rollout.samples * trainer.sequence_parallel // job.gpus


@RULES.add(
    fix="Remove the option, or name the release that has it with --framework-version.",
    prints=r"configkeyerror: key '\w+' not in '\w+config'",
)
def option_of_another_release(case: Setup) -> Iterator[Fault]:
    for key in case.options.given:
        if not ADDED.get(key, ()) <= case.release[:3] <= release_of(REMOVED.get(key)):
            yield Fault(key, f"{case.options.owner} has no option {key}")


@RULES.add(fix="Raise worker.rollout.n to 2 or more.", prints="grpo and rloo algorithm need")
def one_response(case: Setup) -> Iterator[Fault]:
    if case.job.at("trainer.algorithm") in ("grpo", "rloo") and case.job.rollout.samples < 2:
        reason = "GRPO and RLOO need several responses to each prompt"
        yield Fault("rollout.samples", reason, {"rollout.samples": 2}, changes_training=True)


@RULES.add(
    fix="Make worker.actor.global_batch_size a divisor of data.rollout_batch_size, with a sequence for "
    "each GPU.",
    prints=r"""rollout batch size must be divisible by \w+ global batch size
    ulysses size must be larger than num gpus""",
)
def global_batch(case: Setup) -> Iterator[Fault]:
    job, path = case.job, "trainer.mini_batch_size"
    if (trainer := job.trainer) is None:
        return
    batch, size = trainer.batch_size, trainer.mini_batch_size or trainer.batch_size
    if batch % size:
        reason = f"a global batch of {size:,} does not divide the rollout batch of {batch:,}"
        yield Fault(path, reason, {path: largest_divisor(batch, size)}, changes_training=True)
    elif not _share(job, trainer):
        size = nearest_multiple(job.gpus // gcd(job.gpus, job.rollout.samples), size)
        changes = {path: size, "trainer.batch_size": nearest_multiple(size, batch)}
        yield Fault(path, "the global batch has fewer sequences than GPUs", changes, changes_training=True)


@RULES.add(
    fix="Make {micro_batch} a divisor of each GPU's share of the global batch.",
    prints="global batch size per device must be divisible by the micro batch",
)
def update_micro_batch(case: Setup) -> Iterator[Fault]:
    trainer, path = case.job.trainer, "trainer.micro_batch"
    if trainer and (share := _share(case.job, trainer)) % trainer.micro_batch:
        reason = f"a micro-batch of {trainer.micro_batch} does not divide a GPU's {share:,} sequences"
        yield Fault(path, reason, {path: largest_divisor(share, trainer.micro_batch)})


@RULES.add(
    fix="Make {logprob_batch} a divisor of data.rollout_batch_size times worker.rollout.n.",
    prints=r"must be divisible by \w+ micro batch size for experience",
)
def experience_micro_batch(case: Setup) -> Iterator[Fault]:
    job, path = case.job, "trainer.logprob_micro_batch"
    if job.trainer and (sequences := job.trainer.batch_size * job.rollout.samples) % (size := job.at(path)):
        reason = f"a micro-batch of {size} does not divide the rollout's {sequences:,} sequences"
        yield Fault(path, reason, {path: largest_divisor(sequences, size)})


@RULES.add(
    fix="Set worker.actor.fsdp.enable_cpu_offload=false, and use {offload}.",
    prints="cannot use fsdp's cpu offload when gradient accumulation",
)
def offload_with_accumulation(case: Setup) -> Iterator[Fault]:
    trainer, path = case.job.trainer, "trainer.cpu_offload"
    if trainer and trainer.cpu_offload and _share(case.job, trainer) != trainer.micro_batch:
        changes = {path: False, "trainer.param_offload": True, "trainer.optimizer_offload": True}
        yield Fault(path, "FSDP's CPU offload cannot accumulate gradients over micro-batches", changes)


@RULES.add(
    fix="Raise {batched_tokens} to the prompt cap plus the response cap.",
    prints="max_num_batched_tokens should be greater than prompt_length",
)
def tokens_below_caps(case: Setup) -> Iterator[Fault]:
    job, path = case.job, "rollout.max_batched_tokens"
    if (caps := job.lengths.max_prompt + job.lengths.max_response) > job.at(path):
        yield Fault(path, f"{job.at(path):,} batched tokens are fewer than the caps' {caps:,}", {path: caps})


@RULES.add(
    fix="Choose an estimator without a critic, or pass self.config.critic to DataParallelPPOCritic.",
    prints="'workerconfig' object has no attribute",
)
def critic_settings(case: Setup) -> Iterator[Fault]:
    if case.job.at("trainer.critic"):
        reason = "its critic is handed the whole worker's settings, and does not find its own among them"
        yield Fault("trainer.critic", reason)
