"""The outcomes of a job and the stages it passes through."""

from enum import StrEnum

DEFAULT_MARGIN_MIB = 2048


class State(StrEnum):
    """How a job ends, from best to worst. `UNRESOLVED` is never a prediction."""

    WITHIN_MARGIN = "within_margin"
    ABOVE_MARGIN = "above_margin"
    MEMORY_FAILURE = "memory_failure"
    UNRESOLVED = "unresolved"


PREDICTABLE = (State.WITHIN_MARGIN, State.ABOVE_MARGIN, State.MEMORY_FAILURE)


class Stage(StrEnum):
    """The stages of a job, in the order in which they first occur."""

    INITIALIZING = "initializing"
    ROLLOUT = "rollout"
    OLD_LOGPROB = "old_logprob"
    REFERENCE_LOGPROB = "reference_logprob"
    CRITIC_VALUES = "critic_values"
    CRITIC_UPDATE = "critic_update"
    ACTOR_UPDATE = "actor_update"
    WEIGHT_SYNC = "weight_sync"
    VALIDATION = "validation"
    CHECKPOINT = "checkpoint"


def state_of_peak(peak_mib: float, capacity_mib: float, margin_mib: float = DEFAULT_MARGIN_MIB) -> State:
    """The label of a memory need. A peak exactly at the margin is within it."""
    if peak_mib > capacity_mib:
        return State.MEMORY_FAILURE
    return State.ABOVE_MARGIN if peak_mib > capacity_mib - margin_mib else State.WITHIN_MARGIN
