"""Made-up run folders, written by the product's own writers and judged by its own rules."""

import json
import time

from tests.jobs import level
from vrambench.measure.gpus.base import Gpu
from vrambench.measure.layout import LOG, MARKS, trace_path
from vrambench.measure.record import Ending, Environment, Record, write_ending
from vrambench.measure.store import concluded, timestamp, write_record
from vrambench.measure.trace import TraceWriter
from vrambench.spec import State
from vrambench.study.ledger import SlotLaunch
from vrambench.study.opening import sealed_matrix
from vrambench.study.recording import record_slot
from vrambench.study.seal import this_code
from vrambench.study.verifying import check_study

START_S = 1_800_000_000.0
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
STEP = [
    ("rollout", 14, 33_500),
    ("old_logprob", 4, 13_000),
    ("reference_logprob", 3, 12_500),
    ("actor_update", 9, 17_000),
    ("weight_sync", 3, 35_900),
]


def stages_of(steps):
    return [("initializing", 25, 31_000), *STEP * steps]


def make_run(
    folder, stages, *, job=None, rehearsal=False, log="", spike=None, every_s=0.25, nodes=1, **record
):
    """`stages` are (name, seconds, peak MiB). `spike` is (seconds since the start, MiB), for one sample."""
    folder.mkdir(parents=True)
    marks, time_s, steps = [], START_S, 0
    for name, seconds, _ in stages:
        marks.append({"time_s": time_s, "stage": name})
        time_s += seconds
        if name == "weight_sync":
            steps += 1
            marks.append({"time_s": time_s, "step": steps, "lengths": {}})
    for node in range(nodes):
        _write_trace(folder, node, stages, rehearsal, spike if node == nodes - 1 else None, every_s)
    (folder / MARKS).write_text("".join(json.dumps(mark) + "\n" for mark in marks))
    (folder / LOG).write_bytes(data := log.encode(errors="replace"))
    write_ending(folder, Ending("exited", START_S, time_s, int(bool(log)), log_bytes=len(data)))
    values = {
        "state": State.UNRESOLVED,
        "run_id": f"run-{folder.name}",
        "request_id": "request-1",
        "attempt": 1,
        "rehearsal": rehearsal,
        "job": level() if job is None else job or None,
        "command": ("python", "train.py"),
        "interval_ms": every_s * 1000,
        "margin_mib": 2048,
        "nodes": nodes,
        "started_at": timestamp(START_S),
        "environment": Environment("node1", "Linux", "3.11", 8, 512_000, {"nvidia": "570"}, {}, {}),
    }
    write_record(folder, Record(**values | record))
    write_record(folder, concluded(folder))
    return folder


def _write_trace(folder, node, stages, rehearsal, spike, every_s):
    gpus = [
        Gpu(f"GPU-{node}-{i}", "NVIDIA A100-SXM4-40GB", i, 40_960, "nvml", 500, node=node) for i in (0, 1)
    ]
    gpus = [Gpu("host", "CPU", 0, 64_000, "host")] if rehearsal else gpus
    with trace_path(folder, node).open("w") as stream:
        writer, tick = TraceWriter(stream, gpus, every_s * 1000), 0
        for _, seconds, peak in stages:
            count = round(seconds / every_s)
            for at in range(count):
                mib = round(500 + (peak - 500) * min(1, (0.6 if tick > at else 0) + 2 * at / count))
                if spike and tick == round(spike[0] / every_s):
                    mib = spike[1]
                writer.add(START_S + tick * every_s, [max(500, mib - 900), mib][-len(gpus) :], 9000)
                tick += 1
        writer.close()


def run_slots(study, peaks_mib, *, rehearsal=False):
    """Put runs on a sealed study's record, as its runner would. `peaks_mib` is by level; None is a crash."""
    ledger, matrix = check_study(study).ledger(), sealed_matrix(study)
    for slot in matrix.slots:
        name = slot.configuration_id.rpartition("-")[2]
        if name not in peaks_mib:
            continue
        job, peak = matrix.target[slot.configuration_id].job, peaks_mib[name]
        ledger.append(SlotLaunch(slot.slot_id, "cpu" if rehearsal else "gpu", "local", this_code()))
        make_run(
            study / "runs" / slot.slot_id / "attempt-1",
            [("initializing", 2, 9000), ("weight_sync", 2, peak + slot.seed if peak else 40_000)],
            job=job.changed({"device.vendor": "cpu"}) if rehearsal else job,
            rehearsal=rehearsal,
            log="" if peak else OOM,
            run_id=slot.slot_id,
            seed=slot.seed,
            started_at=timestamp(time.time()),
            provenance={"slot_id": slot.slot_id, "seal_sha256": ledger.seal_sha256},
        )
        record_slot(ledger, slot.slot_id)
