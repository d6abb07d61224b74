"""Changes to a job, written as overrides in the user's own framework, version and spelling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vrambench.config.hydra_syntax import format_value
from vrambench.errors import InputError
from vrambench.frameworks.dialects import Dialect, dialect_of
from vrambench.frameworks.fields import explicit, option_fields
from vrambench.frameworks.inputs import Inputs, SourcedReading
from vrambench.frameworks.refusals.rule import Fault
from vrambench.frameworks.refusals.table import Refusal, find_refusals, refusals_of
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
    overrides, added = _written(reading, changes)
    return None if added else overrides


def job_with(reading: Reading, overrides: Sequence[str]) -> Job:
    """The reading's job once these overrides are appended to its input."""
    return _read_again(reading, overrides)[0]


def reading_with(reading: Reading, overrides: Sequence[str]) -> Reading:
    """The whole reading once these overrides are appended: also what it then refuses and leaves out."""
    job, config, inputs = _read_again(reading, overrides)
    options, unmodelled = config.options, reading.unmodelled
    if _is_sourced(reading):
        dialect = dialect_of(job.framework)
        old_job, old = dialect.read(inputs_of(reading))
        dialect.name_leftovers(old_job, old, inputs.source.ran)
        dialect.name_leftovers(job, config, inputs.source.ran)
        kept = (part for part in unmodelled if part not in old.options.unmodelled)
        unmodelled = tuple(dict.fromkeys((*kept, *options.unmodelled)))
    assumed = options.assumed | refusals_of(job, options, inputs.source)
    return SourcedReading(job, assumed, unmodelled, options.spelling, inputs)


def refusals_in(reading: Reading) -> list[Refusal]:
    """The rules that the reading's job breaks, with what would clear each."""
    if not _is_sourced(reading):
        return find_refusals(reading.job)
    inputs = inputs_of(reading)
    return find_refusals(reading.job, _config(inputs).options, inputs.source)


def overrides_clearing(reading: Reading, fault: Fault) -> list[str] | None:
    """The overrides that remove one fault, though they may bring another to light. None if there are none."""
    if fault.changes:
        return _written(reading, fault.changes)[0] or None
    dialect, config = dialect_of(reading.job.framework), _config(inputs_of(reading))
    spelt = [dialect.spelt(key, value, config) for key, value in fault.settings.items()]
    return list(filter(None, spelt)) if spelt and all(spelt) else None


def inputs_of(reading: Reading) -> Inputs:
    """What the reading was made from; for a job that came from elsewhere, its own launch settings."""
    job = reading.job
    if isinstance(reading, SourcedReading) and reading.inputs:
        return reading.inputs
    return Inputs(source_of(job, "the job"), job.model, job.device, job.versions)


def _is_sourced(reading: Reading) -> bool:
    return isinstance(reading, SourcedReading) and reading.inputs is not None


def _config(inputs: Inputs) -> Any:
    return dialect_of(inputs.source.framework or "verl").read(inputs)[1]


def _read_again(reading: Reading, overrides: Sequence[str]) -> tuple[Job, Any, Inputs]:
    inputs, dialect = inputs_of(reading), dialect_of(reading.job.framework)
    before = option_fields(dialect.read(inputs)[0])
    inputs = _appended(inputs, overrides)
    after, config = dialect.read(inputs)
    moved = {path for path, value in option_fields(after).items() if before.get(path, _UNKNOWN) != value}
    moved |= before.keys() - option_fields(after).keys()
    # Only what the overrides moved is taken over, so that real lengths put in afterwards stay.
    outermost = (path for path in moved if path.rpartition(".")[0] not in moved)
    return reading.job.changed({path: after.at(path) for path in outermost}), config, inputs


def _written(reading: Reading, changes: dict[str, Any]) -> tuple[list[str] | None, bool]:
    """The overrides for some changes, and whether they add a refusal."""
    inputs, dialect = inputs_of(reading), dialect_of(reading.job.framework)
    job, config = dialect.read(inputs)
    target = job.changed(changes)
    settable = option_fields(target).keys() - set(dialect.derived)
    if any(reading.job.at(path) != changes[path] for path in changes.keys() - settable):
        return None, False
    try:
        overrides, changed, present = _settle(dialect, inputs, job, config, target)
    except InputError:
        return None, False
    after = find_refusals(changed, present.options, inputs.source)
    before = find_refusals(job, config.options, inputs.source) if after else ()
    return overrides, bool({each.key for each in after} - {each.key for each in before})


def _appended(inputs: Inputs, overrides: Sequence[str]) -> Inputs:
    return replace(inputs, overrides=(*inputs.overrides, *parse_overrides(overrides)))


def _settle(
    dialect: Dialect[Any], inputs: Inputs, job: Job, config: Any, target: Job
) -> tuple[list[str] | None, Job, Any]:
    """Set the options of each field that is wrong, read again, and so pin whatever moved with them.

    Returns the overrides, and the job and configuration that they give.
    """
    wanted, written = option_fields(explicit(target)), dialect.options_for(target, config)
    chosen: dict[str, str] = {}
    present = config
    for _ in range(_ROUNDS):
        found = option_fields(explicit(job))
        wrong = [path for path in wanted if found.get(path) != wanted[path] and path not in dialect.derived]
        if not wrong:
            return list(chosen.values()), job, present
        # Fields that only follow others in the target get their turn if they are still wrong afterwards.
        stated = option_fields(target)
        leading = [path for path in wrong if stated.get(path) == wanted[path] and path in written]
        for path in leading or wrong:
            for key, value in written.get(path, {}).items():
                if _is_needed(key, value, present, inputs):
                    if (override := dialect.spelt(key, value, config)) is None:
                        return None, job, present
                    chosen[key] = override
        job, present = dialect.read(_appended(inputs, list(chosen.values())))
    return None, job, present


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
