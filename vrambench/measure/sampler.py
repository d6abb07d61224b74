"""The sampler: a process of its own, so that neither a busy job nor a stuck driver delays the other.

It reads its options as one line of JSON, prints `ready` after its first sample, and ends the trace when its
standard input closes. So it never outlives whoever started it.
"""

import json
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue

import psutil

from vrambench.errors import VrambenchError
from vrambench.frameworks.launching.variables import READY, STOP_SIGNALS
from vrambench.measure.gpus.base import DeviceError, Driver, Gpu, whole_mib
from vrambench.measure.gpus.visible import find_driver, open_driver, visible_gpus
from vrambench.measure.layout import RECORD, trace_path
from vrambench.measure.processes import descendants, host_bytes, may_use_gpu
from vrambench.measure.trace import TraceWriter
from vrambench.spec import codec

# The shortest pause between surveys, and the share of a core that they may take: on a machine with many
# processes they become rarer. A rehearsal measures the processes themselves, so it looks more often.
_GPU_SURVEYS = (0.25, 0.002)
_HOST_SURVEYS = (0.02, 0.05)


@dataclass(frozen=True, slots=True)
class SamplerOptions:
    """The job's processes are those below `root_pid`."""

    folder: str
    gpus: tuple[Gpu, ...]
    interval_ms: float
    node: int | None = None  # its place in a cluster
    root_pid: int = 0


class Survey:
    """The slow questions, asked in a thread: which processes are the job's, and who else is on its GPUs."""

    def __init__(self, options: SamplerOptions, driver: Driver | None) -> None:
        self._options, self._driver = options, driver
        self._own_pids: set[int] = set()
        self._others: dict[int, tuple[int, int]] = {}
        self._earlier_pids: set[int] | None = None
        self.job: list[psutil.Process] = []
        self.host_mib = 0
        self.news: SimpleQueue[dict[str, int]] = SimpleQueue()

    def repeat(self) -> None:
        pause_s, share = _GPU_SURVEYS if self._driver else _HOST_SURVEYS
        started_s = time.monotonic()
        while True:
            before_s = time.thread_time()
            with suppress(DeviceError):  # the sampling loop reports a lost device
                self.once()
            affordable_s = (time.thread_time() - before_s) / share
            # Never longer than half the time so far, or a short job would not be surveyed at all.
            time.sleep(max(pause_s, min(affordable_s, (time.monotonic() - started_s) / 2)))

    def once(self) -> None:
        # Devices first: a process of the job that they list is then sure to be found below.
        listed = [self._driver.processes(gpu) for gpu in self._options.gpus] if self._driver else []
        self.job = [process for process in descendants(self._options.root_pid) if process.pid != os.getpid()]
        self.host_mib = whole_mib(host_bytes(self.job))
        self._own_pids.update(process.pid for process in self.job)
        if self._earlier_pids is None:
            self._earlier_pids = {pid for sizes in listed for pid in sizes}
        for device, sizes in enumerate(listed):
            sizes_bytes = [size or 0 for pid, size in sizes.items() if self._is_other(pid)]
            now = (whole_mib(sum(sizes_bytes)), len(sizes_bytes))
            if self._others.get(device) != now:
                self._others[device] = now
                self.news.put({"device": device, "used_mib": now[0], "processes": now[1]})

    def _is_other(self, pid: int) -> bool:
        # In a container the driver may list every process as 1, or under the host's ids, which here name
        # nothing or something else. Such an id is a stranger's only if it was there before the job.
        if pid <= 1:
            return False
        return pid in (self._earlier_pids or ()) or (pid not in self._own_pids and may_use_gpu(pid))


def ticks(interval_s: float, stop: int) -> Iterator[None]:
    """One tick each interval, without drift or catching up, and a last one when `stop` closes."""
    due_s = time.monotonic()
    while True:
        yield
        now_s = time.monotonic()
        due_s = max(due_s + interval_s, now_s)
        if select.select([stop], [], [], due_s - now_s)[0]:
            yield
            return


def sample(options: SamplerOptions, moments: Iterator[None], clock: Callable[[], float] = time.time) -> None:
    """Write a trace with one sample for each moment."""
    source = options.gpus[0].source
    driver = None if source == "host" else open_driver(source)
    survey = Survey(options, driver)
    survey.once()
    readers = [driver.reader(gpu) for gpu in options.gpus] if driver else [lambda: host_bytes(survey.job)]
    threading.Thread(target=survey.repeat, daemon=True).start()
    path = trace_path(Path(options.folder), options.gpus[0].node)
    with path.open("x", encoding="utf-8", newline="\n") as stream:
        trace = TraceWriter(stream, options.gpus, options.interval_ms)
        try:
            for count, _ in enumerate(moments):
                # Stamped before it is read: memory freed before a mark never counts for the next stage.
                time_s, used_mib = clock(), [whole_mib(read()) for read in readers]
                trace.add(time_s, used_mib, survey.host_mib if driver else used_mib[0])
                while not survey.news.empty():
                    trace.event("others", time_s=round(time_s, 4), **survey.news.get())
                if not count:
                    print(READY, flush=True)
        except DeviceError as error:
            trace.event("lost", message=str(error))
            raise
        finally:
            trace.close()


def main() -> None:
    """A failure is one line on standard output, and exit status 1."""
    for number in STOP_SIGNALS:  # the trace should still reach the job's end
        signal.signal(number, signal.SIG_IGN)
    options = codec.decode(SamplerOptions, json.loads(sys.stdin.readline()), "options")
    try:
        if options.node is not None:  # each node of a cluster writes one trace, of all its visible GPUs
            if not Path(options.folder, RECORD).is_file():
                fix = "put --output on a file system that all nodes share"
                raise OSError(f"it does not see {options.folder}; {fix}")
            gpus = visible_gpus(find_driver().gpus(), os.environ)
            options = replace(options, gpus=tuple(replace(gpu, node=options.node) for gpu in gpus))
        sample(options, ticks(options.interval_ms / 1000, sys.stdin.fileno()))
    except (VrambenchError, OSError) as error:
        print(error, flush=True)
        sys.exit(1)


if __name__ == "__main__":
    main()
