"""`protocol seal`, `inputs` and `amend`."""

import json
import shutil
from hashlib import sha256
from pathlib import Path

import pytest
import rfc8785

import vrambench
from tests.study.conftest import GRID, edit_json, ledger_of, snapshot
from vrambench.errors import InputError
from vrambench.fitting.profiles import LocalProfile, save_profile
from vrambench.memory.constants import Constants, Stack
from vrambench.memory.forecast import forecast
from vrambench.study.opening import open_study

TARGET = "est-qwen25-3b-gsm8k-c2"
ESTIMATOR = Path(__file__).parents[2] / "examples" / "my_estimator.py"


def canonical_hash(document):
    return sha256(rfc8785.dumps(document)).hexdigest()


def read(path):
    return json.loads(path.read_text())


def test_a_stranger_can_compute_every_hash(protocol, tmp_path):
    predictors = f"shipped,component_regression,{ESTIMATOR}:Shifted"
    protocol(
        "new", tmp_path, "--gpu", "A100-40GB", "--config", "c2", "--name", "est", "--predictor", predictors
    )
    out = protocol("seal", tmp_path).out
    seal = read(tmp_path / "seal.json")
    own = seal.pop("sha256")
    assert own == canonical_hash(seal) and own in out
    assert "A local hash cannot prove when it was made" in out
    assert seal["protocol_sha256"] == canonical_hash(read(tmp_path / "protocol.json"))
    assert seal["matrix_sha256"] == canonical_hash(read(tmp_path / "sealed/matrix.json"))
    row = read(tmp_path / "sealed/predictions/shipped.jsonl")
    assert seal["predictors"]["shipped"]["predictions_sha256"] == {TARGET: canonical_hash(row)}
    files = {
        name: data for name, data in snapshot(tmp_path).items() if name not in ("seal.json", "head.json")
    }
    assert seal["files_sha256"] == {name: sha256(data).hexdigest() for name, data in files.items()}
    assert files["sealed/models/shifted/source.py.txt"] == ESTIMATOR.read_bytes()
    assert "intercept_gib" in json.loads(files["sealed/models/component_regression/coefficients.json"])
    assert seal["code"]["version"] == vrambench.__version__

    constants = Constants.from_dict(json.loads(files["sealed/models/shipped/constants.json"]), "constants")
    assert (
        forecast(open_study(tmp_path).matrix.targets[0].job, constants).peak_mib == row["predicted_peak_mib"]
    )


@pytest.mark.parametrize(("gpu", "seen"), [("A100-40GB", True), ("H100", False)])
def test_a_setting_that_the_predictor_was_given_is_marked(protocol, tmp_path, gpu, seen):
    protocol("new", tmp_path, "--gpu", gpu, "--config", "c2", "--name", "est", "--predictor", "donor_copy")
    assert ("no test of it" in protocol("seal", tmp_path).out) is seen
    assert open_study(tmp_path).predictions["donor_copy"][TARGET].saw_targets is seen
    assert protocol("collect", tmp_path, "--json").json["scores"]["donor_copy"]["saw_targets"] == seen


def test_a_local_profile_is_sealed_with_its_constants(protocol, tmp_path):
    save_profile("lab", LocalProfile(Constants("lab", {"nvidia": Stack({"contexts": 30000.0})}), ()))
    protocol("new", tmp_path, *GRID, "--config", "c2", "--predictor", "profile:lab")
    protocol("seal", tmp_path)
    assert open_study(tmp_path).predictions["profile-lab"][TARGET].state == "memory_failure"
    assert read(tmp_path / "sealed/models/profile-lab/constants.json")["name"] == "lab"


def test_a_seal_is_never_overwritten(protocol, sealed):
    before = snapshot(sealed)
    assert "already sealed" in protocol("seal", sealed, code=2).err
    assert snapshot(sealed) == before
    (sealed / "seal.json").unlink()
    assert "earlier seal" in protocol("seal", sealed, code=2).err


def test_a_study_with_a_run_cannot_be_sealed(protocol, finished_once, tmp_path):
    shutil.copy(finished_once / "protocol.json", tmp_path)
    slot = "runs/est-qwen25-3b-gsm8k-c2-s151"
    shutil.copytree(finished_once / slot, tmp_path / slot)
    assert slot in protocol("seal", tmp_path, code=2).err
    assert not (tmp_path / "seal.json").exists()


def test_a_seal_that_cannot_be_finished_leaves_nothing(protocol, design, monkeypatch):
    def full(*_):
        raise InputError("no space is left.")

    before = snapshot(design)
    with monkeypatch.context() as patch:
        patch.setattr("vrambench.study.sealing.write_json", full)
        protocol("seal", design, code=2)
    assert snapshot(design) == before
    protocol("seal", design)


