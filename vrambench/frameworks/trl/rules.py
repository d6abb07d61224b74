"""The checks of TRL's `GRPOConfig` and `GRPOTrainer`."""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from vrambench.catalog.versions import Release
from vrambench.config.values import count, flag, is_set, number, whole, word
from vrambench.frameworks.refusals import Fault, Rules, Setup, largest_divisor, nearest_multiple
from vrambench.frameworks.trl.config import keys_by_name

RULES = Rules("trl")

T = TypeVar("T")

_OWN_LOSS: Release = (1, 14)  # from which `use_liger_kernel` no longer replaces the loss
_EVAL_BATCH = "per_device_eval_batch_size"
# The options that Liger's loss refuses: in which releases, and at which values.
_NOT_WITH_LIGER: tuple[tuple[str, Release, Release, Callable[[Any], bool]], ...] = (
    ("delta", (0, 18), (1, 4), is_set),
    ("top_entropy_quantile", (0, 20), _OWN_LOSS, lambda value: number(value) < 1),
    ("importance_sampling_level", (0, 20), (1,), lambda value: word(value) != "token"),
    ("off_policy_mask_threshold", (0, 27), _OWN_LOSS, is_set),
    ("entropy_coef", (1, 8), _OWN_LOSS, lambda value: number(value) != 0),
    ("use_adaptive_entropy", (1, 8), _OWN_LOSS, flag),
)


def _key(case: Setup, name: str) -> str:
    """An option may lie in a section of the user's own."""
    return next((key for key in reversed(list(case.options.given)) if key.rpartition(".")[2] == name), name)


def _value(case: Setup, name: str, convert: Callable[[Any], T], otherwise: T) -> T:
    return case.options.value(_key(case, name), convert, otherwise)


@RULES.add(fix="Raise num_generations to 2 or more.", prints="(?:grpo|rloo) requires at least 2 generations")
def one_generation(case: Setup) -> Iterator[Fault]:
    if case.job.trainer and not case.job.trainer.critic and case.job.rollout.samples < 2:
        reason = f"{case.job.trainer.algorithm.upper()} needs at least 2 generations per prompt"
        yield Fault("rollout.samples", reason, {"rollout.samples": 2}, changes_training=True)


@RULES.add(
    (0, 27),
    fix="Load the base in 4 bits, or generate without a colocated vLLM.",
    prints="vllm does not support in-flight 8-bit quantization",
)
def eight_bits_in_vllm(case: Setup) -> Iterator[Fault]:
    job, path = case.job, "trainer.base_format"
    if job.at(path) == "8bit" and job.rollout.engine == "vllm" and job.rollout.colocated:
        yield Fault(path, "a colocated vLLM takes no base in 8 bits", {path: "4bit"}, changes_training=True)


@RULES.add(
    (0, 18),
    fix="Give only one of generation_batch_size and steps_per_generation.",
    prints="'steps_per_generation' can not be both configured",
)
def generation_batch_twice(case: Setup) -> Iterator[Fault]:
    """A saved configuration holds both, since TRL fills in the other; only a launch is judged."""
    keys = [_key(case, name) for name in ("generation_batch_size", "steps_per_generation")]
    if case.whole and all(map(case.options.has, keys)):
        keys.remove(case.options.latest(*keys) or "")
        reason = "generation_batch_size and steps_per_generation are both set"
        yield Fault(keys[0], reason, settings={keys[0]: None})


