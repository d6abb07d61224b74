"""Run folders written by hand, as the supervisor and the sampler would leave them."""

import json

from vrambench.frameworks.request import JobRequest, read_job
from vrambench.measure.gpus.base import Gpu
from vrambench.measure.layout import trace_path
from vrambench.measure.machine import describe_environment
from vrambench.measure.record import Ending, Record, write_ending
from vrambench.measure.store import concluded, write_record
from vrambench.measure.trace import TraceWriter
from vrambench.spec import State

GPUS = (Gpu("GPU-a", "A100", 0, 40960, "nvml"), Gpu("GPU-b", "A100", 1, 40960, "nvml"))
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
ENVIRONMENT = describe_environment({}, {})


def study_job(**changes):
    return read_job(JobRequest(config="c2")).job.changed(changes)


def write_trace(folder, readings, events=()):
    """`readings` are (time, memory of each device)."""
    with trace_path(folder).open("w") as stream:
        trace = TraceWriter(stream, GPUS, 10)
        for time_s, used_mib in readings:
            trace.add(time_s, list(used_mib), 100)
        for name, details in events:
            trace.event(name, **details)
        trace.close()


def write_run(folder, *, peak_mib=30000, log="", steps_done=2, cause="exited", code=0, events=(), **fields):
    """A two-step job that peaks in its rollout."""
    folder.mkdir(parents=True, exist_ok=True)
    write_trace(folder, [(100.0, (500, 500)), (100.2, (900, peak_mib)), (100.4, (700, 800))], events)
    marks = [{"time_s": 100.1, "stage": "rollout"}, {"time_s": 100.3, "stage": "actor_update"}]
    marks += [{"step": n, "lengths": {"mean_response": 100 * n}} for n in range(1, steps_done + 1)]
    (folder / "marks.jsonl").write_text("".join(json.dumps(mark) + "\n" for mark in marks))
    (folder / "log.txt").write_text(log)
    write_ending(folder, Ending(cause, 100.0, 100.4, code, log_bytes=len(log)))
    asked = {
        "run_id": f"run-{folder.name}",
        "request_id": "request1-0",
        "job": study_job(),
        "steps": 2,
        "rehearsal": False,
        "started_at": "2026-01-01T00:00:00+00:00",
    }
    always = {"attempt": 1, "command": ("train",), "interval_ms": 10.0, "margin_mib": 2048}
    write_record(folder, Record(state=State.UNRESOLVED, environment=ENVIRONMENT, **always, **asked | fields))
    write_record(folder, concluded(folder))
    return folder
