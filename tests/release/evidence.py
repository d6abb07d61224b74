"""Made-up evidence, written by the runner's own writers, as ada would have left it on gpu-017."""

import json
import os
import time
from dataclasses import replace

from tests.jobs import level
from vrambench.measure.gpus.base import Gpu
from vrambench.measure.record import Ending, Environment, Record, write_ending
from vrambench.measure.store import concluded, timestamp, write_record
from vrambench.measure.trace import TraceWriter
from vrambench.spec import Device, State
from vrambench.study.collecting import collect_study
from vrambench.study.design import Measuring, NamedJob, Protocol
from vrambench.study.ledger import SlotLaunch
from vrambench.study.opening import sealed_matrix
from vrambench.study.recording import record_slot
from vrambench.study.seal import Code
from vrambench.study.sealing import seal_study
from vrambench.study.verifying import check_study

SECRETS = (b"adalove", b"gpu-017", b"gpu-018", b"cluster.example", b"/home/", b"/gpfs", b"10.1.2.3")
LOG = """\
\x1b[36m(TaskRunner pid=7, ip=10.1.2.3)\x1b[0m /gpfs/home/adalove/venv/lib/torch/cuda.py:12: UserWarning: slow
gpu-018:411:411 [0] NCCL INFO Using network IB
saving to /scratch/adalove/out on gpu-017.cluster.example
"""
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"


def write_run(folder, run_id, seed=1, peak_mib=30000, *, job=None, log=LOG, start_s=1.8e9, **fields):
    """A run of one step. It fails if its log says that memory ran out."""
    job = job or level(changes={"model.name": "/gpfs/home/adalove/models/qwen"})
    if fields.get("rehearsal"):
        job = replace(job, device=Device("CPU", 40960, 40960, "cpu"))
    folder.mkdir(parents=True)
    gpus = [Gpu(f"GPU-{index}", job.device.name, index, 40960, "nvml") for index in range(job.gpus)]
    with (folder / "trace.csv").open("w") as stream:
        trace = TraceWriter(stream, gpus, 50)
        for tick, used_mib in enumerate((0, 900, peak_mib, 0)):
            trace.add(start_s + tick, [used_mib] * job.gpus, 2000)
        trace.close()
    marks = [{"stage": "rollout", "time_s": start_s + 1.5}, {"step": 1, "lengths": {}}]
    (folder / "marks.jsonl").write_text("".join(json.dumps(mark) + "\n" for mark in marks))
    size = (folder / "log.txt").write_bytes(log.encode())
    write_ending(folder, Ending("exited", start_s, start_s + 3, int(OOM in log), log_bytes=size))
    record = Record(
        state=State.UNRESOLVED,
        run_id=run_id,
        request_id="request-0",
        attempt=1,
        rehearsal=False,
        job=job,
        command=("/gpfs/home/adalove/venv/bin/python", "-m", "verl.trainer.main_ppo"),
        seed=seed,
        steps=1,
        interval_ms=50.0,
        margin_mib=job.margin_mib,
        started_at=timestamp(start_s),
        environment=Environment("gpu-017.cluster.example", "Linux", "3.11.7", 8, 65536, {}, {}, {}),
    )
    write_record(folder, replace(record, **fields))
    write_record(folder, concluded(folder))
    return folder


def write_seeds(folder, peaks_mib=(30000, 30010, 39000)):
    for seed, peak_mib in enumerate(peaks_mib, 1):
        write_run(folder / f"seed-{seed}" / "attempt-1", f"run-{seed}", seed, peak_mib)
    return folder


def tree(folder):
    """Every file's bytes, by its name."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def write_study(
    folder,
    *,
    slots=3,
    name="trial",
    model="Qwen/Qwen2.5-3B-Instruct",
    models=(),
    saved_as="utf-8",
    variables=None,
    **fields,
):
    """A sealed study of one job and three seeds, of which the first `slots` have run."""
    folder.mkdir(parents=True)
    job = level(changes={"model.name": model})
    design = Protocol(
        name, (1, 2, 3), jobs=(NamedJob("c2", job, variables=variables),), measuring=Measuring(steps=1)
    )
    (folder / "protocol.json").write_text(json.dumps(design.to_dict()), encoding=saved_as)
    guess = folder.with_name(f"{folder.name}-guess.csv")
    guess.write_text(f"query_id,predicted_state\n{name}-c2,within_margin\n")
    seal_study(folder, [("guess", guess)], [("guess", path) for path in models])
    guess.unlink()
    return run_slots(folder, range(slots), **fields)


def run_slots(folder, numbers, **fields):
    ledger, matrix = check_study(folder).ledger(), sealed_matrix(folder)
    for slot in (matrix.slots[number] for number in numbers):
        ledger.append(SlotLaunch(slot.slot_id, "gpu", "local", Code("0.1.0", "0" * 64)))
        provenance = {
            "study": "trial",
            "configuration_id": slot.configuration_id,
            "slot_id": slot.slot_id,
            "seal_sha256": ledger.seal_sha256,
            "execution_commit": "c" * 40,
        }
        place, run_id = folder / "runs" / slot.slot_id / "attempt-1", f"run-{os.urandom(8).hex()}"
        job = matrix.target[slot.configuration_id].job
        write_run(place, run_id, slot.seed, job=job, start_s=time.time() + 1, provenance=provenance, **fields)
        record_slot(ledger, slot.slot_id)
    collect_study(folder)
    return folder
