"""The executor that gives each request a Slurm job, through submitit, and a cluster if it needs one."""

import os
import secrets
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

from vrambench.errors import InputError, MissingRequirementError, VrambenchError
from vrambench.files.atomic import write_json, write_text
from vrambench.files.schema import read_json
from vrambench.frameworks.launching.launcher import Cluster, ClusterNode, Launch, launcher_of
from vrambench.frameworks.marks import RUN_VARIABLE
from vrambench.measure.campaign import Redo, Result, measure_once, standing_attempt
from vrambench.measure.isolation import own_port, scratch_folder
from vrambench.measure.launch import job_to_run, prepare
from vrambench.measure.machine import usable_cpus
from vrambench.measure.preflight import preflight
from vrambench.measure.processes import end_processes, tagged
from vrambench.measure.progress import Observer
from vrambench.measure.request import Request
from vrambench.measure.store import attempts, load_run, unwritable
from vrambench.memory.host import host_mib

_DEFAULT_MINUTES = 120
_START_MINUTES = 10  # for preparing and cleaning up, beyond a request's own time limit
_CPUS_PER_GPU = 8
_MEMORY_HEADROOM = 1.25  # the forecast of host memory is rough
_MEMORY_VARIABLES = ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU")
_POLL_S = 0.5
_ASK_QUEUE_S = 30.0
_ADDRESS, _TOKEN, _DONE = "address", "token", "done"


@dataclass(frozen=True, slots=True)
class Slurm:
    """`options` are sbatch's long options, such as `{"partition": "gpu", "mem": "384G"}`. They win over
    the nodes, GPUs, CPUs, memory and time that follow from each request."""

    options: dict[str, str] = field(default_factory=dict)

    def run(self, requests: Sequence[Request], redo: Redo, observer: Observer) -> Iterator[Result]:
        """Submit all that must run, then wait for each. Leaving early cancels the jobs that are left."""
        with ExitStack() as stack:
            queued = [
                (request, standing_attempt(request, redo) or self._submit(request, redo, observer, stack))
                for request in requests
            ]
            for request, it in queued:
                yield it.result() if isinstance(it, _Submitted) else Result(request, it, fresh=False)

    def sbatch_options(self, request: Request) -> dict[str, str]:
        """Everything that is asked of Slurm for one request."""
        job = request.job if request.device == "gpu" else None
        nodes = job.nodes if job else 1
        gpus = 0 if request.device == "cpu" else job.gpus // nodes if job else request.gpus or 1
        limit = request.timeout_s
        ours = {
            "job-name": "vrambench",
            "nodes": str(nodes),
            "ntasks-per-node": "1",
            "time": str(ceil(limit / 60) + _START_MINUTES if limit else _DEFAULT_MINUTES),
        }
        theirs = {name.lstrip("-").replace("_", "-"): value for name, value in self.options.items()}
        if gpus and not theirs.keys() & {"gres", "gpus", "gpus-per-node", "gpus-per-task"}:
            ours["gres"] = f"gpu:{gpus}"
        # sbatch refuses two options that each set the CPUs, or the memory.
        if "cpus-per-gpu" not in theirs and "SBATCH_CPUS_PER_GPU" not in os.environ:
            least = launcher_of(job.framework).cpus(job, request.command) if job else 1
            ours["cpus-per-task"] = str(max(least, gpus * _CPUS_PER_GPU))
        sized = theirs.keys() & {"mem", "mem-per-cpu", "mem-per-gpu"} or os.environ.keys() & _MEMORY_VARIABLES
        if job and not sized:
            needed_mib = host_mib(job_to_run(request, None) or job) * _MEMORY_HEADROOM
            ours["mem"] = f"{ceil(min(needed_mib, job.host_memory_mib or needed_mib) / 1024)}G"
        return ours | theirs

    def _submit(self, request: Request, redo: Redo, observer: Observer, stack: ExitStack) -> "_Submitted":
        sbatch = self.sbatch_options(request)
        checked = preflight(request, sbatch)
        checked.require(observer)
        import submitit

        if checked.job:
            prepare(request, checked.job, observer.note)  # here, since compute nodes often have no network
        folder = request.output.resolve() / f".slurm-{os.urandom(4).hex()}"
        try:
            folder.mkdir(mode=0o700, parents=True)
        except OSError as error:
            raise unwritable(request.output, error) from None
        submitted = _Submitted(request, folder, {stored.folder.name for stored in attempts(request.output)})
        stack.callback(submitted.close)
        executor = submitit.SlurmExecutor(folder, max_num_timeout=0)
        options = {name.replace("-", "_"): value or True for name, value in sbatch.items()}
        # Since Slurm 22.05, srun does not inherit this one.
        cpus = [f"--cpus-per-task={sbatch['cpus-per-task']}"] if "cpus-per-task" in sbatch else []
        executor.update_parameters(additional_parameters=options, stderr_to_stdout=True, srun_args=cpus)
        try:
            submitted.job = executor.submit(run_on_node, request.to_json(), redo, str(folder))
        except submitit.core.utils.FailedJobError as error:
            why = " ".join(str(error).split())[:300]
            raise InputError(
                f"Slurm refused the job ({why}). Set its options with --slurm NAME=VALUE."
            ) from None
        observer.note(f"Submitted Slurm job {submitted.job.job_id} for {request.output}")
        return submitted


