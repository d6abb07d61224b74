"""The supervisor: a process between the runner and the job, which sees every run to its end.

It lives in a session of its own, so that it survives whatever ends the runner. Its standard input brings
its options as one line of JSON; when that closes, by Ctrl-C or `kill -9` alike, it stops the job.
"""

import errno
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from vrambench.errors import InputError
from vrambench.frameworks.launching.variables import READY, STOP_SIGNALS
from vrambench.measure.job_log import JobLog, Watchdog
from vrambench.measure.layout import MARKS, WORK
from vrambench.measure.processes import (
    adopt_orphans,
    descendants,
    die_with_parent,
    end_processes,
    is_alive,
    json_line,
    tagged,
)
from vrambench.measure.record import Cause, Ending, write_ending
from vrambench.measure.sampler import SamplerOptions
from vrambench.measure.secrets import LogFilter, script_variables
from vrambench.measure.stall import StallWatch
from vrambench.measure.store import concluded, write_record
from vrambench.spec import codec

_RESERVE_BYTES = 256 * 1024  # given back at the end, so that the outcome can be written on a full disk
_SAMPLER_START_S = 120.0
_SAMPLER_END_S = 15.0
_LINGER_S = 2.0  # for helpers that end by themselves just after the job, such as `tee`
_TICK_S = 0.05


@dataclass(frozen=True, slots=True)
class SupervisorOptions:
    """`variables` is the job's whole environment, and is never written to disk."""

    run_id: str
    scratch: str
    command: tuple[str, ...]
    variables: dict[str, str]
    sampler: tuple[str, ...]  # its command
    sampling: SamplerOptions
    plain: bool  # a command that is no job of ours
    log_descriptor: int
    grace_s: float
    timeout_s: float | None = None
    stall_s: float = 0.0


