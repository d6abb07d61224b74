import json
from types import SimpleNamespace

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrambench.catalog import local_gpus
from vrambench.catalog.devices import DEVICES, local_gpu_count, parse_memory_mib, resolve_device
from vrambench.errors import InputError, MissingRequirementError
from vrambench.spec import Device


def test_the_published_totals(shared):
    for name, facts in json.loads((shared / "facts" / "gpus.json").read_text())["gpus"].items():
        device, notes = resolve_device(name)
        totals = [parse_memory_mib(total) for total in facts["torch_total"]]
        assert device == DEVICES[name]
        assert device.capacity_mib == (facts["nvidia_smi_mib"] or totals[0])
        assert min(totals) <= device.usable_mib <= max(totals)
        assert bool(notes) == (name == "H20")


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("NVIDIA A100-SXM4-40GB", Device("A100-40GB", 40960, 40468)),
        ("AMD Instinct MI250X", Device("MI250X", 65520, 65520, "amd")),
        ("NVIDIA A100 80GB PCIe", DEVICES["A100-80GB"]),
        ("a100_80g", DEVICES["A100-80GB"]),
        ("A100-80", DEVICES["A100-80GB"]),
        ("h100", DEVICES["H100-80GB"]),
        ("NVIDIA H100 80GB HBM3", DEVICES["H100-80GB"]),
        ("4090", DEVICES["RTX 4090"]),
        ("NVIDIA GeForce RTX 3090", DEVICES["RTX 3090"]),
        ("A6000", DEVICES["RTX A6000"]),
        ("NVIDIA A10G", DEVICES["A10G"]),
    ],
)
def test_spellings_need_no_assumption(name, device):
    assert resolve_device(name) == (device, ())


@pytest.mark.parametrize(
    ("name", "memory_mib", "capacity_mib", "note"),
    [
        ("A100", None, 40960, "A100-80GB"),
        ("H800", None, 81559, "H100-80GB"),
        ("A800", None, 81920, "A800-40GB"),
        ("MI250X-128GB", None, 65520, "two devices"),
        ("H100 NVL", None, 95830, "driver"),
        ("Tesla V100-SXM2-32GB", None, 32768, "driver"),
        ("4090 48GB", None, 49152, "driver"),
        ("Some Card", 20000, 20000, "driver"),
        (None, 32768, 32768, "driver"),
    ],
)
def test_an_assumption_is_stated(name, memory_mib, capacity_mib, note):
    device, notes = resolve_device(name, memory_mib)
    assert device.capacity_mib == capacity_mib
    assert note in " ".join(notes)


@pytest.mark.parametrize(
    ("name", "capacity_mib", "vendor"),
    [
        ("NVIDIA GB200", 189471, "nvidia"),
        ("NVIDIA B300 SXM6", 275040, "nvidia"),
        ("b300-288gb", 275040, "nvidia"),
        ("AMD Instinct MI325X", 262128, "amd"),
        ("mi355x", 294896, "amd"),
    ],
)
def test_the_newest_cards(name, capacity_mib, vendor):
    device = resolve_device(name)[0]
    assert (device.capacity_mib, device.vendor) == (capacity_mib, vendor)


def test_memory_picks_the_version():
    assert resolve_device("A100", 81920) == (DEVICES["A100-80GB"], ())
    assert resolve_device("H100", 81920) == (DEVICES["H100-80GB"], ())
    assert resolve_device("MI325X", 262144)[0].vendor == "amd"


def test_an_unknown_name_suggests_near_ones():
    with pytest.raises(InputError, match=r"Did you mean H100.*--gpu-memory"):
        resolve_device("H1000")
    with pytest.raises(InputError, match="no GPU has 80 MiB"):
        resolve_device("H100", 80)


@given(st.text(max_size=20) | st.from_regex(r"(A100|H20|T4|RTX 4090)[- ]?\d{0,3}(GB)?", fullmatch=True))
def test_any_name_gives_a_sound_device_or_an_input_error(name):
    try:
        device, _ = resolve_device(name)
    except InputError:
        return
    assert 0 < device.usable_mib <= device.capacity_mib


@pytest.mark.parametrize(
    ("text", "mib"),
    {
        "80GB": 81920,
        "24 GiB": 24576,
        "81,559MiB": 81559,
        "80": 81920,
        "40960": 40960,
        "1.5t": 1572864,
    }.items(),
)
def test_memory_sizes(text, mib):
    assert parse_memory_mib(text) == mib


@pytest.mark.parametrize("text", ["", "lots", "-4GB", "nan", "1e99", "80 PB", "1,5GB", "9" * 400])
def test_what_is_no_memory_size(text):
    with pytest.raises(InputError, match="80GB"):
        parse_memory_mib(text)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Fits this machine with NVIDIA cards, each a name, MiB and reserved MiB; AMD's go in `tmp_path`."""
    for variable in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{variable}_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(local_gpus, "DRM", tmp_path)

    def fit(*cards):
        def start():
            if not cards:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

        def memory(index, version=None):
            _, total, reserved = cards[index]
            if version and reserved is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
            return SimpleNamespace(total=total << 20, reserved=(reserved or 0) << 20)

        monkeypatch.setattr(pynvml, "nvmlInit", start)
        monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(cards))
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda index: cards[index][0])
        monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", lambda index: f"GPU-{index}abc")
        monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", memory)

    return fit


def test_no_local_gpu(machine):
    machine()
    assert local_gpu_count() == 0
    with pytest.raises(MissingRequirementError, match="--gpu H100"):
        resolve_device(None)


def test_the_smallest_visible_nvidia_card(machine, monkeypatch):
    machine(("NVIDIA H100 80GB HBM3", 81559, 470), ("NVIDIA Novel", 12000, None))
    device, notes = resolve_device(None)
    assert (device, local_gpu_count()) == (Device("NVIDIA Novel", 12000, 11520), 2)
    assert "smallest" in notes[0]
    for visible in ("0", "GPU-0a", "0,7,1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert (resolve_device(None)[0], local_gpu_count()) == (Device("H100-80GB", 81559, 81089), 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert local_gpu_count() == 0


def test_amd_cards_but_not_built_in_graphics(machine, monkeypatch, tmp_path):
    machine()
    for index, mib in enumerate((512, 65520, 65520)):
        folder = tmp_path / f"card{index}" / "device"
        folder.mkdir(parents=True)
        (folder / "mem_info_vram_total").write_text(f"{mib << 20}\n")
        (folder / "product_name").write_text("AMD Instinct MI250X\n")
    assert (resolve_device(None)[0], local_gpu_count()) == (DEVICES["MI250X"], 2)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1")
    assert local_gpu_count() == 1


@pytest.mark.parametrize(
    "name",
    [
        "MI455X",
        "mi350",
        "MI 455X",
        "MI-308X",
        "8xMI455X",
        "gpu_mi300a",
        "Instinct X",
        "gfx950",
        "Radeon W7900",
    ],
)
def test_an_unknown_card_of_amds_is_amds(name):
    assert resolve_device(name, 294912)[0] == Device(name, 294912, 294912, "amd")


@pytest.mark.parametrize("name", ["R200", "Gemini 100", "Some Card"])
def test_any_other_unknown_card_is_taken_as_nvidias(name):
    assert resolve_device(name, 294912)[0].vendor == "nvidia"