@dataclass
class _Submitted:
    request: Request
    folder: Path
    earlier: set[str]
    job: Any = None
    ended: bool = False

    def result(self) -> Result:
        answer = self.folder / "answer.json"
        asked_s = time.monotonic()
        while not answer.exists():
            time.sleep(_POLL_S)
            # Without accounting, submitit never learns that a job was killed; the queue knows.
            if time.monotonic() - asked_s > _ASK_QUEUE_S:
                asked_s = time.monotonic()
                if not _in_queue(self.job.job_id) and not answer.exists():
                    return self._cut_short()
        said, asked_s = read_json(answer), time.monotonic()
        while not self.ended and time.monotonic() - asked_s < _ASK_QUEUE_S:  # its tasks still use the folder
            time.sleep(_POLL_S)
            self.ended = not _in_queue(self.job.job_id)
        if "error" in said:
            raise VrambenchError(f"in Slurm job {self.job.job_id}: {said['error']}")
        return Result(self.request, load_run(self.request.output / said["attempt"]), said["fresh"])

    def _cut_short(self) -> Result:
        self.ended = True
        for stored in attempts(self.request.output):
            if stored.folder.name not in self.earlier and stored.record.request_id == self.request.id:
                return Result(self.request, stored, fresh=True)
        said = (self.job.stdout() or "").strip().rpartition("\n")[2] or "it wrote nothing"
        raise VrambenchError(f"Slurm job {self.job.job_id} ended before its run began: {said}")

    def close(self) -> None:
        """submitit's files are no part of the record: they hold the request's variables, as pickles."""
        if self.job is not None and not self.ended:
            self.job.cancel(check=False)
        shutil.rmtree(self.folder, ignore_errors=True)


def run_on_node(request_json: str, redo: Redo, folder: str) -> None:
    """What each task of a Slurm job runs. The first measures, and the others join its cluster."""
    import submitit

    request, meeting, here = Request.from_json(request_json), Path(folder), submitit.JobEnvironment()
    job = request.job if request.device == "gpu" else None
    head: AbstractContextManager[None] = nullcontext()
    if job and (cluster := (launcher := launcher_of(job.framework)).cluster):
        size = job.gpus // job.nodes, max(launcher.cpus(job, request.command), usable_cpus())
        if here.global_rank:
            worker_node(cluster, meeting, *size)
            return
        head = head_node(cluster, meeting, here.hostname, *size) if job.nodes > 1 else head
    try:
        with head:
            result = measure_once(request, redo)
        answer: dict[str, object] = {"attempt": result.stored.folder.name, "fresh": result.fresh}
    except VrambenchError as error:
        answer = {"error": str(error)}
    write_json(meeting / "answer.json", answer)


def _in_queue(job_id: str) -> bool:
    """True also when the controller does not answer."""
    listed = subprocess.run(["squeue", "-h", "-j", job_id], capture_output=True, text=True, check=False)
    return bool(listed.stdout.strip()) if listed.returncode == 0 else "Invalid job id" not in listed.stderr


@contextmanager
def head_node(cluster: Cluster, meeting: Path, host: str, gpus: int, cpus: int) -> Iterator[None]:
    """Be the head while the block runs, and let jobs find it. `meeting` is a private, shared folder."""
    try:
        write_text(meeting / _TOKEN, secrets.token_hex(32))
        with own_port() as port, scratch_folder() as scratch:
            node = ClusterNode(f"{host}:{port}", (meeting / _TOKEN).resolve(), gpus, cpus, scratch)
            with _daemons(cluster.start(node)):
                os.environ.update(cluster.client_variables(node))
                write_text(meeting / _ADDRESS, node.address)
                yield
    finally:
        (meeting / _DONE).touch()


def worker_node(cluster: Cluster, meeting: Path, gpus: int, cpus: int) -> None:
    """Join the head, and return once it has finished."""
    while not any((meeting / name).exists() for name in (_ADDRESS, _DONE)):
        time.sleep(_POLL_S)
    if (meeting / _DONE).exists():
        return
    node = ClusterNode((meeting / _ADDRESS).read_text(), (meeting / _TOKEN).resolve(), gpus, cpus)
    with _daemons(cluster.start(node)):
        while not (meeting / _DONE).exists():
            time.sleep(_POLL_S)


@contextmanager
def _daemons(start: Launch) -> Iterator[None]:
    """A cluster's own stop command would end all the user's daemons on the node, so ours carry a tag."""
    tag = f"cluster-{os.urandom(8).hex()}"
    variables = {**os.environ, **start.variables, RUN_VARIABLE: tag}
    try:
        if code := subprocess.call(start.command, env={k: v for k, v in variables.items() if v is not None}):
            raise MissingRequirementError(
                f"the cluster's start ended with status {code}; see the Slurm job's output."
            )
        yield
    finally:
        end_processes(partial(tagged, tag))
