"""Against a real card: `pytest -m gpu`, on a GPU that nothing else uses."""

import subprocess
import sys
from functools import cache

import pytest

from vrambench.measure.gpus.base import DeviceError
from vrambench.measure.gpus.visible import find_driver
from vrambench.measure.request import Request
from vrambench.measure.runner import measure

pytestmark = pytest.mark.gpu

# The context and the fill kernel are loaded first, so that later stages differ by their tensors alone.
WARM = """
import time, torch, vrambench
def take(mib):
    block = torch.ones(mib * 2**20, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    return block
take(64); torch.cuda.empty_cache(); time.sleep(1)
with vrambench.stage("before"): time.sleep(0.5)
"""


@cache
def has_gpu():
    try:
        find_driver()
    except DeviceError:
        return False
    # In another process, so that this one holds no context on the card.
    probe = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    return subprocess.run(probe, capture_output=True, check=False).returncode == 0


@pytest.fixture
def on_gpu(tmp_path):
    if not has_gpu():
        pytest.skip("no GPU that torch can use")
    command = (sys.executable, "-c")
    return lambda script: (
        measure(Request(tmp_path, None, (*command, WARM + script), gpus=1, timeout_s=300)).record
    )


def test_a_known_allocation_is_measured_within_one_percent(on_gpu):
    record = on_gpu('with vrambench.stage("held"): block = take(2048); time.sleep(0.5)')
    assert record.failure_kind is None, record.reason
    assert record.stages["held"].peak_mib - record.stages["before"].peak_mib == pytest.approx(2048, rel=0.01)


def test_a_spike_of_30_ms_is_seen(on_gpu):
    record = on_gpu(
        """
with vrambench.stage("spike"):
    block = take(1024); time.sleep(0.03); del block; torch.cuda.empty_cache(); time.sleep(0.5)
with vrambench.stage("after"): time.sleep(0.5)
"""
    )
    peaks = {name: stage.peak_mib for name, stage in record.stages.items()}
    assert peaks["spike"] - peaks["before"] == pytest.approx(1024, rel=0.01)
    assert peaks["after"] - peaks["before"] < 64


def test_a_real_oom_is_a_memory_failure(on_gpu):
    record = on_gpu(
        """
with vrambench.stage("fill"):
    total_mib = torch.cuda.mem_get_info()[1] // 2**20
    blocks = [(take(total_mib // 16), time.sleep(0.05)) for _ in range(17)]
"""
    )
    assert (record.state, record.failure_kind, record.terminal_stage) == (
        "memory_failure",
        "torch_oom",
        "fill",
    )
    assert record.observed_peak_mib > 0.85 * record.devices[0].capacity_mib
