"""Many requests: in turn here, or through Slurm, going on from where an earlier call stopped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

from vrambench.measure.isolation import locked
from vrambench.measure.outcome import TORN
from vrambench.measure.progress import SILENT, Observer
from vrambench.measure.request import Request
from vrambench.measure.runner import measure
from vrambench.measure.store import StoredRun, attempts, unwritable
from vrambench.spec import State

# Which earlier attempts leave a request still to be run: none, those cut short from outside, all that
# gave no label, or all.
Redo = Literal["never", "interrupted", "unresolved", "always"]

CUT_SHORT = (TORN, "interrupted", "disk_full")


@dataclass(frozen=True, slots=True)
class Result:
    """`fresh` is false where an earlier attempt stood for the request and nothing was run."""

    request: Request
    stored: StoredRun
    fresh: bool


class Executor(Protocol):
    """Where requests run."""

    def run(self, requests: Sequence[Request], redo: Redo, observer: Observer) -> Iterator[Result]:
        """One result for each request, in their order."""


class Local:
    """One after another, on this machine."""

    def run(self, requests: Sequence[Request], redo: Redo, observer: Observer) -> Iterator[Result]:
        return (measure_once(request, redo, observer) for request in requests)


def measure_all(
    requests: Sequence[Request],
    executor: Executor | None = None,
    *,
    redo: Redo = "unresolved",
    observer: Observer = SILENT,
) -> Iterator[Result]:
    """One result for each request, as they come. The executor is `Local()` or `slurm.Slurm(...)`."""
    return (executor or Local()).run(requests, redo, observer)


def standing_attempt(request: Request, redo: Redo) -> StoredRun | None:
    """The first earlier attempt that makes it needless to run a request again."""
    for stored in attempts(request.output) if redo != "always" else ():
        record = stored.record
        again = {
            "interrupted": record.failure_kind in CUT_SHORT,
            "unresolved": record.state is State.UNRESOLVED,
        }
        if record.request_id == request.id and not stored.running and not again.get(redo):
            return stored
    return None


def measure_once(request: Request, redo: Redo, observer: Observer = SILENT) -> Result:
    """Run a request unless an attempt stands for it. Of two runners that come to it at once, one runs it."""
    if redo == "always":
        return Result(request, measure(request, observer), fresh=True)
    if earlier := standing_attempt(request, redo):
        return Result(request, earlier, fresh=False)
    waiting = partial(observer.note, f"Waiting for another runner, which is measuring {request.output}")
    lock = request.output / ".lock"
    try:
        request.output.mkdir(parents=True, exist_ok=True)
        lock.touch()
    except OSError as error:
        raise unwritable(request.output, error) from None
    with locked(lock, waiting):
        earlier = standing_attempt(request, redo)
        return Result(request, earlier or measure(request, observer), fresh=earlier is None)
