"""What `predict` and `plan` are asked, from Python and from the command line alike."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict

from vrambench.config.hydra_syntax import format_value
from vrambench.errors import InputError
from vrambench.fitting.profiles import constants_for
from vrambench.frameworks.refusals.table import refusals_of
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.memory.constants import Constants
from vrambench.spec import Job, Reading

if TYPE_CHECKING:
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
    verl_version: str
    trl_version: str
    vllm_version: str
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
