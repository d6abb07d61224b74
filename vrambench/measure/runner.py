"""One request, from its checks to its record."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from vrambench.frameworks.launching.launcher import Launch, launcher_of
from vrambench.frameworks.marks import RUN_VARIABLE
from vrambench.measure.gpus.visible import pinning_variables
from vrambench.measure.isolation import gpu_lock_path, locked, own_port, scratch_folder
from vrambench.measure.launch import is_random, launch_context, marking_variables, prepare, prompts_of
from vrambench.measure.layout import LOG, MARKS, RECORD, WORK
from vrambench.measure.machine import Machine, describe_environment
from vrambench.measure.outcome import TORN
from vrambench.measure.preflight import preflight
from vrambench.measure.processes import end_processes, json_line, own_module, tagged
from vrambench.measure.progress import SILENT, Follower, Observer
from vrambench.measure.record import Record
from vrambench.measure.request import Request
from vrambench.measure.sampler import SamplerOptions
from vrambench.measure.secrets import hide_in_command
from vrambench.measure.store import StoredRun, load_run, new_attempt, timestamp, unwritable, write_record
from vrambench.measure.supervisor import SupervisorOptions
from vrambench.spec import Job, State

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
        locks: list[int] = []
        # In one order for all runners, so that none waits for another that waits for it.
        for gpu in sorted(machine.gpus, key=lambda gpu: gpu.uuid):
            if gpu.source != "host" and RUN_VARIABLE not in os.environ:  # an outer measurement holds them
                waiting = partial(observer.note, f"Waiting for another measurement on GPU {gpu.index} to end")
                locks += stack.enter_context(locked(gpu_lock_path(gpu), waiting))
        scratch, port = stack.enter_context(scratch_folder()), stack.enter_context(own_port())
        folder, attempt = new_attempt(request.output)
        run_id, absolute = f"run-{os.urandom(8).hex()}", folder.resolve()
        with _begun(folder) as log:
            launch, sampler = Launch(request.command), own_module("measure.sampler")
            if job is not None:
                context = launch_context(request, job, machine, run_id, absolute, scratch, port)
                launch = (launcher := launcher_of(job.framework)).launch(context)
                if job.nodes > 1 and launcher.cluster:
                    sampler = launcher.cluster.on_each_node(job.nodes, sampler)
            chosen = {
                **dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), str(port)),  # the second is torchrun's
                **os.environ,
                **request.variables,
                "VRAMBENCH_SEED": None if request.seed is None else str(request.seed),
                "PYTHONUNBUFFERED": "1",  # a job that hangs must still have printed why
                "TMPDIR": str(scratch),
                **marking_variables(run_id, absolute),
                **pinning_variables(machine.gpus),
                **launch.variables,
            }
            variables = {name: value for name, value in chosen.items() if value is not None}
            write_record(folder, _first_record(request, job, launch, variables, machine, run_id, attempt))
            options = SupervisorOptions(
                run_id=run_id,
                scratch=str(scratch),
                command=launch.command,
                variables=variables,
                sampler=tuple(sampler),
                sampling=SamplerOptions(str(absolute), machine.gpus, request.interval_ms),
                plain=job is None,
                log_descriptor=log,
                grace_s=request.grace_s,
                timeout_s=request.timeout_s,
                stall_s=request.stall_s,
            )
            observer.note(f"Measuring into {folder}")
            _supervise(options, locks, Follower(folder, request.steps if job else None), observer)
    return load_run(folder)


@contextmanager
def _begun(folder: Path) -> Iterator[int]:
    """The log's descriptor, locked as a sign that the run is going on."""
    try:
        try:
            (folder / MARKS).touch()
            log = (folder / LOG).open("xb")
        except OSError as error:
            raise unwritable(folder.parent, error) from None
        with log:
            with suppress(OSError):
                import fcntl

                fcntl.flock(log, fcntl.LOCK_EX)
            yield log.fileno()
    finally:
        if not (folder / RECORD).exists():
            shutil.rmtree(folder, ignore_errors=True)


def _first_record(
    request: Request,
    job: Job | None,
    launch: Launch,
    variables: dict[str, str],
    machine: Machine,
    run_id: str,
    attempt: int,
) -> Record:
    """What stands if everything is killed at once."""
    prompts, libraries = job and prompts_of(request, job), dict(job.versions.items() if job else ())
    shown = hide_in_command(launch.command, variables)
    rebuilt = {"rebuilt": True} if job and job.unmodelled and not request.command else {}
    return Record(
        state=State.UNRESOLVED,
        failure_kind=TORN,
        reason="The run has not ended.",
        devices=machine.gpus,
        run_id=run_id,
        request_id=request.id,
        attempt=attempt,
        rehearsal=request.device == "cpu",
        job=job,
        planned_job_id=request.job.id if request.job else None,
        # JSON needs valid Unicode, which a file name need not be.
        command=tuple(word.encode(errors="backslashreplace").decode() for word in shown),
        seed=request.seed,
        steps=request.steps if job else None,
        data=Path(prompts.data).name if prompts else None,
        random_weights=job is not None and is_random(request),
        interval_ms=float(request.interval_ms),
        timeout_s=request.timeout_s,
        margin_mib=job.margin_mib if job else request.margin_mib,
        nodes=job.nodes if job else 1,
        started_at=timestamp(time.time()),
        environment=describe_environment(variables, machine.drivers, libraries),
        provenance=request.provenance | rebuilt,
    )


def _supervise(options: SupervisorOptions, locks: list[int], follower: Follower, observer: Observer) -> None:
    supervisor = subprocess.Popen(
        own_module("measure.supervisor"),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        pass_fds=(options.log_descriptor, *locks),
        start_new_session=True,
    )
    assert supervisor.stdin
    try:
        with supervisor.stdin as pipe:
            pipe.write(json_line(options))
            pipe.flush()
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
            end_processes(partial(tagged, options.run_id))
            shutil.rmtree(Path(options.sampling.folder, WORK), ignore_errors=True)
