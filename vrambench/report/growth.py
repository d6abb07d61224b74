"""Growing responses, in words."""

from typing import TYPE_CHECKING

from vrambench.spec import Job

if TYPE_CHECKING:
    from vrambench.advice.growth import Crossing, Growth


def growth_sentences(growth: "Growth", job: Job) -> list[str]:
    """At which length, and at which step, the job stops fitting."""
    margin, capacity = growth.margin, growth.capacity
    if capacity.mean_response_tokens == 1:
        return ["It fails at any response length."]
    cap = f"up to the cap of {job.lengths.max_response:,} tokens"
    if margin.mean_response_tokens is None and margin.step is None:
        return [f"It stays within the margin at any response length {cap}."]
    first = "It is above the margin at any response length."
    if margin.mean_response_tokens != 1:
        first = _sentence("It leaves the margin", margin, growth.last_step)
    if capacity.mean_response_tokens is None and capacity.step is None:
        return [first, f"It does not run out of memory at any length {cap}."]
    return [first, _sentence("It runs out of memory", capacity, growth.last_step)]


def _sentence(event: str, crossing: "Crossing", last_step: int) -> str:
    tokens = crossing.mean_response_tokens
    length = f" once a step's responses average about {tokens:,} tokens" if tokens else ""
    if crossing.step is not None:
        return f"{event}{length}; in this log, first at step {crossing.step:,}."
    trend = f"; its trend gets there near step {crossing.projected_step:,}" if crossing.projected_step else ""
    return f"{event}{length}. The log's {last_step:,} steps stay below that{trend}."
