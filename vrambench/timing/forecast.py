"""Forecasts of memory and time together."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from vrambench.catalog.devices import speed_of
from vrambench.memory import forecast as memory
from vrambench.memory.behaviour import FRAMEWORKS
from vrambench.memory.constants import Constants, shipped
from vrambench.memory.engines import ENGINES
from vrambench.memory.trainers import TRAINERS
from vrambench.spec import Forecast, Job, Profile, Reading
from vrambench.spec.device import Speed
from vrambench.spec.forecast import AmpleCache
from vrambench.timing.constants import TimeConstants, fit_for, values_of
from vrambench.timing.hardware import network_gbit_s, node_gpus
from vrambench.timing.lengths import are_assumed, step_lengths
from vrambench.timing.stages import Timed, cache_room_mib, overlaps, pool_gpus, sequences_of, timed_stages
from vrambench.timing.step import cache_mib_of, counted_steps, evidence_for, summarised

_WORTH_A_WARNING = 0.1  # of the step


def forecast_reading(
    reading: Reading,
    constants: Constants | None = None,
    *,
    worst_case: bool = False,
    allow_unmodelled: bool = False,
) -> Forecast:
    """`memory.forecast.forecast_reading`, with the time."""
    how = {"worst_case": worst_case, "allow_unmodelled": allow_unmodelled}
    return with_time(memory.forecast_reading(reading, constants, **how), constants, worst_case=worst_case)


def forecast_each(
    readings: Iterable[Reading],
    constants: Constants,
    *,
    worst_case: bool = False,
    allow_unmodelled: bool = False,
) -> Iterator[Forecast]:
    """`memory.forecast.forecast_each`, with the times."""
    return memory.forecast_each(
        readings, constants, worst_case=worst_case, allow_unmodelled=allow_unmodelled, using=forecast_reading
    )


def with_time(result: Forecast, constants: Constants | None = None, *, worst_case: bool = False) -> Forecast:
    """A forecast of memory, with its job's time. With `worst_case`, every sequence reaches the caps."""
    job, constants = result.job, constants or shipped()
    if worst_case:
        caps = job.lengths.max_prompt, job.lengths.max_response
        job = job.changed({"lengths.profile": Profile(*caps)})
    speed, cache_mib = speed_of(job.device), cache_mib_of(result)
    cache_mib = cache_room_mib(job) if cache_mib is None else cache_mib
    if speed is None:
        return result
    known = values_of(fit_for(constants, job.device.name))
    timed = timed_stages(job, speed, cache_mib, known)
    time = summarised(job, speed, timed, constants)
    time = replace(
        time,
        lengths="caps" if worst_case else time.lengths,
        ample_cache=_ample_cache(job, speed, timed, cache_mib, known),
        assumptions=tuple(_assumptions(job, speed, evidence_for(job, constants)[1])),
    )
    return replace(result, time=time)


def _ample_cache(
    job: Job, speed: Speed, own: Timed, cache_mib: float, known: TimeConstants
) -> AmpleCache | None:
    generation = own.generation
    if generation.concurrent >= generation.wanted or cache_mib <= 0:
        return None
    doubled_s, ample_s = (
        sum(timed_stages(job, speed, mib, known).stages.values()) for mib in (2 * cache_mib, math.inf)
    )
    if ample_s > (1 - _WORTH_A_WARNING) * sum(own.stages.values()):
        return None
    wanted = int(generation.wanted)
    return AmpleCache(wanted * generation.sequence_mib, wanted, ample_s, cache_mib, doubled_s)


def _assumptions(job: Job, speed: Speed, untimed: list[str]) -> Iterator[str]:
    rollout = job.rollout
    if are_assumed(job.lengths):
        lengths = step_lengths(job.lengths, sequences_of(job))
        yield (
            f"The lengths are assumed: prompts average {lengths.prompt:,.0f} tokens and responses "
            f"{lengths.response:,.0f}. Real ones come from --workload or --lengths."
        )
    elif job.lengths.profile and (usual := job.lengths.profile.usual_response):
        yield f"Responses average {usual:,.0f} tokens, as in the log's median step."
    if (counted := counted_steps(job)) > 1:
        yield f"A step is one batch of responses, which the trainer counts as {counted:,} steps."
    if job.trainer is None:
        yield f"Nothing trains, so a step is {sequences_of(job):,} responses, which fill each engine once."
    elif not rollout.colocated:
        if not rollout.pool_gpus:
            yield f"The rollout's server is taken to be one engine, on {pool_gpus(job)} x {job.device.name}."
        if overlaps(job):
            yield "Generating overlaps training, so the rollout's time is what the trainer waits for it."
    if job.gpus > (node := node_gpus(job)):
        yield f"The network is taken to carry {network_gbit_s(speed, node):.3g} Gb/s for each GPU."
    if job.trainer:
        yield "Each step generates once. DAPO's dynamic sampling repeats the rollout until a batch is full."
    if rollout.draft_tokens:
        yield "What speculative decoding gains is not counted."
    if job.schedule.steps == 1 and job.trainer:
        yield "The job has one step, so its time includes the warm-up."
    if speed.recalled and job.device.name in untimed:
        yield f"The {job.device.name}'s peak rates were not checked against its data sheet."
    if untimed:
        titles = {
            job.framework: FRAMEWORKS[job.framework].title,
            rollout.engine: ENGINES[rollout.engine].title,
        }
        if job.trainer:
            titles.setdefault(job.trainer.strategy, TRAINERS[job.trainer.strategy].title)
        named = ", ".join(titles.get(each, each) for each in untimed)
        yield f"No timed run had {named}, so the interval is wider."
