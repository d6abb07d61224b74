"""The checks in ms-swift's `rlhf_args.py`, `args_mixin.py` and `megatron_args.py`."""

from collections.abc import Iterator
from dataclasses import replace
from math import gcd, lcm

from vrambench.catalog.versions import release_of
from vrambench.config.settings import COMMAND_LINE
from vrambench.config.values import count, is_set, word
from vrambench.frameworks.refusals import Fault, Rules, Setup, largest_divisor, nearest_multiple
from vrambench.frameworks.swift.batches import sequences_of, visible_gpus
from vrambench.frameworks.swift.config import ADDED, COLOCATES, PER_NODE, REMOVED
from vrambench.frameworks.verl import megatron_rules

RULES = Rules("swift")

_EVAL_BATCH = "per_device_eval_batch_size"
# Megatron's own checks, and their fix where ms-swift names the options otherwise.
_OF_MEGATRON = {
    "layout_among_gpus": "",
    "layout_of_model": "",
    "layers_among_stages": "Make the pipeline's stages a divisor of the layers, or set "
    "decoder_first_pipeline_num_layers and decoder_last_pipeline_num_layers.",
    "experts_without_sequence_parallel": "Set sequence_parallel=true.",
    "precision_aware_optimizer": "Set use_distributed_optimizer=true.",
}
RULES.listed.extend(
    replace(rule, library="swift", fix=_OF_MEGATRON[rule.name] or rule.fix)
    for rule in megatron_rules.RULES.listed
    if rule.name in _OF_MEGATRON
)


@RULES.add(
    fix="Remove or rename the option, or name the release that has it with --framework-version.",
    prints="valueerror: remaining_argv",
)
def unknown_argument(case: Setup) -> Iterator[Fault]:
    for key in case.options.given if case.whole else ():
        if not ADDED.get(key, ()) <= case.release[:3] <= release_of(REMOVED.get(key)):
            yield Fault(key, f"{case.options.owner} has no option {key}")


@RULES.add(
    (3, 12),
    fix="Give vllm_mode, as colocate or server, if and only if use_vllm is true.",
    prints="vllm_mode is (?:required|not supported) when use_vllm",
)
def vllm_mode(case: Setup) -> Iterator[Fault]:
    rollout = case.job.rollout
    if case.whole and (rollout.engine == "vllm") != case.options.has("vllm_mode"):
        mode = None if rollout.engine != "vllm" else "colocate" if rollout.colocated else "server"
        reason = "use_vllm needs a vllm_mode" if mode else "there is a vllm_mode, and no use_vllm"
        yield Fault("vllm_mode", reason, settings={"vllm_mode": mode})


@RULES.add(
    COLOCATES,
    fix="Set NPROC_PER_NODE to the number of GPUs in CUDA_VISIBLE_DEVICES.",
    prints="is not compatible with `device_map",
)
def device_map(case: Setup) -> Iterator[Fault]:
    """With several GPUs for each process, it spreads the layers over them."""
    job, options = case.job, case.options
    per_node, visible = job.gpus // job.nodes, visible_gpus(options)
    as_filed = options.value(PER_NODE, count, 1) == per_node
    if not (case.whole and as_filed and visible >= 2 * per_node) or job.at("trainer.megatron"):
        return
    if options.has(PER_NODE) and options.given[PER_NODE].place == COMMAND_LINE:
        return
    if job.rollout.engine == "vllm" or job.at("trainer.strategy") not in ("ddp", None):
        reason = (
            f"{per_node} process(es) on {visible} GPUs mean device_map, which vLLM and sharding do not take"
        )
        yield Fault("gpus", reason, settings={PER_NODE: visible})


