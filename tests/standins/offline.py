"""Commands in namespaces of their own, where the only network is loopback."""

import os
import subprocess
from functools import cache
from pathlib import Path

from tests.needs import lacking, need_programs

HERE = Path(__file__).parent
CHECKOUT = HERE.parents[1]  # on the path, so that children run this code and not an installed copy
# Slurm resolves names only if there is an address besides 127.0.0.1.
_LOOPBACK = 'ip link set lo up && ip address add 127.0.1.1/8 dev lo && exec "$@"'


@cache
def _allowed():
    return subprocess.run([*_unshare(), "true"], capture_output=True, check=False).returncode == 0


def _unshare():
    # With its own process ids, all that the command started ends with it.
    user = ["--map-root-user"] if os.geteuid() else []
    return ["unshare", *user, "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


def isolated(*command):
    """The command line that runs a command there. Without namespaces the test is skipped."""
    need_programs("unshare", "ip")
    if not _allowed():
        lacking("this user may not make namespaces")
    return [*_unshare(), "sh", "-c", _LOOPBACK, "sh", *map(str, command)]


def ray_variables():
    """The environment in which Ray may be started, inside `isolated`."""
    return {
        "PYTHONPATH": os.pathsep.join(map(str, (HERE / "site", HERE / "packages", HERE, CHECKOUT))),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Quicker on few cores: no idle workers, and none at a low priority.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_worker_niceness": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }
