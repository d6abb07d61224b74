"""What an option that is not modelled does to memory, and so whether the job can be called safe."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from vrambench.config.options import Options
from vrambench.config.values import is_set, number
from vrambench.spec import Job

Test = Callable[[Any], bool]


class Effect(NamedTuple):
    """`takes` is what the option may take beyond the forecast, at the values for which `when` holds."""

    takes: Literal["gpu", "host", "nothing"]
    what: str
    when: Test = is_set


SAVING = Effect("nothing", "what this saves is not counted.")
MULTI_TURN = Effect(
    "gpu", "multi-turn rollouts are not modelled; all turns are taken to fit within the caps."
)
REWARD_MODEL = Effect("gpu", "a reward model's memory is not counted.")
PREFETCH = Effect("nothing", "two layers are counted as gathered at a time, with or without it.")
EAGER = Effect(
    "gpu", "the attention matrices of eager attention are not counted.", lambda name: name == "eager"
)


def above(limit: float) -> Test:
    """DeepSpeed's `auto` is the trainer's own choice."""
    return lambda value: value not in (None, "auto") and number(value) > limit


def is_off(value: Any) -> bool:
    return value is not None and not is_set(value)


def record(job: Job, options: Options, key: str, effect: Effect) -> None:
    """A value that cannot be known is taken to matter. The host is checked only if its size is given."""
    if not options.peek(key, effect.when, options.has(key)):
        return
    if effect.takes == "gpu" or (effect.takes == "host" and job.host_memory_mib is not None):
        options.leave_out(key, effect.what)
    else:
        options.assume(key, effect.what)
