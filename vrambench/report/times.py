"""A forecast's time in words, to two digits. The standard library alone, for notebooks and the page too."""

from vrambench.catalog.devices import speed_of
from vrambench.spec import Forecast, State
from vrambench.spec.forecast import StepTime, duration, figure, gib

_LENGTHS = {"known": "", "assumed": ", at assumed lengths", "caps": ", with every sequence at the caps"}
_LEAST_SHARE = 0.005  # of the step, for a stage to be named


def time_sentences(forecast: Forecast) -> list[str]:
    """The step and where it goes, or why there is no time. A job that runs out of memory takes no steps."""
    time = forecast.time
    if speed_of(forecast.job.device) is None:
        return ["Time: not forecast, since the card's speed is unknown. Name the card with --gpu."]
    if time is None or forecast.state is State.MEMORY_FAILURE:
        return []
    return [step_sentence(time), stages_sentence(time)]


def step_sentence(time: StepTime) -> str:
    """Such as `Time: about 95 s a step (90%: 53 s to 2.8 min); 2,900 tokens/s per GPU.`"""
    low, high = map(duration, time.interval_s)
    rate = f"{figure(time.tokens_per_gpu_s)} tokens/s per GPU"
    whole = f"; {figure(time.gpu_hours)} GPU-hours in all" if time.gpu_hours else ""
    step = f"about {duration(time.step_s)} a step (90%: {low} to {high}){_LENGTHS[time.lengths]}"
    return f"Time: {step}; {rate}{whole}."


def stages_sentence(time: StepTime) -> str:
    """Each stage's share, the largest first."""
    shares = sorted(((seconds / time.step_s, stage) for stage, seconds in time.stages.items()), reverse=True)
    named = ", ".join(f"{stage.value} {share:.0%}" for share, stage in shares if share >= _LEAST_SHARE)
    return f"  {named}; rewards and tools come on top."


def starvation(forecast: Forecast) -> str | None:
    """That the KV cache holds the rollout back, and what more of it would gain."""
    time = forecast.time
    if time is None or (ample := time.ample_cache) is None or forecast.state is State.MEMORY_FAILURE:
        return None
    doubled, whole = (f"{1 - seconds / time.step_s:.0%}" for seconds in (ample.doubled_step_s, ample.step_s))
    own, needed = gib(ample.own_cache_mib), gib(ample.cache_mib)
    gain = f"With {needed} GiB the step would be about {whole} shorter"
    gain += f", and with twice today's, {doubled}" * (ample.cache_mib > 2 * ample.own_cache_mib)
    return (
        f"The KV cache starves the rollout: its {own} GiB hold {time.concurrent_sequences:,} of the "
        f"{ample.concurrent_sequences:,} sequences that an engine could run. {gain}. "
        "`plan --objective time` looks for the room."
    )
