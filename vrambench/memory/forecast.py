"""From a job to its forecast."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from vrambench.catalog.workloads import profile_of
from vrambench.memory.checks import admission_check, cache_room_check, gpu_reasons, unsafe_because
from vrambench.memory.constants import Constants, shipped
from vrambench.memory.evidence import nearest_runs, weigh_evidence
from vrambench.memory.host import host_mib
from vrambench.memory.lessons import logged_with_lessons, tensor_doubt, with_lessons
from vrambench.memory.logged import logged_of, long_run_peak_mib
from vrambench.memory.processes import other_pools
from vrambench.memory.residents import shared_caches
from vrambench.memory.timeline import stage_timeline, timeline
from vrambench.memory.tokens import SHORTEST_TOKENS, shortest_is_worst, shortest_sequence
from vrambench.memory.trainers import TRAINERS
from vrambench.memory.uncertainty import uncertainty_of
from vrambench.memory.usage import judge, stages_of, usages_of
from vrambench.memory.validate import validate
from vrambench.memory.vision import has_images
from vrambench.memory.weights import base_quantization, engine_quantization, quantization_left_out
from vrambench.spec import PREDICTABLE, Forecast, Job, Profile, Reading, State
from vrambench.spec.forecast import FittingLengths, PipelineStage, Pool, Verdict

_REUSED = 1024
# The mean responses that a headline may name, from 50 tokens up.
_STEPS = (*range(50, 100, 5), *range(100, 400, 20), 400, 450)
_ROUND_TOKENS = [step * 10**power for power in range(5) for step in _STEPS]
_UNLIKE_LAYERS = "Under Megatron, this model's wider heads and per-layer inputs are not counted."


def forecast(job: Job, constants: Constants | None = None, *, worst_case: bool = False) -> Forecast:
    """The forecast at a job's real lengths if they are known; else, or with `worst_case`, at the worst."""
    return forecast_reading(Reading(job), constants, worst_case=worst_case)


def forecast_reading(
    reading: Reading,
    constants: Constants | None = None,
    *,
    worst_case: bool = False,
    allow_unmodelled: bool = False,
) -> Forecast:
    """The forecast of a job that was read from a user's input, with what its reader assumed or left out."""
    job, constants = reading.job, constants or shipped()
    validate(job)
    known = profile_of(job.lengths) is not None
    judged = at_caps(job) if known and worst_case else job
    result = forecast_once(judged, constants, reading.unmodelled, allow_unmodelled, logged=True)
    return replace(
        result,
        job=job,
        other_verdict=_other_verdict(job, result, constants),
        fits_while=None if known else _fitting_lengths(job, result, constants),
        assumptions=tuple(dict.fromkeys([*reading.assumed.values(), *result.assumptions])),
        refusals=reading.refusals,
        pipeline_stages=tuple(_pipeline_stages(judged, constants)),
        evidence_runs=nearest_runs(job, constants),
        safe=result.safe and not reading.refusals,
        unsafe_because=(*reading.refusals, *result.unsafe_because),
    )


def forecast_each(
    readings: Iterable[Reading],
    constants: Constants,
    *,
    worst_case: bool = False,
    allow_unmodelled: bool = False,
    using: Callable[..., Forecast] = forecast_reading,
) -> Iterator[Forecast]:
    """The forecasts of many readings. A table repeats each job for its seeds, so recent ones are reused."""
    recent: dict[Job, tuple[Reading, Forecast]] = {}
    for reading in readings:
        known = recent.get(reading.job)
        if known is None or known[0] != reading:
            if len(recent) >= _REUSED:
                recent.clear()
            result = using(reading, constants, worst_case=worst_case, allow_unmodelled=allow_unmodelled)
            known = recent[reading.job] = reading, result
        yield known[1]


def at_caps(job: Job) -> Job:
    """The job as if every sequence reached the length caps."""
    return replace(job, lengths=replace(job.lengths, workload=None, profile=None))


