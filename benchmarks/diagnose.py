"""Time and peak memory of the log scanner on large logs: `python benchmarks/diagnose.py [MEGABYTES]`.

Each log is piped into a fresh process, which reads all that `predict` takes from it. It
ends in an out-of-memory error that must be found.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable

PREFIX = "\x1b[36m(TaskRunner pid=4711)\x1b[0m "
NAMES = [
    f"{section}/{name}" for section in ("actor", "critic", "rollout_corr") for name in "abcdefghijklmnopqrst"
]
NAMES = [f"{name}_of_the_batch" for name in NAMES] + ["perf/max_memory_allocated_gb", "perf/total_num_tokens"]
NAMES += [
    f"{side}_length/{name}" for side in ("response", "prompt") for name in ("mean", "max", "clip_ratio")
]
NAMES += [f"timing_s/{name}" for name in ("gen", "old_log_prob", "ref", "update_actor", "step")]
METRICS = " - ".join(f"{name}:41.57827568054199" for name in NAMES)
WARNING = "[W314 11:40:02 CUDACachingAllocator.cpp:3933] memory allocation failed with OOM on device 0"
CRASH = b'\n  File "w.py", line 1, in update_actor\ntorch.OutOfMemoryError: CUDA out of memory.\n'
LOGS: dict[str, Callable[[int], str]] = {
    "step lines": lambda number: f"{PREFIX}step:{number} - {METRICS}\n",
    "allocator warnings": lambda number: f"{PREFIX}{WARNING} while trying to allocate {number} bytes\n",
    "one line": lambda number: f"token {number} of an answer that never ends, ",
}
SCAN = (
    "import json; from vrambench.frameworks.runs import read_run; "
    "print(json.dumps(read_run('-').diagnosis.to_dict()))"
)


def scan(line: Callable[[int], str], megabytes: int) -> tuple[float, float]:
    """The scanning process's processor seconds, and its peak resident MiB."""
    block = "".join(map(line, range(1_000_000 // len(line(0))))).encode()
    with subprocess.Popen(
        [sys.executable, "-c", SCAN], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        assert child.stdin is not None and child.stdout is not None
        for _ in range(max(1, round(megabytes * 1e6 / len(block)))):
            child.stdin.write(block)
        child.stdin.write(CRASH)
        child.stdin.close()
        diagnosis = json.load(child.stdout)
        _, _, usage = os.wait4(child.pid, 0)
    if (diagnosis["kind"], diagnosis["stage"]) != ("torch_oom", "actor_update"):
        raise SystemExit(f"wrong diagnosis: {diagnosis}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    megabytes = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    print(f"{megabytes} MB each{'MB/CPU s':>20}{'wall s':>9}{'peak MiB':>10}")
    for name, line in LOGS.items():
        started = time.perf_counter()
        seconds, peak_mib = scan(line, megabytes)
        print(f"{name:<24}{megabytes / seconds:8.0f}{time.perf_counter() - started:9.1f}{peak_mib:10.0f}")


if __name__ == "__main__":
    main()
