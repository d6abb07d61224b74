import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.needs import need_programs
from tests.standins.board import Board, build_library
from tests.standins.offline import CHECKOUT, HERE

PRELUDE = """
import os, signal, subprocess, sys, time
import vrambench
from board import Board
gpu = Board()
def hold(mib, device=0, seconds=0.3):
    gpu.use(mib, device); time.sleep(seconds); gpu.use(0, device)
def say(name, text=""):
    open(name + ".tmp", "w").write(str(text)); os.rename(name + ".tmp", name)
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
"""


@pytest.fixture(autouse=True)
def without_the_hub(monkeypatch, tmp_path_factory):
    """The checks before a launch find an empty cache, and ask no server."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    need_programs("cc")
    return build_library(tmp_path_factory.mktemp("nvml"))


class Bench:
    """A machine with two stand-in GPUs, on which `vrambench measure` runs as a user would run it."""

    def __init__(self, folder, library):
        self.folder, self.output = folder, folder / "out"
        self.board = Board.create(folder / "board")
        self.variables = {name: value for name, value in os.environ.items() if "VISIBLE_DEVICES" not in name}
        self.variables |= {
            "LD_LIBRARY_PATH": str(library),
            "NVML_STANDIN_STATE": str(self.board.path),
            "PYTHONPATH": f"{HERE}{os.pathsep}{CHECKOUT}",
            "COLUMNS": "160",
            "HOME": str(folder),
            "HF_HUB_OFFLINE": "1",
        }
        self.started = []

    def command(self, script, *flags):
        job = () if script is None else ("--", sys.executable, "-c", PRELUDE + script)
        return [sys.executable, "-m", "vrambench", "measure", "--output", "out", *map(str, flags), *job]

    def spawn(self, command, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        environment = self.variables | variables
        process = subprocess.Popen(command, cwd=self.folder, env=environment, start_new_session=True, **pipes)
        self.started.append(process)
        return process

    def start(self, script, *flags, **variables):
        return self.spawn(self.command(script, *flags), **variables)

    def finish(self, process, timeout=120):
        out, err = process.communicate(timeout=timeout)
        assert "Traceback" not in err, err
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def run(self, script, *flags, **variables):
        return self.finish(self.start(script, *flags, **variables))

    def record(self, script, *flags, **variables):
        done = self.run(script, "--json", *flags, **variables)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def stored(self, attempt=1):
        return json.loads((self.output / f"attempt-{attempt}" / "run.json").read_text())

    def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.02)

    def heard(self, name):
        """What the job passed to `say`, once it has."""
        self.until((self.folder / name).exists)
        return (self.folder / name).read_text()


@pytest.fixture
def bench(tmp_path, nvml_library):
    bench = Bench(tmp_path, nvml_library)
    yield bench
    for process in bench.started:
        process.kill()
        process.communicate()
    for device in range(8):
        Path(f"/tmp/vrambench-{bench.board.uuid(device)}.lock").unlink(missing_ok=True)
