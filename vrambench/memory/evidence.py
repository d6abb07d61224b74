"""Whether runs like a job were measured, and how much to doubt a forecast where they were not."""

import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from vrambench.catalog.versions import release_of
from vrambench.memory.behaviour import FRAMEWORKS, Behaving, ExtrapolationError, behaviour_of
from vrambench.memory.constants import Constants, Coverage, Stack, library_title, software_of
from vrambench.memory.engines import ENGINES, RolloutEngine
from vrambench.memory.tokens import longest_sequence
from vrambench.memory.trainers import TRAINERS, TrainerBackend
from vrambench.memory.weights import base_quantization, engine_quantization
from vrambench.spec import Evidence, Job, PublicRun, Trainer, Versions


class _Trait(NamedTuple):
    """A setting that a measured run either had or lacked."""

    phrase: str
    present: Callable[[Job, Trainer], object]
    mib: float = 100
    share: float = 0.01


class _Size(NamedTuple):
    """A quantity whose largest measured value bounds the evidence."""

    phrase: str
    of: Callable[[Job, Trainer], float]
    slack: float
    mib: float
    share: float


# The errors are judgements, since no run exists to fit them to: contexts and communicators differ by
# hundreds of MiB between machines, and the trainer's terms agree with PyTorch's tracker within 5%.
_TRAITS = {
    "generation_alone": _Trait("generation alone", lambda job, _: job.trainer is None, 300, 0),
    "remote_rollout": _Trait("a rollout on other GPUs", lambda job, _: not job.rollout.colocated, 300),
    "residents": _Trait("a reward model or a teacher", lambda job, _: job.residents, 400, 0.02),
    "other_reference": _Trait("a reference of another size", lambda _, part: part.reference_model),
    "topk_distillation": _Trait("top-k distillation", lambda _, part: part.topk_distillation, 100, 0.05),
    "prompt_logprobs": _Trait("scored prompts", lambda job, _: job.rollout.prompt_logprobs, 300, 0.05),
    "sum_pi_squared": _Trait("summed squared probabilities", lambda _, part: part.sum_pi_squared, 100, 0.03),
    "multi_turn": _Trait("several turns", lambda job, _: job.rollout.multi_turn, 200),
    "one_gpu": _Trait("a single GPU", lambda job, _: job.gpus == 1, 200),
    "several_nodes": _Trait("several nodes", lambda job, _: job.nodes > 1, 500),
    "experts": _Trait("a mixture of experts", lambda job, _: job.model.experts, 200, 0.04),
    "tensor_parallel": _Trait("tensor parallelism", lambda job, _: job.rollout.tensor_parallel > 1, 400),
    "expert_parallel": _Trait(
        "experts split over an engine's data ranks",
        lambda job, _: job.model.experts and (job.rollout.expert_parallel or job.rollout.data_parallel > 1),
        800,
    ),
    "rollout_pipeline": _Trait("a pipelined engine", lambda job, _: job.rollout.pipeline_parallel > 1, 400),
    "routing_replay": _Trait("routing replay", lambda job, _: job.rollout.routing_replay, 200, 0),
    "sliding_windows": _Trait("sliding windows", lambda job, _: job.model.sliding_layers),
    "unlike_layers": _Trait("layers of unlike widths", lambda job, _: job.model.layer_kinds, 400, 0.03),
    "recurrent": _Trait("recurrent layers", lambda job, _: job.model.recurrent_layers, 500, 0.04),
    "sequence_parallel": _Trait(
        "sequence parallelism", lambda _, part: part.sequence_parallel > 1, 300, 0.02
    ),
    "optimizer_offload": _Trait("optimizer offload", lambda _, part: part.optimizer_offload, 200),
    "cpu_offload": _Trait("model states kept on the host", lambda _, part: part.cpu_offload, 300, 0.02),
    "activation_offload": _Trait("activation offload", lambda _, part: part.activation_offload, 100, 0.03),
    "shard_groups": _Trait(
        "several shard groups", lambda job, part: (part.shard_group_size or job.gpus) < job.gpus
    ),
    "kept_gathered": _Trait("weights kept gathered", lambda _, part: not part.reshard_after_forward),
    "full": _Trait("full fine-tuning", lambda job, part: job.trainer and not part.lora_rank, 300, 0.03),
    "critic": _Trait("a critic", lambda _, part: part.critic, 300, 0.03),
    "half_masters": _Trait("half-precision master weights", lambda _, part: part.master_dtype != "fp32"),
    "kahan_optimizer": _Trait("Adam's state in bf16", lambda _, part: part.kahan_optimizer),
    "rollout_offload": _Trait(
        "offloading around the rollout",
        lambda job, _: job.rollout.offloads_model or job.rollout.offloads_optimizer,
        300,
        0.03,
    ),
    "adam_8bit": _Trait("8-bit Adam", lambda _, part: part.optimizer != "adamw"),
    "token_budget": _Trait(
        "dynamic batching", lambda _, part: part.token_budget or part.dynamic_batching, 100, 0.02
    ),
    "no_checkpointing": _Trait("saved activations", lambda _, part: not part.gradient_checkpointing, 0, 0.03),
    "padding": _Trait("padded batches", lambda _, part: not part.remove_padding, 100, 0.04),
    "fused_head": _Trait("a fused head", lambda _, part: part.fused_head, 200, 0.02),
    "entropy": _Trait("entropy in the update", lambda _, part: part.entropy_in_update, 100, 0.05),
    "chunked_entropy": _Trait("chunked entropy", lambda _, part: part.chunked_entropy, 200),
    "whole_summon": _Trait(
        "a LoRA sync that gathers the whole model",
        lambda job, part: (
            part.lora_rank
            and (part.lora_merge or not job.rollout.layered_summon)
            and behaviour_of(job).serves_adapters
        ),
        200,
        0.03,
    ),
    "vision": _Trait("a vision tower", lambda job, _: job.model.tower, 800, 0.03),
    "quantized_base": _Trait("a quantised base", lambda job, _: base_quantization(job), 400, 0.04),
    "quantized_engine": _Trait("a quantised engine", lambda job, _: engine_quantization(job), 400, 0.01),
    "fake_quantized": _Trait("quantisation-aware training", lambda _, part: part.fake_quantized, 800, 0.03),
    "drafts": _Trait("speculative decoding", lambda job, _: job.rollout.draft_tokens, 1000, 0),
    "eager": _Trait("an engine without CUDA graphs", lambda job, _: job.rollout.enforce_eager, 200, 0),
    "graphs": _Trait("CUDA graphs", lambda job, _: not job.rollout.enforce_eager, 300, 0),
    "never_asleep": _Trait("an engine that never sleeps", lambda job, _: not job.rollout.sleep, 200, 0.02),
}
_SIZES = {
    "parameters": _Size("parameters", lambda job, _: job.model.parameters, 1.05, 200, 0.02),
    "gpus": _Size("GPUs", lambda job, _: job.gpus, 1, 300, 0),
    "sequence_tokens": _Size(
        "tokens in a sequence", lambda job, _: longest_sequence(job.lengths), 1.5, 100, 0.02
    ),
    "max_num_seqs": _Size("sequences at once", lambda job, _: job.rollout.max_num_seqs, 1, 400, 0),
    "batched_tokens": _Size("batched tokens", lambda job, _: job.rollout.max_batched_tokens, 1, 300, 0),
}
_OTHER_GPU = ExtrapolationError(400, 0.01)
_OTHER_VENDOR = ExtrapolationError(2000, 0.30)  # about the MI250X runs' errors on A100 constants
_OTHER_VERSIONS = ExtrapolationError(300, 0.02)
_UNMODELLED = ExtrapolationError(500, 0.05)
_NO_TRAINER = Trainer()
_MOST_NEAR, _FARTHEST = 3, 3


