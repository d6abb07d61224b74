"""The settings that a plan may change in any job, beside those that its trainer and its engine offer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vrambench.memory.alternatives import alternatives
from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.engines import serving_engine
from vrambench.memory.handover import handover_levers
from vrambench.memory.levers import Changes, Lever, divisors, halvings, ladder, switch, trained_parts, wider
from vrambench.memory.residents import resident_levers
from vrambench.memory.tokens import longest_sequence
from vrambench.memory.trainers import TRAINERS
from vrambench.spec import Critic, Job, Stage, Trainer

_LORA_RANK = 32
_SMALL_BUCKET_MIB = 512
_SHORTEST_RESPONSE = 256
_BUDGETS = tuple(1024 * size for size in (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128))
_LARGEST_MICRO_BATCH = 128
UTILIZATION = "rollout.utilization"


class _SizedPass(NamedTuple):
    name: str
    stem: str  # of its fields
    part: Trainer | Critic
    stage: Stage
    effort: float


class PassSize(NamedTuple):
    """The field that sizes a pass's micro-batches, and the values that it may take, from the least."""

    name: str
    path: str
    stage: Stage
    values: tuple[int, ...]


def saving_levers(job: Job) -> list[Lever]:
    """The changes that may lower a job's peak. Where two set the same field, the later one wins."""
    engine = serving_engine(job)
    levers = list(engine.levers(job)) if engine else []
    if job.trainer:
        levers += _sync_levers(job, job.trainer) if engine else handover_levers(job)
        levers += [*_batch_levers(job, job.trainer), *_trainer_levers(job, job.trainer)]
        levers += resident_levers(job)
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
            levers.append(ladder("token budget", "trainer.token_budget", larger, 0, effect))
        else:
            larger = [
                size for size in divisors(_sequences(job, trainer, trainer)) if size > trainer.micro_batch
            ]
            levers.append(ladder("micro-batch", "trainer.micro_batch", larger, 0, effect))
    if engine := serving_engine(job):
        levers += engine.spending_levers(job)
    return [lever for lever in levers if lever.steps]


def speed_levers(job: Job, savers: list[Lever]) -> list[Lever]:
    """All that may move either way with the training left alone, but for `pass_sizes` and the utilization.

    `savers` are the job's `saving_levers`.
    """
    levers = [lever for lever in alternatives(job) if lever.steps]
    if (trainer := job.trainer) and trainer.remove_padding:
        stems = [each.stem for each in _passes(trainer) if not job.at(each.stem + "token_budget")]
        name, effect = "dynamic batching", "micro-batches are filled to a number of tokens, not of sequences"
        if trainer.token_budget:
            stems = [stem for stem in stems if not job.at(stem + "micro_batch")]
            name, effect = "forward budgets", "passes without gradients get a token budget of their own"
        budgets = {stem + "token_budget": longest_sequence(job.lengths) for stem in stems}
        levers += [Lever(name, (budgets,), 1, effect)] if budgets else []
    taken = {UTILIZATION, *(each.path for each in pass_sizes(job))}
    taken |= {path for lever in levers for step in lever.steps for path in step}
    for lever in savers:
        if not lever.changes_training and taken.isdisjoint(lever.steps[0]):
            path, value = next(iter(lever.steps[0].items()))
            levers.append(replace(lever, sizes=(path,)) if type(value) is int else lever)
    return levers


