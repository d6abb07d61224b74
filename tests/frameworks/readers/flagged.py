"""The checks that hold for every framework that takes flags."""

import json

from tests.frameworks.readers.inputs import job_of
from vrambench.frameworks.overrides import job_with, overrides_for
from vrambench.memory.forecast import forecast_reading
from vrambench.spec import Job

VALUES = (
    "0",
    "1",
    "2",
    "3",
    "16",
    "-1",
    "0.5",
    "1e9",
    "99999999999",
    "null",
    "True",
    "x",
    "[1,2]",
    "''",
    "nan",
)


def is_written(reading, changes):
    overrides = overrides_for(reading, changes)
    assert overrides
    job = job_with(reading, overrides)
    assert {path: job.at(path) for path in changes} == changes
    return overrides


def reads_back(reading):
    saved = json.dumps(forecast_reading(reading).to_dict())
    assert Job.from_dict(json.loads(saved)["job"]) == reading.job
    assert job_of(saved, gpu=None, vllm_version=None, verl_version=None, trl_version=None) == reading.job


def crash_log(actor, *frames):
    lines = ["Traceback (most recent call last):", f"ray.exceptions.RayTaskError: ray::{actor}() (pid=71)"]
    for file, function in frames:
        lines += [f'  File "/opt/{file}", line 90, in {function}', "    result = step()"]
    return "\n".join([*lines, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 9.00 GiB.", ""])