@RULES.add(
    fix="Make the generation batch a multiple of num_generations, and of {micro_batch} times the GPUs.",
    prints=r"""generation_batch_size \(\d+\) must be (?:evenly )?divisible by
    \) must be divisible by (?:dp_size|micro_batch_size)""",
)
def generated_batch(case: Setup) -> Iterator[Fault]:
    job = case.job
    if (trainer := job.trainer) is None:
        return
    samples, generated = job.rollout.samples, trainer.batch_size * job.rollout.samples
    if case.options.given:
        generated = sequences_of(case.options, case.release, job.gpus).generated
    # Megatron's data ranks each take whole micro-batches of prompts.
    ranks = (
        max(1, job.gpus // (trainer.model_parallel * trainer.sequence_parallel))
        if trainer.megatron
        else job.gpus
    )
    group = samples if trainer.megatron else 1
    if generated % (unit := lcm(samples, group * ranks * trainer.micro_batch)) == 0:
        return
    reason = f"a generation batch of {generated:,} is no multiple of {unit:,}"
    if generated % samples == 0 and generated % (group * ranks) == 0:
        size = largest_divisor(generated // (group * ranks), trainer.micro_batch)
        yield Fault("trainer.batch_size", reason, {"trainer.micro_batch": size})
        return
    nearest = nearest_multiple(unit, generated)
    step = trainer.micro_batch * job.gpus
    settings: dict[str, int | None] = (
        {"global_batch_size": nearest}
        if trainer.megatron
        else {"gradient_accumulation_steps": nearest // step}
    )
    settings |= {
        key: None for key in ("generation_batch_size", "steps_per_generation") if case.options.has(key)
    }
    yield Fault("trainer.batch_size", reason, settings=settings, changes_training=True)


@RULES.add(fix=f"Make {_EVAL_BATCH} times the GPUs a multiple of num_generations.", prints="")
def evaluated_batch(case: Setup) -> Iterator[Fault]:
    job = case.job
    if case.whole and job.schedule.validation and not job.at("trainer.megatron"):
        size = case.options.value(_EVAL_BATCH, count, 1) * job.gpus
        if size % (group := case.options.value("num_generations_eval", count, job.rollout.samples)):
            reason = f"an evaluation batch of {size} is no whole number of groups of {group}"
            yield Fault(_EVAL_BATCH, reason, settings={_EVAL_BATCH: group // gcd(group, job.gpus)})


@RULES.add(
    fix="Raise num_generations to 2 or more.", prints="num_generations must be greater than 1 for grpo"
)
def lone_generation(case: Setup) -> Iterator[Fault]:
    taught = case.options.has("teacher_model") or case.options.has("teacher_model_server")
    if (
        case.whole
        and case.job.trainer
        and case.job.rollout.samples < 2
        and not (taught or case.job.trainer.critic)
    ):
        reason = "without a teacher, GRPO needs at least 2 generations"
        yield Fault("rollout.samples", reason, {"rollout.samples": 2}, changes_training=True)


@RULES.add(
    (3, 6),
    fix="Set use_liger_kernel=false, or leave out the option that Liger's loss lacks.",
    prints="liger loss (?:does not support (?:padding|sequence par|log entropy)|currently only)",
)
def liger_limits(case: Setup) -> Iterator[Fault]:
    trainer, options = case.job.trainer, case.options
    if trainer and trainer.fused_head:
        lacking = {
            "padding_free": trainer.remove_padding,
            "sequence parallelism": trainer.sequence_parallel > 1,
            "entropy": trainer.entropy_in_update,
            "delta": options.value("delta", is_set, False),
            "other estimators": options.value("advantage_estimator", word, "grpo") != "grpo",
            "a teacher": options.has("teacher_model") or options.has("teacher_model_server"),
        }
        for name in (name for name, used in lacking.items() if used):
            yield Fault(
                "trainer.fused_head", f"Liger's loss does not support {name}", {"trainer.fused_head": False}
            )


@RULES.add(
    COLOCATES, fix="Set attn_impl=flash_attn.", prints="feature requires a flash attention implementation"
)
def packing_without_flash(case: Setup) -> Iterator[Fault]:
    trainer = case.job.trainer
    packs = trainer and trainer.remove_padding and not trainer.megatron
    if case.whole and packs and not case.word("attn_impl").startswith("flash"):
        yield Fault("attn_impl", "padding_free needs flash attention", settings={"attn_impl": "flash_attn"})
