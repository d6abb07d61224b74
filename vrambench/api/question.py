"""`vrambench.predict` and `vrambench.plan`, and the question that they share with the command line."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict, Unpack

from vrambench.catalog.devices import resolve_device
from vrambench.config.hydra_syntax import format_value
from vrambench.errors import InputError
from vrambench.fitting.profiles import constants_for
from vrambench.frameworks.refusals import refusals_of
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.memory.constants import Constants
from vrambench.memory.forecast import forecast_reading
from vrambench.spec import Forecast, Job, Reading

if TYPE_CHECKING:
    from vrambench.advice.plan import Plan
    from vrambench.frameworks.lengths import ObservedLengths

Place = str | os.PathLike[str]
Overrides = Iterable[str] | Mapping[str, object]


class JobOptions(TypedDict, total=False):
    """The command line's flags, under the same names. A size is MiB, or text such as "80GB"."""

    text: str  # in place of a file
    gpu: str
    gpu_memory: str | int
    gpus: int
    model: str
    config: str
    workload: str
    framework: str
    framework_version: str
    verl_version: str
    trl_version: str
    vllm_version: str
    sglang_version: str
    host_memory: str | int
    already_used: str | int
    margin: str | int
    env: Mapping[str, str]
    generation_only: bool


@dataclass(frozen=True, slots=True)
class Question:
    """A job with its real lengths, if any were given, and the constants to forecast it with."""

    reading: Reading
    constants: Constants
    observed: "ObservedLengths | None" = None


def subject_of(job: Job | Place | None, overrides: Overrides, options: JobOptions) -> JobRequest | Reading:
    """What Python's arguments describe."""
    if isinstance(overrides, Mapping):
        listed = tuple(f"{key}={format_value(value)}" for key, value in overrides.items())
    else:
        listed = (overrides,) if isinstance(overrides, str) else tuple(overrides)
    if not isinstance(job, Job):
        return JobRequest(source=None if job is None else os.fspath(job), overrides=listed, **options)
    if listed or options:
        raise InputError("a Job is complete as it is; change it with Job.changed, not with options.")
    return Reading(job, refusals_of(job))


def ask(subject: JobRequest | Reading, lengths: Place | None = None, profile: str | None = None) -> Question:
    """Read the job, its lengths and the profile."""
    reading = subject if isinstance(subject, Reading) else read_job(subject)
    constants = constants_for(profile)
    if lengths is None:
        return Question(reading, constants)

    from vrambench.advice.growth import with_lengths
    from vrambench.frameworks.lengths import read_lengths

    observed = read_lengths(lengths, model=reading.job.model.name)
    return Question(with_lengths(reading, observed, constants), constants, observed)


def predict(
    job: Job | Place | None = None,
    overrides: Overrides = (),
    *,
    lengths: Place | None = None,
    worst_case: bool = False,
    profile: str | None = None,
    allow_unmodelled: bool = False,
    **options: Unpack[JobOptions],
) -> Forecast:
    """Forecast a job's memory, as `vrambench predict` does; `.to_dict()` gives that command's JSON.

    `job` is a `Job`, or a launch script or configuration, which is read and never run. Without it, `config`
    or `model` describes the job. `overrides` are `key=value` strings or a mapping. `lengths` is a trainer
    state, log or Parquet file with the real lengths, and `worst_case` uses the caps all the same. `profile`
    names a calibration. With `allow_unmodelled`, parts that are not counted do not make a job unsafe.
    The other keywords are the command's flags: `gpu="H100"`, `gpus=8` and so on.
    Raises `InputError` on bad input or an impossible job.
    """
    question = ask(subject_of(job, overrides, options), lengths, profile)
    return forecast_reading(
        question.reading, question.constants, worst_case=worst_case, allow_unmodelled=allow_unmodelled
    )


def plan(
    job: Job | Place | None = None,
    overrides: Overrides = (),
    *,
    lengths: Place | None = None,
    worst_case: bool = False,
    allow_unmodelled: bool = False,
    profile: str | None = None,
    min_gpus: bool = False,
    compare: Iterable[str] = (),
    **options: Unpack[JobOptions],
) -> "Plan":
    """Say what to change, as `vrambench plan` does; `.to_dict()` gives that command's JSON.

    The job is given as to `predict`. `min_gpus` also finds the fewest GPUs that would do, and `compare`
    does so for each of the GPU types that it names. While some of the job's memory is not modelled, the
    options are `withheld` unless `allow_unmodelled`. Raises `InputError` on bad input or an impossible job.
    """
    from vrambench.advice import plan as planning  # which a forecast need not wait for

    question = ask(subject_of(job, overrides, options), lengths, profile)
    devices = [resolve_device(name)[0] for name in ([compare] if isinstance(compare, str) else compare)]
    return planning.plan(
        question.reading,
        question.constants,
        worst_case=worst_case,
        allow_unmodelled=allow_unmodelled,
        min_gpus=min_gpus,
        devices=devices,
    )
