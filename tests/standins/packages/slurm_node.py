"""Runs a command beside a one-node Slurm of its own: `python -m slurm_node FOLDER COMMAND...`.

The daemons listen on every interface, so this is only for a namespace that has nothing but loopback, and
whose processes end with it.
"""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=debug Nodes={host} Default=YES State=UP
"""


def wait_for(condition, what):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"{what} did not start")
        time.sleep(0.1)


def node_is_idle():
    return subprocess.run(["sinfo", "-h", "-o", "%t"], capture_output=True, check=False).stdout == b"idle\n"


def main(folder, command):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    for name in ("state", "spool"):
        (folder / name).mkdir(parents=True)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o400)
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=folder))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
    subprocess.Popen(
        ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files], **quiet
    )
    wait_for((folder / "munge.socket").exists, "munge")
    for daemon in ("slurmctld", "slurmd"):
        subprocess.Popen([daemon, "-D"], **quiet)
    wait_for(node_is_idle, "Slurm")
    sys.exit(subprocess.call(command))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