@RULES.add(
    fix="Make the generation batch a multiple of num_generations, and of per_device_train_batch_size times "
    "the number of GPUs.",
    prints=r"""must be divisible by the global batch size
    \) must be divisible by num_generations
    train batch size \(.{1,40}\) must be evenly divisible""",
)
def generation_batch(case: Setup) -> Iterator[Fault]:
    job = case.job
    if (trainer := job.trainer) is None:
        return
    samples, step = job.rollout.samples, trainer.micro_batch * job.gpus
    sequences = trainer.batch_size * samples
    key = keys_by_name(case.options.given).get("generation_batch_size", "")
    stated = case.options.value(key, count, sequences)
    if stated % step == 0 and stated == sequences:
        return
    reason = (
        f"the generation batch is no whole number of groups of {samples} and of steps of {step} sequences"
    )
    if not case.options.given and sequences % job.gpus == 0:
        size = largest_divisor(sequences // job.gpus, trainer.micro_batch)
        yield Fault("trainer.batch_size", reason, {"trainer.micro_batch": size})
        return
    whole_batch = nearest_multiple(math.lcm(step, samples), stated)
    changes = {"trainer.batch_size": whole_batch // samples, "trainer.mini_batch_size": None}
    settings = {key: whole_batch} if key else {}
    yield Fault("trainer.batch_size", reason, {} if key else changes, settings, changes_training=True)


@RULES.add(
    (0, 15),
    fix=f"Make {_EVAL_BATCH} times the number of GPUs a multiple of num_generations.",
    prints="(?:global|effective) eval batch size \\(",
)
def eval_batch(case: Setup) -> Iterator[Fault]:
    job, key, unchecked = case.job, _key(case, _EVAL_BATCH), (0, 20) <= case.release < (0, 22)
    if unchecked or not job.schedule.validation or not (case.whole or case.options.has(key)):
        return
    size = case.options.value(key, count, 8)
    group = _value(case, "num_generations_eval", count, job.rollout.samples)
    if size * job.gpus % group:
        reason = f"an evaluation batch of {size * job.gpus} is no whole number of groups of {group}"
        yield Fault(key, reason, settings={key: group // math.gcd(group, job.gpus)})


@RULES.add(
    (1, 9), fix="Set auto_find_batch_size=false.", prints="auto_find_batch_size is not supported by grpo"
)
def auto_batch_size(case: Setup) -> Iterator[Fault]:
    if case.is_on(key := _key(case, "auto_find_batch_size")):
        yield Fault(key, "GRPO cannot search for its batch size", settings={key: False})


@RULES.add(
    (0, 28),
    fix="Set sync_ref_model=false: it needs a positive beta and full fine-tuning.",
    prints="you passed `sync_ref_model=true` while",
)
def sync_ref_model(case: Setup) -> Iterator[Fault]:
    trainer, key = case.job.trainer, _key(case, "sync_ref_model")
    if trainer and (trainer.lora_rank or not trainer.reference) and case.is_on(key):
        reason = "sync_ref_model has no separate reference model to update"
        yield Fault(key, reason, settings={key: False}, changes_training=trainer.reference)


@RULES.add(
    (0, 18),
    _OWN_LOSS,
    fix="Set use_liger_kernel=false, or leave out the option that Liger's loss lacks.",
    prints="""liger (?:loss|kernel) does not support
    liger kernels (?:don't )?currently
    entropy bonus is not supported with liger""",
)
def liger_loss(case: Setup) -> Iterator[Fault]:
    for name, since, before, is_used in _NOT_WITH_LIGER if case.job.at(path := "trainer.fused_head") else ():
        if since <= case.release < before and _value(case, name, is_used, False):
            yield Fault(path, f"Liger's loss does not support {name}", {path: False})


@RULES.add(
    (1, 7), fix="Remove lm_head from lora_target_modules.", prints="applying a peft adapter to `lm_head"
)
def adapted_head(case: Setup) -> Iterator[Fault]:
    targets = case.job.at(path := "trainer.lora_targets") or ()
    if "lm_head" in targets and (case.release >= (1, 15) or case.job.at("trainer.fused_head")):
        others = tuple(name for name in targets if name != "lm_head")
        reason = "the fused head would never train an adapter on lm_head"
        yield Fault(path, reason, {path: others} if others else {}, changes_training=True)


@RULES.add(
    (1, 20),
    fix="Give top_k beside top_p or min_p and leave repetition_penalty at 1, or set "
    "vllm_importance_sampling_correction=false.",
    prints="""or structured outputs need `top_k > 0
    needs `vllm_importance_sampling_correction=false""",
)
def sampling_correction(case: Setup) -> Iterator[Fault]:
    key = _key(case, "vllm_importance_sampling_correction")
    if (
        case.job.at("trainer.algorithm") != "grpo"
        or case.job.rollout.engine != "vllm"
        or not case.is_on(key, True)
    ):
        return
    narrowed = _value(case, "top_p", number, 1.0) < 1 or _value(case, "min_p", number, 0.0) > 0
    if narrowed and _value(case, "top_k", whole, 0) == 0:
        reason = "the importance sampling correction needs top_k beside top_p or min_p"
        yield Fault(key, reason, settings={key: False}, changes_training=True)
    elif _value(case, "repetition_penalty", number, 1.0) != 1:
        reason = "the importance sampling correction does not take a repetition_penalty"
        yield Fault(key, reason, settings={key: False}, changes_training=True)
