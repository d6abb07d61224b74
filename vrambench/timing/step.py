"""From a job to the time of its step, and how sure that is."""

import math

from vrambench.catalog.devices import speed_of
from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.constants import Constants, shipped
from vrambench.memory.uncertainty import Z_90
from vrambench.spec import Forecast, Job
from vrambench.spec.device import Speed
from vrambench.spec.forecast import StepTime
from vrambench.timing.constants import ANY_GPU, fit_for, values_of
from vrambench.timing.lengths import are_assumed
from vrambench.timing.stages import Timed, cache_room_mib, pool_gpus, rounds_of, timed_stages

# Standard deviations of the time's logarithm, beside a fit's own.
_ASSUMED_LENGTHS = 0.45
_UNTIMED_TRAIT = 0.2


def step_time(
    job: Job, constants: Constants | None = None, cache_mib: float | None = None
) -> StepTime | None:
    """The time of a valid job's step; None if its card's speed is unknown.

    `cache_mib` is the KV cache on one GPU, from `cache_mib_of` or a timeline. Without it a timeline is made.
    """
    if (speed := speed_of(job.device)) is None:
        return None
    constants = constants or shipped()
    fit = fit_for(constants, job.device.name)
    timed = timed_stages(job, speed, cache_room_mib(job) if cache_mib is None else cache_mib, values_of(fit))
    return summarised(job, speed, timed, constants)


def summarised(job: Job, speed: Speed, timed: Timed, constants: Constants) -> StepTime:
    """The step that these stages make, and how sure it is."""
    step_s, assumed = sum(timed.stages.values()), are_assumed(job.lengths)
    spread, untimed = evidence_for(job, constants)
    doubts = len(untimed) + (speed.recalled and job.device.name in untimed)
    width = math.exp(Z_90 * math.hypot(spread, assumed * _ASSUMED_LENGTHS, _UNTIMED_TRAIT * doubts**0.5))
    gpus = job.gpus + pool_gpus(job) + sum(pool.gpus for pool in (job.trainer and job.trainer.apart) or ())
    gpus += sum(each.serving.pool_gpus or 0 for each in job.residents or () if each.serving)
    return StepTime(
        step_s=step_s,
        interval_s=(step_s / width, step_s * width),
        stages=timed.stages,
        tokens_per_gpu_s=timed.tokens / gpus / step_s,
        concurrent_sequences=int(timed.generation.concurrent),
        gpu_hours=steps / counted_steps(job) * step_s * gpus / 3600
        if (steps := job.schedule.steps)
        else None,
        gpus=gpus,
        lengths="assumed" if assumed else "known",
    )


def counted_steps(job: Job) -> int:
    """How many steps the framework counts for one batch of responses, which is the step timed here."""
    return rounds_of(job.trainer) if job.trainer and behaviour_of(job).counts_updates else 1


def cache_mib_of(result: Forecast) -> float | None:
    """The KV cache that a forecast found for the engine on the job's own GPUs."""
    return next((check.available_mib for check in result.checks if check.name == "kv_cache_room"), None)


def traits_of(job: Job) -> list[str]:
    """What a job uses that a fit's runs may not have."""
    trainer, rollout = job.trainer, job.rollout
    traits = [job.device.name, job.framework, rollout.engine]
    if trainer:
        traits.append(trainer.strategy)
        uses = {
            "a rollout on other GPUs": not rollout.colocated,
            "several nodes": job.nodes > 1,
            "an optimizer on the host": trainer.cpu_offload,
            "experts": job.model.experts,
            "recurrent layers": job.model.recurrent_layers,
            "reward models or teachers": job.residents,
            "several turns": rollout.multi_turn,
        }
        traits += [name for name, used in uses.items() if used]
    return list(dict.fromkeys(traits))


def evidence_for(job: Job, constants: Constants) -> tuple[float, list[str]]:
    """The spread of the nearest fit that had runs like this job, and the job's traits that no run had."""
    own, general = fit_for(constants, job.device.name), fit_for(constants, ANY_GPU)
    if not (beyond := [trait for trait in traits_of(job) if trait not in own.traits]):
        return own.spread, []
    return max(own.spread, general.spread), [trait for trait in beyond if trait not in general.traits]
