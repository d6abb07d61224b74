"""What keeps two runs on one machine apart: locks, a temporary folder and a port."""

import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from vrambench.errors import InputError
from vrambench.files.text import open_stored
from vrambench.measure.gpus.base import Gpu

# Jobs put sockets up to 70 characters below it, and a socket's path holds 107 (103 on macOS).
_LONGEST_TEMPORARY = 20


@contextmanager
def locked(path: Path, waiting: Callable[[], object]) -> Iterator[list[int]]:
    """Hold a lock, after `waiting` if another has it. It ends with the last process that has the descriptor
    given, however that process ends. Where no lock can be had, the block runs without one."""
    import fcntl  # Windows has none, and can still read stored runs

    descriptors = []
    # Another user's file cannot be written, and can still be locked.
    for flags in (os.O_RDWR | os.O_CREAT, os.O_RDONLY):
        with suppress(OSError):
            descriptors.append(os.open(path, flags | os.O_NOFOLLOW, 0o644))
            break
    with ExitStack() as stack:
        for descriptor in descriptors:
            stack.callback(os.close, descriptor)
            with suppress(OSError):
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    waiting()
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptors


def is_locked(path: Path) -> bool:
    """Whether a process holds the lock on a file now."""
    with suppress(OSError, ImportError, InputError), open_stored(path) as stream:
        import fcntl

        try:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def gpu_lock_path(gpu: Gpu) -> Path:
    """The same for every user of the machine, whatever their TMPDIR."""
    folder = Path("/tmp") if os.access("/tmp", os.W_OK) else Path(tempfile.gettempdir())
    return folder / f"vrambench-{gpu.uuid.replace('/', '-')}.lock"


def scratch_parent() -> str:
    """Where `scratch_folder` makes its folder."""
    usual = tempfile.gettempdir()
    return usual if len(usual) <= _LONGEST_TEMPORARY else "/tmp"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private temporary folder with a short path."""
    try:
        folder = tempfile.mkdtemp(prefix="vb-", dir=scratch_parent())
    except OSError as error:
        raise InputError(f"no temporary folder can be made: {error.strerror}. Set TMPDIR.") from None
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def own_port() -> Iterator[int]:
    """A free TCP port. Holding the UDP port of that number keeps other runners from choosing it too."""
    while True:
        with socket.socket(type=socket.SOCK_DGRAM) as claim:
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                port = probe.getsockname()[1]
            try:
                claim.bind(("127.0.0.1", port))
            except OSError:
                continue
            yield port
            return