@cache
def _versions(versions: Versions) -> str:
    return " and ".join(library_title(name, release_of(version)) for name, version in versions.items())


def _setup(job: Job) -> str:
    adaptation = "lora" if job.trainer and job.trainer.lora_rank else "full"
    return f"{job.model.model_type}/{job.model.parameters}/{job.gpus}/{adaptation}"


def _traits(job: Job) -> dict[str, tuple[str, ExtrapolationError]]:
    """A job's libraries and settings by name, each in words and with the error that it adds if it is new."""
    trainer = job.trainer or _NO_TRAINER
    libraries: dict[str, Behaving | TrainerBackend | RolloutEngine] = {
        job.framework: FRAMEWORKS[job.framework],
        trainer.strategy: TRAINERS[trainer.strategy],
        job.rollout.engine: ENGINES[job.rollout.engine],
    }
    found = {
        name: (each.title, error) for name, each in libraries.items() if (error := each.extrapolation_error)
    }
    return found | {
        name: (trait.phrase, ExtrapolationError(trait.mib, trait.share))
        for name, trait in _TRAITS.items()
        if trait.present(job, trainer)
    }


def extend_coverage(coverage: dict[str, Coverage], jobs: Iterable[Job]) -> dict[str, Coverage]:
    """The coverage once these jobs have been measured too."""
    extended = dict(coverage)
    for job in jobs:
        old = extended.get(job.device.name) or Coverage(job.device.vendor)
        trainer = job.trainer or _NO_TRAINER
        extended[job.device.name] = Coverage(
            vendor=old.vendor,
            versions=tuple(sorted({*old.versions, _versions(job.versions)})),
            traits=tuple(sorted({*old.traits, *_traits(job)})),
            largest={
                name: max(old.largest.get(name, 0), size.of(job, trainer)) for name, size in _SIZES.items()
            },
            setups=tuple(sorted({*old.setups, _setup(job)})),
        )
    return dict(sorted(extended.items()))


