"""A job that makes no progress."""

from types import SimpleNamespace

import pytest

from vrambench.measure.request import Request
from vrambench.measure.stall import StallWatch

WAITING = "\x1b[36m(autoscaler +1m5s)\x1b[0m Warning: The following resource request cannot be scheduled\n"


class Process:
    cpu_s, read_bytes, write_bytes = 0.0, 0, 0

    def cpu_times(self):
        return (self.cpu_s, 0, 0, 0)

    def io_counters(self):
        return self


@pytest.mark.parametrize(
    ("job", "stopped_s"),
    [
        ({}, 610),
        ({"cores": 0.03, "log.txt": WAITING}, 610),
        ({"log.txt": "step 3\n"}, None),
        ({"marks.jsonl": "{}\n"}, None),
        ({"cores": 1}, 7210),
        ({"bytes": 10**7}, 7210),
        ({"cores": 1, "plain": True}, None),
        ({"plain": True}, 610),
        ({"limit_s": 0}, None),
    ],
)
def test_when_a_job_counts_as_stalled(tmp_path, job, stopped_s):
    process, time = Process(), SimpleNamespace(now_s=0)
    limit_s = job.get("limit_s", Request(tmp_path, command=("true",)).stall_s)
    watch = StallWatch(tmp_path, limit_s, lambda: [process], plain="plain" in job, clock=lambda: time.now_s)
    while time.now_s < 8000 and not watch.stalled():
        time.now_s += 10
        process.cpu_s += 10 * job.get("cores", 0)
        process.read_bytes += 10 * job.get("bytes", 0)
        for name in job.keys() & {"log.txt", "marks.jsonl"}:
            with (tmp_path / name).open("a") as stream:
                stream.write(job[name])
    assert time.now_s == (stopped_s or 8000)


def test_a_stalled_job_is_stopped_and_recorded(bench):
    record = bench.record('gpu.use(700); vrambench.stage("rollout"); time.sleep(600)', "--stall", 2)
    assert (record["state"], record["failure_kind"]) == ("unresolved", "stalled")
    assert (record["terminal_stage"], record["observed_peak_mib"]) == ("rollout", 1200)