def forecast_once(
    job: Job,
    constants: Constants,
    left_out: tuple[str, ...] = (),
    allow_unmodelled: bool = False,
    *,
    logged: bool = False,
) -> Forecast:
    """The forecast of a valid job, at its own lengths alone. `left_out`: what its reader cannot model.

    A search has no use for what the log would print, so that comes only with `logged`.
    """
    stack, capacity = constants.stack(job), job.device.capacity_mib
    plain = timeline(job)
    line = with_lessons(job, plain, constants)
    usages = usages_of(line.moments, stack.factors, capacity)
    state, peak, limiting = judge(job, usages, line.cache_has_room)
    checks = [admission_check(job, usage) for usage in usages if usage.moment.only_asked]
    if line.cache:
        checks.append(cache_room_check(job, line.cache))
    for each, cache in shared_caches(job):
        check = cache_room_check(each.job, cache)
        message = f"For the {each.name} model: {check.message}"
        checks.append(replace(check, name=f"{each.name}_{check.name}", message=message))
    unmodelled = tuple(dict.fromkeys((*left_out, *unmodelled_of(job))))
    evidence, beyond = weigh_evidence(job, constants, stack, unmodelled=bool(unmodelled))
    errors = list(beyond.values())
    doubt = tensor_doubt(job, constants) if beyond else 1.0  # logs do not outweigh measured runs
    low, high, risk = uncertainty_of(job, usages, peak, line.cache, stack, errors, doubt)
    result = Forecast(
        job=job,
        state=state,
        peak_mib=peak,
        interval_mib=(low, high),
        failure_probability=risk,
        limiting_stage=limiting,
        stages=stages_of(job, usages, stack.factors),
        checks=tuple(checks),
        host_mib=host_mib(job, line.states),
        evidence=evidence,
        safe=True,
        lengths="caps" if profile_of(job.lengths) is None else "typical",
        evidence_notes=tuple(beyond),
        assumptions=_assumptions(job),
        unmodelled=unmodelled,
        constants=constants.name,
    )
    if logged:
        figures = logged_of(job, plain, stack, constants.logs, errors)
        figures = logged_with_lessons(job, plain, constants, figures)
        result = replace(result, logged=figures, long_run_peak_mib=long_run_peak_mib(result, line))
    reasons = tuple(unsafe_because(result, allow_unmodelled))
    result = replace(result, safe=False, unsafe_because=reasons) if reasons else result
    return _with_pools(result, constants)


def _with_pools(result: Forecast, constants: Constants) -> Forecast:
    """A job is as good as its worst pool."""
    others = {name: forecast_once(pool, constants) for name, pool in other_pools(result.job).items()}
    if not others:
        return result
    pools = [_pool(name, each) for name, each in ({"trainer": result} | others).items()]
    worst = max(pools, key=lambda pool: PREDICTABLE.index(pool.state))
    reasons = [f"On the {pool.name} GPUs: {why}" for pool in pools[1:] for why in pool.unsafe_because]
    return replace(
        result,
        pools=tuple(pools),
        state=worst.state,
        limiting_stage=worst.limiting_stage
        if worst.limiting_stage in result.stages
        else result.limiting_stage,
        failure_probability=max(each.failure_probability for each in (result, *others.values())),
        safe=result.safe and not reasons,
        unsafe_because=(*result.unsafe_because, *reasons),
    )


def _pool(name: str, result: Forecast) -> Pool:
    job, stage, reasons = result.job, result.limiting_stage, tuple(gpu_reasons(result))
    figures = result.state, result.peak_mib, result.interval_mib, stage, result.stages[stage].terms
    return Pool(name, job.model.name, job.gpus, *figures, not reasons, reasons)


def _pipeline_stages(job: Job, constants: Constants) -> Iterator[PipelineStage]:
    layers = TRAINERS[job.trainer.strategy].pipeline_layers(job, job.trainer) if job.trainer else []
    for stage, count in enumerate(layers if len(layers) > 1 else ()):
        line = stage_timeline(job, stage)
        usages = usages_of(line.moments, constants.stack(job).factors, job.device.capacity_mib)
        yield PipelineStage(count, *judge(job, usages, line.cache_has_room)[1:])


def _other_verdict(job: Job, result: Forecast, constants: Constants) -> Verdict | None:
    """The worst lengths need the most, so a verdict that cannot get better, or worse, stands for both."""
    lengths = job.lengths
    if any(pool.state is not State.WITHIN_MARGIN for pool in result.pools[1:]):
        return None
    if result.state is (State.MEMORY_FAILURE if result.lengths == "typical" else State.WITHIN_MARGIN):
        return None
    if result.lengths == "typical":
        name, job = "caps", at_caps(job)
    elif profile_of(lengths) is None:
        halves = Profile(lengths.max_prompt / 2, lengths.max_response / 2)
        name, job = "half_of_caps", replace(job, lengths=replace(lengths, profile=halves))
    else:
        name = "typical"
    line = with_lessons(job, timeline(job), constants)
    usages = usages_of(line.moments, constants.stack(job).factors, job.device.capacity_mib)
    verdict = Verdict(name, *judge(job, usages, line.cache_has_room))
    return verdict if verdict.state is not result.state else None


