"""Lengths that a run logged: what they mean for the job, and when their growth stops it from fitting."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache
from statistics import linear_regression, median
from typing import Any

from vrambench.catalog.workloads import profile_of
from vrambench.frameworks.lengths import ObservedLengths, StepLengths
from vrambench.memory.constants import Constants
from vrambench.memory.forecast import forecast_once
from vrambench.memory.validate import validate
from vrambench.spec import PREDICTABLE, Job, Profile, Reading, State

_FEWEST_STEPS_FOR_A_TREND = 10
_MOST_FORECASTS = 200  # in a run whose lengths keep growing, every step is a record


@dataclass(frozen=True, slots=True)
class Crossing:
    """Where the verdict becomes `state`. A field is `None` if that never happens."""

    state: State
    mean_response_tokens: int | None
    step: int | None  # the first logged step that gets there
    projected_step: int | None  # if none does: where a straight line through the log would


@dataclass(frozen=True, slots=True)
class Growth:
    """The crossing of the margin, and then of capacity."""

    last_step: int
    margin: Crossing
    capacity: Crossing

    def to_dict(self) -> dict[str, Any]:
        """The growth as JSON values."""
        return asdict(self)


def with_lengths(reading: Reading, observed: ObservedLengths, constants: Constants) -> Reading:
    """The job at its hardest logged step, since a run dies there and not at the average."""
    job = reading.job
    validate(job)
    notes = list(observed.notes)
    if observed.steps:
        hardest = _hardest(job, observed, constants)
        usual = median(step.mean_response or 1 for step in observed.steps)  # which the time goes by
        job = _at(job, observed, hardest).changed({"lengths.profile.usual_response": usual})
        notes.append(f"Lengths are those of the log's hardest step, {hardest.step}.")
        longest = max(step.longest_response or step.mean_response or 0 for step in observed.steps)
        if longest > job.lengths.max_response:
            notes.append(
                f"The log has responses of {longest:,.0f} tokens, but this job cuts them off at "
                f"{job.lengths.max_response:,}. Raise its response cap if it is to repeat that run."
            )
    else:
        known = profile_of(job.lengths) or Profile(job.lengths.max_prompt, job.lengths.max_response)
        profile = replace(
            known,
            mean_prompt=observed.mean_prompt or known.mean_prompt,
            longest_prompt=observed.longest_prompt,
        )
        job = job.changed({"lengths.profile": profile})
    assumed = {f"lengths.profile.{index}": note for index, note in enumerate(notes)}
    return replace(reading, job=job, assumed=reading.assumed | assumed)


def growth_of(job: Job, observed: ObservedLengths, constants: Constants) -> Growth | None:
    """Where a job stops fitting as its responses grow; `None` if the lengths come with no steps."""
    if not observed.steps:
        return None
    ratios = [
        step.longest_response / step.mean_response
        for step in observed.steps
        if step.longest_response and step.mean_response
    ]
    tail = median(ratios) if ratios else None
    records = _records(observed)

    def reaches(step: StepLengths, state: State) -> bool:
        found = forecast_once(_at(job, observed, step), constants).state
        return PREDICTABLE.index(found) >= PREDICTABLE.index(state)

    def crossing(state: State) -> Crossing:
        lengths = range(1, job.lengths.max_response + 1)
        index = bisect_left(
            lengths,
            True,
            key=lambda mean: reaches(StepLengths(0, mean, round(mean * tail) if tail else None), state),
        )
        tokens = lengths[index] if index < len(lengths) else None
        found = _first(records, lambda step: reaches(step, state))
        first = found.step if found else None
        return Crossing(
            state, tokens, first, _projected(observed, tokens) if tokens and first is None else None
        )

    return Growth(observed.steps[-1].step, crossing(State.ABOVE_MARGIN), crossing(State.MEMORY_FAILURE))


def _at(job: Job, observed: ObservedLengths, step: StepLengths) -> Job:
    known = profile_of(job.lengths) or Profile(job.lengths.max_prompt, job.lengths.max_response)
    prompt = step.mean_prompt or observed.mean_prompt
    profile = Profile(
        mean_prompt=prompt or known.mean_prompt,
        mean_response=step.mean_response or 1,
        longest_prompt=(step.longest_prompt or observed.longest_prompt) if prompt else known.longest_prompt,
        longest_response=step.longest_response,
    )
    return job.changed({"lengths.profile": profile})


def _hardest(job: Job, observed: ObservedLengths, constants: Constants) -> StepLengths:
    """Of steps that are equally hard, the first."""
    records = _records(observed)
    weight = cache(lambda step: _weight(_at(job, observed, step), constants))
    top = max(map(weight, _thinned(records)))
    return _first(records, lambda step: weight(step) >= top) or records[0]


def _weight(job: Job, constants: Constants) -> tuple[float, float]:
    """The peak, and where that does not depend on lengths, all stages together."""
    result = forecast_once(job, constants)
    return result.peak_mib, sum(stage.peak_mib for stage in result.stages.values())


def _records(observed: ObservedLengths) -> list[StepLengths]:
    """The steps that are longer in some respect than all before them."""
    records: list[StepLengths] = []
    highest = [0.0] * 5
    for step in observed.steps:
        values = _sizes(step)
        if not records or any(value > top for value, top in zip(values, highest, strict=True)):
            records.append(step)
            highest = list(map(max, values, highest))
    return records


def _sizes(step: StepLengths) -> list[float]:
    whole = (step.mean_response or 0) + (step.mean_prompt or 0)
    sizes = (whole, step.mean_response, step.longest_response, step.mean_prompt, step.longest_prompt)
    return [size or 0 for size in sizes]


def _thinned(records: list[StepLengths]) -> list[StepLengths]:
    """Records at even distances, in order, with the longest in each respect."""
    sizes = list(map(_sizes, records))
    longest = {column.index(max(column)) for column in zip(*sizes, strict=True)}
    spaced = range(0, len(records), 1 + len(records) // _MOST_FORECASTS)
    return [records[index] for index in sorted({*spaced, *longest})]


def _first(records: list[StepLengths], reaches: Callable[[StepLengths], bool]) -> StepLengths | None:
    """The first of the thinned records that gets there, or one of those just before it."""
    found = next(filter(reaches, _thinned(records)), None)
    if found is None:
        return None
    end = records.index(found)
    return next(filter(reaches, records[max(0, end - len(records) // _MOST_FORECASTS) : end]), found)


def _projected(observed: ObservedLengths, tokens: int) -> int | None:
    steps = observed.steps
    if len(steps) < _FEWEST_STEPS_FOR_A_TREND:
        return None
    slope, intercept = linear_regression(
        [step.step for step in steps], [step.mean_response or 0 for step in steps]
    )
    return max(steps[-1].step + 1, round((tokens - intercept) / slope)) if slope > 1e-6 else None
