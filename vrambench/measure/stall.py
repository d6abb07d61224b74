"""Noticing a job that has stopped making progress without saying why."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from vrambench.frameworks.launching.variables import CHATTER
from vrambench.measure.layout import LOG, MARKS

_BUSY_CORES = 0.2  # a process that feeds a GPU, or waits for one, takes a whole core; an idle daemon far less
_BUSY_BYTES_PER_S = 1 << 18  # loading from a slow disk, or downloading
_BUSY_PATIENCE = 12  # a long rollout is silent, and so is a deadlock in NCCL, which spins
_LOOK_S = 5.0


class StallWatch:
    """A job stalls when it is silent and idle for `limit_s`. One of our own jobs, which marks its stages,
    also stalls when it is silent for twelve times as long, however busy."""

    def __init__(
        self,
        folder: Path,
        limit_s: float,
        processes: Callable[[], Iterable[psutil.Process]],
        *,
        plain: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._folder, self._limit_s, self._processes = folder, limit_s, processes
        self._plain, self._clock = plain, clock
        self._looked_s = self._heard_s = self._busy_s = clock()
        self._offsets = dict.fromkeys((LOG, MARKS), 0)
        self._work: dict[psutil.Process, tuple[float, int]] = {}

    def stalled(self) -> bool:
        """Cheap enough to call all the time. Never true with a limit of 0."""
        now_s = self._clock()
        passed_s = now_s - self._looked_s
        if not self._limit_s or passed_s < min(_LOOK_S, self._limit_s / 4):
            return False
        self._looked_s = now_s
        if self._said_more(LOG) | self._said_more(MARKS):
            self._heard_s = now_s
        if self._worked(passed_s):
            self._busy_s = now_s
        patience = 1 if now_s - self._busy_s > self._limit_s else None if self._plain else _BUSY_PATIENCE
        return patience is not None and now_s - self._heard_s > patience * self._limit_s

    def _said_more(self, name: str) -> bool:
        with suppress(OSError), (self._folder / name).open("rb") as stream:
            stream.seek(self._offsets[name])
            said = any(line.strip() and not CHATTER.search(line) for line in stream)
            self._offsets[name] = stream.seek(0, 2)
            return said
        return False

    def _worked(self, passed_s: float) -> bool:
        before, self._work = self._work, {}
        busy = False
        for process in self._processes():
            with suppress(psutil.Error):
                cpu_s, moved = sum(process.cpu_times()[:4]), 0  # with its children that have ended
                with suppress(psutil.Error, AttributeError, ValueError):  # not every kernel counts it
                    counters = process.io_counters()
                    moved = counters.read_bytes + counters.write_bytes
                self._work[process] = (cpu_s, moved)
                cpu_before_s, moved_before = before.get(process, (0.0, 0))
                busy |= cpu_s - cpu_before_s > _BUSY_CORES * passed_s
                busy |= moved - moved_before > _BUSY_BYTES_PER_S * passed_s
        return busy