def coverage_of(job: Job, constants: Constants, stack: Stack) -> dict[str, Coverage]:
    """The runs of a local profile are evidence for their own GPU and software alone."""
    return constants.coverage | {job.device.name: stack.coverage} if stack.coverage else constants.coverage


def weigh_evidence(
    job: Job, constants: Constants, stack: Stack, *, unmodelled: bool
) -> tuple[Evidence, dict[str, ExtrapolationError]]:
    """The kind of evidence behind a forecast, and each way in which the job goes beyond the measured runs.

    Where public logs reach, one fitted error takes the place of the judged shares. The judged MiB stay: they
    stand for contexts and communicators, which no log shows.
    """
    coverage, logs = coverage_of(job, constants, stack), constants.logs
    gaps = _gaps(job, coverage, stack)
    unlogged = _gaps(job, logs.coverage, None) if gaps and _kin(job, logs.coverage) else gaps
    beyond = {"a part that is not modelled": _UNMODELLED} if unmodelled else {}
    beyond |= dict(gap for key, gap in gaps.items() if key in unlogged)
    evidence = Evidence.EXTRAPOLATED if beyond else Evidence.INTERPOLATED
    if logged := [gap for key, gap in gaps.items() if key not in unlogged]:
        note = "public logs alone " + ", ".join(
            note.removeprefix("no run ").partition(":")[0] for note, _ in logged
        )
        beyond[note] = ExtrapolationError(math.hypot(*(error.mib for _, error in logged)), logs.error_share)
    if not beyond and _setup(job) in coverage[job.device.name].setups:
        evidence = Evidence.MEASURED
    return evidence, beyond


def _kin(job: Job, coverage: dict[str, Coverage]) -> list[Coverage]:
    return [known for known in coverage.values() if known.vendor == job.device.vendor]


def _gaps(
    job: Job, coverage: dict[str, Coverage], stack: Stack | None
) -> dict[str, tuple[str, ExtrapolationError]]:
    """By subject, a note on what no run had, and the error that it adds."""
    gaps, device, kin = {}, job.device, _kin(job, coverage)
    if device.name not in coverage:
        gaps["gpu"] = f"no run on {device.name}", _OTHER_GPU if kin else _OTHER_VENDOR
    kin = kin or list(coverage.values())
    versions, software = _versions(job.versions), software_of(job)
    mib, share = _OTHER_VERSIONS
    if stack and stack.software not in (None, software):
        # What a profile's runs took off the forecast may come back with another version.
        note = f"no run with {software}: the constants are those of {stack.software}"
        gaps["versions"] = note, ExtrapolationError(mib + (stack.lowered_mib or 0), share)
    elif not any(versions in known.versions for known in kin):
        gaps["versions"] = f"no run with {versions or 'unknown versions'}", _OTHER_VERSIONS
    for name, (phrase, error) in _traits(job).items():
        if not any(name in known.traits for known in kin):
            gaps[name] = f"no run with {phrase}", error
    for name, size in _SIZES.items():
        largest = max([known.largest.get(name, 0) for known in kin], default=0)
        if largest and size.of(job, job.trainer or _NO_TRAINER) > largest * size.slack:
            note = f"no run with more than {largest:,.0f} {size.phrase}"
            gaps[name] = note, ExtrapolationError(size.mib, size.share)
    return gaps


def describe_run(job: Job, url: str = "", outcome: str | None = None) -> PublicRun:
    """What decides whether two jobs are alike."""
    trainer, model = job.trainer or _NO_TRAINER, job.model
    stack = job.framework, job.versions.of(job.framework) or "", trainer.strategy
    place = model.name, model.parameters, job.device.name, job.gpus
    return PublicRun(url, outcome or "", *place, *stack, trainer.lora_rank > 0)


def nearest_runs(job: Job, constants: Constants) -> tuple[PublicRun, ...]:
    """The public runs most like a job. Twice the parameters count as much as another GPU or strategy."""
    own = describe_run(job)

    def distance(run: PublicRun) -> float:
        sizes = abs(math.log2(run.parameters / own.parameters)) + abs(math.log2(run.gpus / own.gpus)) / 2
        other_release = release_of(run.version)[:2] != release_of(own.version)[:2]
        kinds = (run.gpu != own.gpu) + (run.strategy != own.strategy) + 2 * (run.lora != own.lora)
        return sizes + kinds + other_release / 2

    ranked = [
        (distance(run), run) for run in constants.logs.runs if job.trainer and run.framework == job.framework
    ]
    ranked.sort(key=lambda pair: pair[0])
    return tuple(run for far, run in ranked[:_MOST_NEAR] if far <= _FARTHEST)
