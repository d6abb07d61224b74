"""A run's own processes: finding them, counting their memory, and ending them and no others."""

import ctypes
import json
import signal
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from vrambench.frameworks.marks import RUN_VARIABLE
from vrambench.spec import codec

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36  # linux/prctl.h
_TERM_WAIT_S = 5.0
_KILL_WAIT_S = 20.0  # a process that gives back a full GPU takes seconds to go
GPU_FILES = (Path("/dev/nvidiactl"), Path("/dev/kfd"), Path("/dev/dxg"))  # NVIDIA, ROCm, WSL


def own_module(name: str) -> list[str]:
    """The command that runs one of our modules. With -P no file in the user's folder shadows an import."""
    return [sys.executable, "-P", "-m", f"vrambench.{name}"]


def json_line(options: object) -> bytes:
    """A dataclass as one of those reads it."""
    return (json.dumps(codec.encode(options)) + "\n").encode()


def adopt_orphans() -> None:
    """Keep every descendant a descendant of this process, even a daemon whose parent has gone."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    """For a child, before it starts its program: the last resort, if nothing is left to end it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def descendants(pid: int) -> list[psutil.Process]:
    """All the processes below one."""
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def tagged(run_id: str) -> list[psutil.Process]:
    """The processes that inherited a run's id, and those below them, which may have dropped it."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(RUN_VARIABLE) == run_id:
                found += [process, *process.children(recursive=True)]
    return found


def may_use_gpu(pid: int) -> bool:
    """False for a process that does not exist, or that is seen not to have a GPU's driver open."""
    if drivers := {path.resolve() for path in GPU_FILES if path.exists()}:
        with suppress(OSError):  # another user's files are not shown
            return any(link.resolve() in drivers for link in Path(f"/proc/{pid}/fd").iterdir())
    return psutil.pid_exists(pid)


def host_bytes(processes: Iterable[psutil.Process]) -> int:
    """Private pages summed, and shared pages (libraries, object stores) counted once.

    Proportional set sizes would be exact, but reading them walks every page and stalls a large trainer.
    """
    private = shared = 0
    for process in processes:
        with suppress(psutil.Error):
            memory = process.memory_info()
            its_shared = getattr(memory, "shared", 0)
            private, shared = private + memory.rss - its_shared, max(shared, its_shared)
    return private + shared


def end_processes(
    find: Callable[[], Iterable[psutil.Process]], wait: Callable[[float], object] = time.sleep
) -> tuple[int, int]:
    """Ask, then force, what `find` gives, and whatever it starts meanwhile. How many there were, and are.

    psutil checks a process's start time before each signal, so a reused id is never hit.
    """
    seen: set[psutil.Process] = set()
    started = time.monotonic()
    while alive := {process for process in seen.union(find()) if is_alive(process)}:
        waited_s = time.monotonic() - started
        if waited_s > _TERM_WAIT_S + _KILL_WAIT_S:
            break
        for process in alive:
            with suppress(psutil.Error):
                if waited_s > _TERM_WAIT_S:
                    process.kill()
                elif process not in seen:
                    process.terminate()
        seen |= alive
        wait(0.05)
    return len(seen), len(alive)


def is_alive(process: psutil.Process) -> bool:
    """Whether a process can still hold memory."""
    with suppress(psutil.Error):
        # A process whose first thread has gone shows as a zombie while its other threads run on.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    return False
