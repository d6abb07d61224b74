"""`vrambench.plan`."""

from collections.abc import Iterable
from typing import Unpack

from vrambench.advice import plan as planning
from vrambench.api.question import JobOptions, Overrides, Place, ask, subject_of
from vrambench.catalog.devices import resolve_device
from vrambench.spec import Job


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
) -> planning.Plan:
    """Say what to change, as `vrambench plan` does; `.to_dict()` gives that command's JSON.

    The job is given as to `predict`. `min_gpus` also finds the fewest GPUs that would do, and `compare`
    does so for each of the GPU types that it names. While some of the job's memory is not modelled, the
    options are `withheld` unless `allow_unmodelled`. Raises `InputError` on bad input or an impossible job.
    """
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
