"""One request, from its checks to its record."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from vrambench.frameworks.marks import MARKS_VARIABLE, RUN_VARIABLE
from vrambench.measure.commands import Launch, Places
from vrambench.measure.environment import describe_environment
from vrambench.measure.gpus.visible import pinning_variables
from vrambench.measure.isolation import gpu_lock_path, locked, own_port, scratch_folder
from vrambench.measure.launch import plan_launch, prepare
from vrambench.measure.layout import LOG, MARKS, RECORD, WORK
from vrambench.measure.machine import Machine
from vrambench.measure.outcome import TORN
from vrambench.measure.preflight import preflight
from vrambench.measure.processes import end_processes, own_module, tagged
from vrambench.measure.progress import SILENT, Follower, Observer
from vrambench.measure.record import Record
from vrambench.measure.request import Request
from vrambench.measure.sampler import Orders
from vrambench.measure.secrets import hide_in_command
from vrambench.measure.store import StoredRun, load_run, new_attempt, timestamp, unwritable, write_record
from vrambench.measure.supervisor import Plan
from vrambench.spec import Job, State, codec

_LOOK_S = 0.25


def measure(request: Request, observer: Observer = SILENT) -> StoredRun:
    """Run a request here as a new attempt, and give its folder and record.

    A job that fails is a result. An error is raised only for what keeps it from starting, and then no
    attempt is left. On Ctrl-C the job is stopped and recorded, and `KeyboardInterrupt` goes on.
    """
    checked = preflight(request)
    checked.require(observer)
    machine, job = checked.machine, checked.job
    assert machine is not None
    if job is not None:
        prepare(request, job, observer.note)
    with ExitStack() as stack:
        locks = [held for lock in _gpu_locks(machine, observer) for held in stack.enter_context(lock)]
        scratch, port = stack.enter_context(scratch_folder()), stack.enter_context(own_port())
        folder, attempt = new_attempt(request.output)
        places = Places(f"run-{os.urandom(8).hex()}", folder.resolve(), scratch, port)
        with _begun(folder) as log:
            launch = plan_launch(request, job, places)
            variables = _job_variables(request, launch, machine, places)
            write_record(folder, _first_record(request, job, launch, variables, machine, places, attempt))
            plan = Plan(
                run_id=places.run_id,
                scratch=str(scratch),
                command=launch.command,
                variables=variables,
                sampling=Orders(
                    str(places.folder), machine.gpus, request.interval_ms, job.nodes if job else 1
                ),
                plain=job is None,
                log_descriptor=log,
                grace_s=request.grace_s,
                timeout_s=request.timeout_s,
                stall_s=request.stall_s,
            )
            observer.note(f"Measuring into {folder}")
            _supervise(plan, locks, Follower(folder, request.steps if job else None), observer)
    return load_run(folder)


def _gpu_locks(machine: Machine, observer: Observer) -> Iterator[AbstractContextManager[list[int]]]:
    """In one order for all runners, so that none waits for another that waits for it."""
    if RUN_VARIABLE in os.environ:  # inside another measurement, which holds them
        return
    for gpu in sorted(machine.gpus, key=lambda gpu: gpu.uuid):
        if gpu.source != "host":
            waiting = partial(observer.note, f"Waiting for another measurement on GPU {gpu.index} to end")
            yield locked(gpu_lock_path(gpu), waiting)


@contextmanager
def _begun(folder: Path) -> Iterator[int]:
    """The log's descriptor, locked as a sign that the run is going on."""
    with ExitStack() as stack:
        stack.callback(_remove_if_unrecorded, folder)
        try:
            log = stack.enter_context((folder / LOG).open("xb"))
            (folder / MARKS).touch()
        except OSError as error:
            raise unwritable(folder.parent, error) from None
        with suppress(OSError):
            import fcntl

            fcntl.flock(log, fcntl.LOCK_EX)
        yield log.fileno()


def _remove_if_unrecorded(folder: Path) -> None:
    if not (folder / RECORD).exists():
        shutil.rmtree(folder, ignore_errors=True)


def _job_variables(request: Request, launch: Launch, machine: Machine, places: Places) -> dict[str, str]:
    ours = {
        RUN_VARIABLE: places.run_id,
        MARKS_VARIABLE: str(places.folder / MARKS),
        "VRAMBENCH_SEED": None if request.seed is None else str(request.seed),
        "TMPDIR": str(places.scratch),
        "PYTHONUNBUFFERED": "1",  # a job that hangs must still have printed why
    }
    defaults = dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), str(places.port))  # the second is torchrun's
    chosen = {**defaults, **os.environ, **request.variables, **ours, **pinning_variables(machine.gpus)}
    return {name: value for name, value in (chosen | launch.variables).items() if value is not None}


def _first_record(
    request: Request,
    job: Job | None,
    launch: Launch,
    variables: dict[str, str],
    machine: Machine,
    places: Places,
    attempt: int,
) -> Record:
    """What stands if everything is killed at once."""
    return Record(
        state=State.UNRESOLVED,
        failure_kind=TORN,
        reason="The run has not ended.",
        devices=machine.gpus,
        run_id=places.run_id,
        request_id=request.id,
        attempt=attempt,
        rehearsal=request.device == "cpu",
        job=job,
        planned_job_id=request.job.id if request.job else None,
        command=tuple(map(_unicode, hide_in_command(launch.command, variables))),
        seed=request.seed,
        steps=request.steps if job else None,
        data=launch.data,
        random_weights=launch.random_weights,
        interval_ms=float(request.interval_ms),
        timeout_s=request.timeout_s,
        margin_mib=job.margin_mib if job else request.margin_mib,
        nodes=job.nodes if job else 1,
        started_at=timestamp(time.time()),
        environment=describe_environment(variables, machine.drivers),
        provenance=request.provenance,
    )


def _unicode(word: str) -> str:
    """An argument as valid Unicode, which JSON needs and a file name need not be."""
    return word.encode(errors="backslashreplace").decode()


def _supervise(plan: Plan, locks: list[int], follower: Follower, observer: Observer) -> None:
    supervisor = subprocess.Popen(
        own_module("measure.supervisor"),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        pass_fds=(plan.log_descriptor, *locks),
        start_new_session=True,
    )
    assert supervisor.stdin
    try:
        with supervisor.stdin as orders:
            orders.write((json.dumps(codec.encode(plan)) + "\n").encode())
            orders.flush()
            while supervisor.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    supervisor.wait(_LOOK_S)
                if progress := follower.look(ended=supervisor.returncode is not None):
                    observer.progress(progress)
    except KeyboardInterrupt:
        observer.note("Stopping the job")
        raise
    finally:
        if supervisor.wait():  # it was killed, and could not end the job
            end_processes(partial(tagged, plan.run_id))
            shutil.rmtree(Path(plan.sampling.folder, WORK), ignore_errors=True)
