"""The designs in protocols/, and the stored sample."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.needs import need_modules, need_programs
from tests.standins.offline import HERE, isolated
from tests.study.conftest import edit_json, snapshot
from vrambench.files.locations import bundled
from vrambench.study.opening import open_study

SAMPLE = Path(__file__).parents[1] / "samples" / "study" / "v1"
IMPORTED = ("decision", "estimation", "host_capacity")


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("estimation", [36, 18, 12, 23, 0, 13, 34, 0, 6, 6]),
        ("host_capacity", [18, 9, 6, 9, 0, 9, 18, 0, 3, 3]),
        ("decision", [48, 0, 12, 48, 32, 0, 48, 0, 12, 0]),
    ],
)
def test_imported_runs_give_the_published_counts(protocol, name, counts):
    before = snapshot(bundled("protocols", name))
    results = protocol("collect", name, "--json").json
    assert list(results["counts"].values()) == counts
    assert (results["kind"], results["seal_sha256"], results["scores"]) == ("imported", None, {})
    assert "Kobza" in results["credit"] and results["gpu_hours"] > 0
    assert "not sealed by vrambench" in protocol("verify", name).out
    assert snapshot(bundled("protocols", name)) == before


def test_counts_and_pair_ids_are_those_of_the_real_manifest(shared):
    manifest = json.loads((shared / "rlvrambench/published/release.json").read_text())
    for name in ("estimation", "host_capacity"):
        study = open_study(name)
        assert list(study.counts.items()) == list(manifest[f"{name}_counts"].items())
        assert {slot.pair_id for slot in study.matrix.slots} == set(manifest[f"{name}_execution_commits"])
        assert all(str(each.slot.period) == each.run.details["period"] for each in study.slots)


def test_the_shipped_designs_are_what_the_command_makes(protocol, tmp_path):
    protocol("import", tmp_path)
    for name in IMPORTED:
        assert snapshot(tmp_path / name) == snapshot(bundled("protocols", name)), (
            "vrambench protocol import protocols"
        )


def test_an_imported_design_is_repeated_and_never_sealed(protocol, tmp_path):
    copy = Path(shutil.copytree(bundled("protocols", "host_capacity"), tmp_path / "copy"))
    for command in ("seal", "run"):
        assert "is imported" in protocol(command, copy, code=2).err
    protocol("new", tmp_path / "again", "--from", copy, "--seed", "1,2,3", "--predictor", "always_reject")
    assert protocol("seal", tmp_path / "again", "--json").json["counts"]["known_launched_processes"] == 0
    edit_json(copy / "protocol.json", lambda it: it["jobs"][0]["job"]["rollout"].update(utilization=0.1))
    assert "rollout.utilization was 0.1 and is 0.6" in protocol("verify", copy, code=1).out


def test_nothing_is_written_inside_the_installed_package(protocol, tmp_path, monkeypatch):
    example = Path(
        shutil.copytree(bundled("protocols", "example"), tmp_path / "package/_data/protocols/example")
    )
    monkeypatch.setattr("vrambench.study.layout._PACKAGE", tmp_path / "package")
    monkeypatch.setattr("vrambench.files.locations._PACKAGE", tmp_path / "package")
    monkeypatch.chdir(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    for place in ("example", "protocols/example", example):
        for command in ("seal", "run", "collect"):
            assert "protocol new DIR --from example" in protocol(command, place, code=2).err
    assert (
        "inside the installed package"
        in protocol("new", example.parent / "x", "--from", "example", code=2).err
    )
    assert sorted(tmp_path.rglob("*")) == before


@pytest.fixture
def example(protocol, tmp_path):
    need_modules("torch", "trl", "peft")
    protocol("new", tmp_path / "example", "--from", "example")
    protocol("seal", tmp_path / "example")
    return tmp_path / "example"


@pytest.mark.slow
def test_a_laptop_runs_the_example(protocol, example):
    protocol("run", example, "--device", "cpu")
    assert "CPU rehearsal" in protocol("collect", example).out
    results = json.loads((example / "results.json").read_text())
    assert list(results["counts"].values()) == [3, 0, 1, 3, 3, 0, 3, 0, 1, 0]
    assert results["rehearsal"] and results["gpu_hours"] == 0
    assert all(row["observed_peak_mib"] is None for row in results["slots"])
    assert all((score["queries"], score["peaks"]["peaks"]) == (1, 0) for score in results["scores"].values())
    assert protocol("verify", example, "--json").json["attempts"] == 3


@pytest.mark.slow
def test_a_slot_goes_through_a_real_slurm(protocol, example, tmp_path):
    need_modules("submitit")
    need_programs("sbatch", "slurmctld", "slurmd", "munged")
    flags = ("--executor", "slurm", "--device", "cpu", "--limit", "1")
    run = (sys.executable, "-m", "vrambench", "protocol", "run", example, *flags)
    command = isolated(sys.executable, "-P", HERE / "packages/slurm_node.py", tmp_path / "slurm", *run)
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    record = open_study(example).slots[0].attempts[0].record
    assert (record.state, record.environment.variables["SLURM_JOB_ID"]) == ("within_margin", "1")
    assert not list(example.rglob("*.pkl"))


def test_the_first_stored_format_still_opens(protocol, monkeypatch):
    monkeypatch.setattr("vrambench.memory.constants.shipped", None)
    audit = protocol("verify", SAMPLE, "--json").json
    assert (audit["attempts"], audit["amendments"], len(audit["timestamps"])) == (1, 1, 1)
    study = open_study(SAMPLE)
    assert study.rehearsal and study.protocol.stopping.timeout_s == 900
    assert [run.state for run in study.runs] == ["within_margin"]
    assert list(study.predictions) == ["component_regression"]
    assert study.counts == json.loads((SAMPLE / "results.json").read_text())["counts"]
