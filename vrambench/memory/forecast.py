"""From a job's timeline to a verdict."""

from dataclasses import dataclass, replace

from vrambench.catalog.workloads import profile_of
from vrambench.memory.checks import admission_check, cache_room_check
from vrambench.memory.constants import Constants, Stack, shipped
from vrambench.memory.evidence import weigh_evidence
from vrambench.memory.host import host_mib
from vrambench.memory.notes import assumptions_of, unmodelled_of
from vrambench.memory.spread import SPIKE_PROBABILITY, Z_90, probability_above, spread_mib
from vrambench.memory.terms import CACHE, Moment, amounts_mib
from vrambench.memory.timeline import timeline
from vrambench.spec import Forecast, Job, Profile, Reading, Stage, StageForecast, State, state_of_peak
from vrambench.spec.forecast import Verdict
from vrambench.spec.validate import validate

_NEAR = 0.6  # moments below this share of the peak cannot move the interval
_DUST_MIB = 1e-6
_STAGES = tuple(Stage)


@dataclass(slots=True)
class _Load:
    """A moment in MiB."""

    moment: Moment
    need_mib: float  # without the allocator's cache
    peak_mib: float  # as NVML would count it


def forecast(job: Job, constants: Constants | None = None, *, worst_case: bool = False) -> Forecast:
    """The forecast for a job's real lengths where they are known, else, or with `worst_case`, for its caps."""
    validate(job)
    constants = constants or shipped()
    lengths = job.lengths
    known = profile_of(lengths) is not None
    if known:
        chosen, other = (at_caps(job), job) if worst_case else (job, at_caps(job))
        other_name = "typical" if worst_case else "caps"
    else:
        halves = Profile(lengths.max_prompt / 2, lengths.max_response / 2)
        chosen, other, other_name = (
            job,
            replace(job, lengths=replace(lengths, profile=halves)),
            "half_of_caps",
        )
    result = forecast_once(chosen, constants)
    # Fewer tokens never need more memory, so the best and the worst verdicts hold for the other lengths too.
    settled = State.MEMORY_FAILURE if other_name == "caps" else State.WITHIN_MARGIN
    verdict = None
    if result.state is not settled:
        second = _verdict(other, other_name, constants.stack(job.device))
        verdict = second if second.state is not result.state else None
    return replace(result, job=job, other_verdict=verdict) if verdict or chosen is not job else result


def at_caps(job: Job) -> Job:
    """The job as if every sequence reached the length caps."""
    return replace(job, lengths=replace(job.lengths, workload=None, profile=None))


def forecast_reading(
    reading: Reading, constants: Constants | None = None, *, worst_case: bool = False
) -> Forecast:
    """The forecast of a job that was read from a user's input, with what its reader assumed or left out."""
    result = forecast(reading.job, constants, worst_case=worst_case)
    return replace(
        result,
        assumptions=tuple(dict.fromkeys([*reading.assumed.values(), *result.assumptions])),
        unmodelled=tuple(dict.fromkeys([*reading.unmodelled, *result.unmodelled])),
    )


