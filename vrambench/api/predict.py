"""`vrambench.predict`."""

from typing import Unpack

from vrambench.api.question import JobOptions, Overrides, Place, ask, subject_of
from vrambench.memory.forecast import forecast_reading
from vrambench.spec import Forecast, Job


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
