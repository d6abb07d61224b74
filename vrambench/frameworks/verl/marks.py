"""Stage marks for verl, added in memory to each of its processes. No file of verl's is changed."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vrambench.frameworks.marks import RUN_VARIABLE, stage, step_done
from vrambench.frameworks.verl.behaviour import VERL_TIMERS
from vrambench.spec import Stage

# A stage lasts until the next, so rewards and advantages count for the stage before them. `gen` opens only
# after the prompts are submitted, so the rollout begins with `step`.
TIMERS = {"step": Stage.ROLLOUT} | VERL_TIMERS
_TRAINERS = {
    "verl.trainer.ppo.v1.trainer_base": "PPOTrainer",
    "verl.trainer.ppo.ray_trainer": "RayPPOTrainer",
}
_LENGTHS = {
    "mean_prompt": "prompt_length/mean",
    "mean_response": "response_length/mean",
    "longest_prompt": "prompt_length/max",
    "longest_response": "response_length/max",
}


def install() -> None:
    """Wrap the timers and the metrics logger, and give the run weight-transfer sockets of its own."""
    from codetiming import Timer
    from ray.runtime_context import RuntimeContext
    from verl.utils.tracking import Tracking

    _before(Timer, "start", _timer_started)
    _before(Tracking, "__init__", _training_begins)
    _before(Tracking, "log", _step_logged)
    RuntimeContext.get_job_id = _unique_for_sockets(RuntimeContext.get_job_id)
    _overlook_newer_trl()


def _before(owner: Any, name: str, listener: Callable[..., object]) -> None:
    method = getattr(owner, name)

    @wraps(method)
    def heard(*arguments: Any, **keywords: Any) -> Any:
        listener(*arguments, **keywords)
        return method(*arguments, **keywords)

    setattr(owner, name, heard)


def _timer_started(timer: Any) -> None:
    if timer.name in TIMERS:
        stage(TIMERS[timer.name])


def _training_begins(*_: Any, **__: Any) -> None:
    """The validation before the first step has no timer. By now the trainer's module has been imported."""
    for module, name in _TRAINERS.items():
        if trainer := getattr(sys.modules.get(module), name, None):
            _before(trainer, "_validate", lambda *_, **__: stage(Stage.VALIDATION))


def _step_logged(_: Any, data: Mapping[str, Any], step: int, *__: Any, **___: Any) -> None:
    if step:
        step_done(int(step), {name: float(data[key]) for name, key in _LENGTHS.items() if key in data})


def _unique_for_sockets(get_job_id: Callable[[Any], str]) -> Callable[[Any], str]:
    """verl names sockets in /tmp after Ray's job id, which is the same in every fresh cluster, so two jobs on
    one machine would send each other their weights. Only the code that builds those names sees the suffix."""

    @wraps(get_job_id)
    def job_id(context: Any) -> str:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        suffix = os.environ.get(RUN_VARIABLE) if caller.startswith("verl.workers.rollout.") else None
        return f"{get_job_id(context)}-{suffix}" if suffix else get_job_id(context)

    return job_id


def _overlook_newer_trl() -> None:
    """If TRL is installed, verl imports its value head for every model, and dies now that TRL has none.
    Without this, one environment could not measure both."""
    from verl.utils import import_utils

    trl = find_spec("trl")
    homes = ("experimental/ppo", "models/modeling_value_head.py")
    if trl and trl.origin and not any((Path(trl.origin).parent / home).exists() for home in homes):
        import_utils.is_trl_available = lambda: False