def forecast_once(job: Job, constants: Constants) -> Forecast:
    """The forecast of a valid job, for its lengths alone."""
    stack, capacity = constants.stack(job.device), job.device.capacity_mib
    line = timeline(job)
    loads = _loads(line.moments, stack, capacity)
    checks = [admission_check(job, load.moment, load.need_mib) for load in loads if load.moment.only_asked]
    if line.engine:
        checks.append(cache_room_check(job, line.engine))
    passed = all(check.passed for check in checks)
    state, peak, limiting = _judge(job, loads, passed)

    evidence, doubts = weigh_evidence(job, constants.coverage)
    typical = profile_of(job.lengths) is not None
    low = high = risk = 0.0
    for load in loads:
        if load.peak_mib < _NEAR * peak:
            continue
        amounts = amounts_mib(load.moment.terms, stack.factors)
        spread = spread_mib(
            amounts, typical and not job.lengths.forced_response, stack.interval_scale, doubts
        )
        cache = amounts.pop(CACHE, 0.0)
        need_spread = spread_mib(amounts, typical, stack.interval_scale, doubts) if cache else spread
        risk = max(risk, probability_above(load.need_mib, need_spread, capacity))
        need_top = load.need_mib + Z_90 * need_spread
        if load.moment.only_asked and need_top <= capacity:
            continue
        high = max(high, need_top, min(load.peak_mib + Z_90 * spread, capacity))
        if not load.moment.only_asked or load.need_mib > capacity:
            low = max(low, load.peak_mib - Z_90 * spread)
    if line.engine:
        room = line.engine.cache_room_mib
        risk = max(
            risk,
            probability_above(
                line.engine.context_cache_mib, _room_spread_mib(room, line.engine.budget_mib), room
            ),
        )
    if job.trainer and line.engine and peak + job.rollout.bucket_mib > capacity:
        risk = max(risk, SPIKE_PROBABILITY)

    host = host_mib(job)
    host_fits = job.host_memory_mib is None or host <= job.host_memory_mib
    return Forecast(
        job=job,
        state=state,
        peak_mib=peak,
        interval_mib=(low, high),
        failure_probability=risk,
        limiting_stage=limiting,
        stages=_stages(loads, stack, capacity),
        checks=tuple(checks),
        host_mib=host,
        evidence=evidence,
        safe=state is State.WITHIN_MARGIN and high < capacity and risk < 0.05 and host_fits,
        lengths="typical" if typical else "caps",
        evidence_notes=tuple(doubt.note for doubt in doubts),
        assumptions=assumptions_of(job),
        unmodelled=unmodelled_of(job),
        constants=constants.name,
    )


def _room_spread_mib(room_mib: float, budget_mib: float) -> float:
    """The weights' share of vLLM's budget is exact; what its profile takes is not."""
    return 200 + 0.01 * (budget_mib - room_mib)


def _verdict(job: Job, lengths: str, stack: Stack) -> Verdict:
    line = timeline(job)
    return Verdict(
        lengths, *_judge(job, _loads(line.moments, stack, job.device.capacity_mib), line.cache_has_room)
    )


def _loads(moments: list[Moment], stack: Stack, capacity_mib: float) -> list[_Load]:
    factors, loads = stack.factors, []
    for moment in moments:
        need = cache = 0.0
        for name, mib, constant in moment.terms:
            if name == CACHE:
                cache += mib * factors[constant]
            else:
                need += mib * factors[constant]
        loads.append(_Load(moment, need, max(need, min(need + cache, capacity_mib))))
    return loads


def _judge(job: Job, loads: list[_Load], checks_pass: bool) -> tuple[State, float, Stage]:
    capacity = job.device.capacity_mib
    failing = [load for load in loads if load.need_mib > capacity]
    if failing or not checks_pass:
        counted = [*failing, *(load for load in loads if not load.moment.only_asked)]
        stage = failing[0].moment.stage if checks_pass else Stage.INITIALIZING
        return State.MEMORY_FAILURE, max(load.peak_mib for load in counted), stage
    top = max((load for load in loads if not load.moment.only_asked), key=lambda load: load.peak_mib)
    return state_of_peak(top.peak_mib, capacity, job.margin_mib), top.peak_mib, top.moment.stage


def _stages(loads: list[_Load], stack: Stack, capacity_mib: float) -> dict[Stage, StageForecast]:
    """A stage's terms are those of its neediest moment; the cache makes up the rest of its peak."""
    neediest: dict[Stage, _Load] = {}
    peaks: dict[Stage, float] = {}
    for load in loads:
        if not load.moment.only_asked or load.need_mib > capacity_mib:
            stage = load.moment.stage
            peaks[stage] = max(load.peak_mib, peaks.get(stage, 0))
            if stage not in neediest or load.need_mib > neediest[stage].need_mib:
                neediest[stage] = load
    stages = {}
    for stage in _STAGES:
        if stage in peaks:
            amounts = amounts_mib(neediest[stage].moment.terms, stack.factors)
            amounts[CACHE] = peaks[stage] - neediest[stage].need_mib
            stages[stage] = StageForecast(
                peaks[stage], {name: mib for name, mib in amounts.items() if mib > _DUST_MIB}
            )
    return stages
