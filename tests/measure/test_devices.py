"""Which devices are visible, and AMD's two drivers."""

import os
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrambench.catalog.devices import DEVICES
from vrambench.errors import InputError
from vrambench.measure import processes
from vrambench.measure.gpus.amd import AmdSmi, Sysfs
from vrambench.measure.gpus.base import MIB, DeviceError, Gpu
from vrambench.measure.gpus.visible import pinning_variables, visible_gpus
from vrambench.measure.machine import Machine

UUIDS = ("GPU-aa11", "GPU-aa22", "GPU-bb33", "GPU-cc44")


def cards(source="nvml"):
    return [Gpu(uuid, "NVIDIA H100 80GB HBM3", index, 81559, source) for index, uuid in enumerate(UUIDS)]


def indices(source="nvml", **variables):
    return [gpu.index for gpu in visible_gpus(cards(source), variables)]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("2,0", [2, 0]),
        (" 1 , 3,", [1, 3]),
        ("0,2,-1,1", [0, 2]),
        ("0,9,1", [0]),
        ("1gpu,2ampere", [1, 2]),
        ("GPU-bb33,GPU-c", [2, 3]),
        ("GPU-cc,GPU-aa,GPU-bb", [3]),
    ],
)
def test_every_form_of_the_variable(setting, expected):
    assert indices(CUDA_VISIBLE_DEVICES=setting) == expected


@pytest.mark.parametrize("setting", ["", "-1", "NoDevFiles", "0,0", "GPU-aa", "7"])
def test_settings_that_hide_every_gpu(setting):
    with pytest.raises(DeviceError, match="no GPU is visible under CUDA_VISIBLE_DEVICES"):
        indices(CUDA_VISIBLE_DEVICES=setting)


@pytest.mark.parametrize("setting", ["MIG-1234", "MIG-GPU-aa11/1/0"])
def test_mig_instances_are_refused(setting):
    with pytest.raises(DeviceError, match="MIG is not supported"):
        indices(CUDA_VISIBLE_DEVICES=setting)


def test_hip_chooses_among_what_rocm_leaves():
    assert indices(
        "sysfs", ROCR_VISIBLE_DEVICES="1,3", HIP_VISIBLE_DEVICES="1", CUDA_VISIBLE_DEVICES="0"
    ) == [3]
    assert indices("sysfs", CUDA_VISIBLE_DEVICES="2") == [2]
    assert indices(ROCR_VISIBLE_DEVICES="1") == [0, 1, 2, 3]


@given(st.text("0123,- GPU-abc", max_size=12), st.sampled_from(["nvml", "sysfs"]))
def test_the_job_sees_exactly_the_devices_that_are_sampled(setting, source):
    try:
        chosen = visible_gpus(cards(source), {"CUDA_VISIBLE_DEVICES": "3," + setting})
    except DeviceError:
        return
    pinned = {name: value for name, value in pinning_variables(chosen).items() if value is not None}
    assert visible_gpus(cards(source), pinned) == chosen


def test_a_job_for_another_card_or_more_cards_is_refused():
    with pytest.raises(InputError, match="needs 8 GPUs here, and sees 4"):
        visible_gpus(cards(), {}, 8)
    machine = Machine(tuple(cards()), {})
    with pytest.raises(InputError, match="the job is for A100-40GB"):
        machine.device(DEVICES["A100-40GB"], any_size=False)
    assert machine.device(DEVICES["A100-40GB"], any_size=True) == DEVICES["H100-80GB"]
    assert machine.device(DEVICES["A100-80GB"], any_size=False) == DEVICES["H100-80GB"]


def test_sysfs_numbers_devices_as_rocm_does(tmp_path):
    nodes = "class/kfd/kfd/topology/nodes"
    files = {f"{nodes}/0/properties": "simd_count 0", "class/kfd/kfd/proc/77/vram_1002": 5 * MIB}
    for node, minor in ((2, 129), (10, 128)):
        files[f"{nodes}/{node}/properties"] = f"simd_count 440\ndrm_render_minor {minor}\nunique_id {minor}"
        files[f"{nodes}/{node}/gpu_id"] = 1000 + node
        files[f"class/drm/renderD{minor}/device/mem_info_vram_total"] = 65520 * MIB
        files[f"class/drm/renderD{minor}/device/mem_info_vram_used"] = minor * MIB
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    (tmp_path / nodes / "3").mkdir()  # another job's, and unreadable

    driver = Sysfs(tmp_path)
    first, second = driver.gpus()
    assert (first.uuid, first.capacity_mib, second.index) == ("GPU-0000000000000081", 65520, 1)
    assert [driver.reader(gpu)() // MIB for gpu in (first, second)] == [129, 128]
    assert (driver.processes(first), driver.processes(second)) == ({77: 5 * MIB}, {})
    (tmp_path / "class/drm/renderD129/device/mem_info_vram_used").unlink()
    with pytest.raises(DeviceError):
        driver.reader(first)()


def test_amdsmi_is_read_in_hip_order_and_its_errors_become_ours(monkeypatch):
    class SmiError(Exception):
        pass

    def used(handle, kind):
        if handle == 0:
            raise SmiError("Error code:\n\t7 | gone")
        return 3 * MIB

    library = SimpleNamespace(
        AmdSmiException=SmiError,
        AmdSmiMemoryType=SimpleNamespace(VRAM=0),
        amdsmi_init=lambda: None,
        amdsmi_get_processor_handles=lambda: [0, 1],
        amdsmi_get_gpu_enumeration_info=lambda handle: {"hip_id": 1 - handle, "hip_uuid": f"GPU-{handle}"},
        amdsmi_get_gpu_asic_info=lambda handle: {"market_name": "AMD Instinct MI300X"},
        amdsmi_get_gpu_memory_total=lambda handle, kind: 196592 * MIB,
        amdsmi_get_gpu_memory_usage=used,
        amdsmi_get_gpu_process_list=lambda handle: [{"pid": 9, "memory_usage": {"vram_mem": MIB}}],
    )
    monkeypatch.setitem(sys.modules, "amdsmi", library)
    driver = AmdSmi()
    first, second = driver.gpus()
    assert (first.uuid, driver.reader(first)(), driver.processes(first)) == ("GPU-1", 3 * MIB, {9: MIB})
    with pytest.raises(DeviceError, match=r"Error code: 7 \| gone"):
        driver.reader(second)()


@pytest.mark.parametrize("error", ["AttributeError", "KeyError", "OSError", "RuntimeError"])
def test_an_amdsmi_that_fails_to_import_is_a_device_error(tmp_path, monkeypatch, capsys, error):
    (tmp_path / "amdsmi.py").write_text(f"print('noise'); raise {error}('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "amdsmi", raising=False)
    with pytest.raises(DeviceError, match="undefined symbol"):
        AmdSmi()
    assert not capsys.readouterr().out


def test_a_process_that_only_shares_the_hosts_id_for_the_job_has_no_gpu_open(tmp_path, monkeypatch):
    (device := tmp_path / "nvidiactl").touch()
    monkeypatch.setattr(processes, "GPU_FILES", (device,))
    assert not processes.may_use_gpu(os.getpid())
    with device.open():
        assert processes.may_use_gpu(os.getpid())
    assert not processes.may_use_gpu(2**22 + 5)