def test_a_design_has_the_same_hash_however_it_was_saved(protocol, design, tmp_path):
    other = tmp_path / "other"
    other.mkdir()
    text = json.dumps(read(design / "protocol.json"), indent="\t", sort_keys=True).replace("\n", "\r\n")
    (other / "protocol.json").write_bytes(text.encode("utf-16"))
    one, two = (protocol("seal", folder, "--json").json["seal"] for folder in (design, other))
    assert (one["protocol_sha256"], one["matrix_sha256"]) == (two["protocol_sha256"], two["matrix_sha256"])
    protocol("verify", other)


def test_predictions_come_from_a_file(protocol, tmp_path):
    folder, mine = tmp_path / "s", tmp_path / "mine.csv"
    protocol("new", folder, "--gpu", "H100", "--name", "est", "--config", "c2,c3", "--predictor", "none")
    assert "nothing to seal" in protocol("seal", folder, code=2).err
    ids = [json.loads(line)["query_id"] for line in protocol("inputs", folder).out.splitlines()]
    mine.write_text(
        f"query_id,predicted_state\n{ids[0]},within_margin\n{ids[0]},within_margin\nx,within_margin\n"
    )
    error = protocol("seal", folder, "--predictions", mine, code=2).err
    assert f"missing: {ids[1]}" in error and "unknown: x (line 4)" in error and f"repeated: {ids[0]}" in error
    mine.write_text(
        f"Query ID;Predicted state\r\n{ids[1]};Memory failure\r\n{ids[0].upper()};within_margin\r\n"
    )
    assert (
        "no predictor"
        in protocol("seal", folder, "--predictions", mine, "--model-file", f"x={mine}", code=2).err
    )
    protocol("seal", folder, "--predictions", f"lab={mine}")
    states = {key: each.state for key, each in open_study(folder).predictions["lab"].items()}
    assert states == {ids[0]: "within_margin", ids[1]: "memory_failure"}


def test_the_users_prompts_are_sealed_too(protocol, machine, tmp_path):
    prompts = tmp_path / "prompts.parquet"
    prompts.write_bytes(b"one")
    protocol("new", tmp_path / "s", *GRID, "--prompts", prompts)
    protocol("seal", tmp_path / "s")
    prompts.write_bytes(b"two")
    assert "changed after the seal" in protocol("run", tmp_path / "s", code=2).err
    assert not machine.ran


def test_amendments_are_chained_and_leave_the_seal_alone(protocol, sealed, machine):
    before = snapshot(sealed)
    first = protocol("amend", sealed, "stopping.timeout_s=99", "--reason", "slow nodes", "--json").json
    assert first["changes"] == ["stopping.timeout_s was 3600.0 and is 99.0"] and first["before_any_run"]
    assert first["previous_sha256"] == read(sealed / "seal.json")["sha256"]
    second = protocol("amend", sealed, "reasons=killed,hung", "--reason", "a flaky node", "--json").json
    assert second["previous_sha256"] == first["sha256"]
    assert {name for name, data in snapshot(sealed).items() if before.get(name) != data} == {
        "ledger.jsonl",
        "head.json",
    }
    protocol("run", sealed, "--limit", 1)
    assert machine.requests[0].timeout_s == 99
    assert "after 1 launch: a note" in protocol("amend", sealed, "--reason", "a note").out
    assert open_study(sealed).protocol.replacing.reasons == ("killed", "hung")
    assert "slow nodes" in protocol("status", sealed).out
    assert protocol("verify", sealed, "--json").json["amendments"] == 3


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("predictions.shipped=within_margin", "is sealed"),
        ("predictors=shipped", "is sealed"),
        ("seeds=1", "is sealed"),
        ("margin_mib=0", "is sealed"),
        ("measuring.steps=1", "is sealed"),
        ("stopping.timeout=5", "Did you mean stopping.timeout_s"),
        ("stopping.timeout_s=-1", "timeout_s"),
        ("per_slot=many", "per_slot"),
        ("per_slot", "NAME=VALUE"),
    ],
)
def test_only_the_rules_can_be_amended(protocol, finished, change, said):
    before = snapshot(finished)
    assert said in protocol("amend", finished, change, "--reason", "because", code=2).err
    assert snapshot(finished) == before


def test_an_amendment_needs_a_seal_and_a_reason(protocol, design):
    assert "not sealed" in protocol("amend", design, "--reason", "early", code=2).err
    protocol("seal", design)
    assert "needs a reason" in protocol("amend", design, "--reason", " ", code=2).err
    assert "\x1b" not in protocol("amend", design, "--reason", "\x1b[2J[bold]x").out
    assert len(ledger_of(design)) == 1


def test_a_sealed_matrix_does_not_follow_the_catalog(sealed, monkeypatch):
    planned = open_study(sealed).matrix
    monkeypatch.setattr("vrambench.study.matrix.study_job", None)
    assert open_study(sealed).matrix == planned


def test_a_newer_design_asks_for_an_upgrade(protocol, design):
    edit_json(design / "protocol.json", lambda it: it.update(format_version=2))
    assert "Upgrade" in protocol("seal", design, code=2).err