def pass_sizes(job: Job) -> list[PassSize]:
    """Each pass that has a size of its own; any other follows the update."""
    if (trainer := job.trainer) is None:
        return []
    found, longest = [], longest_sequence(job.lengths)
    for name, stem, part, stage, _ in _passes(trainer):
        sequences = _sequences(job, trainer, part)
        if own := job.at(path := stem + "token_budget"):
            least = -(-longest // part.sequence_parallel)
            values = {
                least,
                max(least, own),
                *(b for b in _BUDGETS if 1.1 * least < b < 2 * sequences * least),
            }
            found.append(PassSize(f"{name} token budget", path, stage, tuple(sorted(values))))
        elif own := job.at(path := stem + "micro_batch"):
            sizes = [1]
            for size in divisors(sequences):
                if 1.4 * sizes[-1] <= size <= _LARGEST_MICRO_BATCH:
                    sizes.append(size)
            found.append(PassSize(f"{name} micro-batch", path, stage, tuple(sorted({own, *sizes}))))
    return found


def _passes(trainer: Trainer) -> Iterator[_SizedPass]:
    yield _SizedPass("update", "trainer.", trainer, Stage.ACTOR_UPDATE, 0.6)
    yield _SizedPass("log-probability", "trainer.logprob_", trainer, Stage.OLD_LOGPROB, 0.3)
    if trainer.reference:
        yield _SizedPass("reference", "trainer.reference_", trainer, Stage.REFERENCE_LOGPROB, 0.3)
    if (critic := trainer.critic) and not critic.like_actor:
        yield _SizedPass("critic", "trainer.critic.", critic, Stage.CRITIC_UPDATE, 0.6)
        yield _SizedPass("value", "trainer.critic.forward_", critic, Stage.CRITIC_VALUES, 0.3)


def _sequences(job: Job, trainer: Trainer, part: Trainer | Critic) -> int:
    """A GPU's share of a mini-batch, which its micro-batch must divide."""
    prompts = min(trainer.mini_batch_size or trainer.batch_size, trainer.batch_size)
    return max(1, prompts * job.rollout.samples * part.sequence_parallel * part.model_parallel // job.gpus)


def _sync_levers(job: Job, trainer: Trainer) -> Iterator[Lever]:
    rollout = job.rollout
    if behaviour_of(job).exports_state_dict:
        wanted = not rollout.layered_summon or rollout.load_format.startswith("dummy")
        changes = {"rollout.layered_summon": True, "rollout.load_format": "safetensors"}
        effect = "the engine loads the base model from disk, and only the adapters are synced"
        yield switch("layered summon", wanted, changes, 0.5, effect)
        smaller = rollout.bucket_mib > _SMALL_BUCKET_MIB and not trainer.lora_rank
        effect = "the weight sync makes more transfers"
        yield switch("bucket", smaller, {"rollout.bucket_mib": _SMALL_BUCKET_MIB}, 1.5, effect)


def _batch_levers(job: Job, trainer: Trainer) -> Iterator[Lever]:
    """Each pass's token budget if it has one, else its micro-batch. Gradients are accumulated either way."""
    effect = "more, smaller micro-batches; usually slower"
    for name, stem, part, _, effort in _passes(trainer):
        if budget := job.at(path := f"{stem}token_budget"):
            least = -(-longest_sequence(job.lengths) // part.sequence_parallel)
            smaller = [*halvings(budget, least + 1), *([least] if least < budget else [])]
            yield ladder(f"{name} token budget", path, smaller, effort, effect)
        else:
            sizes, ceiling = [], job.at(path := f"{stem}micro_batch") or 0
            for divisor in reversed(divisors(_sequences(job, trainer, part))):
                if divisor <= 0.8 * ceiling:
                    sizes.append(ceiling := divisor)
            yield ladder(f"{name} micro-batch", path, sizes, effort, effect)


def _trainer_levers(job: Job, trainer: Trainer) -> Iterator[Lever]:
    moved = "moved to the host and back at every step; slower, and needs host RAM"
    effort: float
    for owner, prefix, part in trained_parts(trainer):
        for name, field, effort, effect in (
            ("parameter offload", "param_offload", 2, f"{owner}weights are {moved}"),
            ("optimizer offload", "optimizer_offload", 2, f"{owner}optimizer state is {moved}"),
            ("checkpointing", "gradient_checkpointing", 2, f"{owner}activations are recomputed; slower"),
        ):
            yield switch(owner + name, not getattr(part, field), {prefix + field: True}, effort, effect)
    for name, field, effort, effect in (
        ("padding removal", "remove_padding", 0.2, "padding is skipped; needs flash-attn"),
        ("fused head", "fused_head", 2, "logits are computed in chunks, and again in the backward pass"),
        ("chunked entropy", "chunked_entropy", 2.5, "entropy is computed in chunks"),
    ):
        yield switch(name, not getattr(trainer, field), {f"trainer.{field}": True}, effort, effect)
    effect = "saved activations go to the host; slower, and needs host RAM"
    yield switch(
        "activation offload", not trainer.activation_offload, {"trainer.activation_offload": True}, 5, effect
    )
    replicated, effect = (trainer.shard_group_size or job.gpus) < job.gpus, "more traffic between GPUs"
    yield switch("whole shard group", replicated, {"trainer.shard_group_size": None}, 2, effect)
    backend = TRAINERS[trainer.strategy]
    ways = wider(job, trainer.sequence_parallel) if trainer.remove_padding and backend.splits_by_heads else []
    yield ladder(
        "sequence parallelism", "trainer.sequence_parallel", ways, 3, f"sequences are split; {effect}"
    )
    yield from backend.levers(job, trainer)


def _training_levers(job: Job, trainer: Trainer) -> Iterator[Lever]:
    def lever(name: str, steps: list[Changes], effort: float, effect: str) -> Lever:
        return Lever(name, tuple(steps), effort, effect, changes_training=True)

    lora = [] if trainer.lora_rank else [{"trainer.lora_rank": _LORA_RANK}]
    yield lever("LoRA", lora, 3, "only adapters are trained, and they want a higher learning rate")
    half = [{"trainer.master_dtype": "bf16"}] if trainer.master_dtype == "fp32" else []
    effect = "weights are stored in bf16, which rounds small updates away"
    yield lever("bf16 weights", half, 2 if trainer.lora_rank else 8, effect)
    full_state = trainer.optimizer == "adamw" and not trainer.lora_rank
    eight_bit = [{"trainer.optimizer": "adamw_8bit"}] if full_state else []
    yield lever("8-bit Adam", eight_bit, 4, "the optimizer's state is quantised; needs bitsandbytes")
    caps = [] if job.lengths.forced_response else halvings(job.lengths.max_response, _SHORTEST_RESPONSE)[:3]
    shorter = [{"lengths.max_response": cap} for cap in caps]
    yield lever("shorter responses", shorter, 5, "long responses are cut off")