class Supervisor:
    """One job, from its sampler's start to its last process's end."""

    def __init__(self, options: SupervisorOptions) -> None:
        self._options, self._folder = options, Path(options.sampling.folder)
        variables = options.variables | script_variables(options.command)
        self._log = JobLog(options.log_descriptor, LogFilter(variables, options.command))
        self._signalled = False
        self._sampler = subprocess.Popen(
            options.sampler,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
        self._sampler_said = b""

    def interrupt(self, *_: object) -> None:
        self._signalled = True

    def run(self) -> Ending:
        """Run the job and end all of its processes."""
        start_s = time.time()
        try:
            cause = self._start_sampler()
            ending = Ending(cause, start_s, time.time()) if cause else self._run_job()
        finally:
            self._stop_sampler()
        if ending.cause == "sampler_failed":
            said = self._sampler_said.decode(errors="replace").strip().rpartition("\n")[2]
            cause = "disk_full" if any(os.strerror(n) in said for n in (errno.ENOSPC, errno.EDQUOT)) else None
            detail = said if said != READY else f"the sampler ended with status {self._sampler.returncode}"
            ending = replace(ending, cause=cause or ending.cause, detail=detail)
        return ending

    def _start_sampler(self) -> Cause | None:
        assert self._sampler.stdin and self._sampler.stdout
        self._sampler.stdin.write(json_line(replace(self._options.sampling, root_pid=os.getpid())))
        deadline_s = time.monotonic() + _SAMPLER_START_S
        while READY.encode() not in self._sampler_said.splitlines():
            if self._interrupted():
                return "interrupted"
            if time.monotonic() > deadline_s or not self._hear_sampler(_TICK_S):
                return "sampler_failed"
        return None

    def _hear_sampler(self, wait_s: float) -> bool:
        """False once it has ended."""
        assert self._sampler.stdout
        if not select.select([self._sampler.stdout], [], [], wait_s)[0]:
            return True
        said = self._sampler.stdout.read(65536)
        self._sampler_said = (self._sampler_said + said)[-65536:]
        return bool(said)

    def _stop_sampler(self) -> None:
        assert self._sampler.stdin
        self._sampler.stdin.close()
        deadline_s = time.monotonic() + _SAMPLER_END_S
        while self._hear_sampler(_TICK_S) and time.monotonic() < deadline_s:
            pass
        with suppress(subprocess.TimeoutExpired):
            self._sampler.wait(1)
        self._sampler.kill()

    def _interrupted(self) -> bool:
        return self._signalled or bool(select.select([sys.stdin], [], [], 0)[0])

    def _run_job(self) -> Ending:
        start_s = time.time()
        try:
            job = subprocess.Popen(
                self._options.command,
                stdin=subprocess.DEVNULL,
                stdout=self._log.inlet,
                stderr=subprocess.STDOUT,
                env=self._options.variables,
                preexec_fn=die_with_parent,
                start_new_session=True,
            )
        except OSError as error:
            return Ending(
                "not_started", start_s, start_s, detail=f"{self._options.command[0]}: {error.strerror}"
            )
        try:
            cause, end_s = self._watch(job), time.time()
            until_s = end_s + (_LINGER_S if cause == "exited" else 0)
            while time.time() < until_s and any(map(is_alive, self._own_processes())):
                self._log.pump(_TICK_S)
        finally:
            ended, survivors = end_processes(self._own_processes, self._log.pump)
            self._log.finish()
        if self._log.error:
            cause = "disk_full"
        leftovers = ended if cause == "exited" else 0
        return Ending(
            cause, start_s, end_s, job.poll(), self._log.error, self._log.size, leftovers, survivors
        )

    def _watch(self, job: subprocess.Popen[bytes]) -> Cause:
        started_s = time.monotonic()
        watchdog = Watchdog(self._log, self._folder / MARKS, plain=self._options.plain)
        stall = StallWatch(
            self._folder, self._options.stall_s, self._own_processes, plain=self._options.plain
        )
        while True:
            self._log.pump(_TICK_S)
            if self._interrupted():
                return "interrupted"
            if not self._hear_sampler(0):
                return "sampler_failed"
            if self._log.error:
                return "disk_full"
            if job.poll() is not None:
                return "exited"
            if watchdog.hanging_s() > self._options.grace_s:
                return "hung"
            if stall.stalled():
                return "stalled"
            if self._options.timeout_s is not None and time.monotonic() - started_s > self._options.timeout_s:
                return "timeout"
            self._reap_orphans(job.pid)

    def _reap_orphans(self, job_pid: int) -> None:
        if sys.platform == "linux":
            while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if child.si_pid in (job_pid, self._sampler.pid):
                    return
                os.waitpid(child.si_pid, 0)

    def _own_processes(self) -> list[psutil.Process]:
        # Only Linux lets a process adopt orphans; elsewhere they are known by their environment.
        strays = [] if sys.platform == "linux" else tagged(self._options.run_id)
        return [process for process in descendants(os.getpid()) + strays if process.pid != self._sampler.pid]


def main() -> None:
    """Leave `exit.json` and the final `run.json`, and nothing else of the run."""
    options = codec.decode(SupervisorOptions, json.loads(sys.stdin.readline()), "options")
    folder = Path(options.sampling.folder)
    adopt_orphans()
    with suppress(OSError):
        (folder / WORK).mkdir()
        (folder / WORK / "reserve").write_bytes(os.urandom(_RESERVE_BYTES))
    supervisor = Supervisor(options)
    for number in STOP_SIGNALS:
        signal.signal(number, supervisor.interrupt)
    try:
        ending = supervisor.run()
    finally:
        for temporary in (options.scratch, folder / WORK):
            shutil.rmtree(temporary, ignore_errors=True)
    # If even this fails, the record written at the start stands, and it says that the run was torn.
    with suppress(InputError):
        write_ending(folder, ending)
        write_record(folder, concluded(folder))


if __name__ == "__main__":
    main()
