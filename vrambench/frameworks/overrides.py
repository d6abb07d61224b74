"""Changes to a job, written as overrides in the user's own framework, version and spelling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vrambench.errors import InputError
from vrambench.frameworks.dialects import Dialect, dialect_of
from vrambench.frameworks.fields import explicit, option_fields
from vrambench.frameworks.hydra_syntax import format_value
from vrambench.frameworks.inputs import Inputs, SourcedReading
from vrambench.frameworks.request import parse_overrides
from vrambench.frameworks.stored import source_of
from vrambench.spec import Job, Reading

_ROUNDS = 4
_UNKNOWN = object()


def overrides_for(reading: Reading, changes: dict[str, Any]) -> list[str] | None:
    """The `key=value` strings that, appended to the input, give `reading.job.changed(changes)`.

    None if the framework cannot express that job, or would refuse it for a reason that the present job
    does not share. TRL works out `rollout.max_num_seqs` and `max_batched_tokens` itself, so those follow
    the change; `job_with` gives the job as it then is.
    """
    inputs, dialect = inputs_of(reading), dialect_of(reading.job.framework)
    job, config = dialect.read(inputs)
    target = job.changed(changes)
    settable = option_fields(target).keys() - set(dialect.derived)
    if any(_at(reading.job, path) != changes[path] for path in changes.keys() - settable):
        return None
    if dialect.refusals(target, config).keys() - dialect.refusals(job, config).keys():
        return None
    try:
        return _settle(dialect, inputs, job, config, target)
    except InputError:
        return None


def job_with(reading: Reading, overrides: Sequence[str]) -> Job:
    """The reading's job once these overrides are appended to its input."""
    inputs, dialect = inputs_of(reading), dialect_of(reading.job.framework)
    before = option_fields(dialect.read(inputs)[0])
    after = dialect.read(_appended(inputs, overrides))[0]
    moved = {path for path, value in option_fields(after).items() if before.get(path, _UNKNOWN) != value}
    moved |= before.keys() - option_fields(after).keys()
    # Only what the overrides moved is taken over, so that real lengths put in afterwards stay.
    outermost = (path for path in moved if path.rpartition(".")[0] not in moved)
    return reading.job.changed({path: _at(after, path) for path in outermost})


def inputs_of(reading: Reading) -> Inputs:
    """What the reading was made from; for a job that came from elsewhere, its own launch settings."""
    job = reading.job
    if isinstance(reading, SourcedReading) and reading.inputs:
        return reading.inputs
    return Inputs(source_of(job, "the job"), job.model, job.device, job.versions)


def _at(job: Job, path: str) -> Any:
    part: Any = job
    for name in path.split("."):
        part = getattr(part, name, None)
    return part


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
                if _is_needed(key, value, present, inputs):
                    if (override := dialect.spelt(key, value, config)) is None:
                        return None
                    chosen[key] = override
        job, present = dialect.read(_appended(inputs, list(chosen.values())))
    return None


def _is_needed(key: str, value: Any, config: Any, inputs: Inputs) -> bool:
    """Whether the option has another value so far. The GPUs are set in full, to win over `--gpus`."""
    options = config.options
    counts_gpus = key in (options.spelling["gpus"], options.spelling["nodes"])
    if counts_gpus and (inputs.gpus is not None or (inputs.local_gpus and not options.has(key))):
        return True
    present = options.peek(key, lambda same: same, _UNKNOWN)
    return (
        present is _UNKNOWN
        or format_value(present).strip("'").lower() != format_value(value).strip("'").lower()
    )
