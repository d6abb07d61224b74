"""Changes to a job, written as overrides in the user's own framework, version and spelling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vrambench.errors import InputError
from vrambench.frameworks.dialects import DIALECTS, Dialect
from vrambench.frameworks.fields import explicit, option_fields
from vrambench.frameworks.hydra_syntax import format_value
from vrambench.frameworks.inputs import Inputs, SourcedReading
from vrambench.frameworks.request import parse_overrides
from vrambench.frameworks.settings import Source, flatten
from vrambench.frameworks.trl import launch_config
from vrambench.frameworks.verl import launch_arguments
from vrambench.spec import Job, Reading

_ROUNDS = 4
_UNKNOWN = object()


def overrides_for(reading: Reading, changes: dict[str, Any]) -> list[str] | None:
    """The `key=value` strings that, appended to the input, give `reading.job.changed(changes)`.

    None if the framework cannot express that job, or would refuse it for a reason that the present job
    does not share. TRL works out `rollout.max_num_seqs` and `max_batched_tokens` itself, so those follow
    the change; `job_with` gives the job as it then is.
    """
    inputs, dialect = inputs_of(reading), DIALECTS[reading.job.framework]
    job, config = dialect.read(inputs)
    target = job.changed(changes)
    settable = option_fields(target).keys() - dialect.derived
    if any(_differ(job, target, path) for path in changes.keys() - settable):
        return None
    if dialect.refusals(target, config).keys() - dialect.refusals(job, config).keys():
        return None
    try:
        return _settle(dialect, inputs, job, config, target)
    except InputError:
        return None


def job_with(reading: Reading, overrides: Sequence[str]) -> Job:
    """The reading's job once these overrides are appended to its input."""
    inputs, dialect = inputs_of(reading), DIALECTS[reading.job.framework]
    before = option_fields(dialect.read(inputs)[0])
    job = dialect.read(_appended(inputs, overrides))[0]
    # What was put into the reading's job afterwards, such as real lengths, stays.
    kept = {path: value for path, value in option_fields(reading.job).items() if before.get(path) != value}
    kept = {path: value for path, value in kept.items() if option_fields(job).get(path) == before.get(path)}
    lengths = replace(job.lengths, workload=reading.job.lengths.workload, profile=reading.job.lengths.profile)
    parts = {name: getattr(job, name) for name in ("gpus", "nodes", "rollout", "trainer", "schedule")}
    return reading.job.changed(parts | {"lengths": lengths}).changed(kept)


def inputs_of(reading: Reading) -> Inputs:
    """What the reading was made from; for a job that came from elsewhere, its own launch settings."""
    job = reading.job
    if isinstance(reading, SourcedReading) and reading.inputs:
        return reading.inputs
    if job.framework == "trl":
        settings = tuple(flatten(launch_config(job), "the job"))
    else:
        settings = tuple(
            replace(setting, place="the job") for setting in parse_overrides(launch_arguments(job))
        )
    source = Source(job.framework, settings)
    return Inputs(source, job.model, job.device, job.versions, generation_only=job.trainer is None)


def _differ(job: Job, target: Job, path: str) -> bool:
    first: Any = job
    second: Any = target
    for name in path.split("."):
        first, second = getattr(first, name, None), getattr(second, name, None)
    return bool(first != second)


def _appended(inputs: Inputs, overrides: Sequence[str]) -> Inputs:
    return replace(inputs, overrides=(*inputs.overrides, *parse_overrides(overrides)))


def _settle(dialect: Dialect[Any], inputs: Inputs, job: Job, config: Any, target: Job) -> list[str] | None:
    """Set the options of each field that is wrong, read again, and so pin whatever moved with them."""
    wanted, written = option_fields(explicit(target)), dialect.options_for(target, config)
    chosen: dict[str, str] = {}
    present = config
    for _ in range(_ROUNDS):
        found = option_fields(explicit(job))
        wrong = [path for path in wanted if found.get(path) != wanted[path] and path not in dialect.derived]
        if not wrong:
            return list(chosen.values())
        # Fields that only follow others in the target get their turn if they are still wrong afterwards.
        stated = option_fields(target)
        leading = [path for path in wrong if stated.get(path) == wanted[path] and path in written]
        for path in leading or wrong:
            for key, value in written.get(path, {}).items():
                if _is_needed(key, value, present, path, inputs):
                    if (override := dialect.spelt(key, value, config)) is None:
                        return None
                    chosen[key] = override
        job, present = dialect.read(_appended(inputs, list(chosen.values())))
    return None


def _is_needed(key: str, value: Any, config: Any, path: str, inputs: Inputs) -> bool:
    """Whether the option has another value so far. The GPUs are set in full, to win over `--gpus`."""
    if path in ("gpus", "nodes") and key in (
        config.options.spelling["gpus"],
        config.options.spelling["nodes"],
    ):
        if inputs.gpus is not None or (inputs.local_gpus and not config.options.has(key)):
            return True
    present = config.options.peek(key, lambda same: same, _UNKNOWN)
    return (
        present is _UNKNOWN
        or format_value(present).strip("'").lower() != format_value(value).strip("'").lower()
    )
