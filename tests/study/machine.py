"""A stand-in for the GPUs: it leaves the evidence that a run would, at once."""

import json
import time
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from vrambench.measure.campaign import Result
from vrambench.measure.gpus.base import Gpu
from vrambench.measure.layout import trace_path
from vrambench.measure.machine import describe_environment
from vrambench.measure.record import Ending, Record, write_ending
from vrambench.measure.store import concluded, load_run, new_attempt, timestamp, write_record
from vrambench.measure.trace import TraceWriter
from vrambench.spec import Device, State

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
SECONDS = 2
ENVIRONMENT = describe_environment({}, {})


@dataclass(frozen=True)
class Ends:
    peak_mib: int = 30000
    log: str = "step 2 done\n"
    code: int = 0
    cause: str = "exited"


FITS, CROWDED = Ends(), Ends(40000)
OUT_OF_MEMORY = Ends(40900, OOM, 1)
CRASHES = Ends(900, "ValueError: no such data\n", 1)
LOSES_SAMPLER = Ends(900, "", -15, "sampler_failed")
INTERRUPTED = Ends(900, "", -15, "interrupted")


def write_attempt(request, ends=FITS, started_s=None):
    folder, number = new_attempt(request.output)
    start_s = started_s or time.time()
    cpu = request.device == "cpu"
    job = replace(request.job, device=Device("CPU", 40960, 40960, "cpu")) if cpu else request.job
    with trace_path(folder).open("w") as stream:
        trace = TraceWriter(stream, [Gpu("GPU-a", "A100", 0, 40960, "host" if cpu else "nvml")], 500)
        for after_s, used_mib in ((0, 500), (1, ends.peak_mib), (SECONDS, 500)):
            trace.add(start_s + after_s, [used_mib], 100)
        trace.close()
    marks = [{"time_s": start_s + 0.5, "stage": "rollout"}]
    marks += [] if ends.code else [{"step": request.steps, "lengths": {}}]
    (folder / "marks.jsonl").write_text("".join(json.dumps(mark) + "\n" for mark in marks))
    (folder / "log.txt").write_text(ends.log)
    write_ending(folder, Ending(ends.cause, start_s, start_s + SECONDS, ends.code, log_bytes=len(ends.log)))
    record = Record(
        state=State.UNRESOLVED,
        run_id=f"run-{request.output.name}-{number}",
        request_id=request.id,
        attempt=number,
        rehearsal=cpu,
        job=job,
        command=("train",),
        seed=request.seed,
        steps=request.steps,
        interval_ms=500.0,
        margin_mib=job.margin_mib,
        started_at=timestamp(start_s),
        environment=ENVIRONMENT,
        provenance=request.provenance,
    )
    write_record(folder, record)
    write_record(folder, concluded(folder))
    return load_run(folder)


@dataclass
class Machine:
    """`script` gives, for the slots whose id holds a key, how each attempt ends; the last one repeats.
    A function in it is called with the request instead."""

    script: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)
    batches: list = field(default_factory=list)

    @property
    def ran(self):
        return [request.output.name for request in self.requests]

    def run(self, requests, redo, observer):
        self.batches.append(len(requests))
        for request in requests:
            endings = next((own for key, own in self.script.items() if key in request.output.name), [FITS])
            ends = endings[min(self.ran.count(request.output.name), len(endings) - 1)]
            self.requests.append(request)
            yield Result(request, ends(request) if callable(ends) else write_attempt(request, ends), True)

    def stand_in(self, monkeypatch):
        monkeypatch.setattr("vrambench.study.running.Local", lambda: self)
        ready = SimpleNamespace(require=lambda: None)
        monkeypatch.setattr("vrambench.study.running.preflight", lambda *_: ready)
        monkeypatch.setattr("vrambench.measure.slurm.Slurm.run", lambda _, *arguments: self.run(*arguments))
        return self
