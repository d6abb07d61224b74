"""The sampler's cost against the NVML stand-in: its share of a core, and its memory over a day's trace.

Run `python benchmarks/sampler.py`; it needs a C compiler. A real driver adds its own time to each call.
"""

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import psutil

from vrambench.measure.gpus.visible import find_driver
from vrambench.measure.processes import json_line, own_module
from vrambench.measure.sampler import SamplerOptions, sample
from vrambench.measure.trace import read_trace

DEVICES = 8
INTERVAL_MS = 10.0
MOST_CORE_SHARE = 0.03
MOST_GROWTH_MIB = 1.0
STAND_IN = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "standins" / "board.py"))


def options_for(folder: Path) -> SamplerOptions:
    folder.mkdir()
    return SamplerOptions(str(folder), tuple(find_driver().gpus()), INTERVAL_MS, root_pid=os.getpid())


def core_share(folder: Path, board: Any, seconds: float) -> float:
    """Of the real process, in real time, while memory changes between any two samples: the worst case."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(own_module("measure.sampler"), **pipes) as sampler:
        assert sampler.stdin and sampler.stdout
        sampler.stdin.write(json_line(options_for(folder)))
        sampler.stdout.readline()
        process, started_s = psutil.Process(sampler.pid), time.monotonic()
        before_s = sum(process.cpu_times()[:2])
        while (elapsed_s := time.monotonic() - started_s) < seconds:
            board.use(int(elapsed_s * 1000) % 30_000)
            time.sleep(INTERVAL_MS / 2000)
        share = float(sum(process.cpu_times()[:2]) - before_s) / elapsed_s
    taken = sum(row.samples for row in read_trace(folder))
    print(f"{share:.2%} of one core, at {taken / elapsed_s:.0f} samples a second on {DEVICES} devices")
    return share


def memory_growth_mib(folder: Path, board: Any, hours: int) -> float:
    """Of the sampler's own loop, on a clock that runs as fast as it can sample."""
    per_hour = int(3600_000 / INTERVAL_MS)
    resident_mib: list[float] = []
    now_s = time.time()

    def moments() -> Iterator[None]:
        nonlocal now_s
        for tick in range(hours * per_hour):
            now_s += INTERVAL_MS / 1000
            board.use(tick // 10 % 30_000)
            if tick % per_hour == 1000:
                resident_mib.append(psutil.Process().memory_info().rss / 2**20)
            yield

    with redirect_stdout(None):
        sample(options_for(folder), moments(), lambda: now_s)
    size_mb, started_s = (folder / "trace.csv").stat().st_size / 1e6, time.monotonic()
    taken = sum(row.samples for row in read_trace(folder, points=2000))
    print(
        f"{resident_mib[0]:.1f} MiB in the first hour and at most {max(resident_mib):.1f} in {hours} hours; "
        f"{taken:,} samples in {size_mb:.0f} MB, read back in {time.monotonic() - started_s:.1f} s"
    )
    return max(resident_mib) - resident_mib[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="of sampling in real time")
    parser.add_argument("--hours", type=int, default=24, help="of trace on the fast clock")
    asked = parser.parse_args()
    if state := os.environ.get("NVML_STANDIN_STATE"):
        folder, board = Path(state).parent, STAND_IN["Board"]()
        share = core_share(folder / "timed", board, asked.seconds)
        growth_mib = memory_growth_mib(folder / "long", board, asked.hours)
        return int(share >= MOST_CORE_SHARE or growth_mib >= MOST_GROWTH_MIB)
    # The loader reads its search path only as a process starts.
    with tempfile.TemporaryDirectory() as name:
        board = STAND_IN["Board"].create(STAND_IN["build_library"](Path(name)) / "board", DEVICES)
        variables = {"LD_LIBRARY_PATH": name, "NVML_STANDIN_STATE": str(board.path)}
        return subprocess.call([sys.executable, *sys.argv], env=os.environ | variables)


if __name__ == "__main__":
    sys.exit(main())