def _fitting_lengths(
    job: Job, result: Forecast, constants: Constants, safely: bool = True
) -> FittingLengths | None:
    """Prompts are taken at their cap, and halved while that leaves no room for responses as long."""
    lengths = job.lengths
    if result.safe or lengths.forced_response or job.trainer is None or not any(gpu_reasons(result)):
        return None
    or_longer, on_any_host = shortest_is_worst(job), replace(job, host_memory_mib=None)
    means = [tokens for tokens in _ROUND_TOKENS if tokens < lengths.max_response] + [lengths.max_response]
    means = means[::-1] if or_longer else means

    def fails(prompt: int, response: int) -> bool:
        profile = Profile(prompt, response, lengths.max_prompt)
        trial = on_any_host.changed({"lengths.profile": profile})
        found = forecast_once(trial, constants, result.unmodelled, allow_unmodelled=True)
        return not found.safe if safely else found.state is State.MEMORY_FAILURE

    halvings = [lengths.max_prompt >> shift for shift in range(4)]
    prompts = [1] if or_longer else [size for size in halvings if size >= SHORTEST_TOKENS] or halvings[:1]
    if fails(prompts[-1], means[0]):
        ask_less = safely and result.state is State.MEMORY_FAILURE
        return _fitting_lengths(job, result, constants, safely=False) if ask_less else None
    prompt = next((size for size in prompts[:-1] if not fails(size, max(size, means[0]))), prompts[-1])
    first_failing = bisect_left(means, True, key=lambda response: fails(prompt, response))
    return FittingLengths(means[first_failing - 1], prompt, or_longer, safely)


def _assumptions(job: Job) -> tuple[str, ...]:
    """Sentences on the lengths and kernels used."""
    lengths = job.lengths
    profile = profile_of(lengths)
    if profile is None:
        notes = [
            f"Every sequence reaches the caps: {lengths.max_prompt:,} prompt and "
            f"{lengths.forced_response or lengths.max_response:,} response tokens. "
            "Real lengths come from --workload or --lengths."
        ]
    else:
        source = f" ({lengths.workload})" if lengths.workload and lengths.profile is None else ""
        response = min(lengths.forced_response or profile.mean_response, lengths.max_response)
        notes = [
            f"Prompts average {min(profile.mean_prompt, lengths.max_prompt):,.0f} tokens and responses "
            f"{response:,.0f}{source}; the fullest micro-batch holds the longest of them."
        ]
    if profile is None and shortest_is_worst(job):
        notes.append(
            "A token budget does not count padding, so short sequences are the worst there: they are taken "
            f"to average {shortest_sequence(lengths):,} tokens, each padded to the caps."
        )
    if job.model.recurrent_layers and job.trainer:
        notes.append(
            "Recurrent layers are counted as transformers' own scan; flash-linear-attention and mamba-ssm "
            "take less."
            + " Without mamba-ssm, older transformers take far more."
            * bool(job.model.mamba_layers)
        )
    if has_images(job):
        notes.append("Every prompt token is taken to be an image's; for prompts of text, give --workload.")
    if has_images(job) and job.model.layer_kinds:
        notes.append(
            "Transformers is taken as 5.10 or later; 5.9 takes 0.5 GiB more for each of this model's images."
        )
    if job.model.audio_parameters:
        notes.append("The audio tower's weights are counted; the prompts are taken to have no audio.")
    if (stored := job.model.quantization) and job.trainer and not base_quantization(job):
        served = "keeps it quantised" if engine_quantization(job) else "holds it so too"
        notes.append(f"The {stored.method} checkpoint is trained unquantised, and the engine {served}.")
    return (*notes, *job.uncounted_savings)


def unmodelled_of(job: Job) -> tuple[str, ...]:
    """The job's options, and the parts of its models, that no term covers."""
    critic = job.trainer.critic if job.trainer else None
    return (
        *job.unmodelled,
        *job.model.unmodelled,
        *quantization_left_out(job),
        *([_UNLIKE_LAYERS] if job.model.layer_kinds and job.at("trainer.megatron") else []),
        *(part for each in job.residents or () for part in each.model.unmodelled),
        *(job.at("trainer.reference_model.unmodelled") or ()),
        *(critic.model.unmodelled if critic and critic.model else ()),
    )
