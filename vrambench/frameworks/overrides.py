"""Changes to a job, written as overrides in the user's own framework, version and spelling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vrambench.config.hydra_syntax import format_value
from vrambench.config.options import Config
from vrambench.errors import InputError
from vrambench.frameworks.base import Framework, framework_named
from vrambench.frameworks.fields import explicit, option_fields
from vrambench.frameworks.inputs import Inputs, SourcedReading
from vrambench.frameworks.refusals import Fault, Refusal, find_refusals, refusals_of
from vrambench.frameworks.request import completed, parse_overrides
from vrambench.memory.forecast import unmodelled_of
from vrambench.spec import Job, Reading

_ROUNDS = 4
_UNKNOWN = object()


def overrides_for(reading: Reading, changes: dict[str, Any]) -> list[str] | None:
    """The `key=value` strings that, appended to the input, give `reading.job.changed(changes)`.

    None if the framework cannot express that job, or would refuse it for a reason that the present job
    does not share. Its derived fields follow
    the change; `job_with` gives the job as it then is.
    """
    return framework_named(reading.job.framework).overrides(reading, changes)


def search_overrides(reading: Reading, changes: dict[str, Any]) -> list[str] | None:
    """The same for any framework, from the options that it names for each field."""
    overrides, added = _written(reading, changes)
    return None if added else overrides


def overrides_even_if_refused(reading: Reading, changes: dict[str, Any]) -> list[str] | None:
    """For a change that the user asks for, who should then be told of the refusal that it brings."""
    return _written(reading, changes)[0]


def job_with(reading: Reading, overrides: Sequence[str]) -> Job:
    """The reading's job once these overrides are appended to its input."""
    return reading_with(reading, overrides).job


def reading_with(reading: Reading, overrides: Sequence[str]) -> Reading:
    """The whole reading once these overrides are appended: also what it then refuses and leaves out."""
    inputs, framework = inputs_of(reading), framework_named(reading.job.framework)
    before = option_fields(framework.read(inputs)[0])
    inputs = _appended(inputs, overrides)
    read, config = framework.read(inputs)
    after = option_fields(read)
    moved = {path for path in before | after if before.get(path, _UNKNOWN) != after.get(path, _UNKNOWN)}
    # Only what the overrides moved is taken over, so that real lengths put in afterwards stay.
    job = reading.job.changed({path: read.at(path) for path in moved if path.rpartition(".")[0] not in moved})
    if isinstance(reading, SourcedReading) and reading.inputs:
        changed = completed(job, config, inputs)
        own = unmodelled_of(reading.job)
        kept = (part for part in reading.unmodelled if part not in own)
        return replace(changed, unmodelled=(*kept, *changed.unmodelled))
    assumed = config.options.assumed | refusals_of(job, config, inputs.source)
    return SourcedReading(job, assumed, reading.unmodelled, config.options.spelling, inputs)


def refusals_in(reading: Reading) -> list[Refusal]:
    """The rules that the reading's job breaks, with what would clear each."""
    if not (isinstance(reading, SourcedReading) and reading.inputs):
        return find_refusals(reading.job)
    return find_refusals(reading.job, _config(reading), reading.inputs.source)


def overrides_clearing(reading: Reading, fault: Fault) -> list[str] | None:
    """The overrides that remove one fault, though they may bring another to light. None if there are none."""
    if fault.changes:
        return _written(reading, fault.changes)[0] or None
    framework, config = framework_named(reading.job.framework), _config(reading)
    written = [framework.format_override(key, value, config) for key, value in fault.settings.items()]
    return list(filter(None, written)) if written and all(written) else None


def inputs_of(reading: Reading) -> Inputs:
    """What the reading was made from; for a job that came from elsewhere, its own launch settings."""
    job = reading.job
    if isinstance(reading, SourcedReading) and reading.inputs:
        return reading.inputs
    return Inputs(
        framework_named(job.framework).settings_of(job, "the job"), job.model, job.device, job.versions
    )


def _config(reading: Reading) -> Config:
    config: Config = framework_named(reading.job.framework).read(inputs_of(reading))[1]
    return config


def _written(reading: Reading, changes: dict[str, Any]) -> tuple[list[str] | None, bool]:
    """The overrides for some changes, and whether they add a refusal."""
    inputs, framework = inputs_of(reading), framework_named(reading.job.framework)
    job, config = framework.read(inputs)
    target = job.changed(changes)
    settable = option_fields(target).keys() - set(framework.derived)
    if any(reading.job.at(path) != changes[path] for path in changes.keys() - settable):
        return None, False
    try:
        overrides, changed, present = _settle(framework, inputs, job, config, target)
    except InputError:
        return None, False
    after = find_refusals(changed, present, inputs.source)
    before = find_refusals(job, config, inputs.source) if after else ()
    return overrides, bool({each.key for each in after} - {each.key for each in before})


def _appended(inputs: Inputs, overrides: Sequence[str]) -> Inputs:
    return replace(inputs, overrides=(*inputs.overrides, *parse_overrides(overrides)))


def _settle(
    framework: Framework[Any], inputs: Inputs, job: Job, config: Config, target: Job
) -> tuple[list[str] | None, Job, Config]:
    """Set the options of each field that is wrong, read again, and so pin whatever moved with them.

    Returns the overrides, and the job and configuration that they give.
    """
    wanted, written = option_fields(explicit(target)), framework.options_for(target, config)
    chosen: dict[str, str] = {}
    present = config
    for _ in range(_ROUNDS):
        found = option_fields(explicit(job))
        wrong = [path for path in wanted if found.get(path) != wanted[path] and path not in framework.derived]
        if not wrong:
            return list(chosen.values()), job, present
        # Fields that only follow others in the target get their turn if they are still wrong afterwards.
        stated = option_fields(target)
        leading = [path for path in wrong if stated.get(path) == wanted[path] and path in written]
        for path in leading or wrong:
            for key, value in written.get(path, {}).items():
                if _is_needed(key, value, present, inputs):
                    if (override := framework.format_override(key, value, config)) is None:
                        return None, job, present
                    chosen[key] = override
        job, present = framework.read(_appended(inputs, list(chosen.values())))
    return None, job, present


def _is_needed(key: str, value: Any, config: Config, inputs: Inputs) -> bool:
    """Whether the option has another value so far. The GPUs are set in full, to win over `--gpus`."""
    options = config.options
    counts_gpus = key in (options.spelling.get("gpus"), options.spelling.get("nodes"))
    if counts_gpus and (inputs.gpus is not None or (inputs.local_gpus and not options.has(key))):
        return True
    present = options.peek(key, lambda same: same, _UNKNOWN)
    return (
        present is _UNKNOWN
        or format_value(present).strip("'").lower() != format_value(value).strip("'").lower()
    )
